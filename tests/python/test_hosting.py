"""Several models behind one port."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import edit_json
from command import anybit_command, anybit_json, assert_one_line_error
from seeded import train
from serving import CHAT, HI, connection, serve
from shelves import as_gguf, into_ollama, saying

#: Each of these models is counted as about 69 MB, and the server as 100.
ROOM_FOR_TWO = ("--memory", "1MB", "--total-memory", "250MB")
KEY = {"x-api-key": "key"}


@pytest.fixture
def three(tmp_path):
    return [str(saying(tmp_path / name, f"I am {name}")) for name in "abc"]


def refusal(server, model):
    response = server.http.post(CHAT, json=HI | {"model": model})
    return response.status_code, response.json()["error"]["message"]


def test_the_model_that_was_used_longest_ago_makes_room(three):
    a, b, c = three
    with serve(three, *ROOM_FOR_TWO) as server:
        assert [model.id for model in server.openai.models.list()] == three
        assert server.loaded() == []
        first = server.openai.responses.create(model=b, input="1")
        assert [server.says(name) for name in (a, "B", a, "c:latest")] == [
            f"I am {name}" for name in "abac"
        ]
        assert server.loaded() == [a, c]
        later = server.openai.responses.create(model=b, input="1", previous_response_id=first.id)
        assert later.usage.input_tokens > first.usage.input_tokens
        assert refusal(server, "d") == (404, f"no model is named 'd'; there are: {a}, {b}, {c}")
        assert refusal(server, None)[0] == 400


def test_a_request_waits_for_a_busy_model_to_make_room(three):
    a, b, _ = three
    endless = {"model": a, "messages": [{"role": "user", "content": "2"}]}
    with serve(three, "--memory", "500MB", "--total-memory", "900MB") as server:
        with ThreadPoolExecutor() as pool:
            with connection(server, endless):
                server.wait_until(running=1)
                other = pool.submit(server.says, b)
                time.sleep(0.3)
                again = pool.submit(server.says, a)
                time.sleep(0.3)
                assert not other.done()
                assert not again.done()  # Or a busy model would never make room.
                assert server.metrics()["anybit_running"] == 1
            assert (other.result(), again.result()) == ("I am b", "I am a")
        assert server.loaded() == [a]


def test_a_stream_that_waits_hears_of_it_and_blocks_nothing_once_it_has_left(three, tiny):
    a, b, _ = three
    endless = {"model": a, "messages": [{"role": "user", "content": "2"}]}
    with (
        serve([*three, tiny], "--total-memory", "300MB") as server,
        connection(server, endless),
    ):
        server.wait_until(running=1)
        with server.http.stream("POST", CHAT, json=HI | {"model": b, "stream": True}) as waiting:
            lines = waiting.iter_lines()
            assert next(lines) == ": waiting"
            server.http.post(
                "/v1/completions", json={"model": "tiny model é", "prompt": "a"}
            ).raise_for_status()
        assert server.says(a) == "I am a"
        assert server.metrics()["anybit_running"] == 1


def test_a_newer_version_takes_the_older_ones_place(hub, tmp_path):
    home = hub.environment
    hub.publish("me/m", saying(tmp_path / "old", "I am old"), "v1")
    hub.publish("me/m", saying(tmp_path / "new", "I am new"))
    anybit_json("pull", "me/m", **home)
    anybit_json("pull", "me/m@v1", **home)
    with serve("me/m", "--revision", "v1", **home) as server:
        assert server.says("me/m") == "I am old"
        assert anybit_json("run", "me/m", "1", **home)["text"] == "I am new"
        assert anybit_json("run", "me/m@v1", "1", **home)["served"]
    with serve([], "--keep-alive", -1, **home) as server:
        assert server.says("me/m") == "I am new"
        hub.publish("me/m", saying(tmp_path / "newest", "I am newest"))
        anybit_json("pull", "me/m", **home)
        assert anybit_json("stop", "me/m") == {"stopped": ["me/m"]}
        assert server.loaded() == []
        assert anybit_json("run", "me/m", "1", **home)["text"] == server.says("m") == "I am newest"


def test_a_crowd_on_too_many_models_gets_the_right_answers(three):
    with serve(three, *ROOM_FOR_TWO) as server, ThreadPoolExecutor(8) as pool:

        def ask(i):
            if i % 7 == 0:
                with connection(server, HI | {"model": three[i % 3]}):
                    pass
            own = {"keep_alive": 0} if i % 5 == 0 else {}
            return server.says(three[i * i % 11 % 3], **own), len(server.loaded()) <= 2

        wanted = [(f"I am {'abc'[i * i % 11 % 3]}", True) for i in range(60)]
        assert list(pool.map(ask, range(60))) == wanted


def test_idle_models_leave(three):
    a, b, c = three
    with serve(three, "--keep-alive", "300ms") as server:
        server.says(a, keep_alive=-1)
        server.says(b, keep_alive="1h")
        server.says(c)
        server.wait_until(models=2)
        assert [model["name"] for model in anybit_json("ps")["models"]] == [a, b]
        assert re.search(r"/a +\d+ MB +[\d,]+ +0 +for ever", anybit_command("ps").stdout.decode())
        assert anybit_json("stop", "a") == {"stopped": [a]}
        assert server.loaded() == [b]
        assert_one_line_error(anybit_command("stop", a), "is not loaded")
    assert anybit_json("ps") == {"servers": 0, "models": []}


def test_a_model_that_fails_harms_no_other(three, tmp_path):
    a, b, c = three
    edit_json(tmp_path / "b/config.json", model_type="unheard_of")
    (tmp_path / "c/tokenizer.json").rename(tmp_path / "tokenizer.json")
    with serve([*three, tmp_path / "d"]) as server:
        assert all("cannot be loaded" in server.notes.get(timeout=9) for _ in "bd")
        for name, cause in ((b, "unheard_of"), (c, "tokenizer"), (str(tmp_path / "d"), "exist")):
            status, message = refusal(server, name)
            assert (status, cause in message) == (400, True), message
            assert server.says(a) == "I am a"
        (tmp_path / "tokenizer.json").rename(tmp_path / "c/tokenizer.json")
        assert server.says(c) == "I am c"
    with serve([a, c], "--total-memory", "1MB") as server:
        assert "--total-memory is 1 MB" in refusal(server, a)[1]
    assert_one_line_error(anybit_command("serve", a, "--total-memory", "1MB"), "is 1 MB")


def test_one_model_takes_any_name_but_anothers(three, tiny, tmp_path):
    weights = as_gguf(tiny, tmp_path / "m.gguf").read_bytes()
    into_ollama(tmp_path / "ollama", "other:1b", model=weights)
    with serve(three[0], OLLAMA_MODELS=str(tmp_path / "ollama")) as server:
        assert server.says("gpt-4o") == server.says(three[1]) == "I am a"
        for name in ("other:1b", "other"):
            status, message = refusal(server, name)
            assert (status, "is on this machine" in message) == (404, True)
    into_ollama(tmp_path / "ollama", "mario:latest", model=weights, system=b"Mario")
    with serve("other:1b", OLLAMA_MODELS=str(tmp_path / "ollama")) as server:
        assert refusal(server, "mario")[0] == 404
    adapter = ("--adapter", train(tiny, tmp_path / "lora", target_modules=["down_proj"]))
    with serve(["mario", three[0]], *adapter, OLLAMA_MODELS=str(tmp_path / "ollama")) as server:
        assert server.prompt(HI | {"model": "mario"}) == "Mario|1|"


def test_adapters_come_without_a_restart(tiny, tmp_path):
    (folder := tmp_path / "adapters").mkdir()
    ask = {"prompt": "Hi", "max_tokens": 8, "temperature": 0}

    def says(server, model):
        return server.openai.completions.create(model=model, **ask).choices[0].text

    def alone(*options):
        return anybit_json("run", tiny, "Hi", "--max-tokens", 8, "--no-server", *options)["text"]

    with serve(tiny, "--adapter-dir", folder) as server:
        assert says(server, str(tiny)) == alone()
        for name, rank in (("one", 2), ("two", 8)):
            assert refusal(server, name)[0] == 404
            train(tiny, folder / name, r=rank, target_modules=["q_proj", "down_proj"])
            assert says(server, name) == alone("--adapter", folder / name) != alone()
        shutil.copytree(folder / "one", folder / "bad")
        edit_json(folder / "bad/adapter_config.json", r=3)
        assert refusal(server, "bad")[0] == 400
        assert says(server, "one") == alone("--adapter", folder / "one")
        assert says(server, str(tiny)) == alone()
        assert len(server.loaded()) == 2  # The adapters share theirs, which is in NF4.


def test_only_the_origins_that_are_allowed_get_in(three):
    allowed = ("--allow-origin", "HTTPS://app.example/", "--allow-origin", "moz-extension://*")
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    body = {"messages": [{"role": "user", "content": "x" * 99 + "1"}]}
    with serve(three[0], "--api-key", "key", *allowed) as server:
        for origin in ("https://app.example", "moz-extension://1-2"):
            headers = {"origin": origin}
            first = server.http.options(CHAT, headers=headers | asking)
            assert first.headers["access-control-allow-headers"] == "x-api-key"
            answers = [
                server.http.post(CHAT, json=body, headers=headers | k) for k in ({}, *[KEY] * 2)
            ]
            assert [one.status_code for one in (first, *answers)] == [200, 401, 200, 200]
            assert {one.headers["access-control-allow-origin"] for one in answers} == {origin}
            reused = [one.json()["usage"]["prompt_tokens_details"] for one in answers[1:]]
            assert [one["cached_tokens"] for one in reused] == [0, 96]
        for origin in (
            "https://app.example.org",
            "https://appxexample",
            "http://app.example",
            "null",
        ):
            response = server.http.post(CHAT, json=body, headers={"origin": origin} | KEY)
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers


def test_commands_use_their_users_server(tiny, own_servers):
    edit_json(
        tiny / "tokenizer_config.json",
        chat_template="{{ messages | map(attribute='content') | join }}",
    )
    lines = b"Hi\nAnd you?\n"

    def compared(report):
        return {
            key: report.get(key) for key in ("text", "tokens", "logprobs", "stop_reason", "quant")
        }

    def both(*words, stdin=b""):
        results = [
            anybit_command(*words, "--json", *own, stdin=stdin) for own in ([], ["--no-server"])
        ]
        assert [one.returncode for one in results] == [0, 0], [one.stderr for one in results]
        served, alone = ([json.loads(line) for line in r.stdout.splitlines()] for r in results)
        assert list(map(compared, served)) == list(map(compared, alone)) != []
        return {"served" in report for report in served}

    with serve(tiny, "--api-key", "key") as server:
        (socket,) = own_servers.iterdir()
        assert (own_servers.stat().st_mode & 0o777, socket.stat().st_mode & 0o777) == (0o700, 0o600)
        short = ("--max-tokens", 9, "--seed", 1)
        assert both("run", tiny, "x" * 70, *short, "--top-k", 9, "--logprobs", 2) == {True}
        assert both("run", tiny, "Hi", *short, "--raw", "--stop", "e") == {True}
        assert both("chat", tiny, *short, "--system", "So.", stdin=lines) == {True}
        assert both("run", tiny, "Hi", *short, "--quant", "nf4") == {False}
        assert_one_line_error(anybit_command("run", tiny, "x" * 300), "context length is 200")

        body = {"prompt": "x" * 70, "max_tokens": 1}
        usage = server.http.post("/v1/completions", json=body, headers=KEY).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.http.post("/own/generate", json=body, headers=KEY).status_code == 404
        own_servers.chmod(0o755)
        assert both("run", tiny, "Hi", *short) == {False}
        own_servers.chmod(0o700)
    assert not list(own_servers.iterdir())
