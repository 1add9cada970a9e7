"""`list`, `pull` and `rm`, and the models in other programs' folders."""

import hashlib
import json
import shutil
import sys

import httpx
import ollama
import pytest
from huggingface_hub import scan_cache_dir

from command import anybit_command, anybit_json, assert_one_line_error, run
from serving import CHAT, HI, serve
from shelves import as_gguf, into_ollama, saying


@pytest.fixture
def home(hub, tmp_path):
    return hub.environment | {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "ollama")}


def names(environment, *options):
    return [model["name"] for model in anybit_json("list", *options, **environment)["models"]]


def test_other_programs_models_run_where_they_lie(home, tiny, tmp_path):
    file = as_gguf(tiny, tmp_path / "elsewhere/me/tiny-GGUF/tiny-Q8_0.gguf")
    (tmp_path / ".lmstudio").mkdir()
    settings = {"downloadsFolder": str(tmp_path / "elsewhere")}
    (tmp_path / ".lmstudio/settings.json").write_text(json.dumps(settings))
    root, weights = tmp_path / "ollama", file.read_bytes()
    into_ollama(root, "tiny:latest", model=weights, template=b"{{ .Prompt }}")
    example = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    preset = {"system": b"Mario", "params": {"temperature": 0, "num_ctx": 9}, "messages": example}
    into_ollama(root, "mario:1b", model=weights, **preset)
    into_ollama(root, "odd:latest", model=b"no weights")
    into_ollama(root, "cloud:latest")
    into_ollama(root, "torn:latest").write_text("{")
    assert names(home) == ["mario:1b", "me/tiny-GGUF:Q8_0", "tiny:latest"]
    assert "odd:latest" in names(home, "--all")

    def tokens(model, *options):
        return anybit_json("run", model, "Hi", "--max-tokens", 8, *options, **home)["tokens"]

    assert tokens("tiny") == tokens("me/tiny-gguf:q8_0") == tokens(file)
    assert tokens("mario:1b", "--model-defaults") == tokens(file, "--system", "Mario|a|b")
    with serve([], **home) as server:
        assert server.prompt(HI | {"model": "mario"}) == "Mario|a|b|1|"
        own = {"messages": [{"role": "system", "content": "Luigi"}, *HI["messages"]]}
        assert server.prompt(own | {"model": "mario"}) == "Luigi|a|b|1|"
        assert "cannot be loaded" in server.http.post(CHAT, json=HI | {"model": "odd"}).text
    assert_one_line_error(anybit_command("rm", "tiny", **home), "belongs to Ollama")
    assert len(list(root.glob("blobs/*"))) == 6


def test_a_pull_goes_on_where_it_stopped_and_is_checked(hub, home, tiny, tmp_path):
    hub.publish("me/tiny", tiny)
    hub.sends_ranges, weights = False, (tiny / "model.safetensors").read_bytes()
    hub.damaged["model.safetensors"] = weights[::-1]
    assert_one_line_error_at_end(anybit_command("pull", "me/tiny", **home), "damaged")
    assert names(home, "--all") == []

    blob = tmp_path / "hub/models--me--tiny/blobs" / hashlib.sha256(weights).hexdigest()
    blob.with_suffix(".anybit.incomplete").write_bytes(weights[:-1000])
    assert b"me/tiny has stopped at" in anybit_command("list", **home).stderr
    assert anybit_json("rm", "me/tiny", **home)["removed"][0]["freed"] == len(weights) - 1000
    blob.with_suffix(".anybit.incomplete").write_bytes(weights[:-1000])
    hub.sends_ranges, hub.sent = True, []
    pulled = anybit_json("pull", "hf.co/me/tiny", **home)
    assert pulled["name"] == "me/tiny"
    assert pulled["size"] == sum(file.stat().st_size for file in tiny.iterdir())
    assert "model.safetensors" not in hub.sent
    assert blob.read_bytes() == weights
    assert_one_line_error(anybit_command("pull", tiny, **home), "no id on the Hugging Face hub")


def assert_one_line_error_at_end(result, cause):
    assert result.returncode == 1
    assert cause in result.stderr.decode().splitlines()[-1]


def test_rm_leaves_what_others_share(hub, home, tiny, tmp_path):
    hub.publish("me/tiny", tiny, "v1")
    hub.publish("me/tiny", tiny, "twin")
    (tiny / "LICENSE").write_text("new")
    for kind in ("Q8_0", "Q4_0"):
        as_gguf(tiny, tiny / f"tiny-{kind}.gguf", kind)
    hub.publish("me/tiny", tiny)
    for options in (["--revision", "v1"], ["--revision", "twin"], []):
        anybit_json("pull", "me/tiny", *options, **home)
    for kind in ("Q8_0", "Q4_0"):
        anybit_json("pull", f"me/tiny:{kind}", **home)
    assert names(home) == ["me/tiny", "me/tiny:Q4_0", "me/tiny:Q8_0", "me/tiny@twin"]

    def freed(name):
        size = anybit_json("rm", name, **home)["removed"][0]["freed"]
        assert not scan_cache_dir(tmp_path / "hub").warnings
        return size

    assert_one_line_error(anybit_command("rm", "tiny", **home), "did you mean me/tiny")
    assert freed("me/tiny:Q8_0") == (tiny / "tiny-Q8_0.gguf").stat().st_size
    assert freed("me/tiny") == len("new")
    assert freed("me/tiny@twin") == 0
    assert names(home) == ["me/tiny:Q4_0", "me/tiny@v1"]
    for name in names(home):
        anybit_json("run", name, "Hi", "--max-tokens", 1, **home, HF_HUB_OFFLINE="1")
        assert freed(name) > 10_000
    assert not (tmp_path / "hub/models--me--tiny").exists()


def test_a_gguf_file_is_not_taken_for_its_neighbour(hub, home, tiny):
    as_gguf(tiny, tiny / "tiny-Q8_0.gguf")
    for branch in ("main", "v1"):
        hub.publish("me/tiny", tiny, branch)
    for name in ("me/tiny", "me/tiny:Q8_0", "me/tiny@v1"):
        anybit_json("pull", name, **home)
    anybit_json("rm", "me/tiny:Q8_0", **home)
    assert names(home) == ["me/tiny"]

    anybit_json("rm", "me/tiny", **home)
    anybit_json("pull", "me/tiny:Q8_0", **home)
    (tiny / "LICENSE").write_text("new")
    hub.publish("me/tiny", tiny)
    anybit_json("pull", "me/tiny:Q8_0", **home)
    with serve([], **home) as server:
        refusal = server.http.post(CHAT, json=HI | {"model": "me/tiny"}).json()["error"]
        assert refusal["message"].startswith("name one of these")


def test_the_server_fetches_what_another_program_left_out(hub, home, tmp_path):
    hub.publish("me/m", saying(tmp_path / "m", "Yes"))
    wanted = ["config.json", "model.safetensors", "tokenizer.json"]
    script = f"import huggingface_hub as h; [h.hf_hub_download('me/m', n) for n in {wanted}]"
    run(sys.executable, "-c", script, **home)
    with serve([], **home) as server:
        for _ in range(2):
            assert server.says("me/m", temperature=0) == "Yes"
            assert "tools" in server.http.get("/api/tags").json()["models"][0]["capabilities"]
        server.wait_until(models=1)


def test_clients_change_models_only_where_the_owner_allows_it(hub, home, tmp_path):
    for name in ("a", "b"):
        hub.publish(f"me/{name}", saying(tmp_path / name, f"I am {name}"))
    anybit_json("pull", "me/a", **home)
    shutil.copytree(tmp_path / "b", tmp_path / "me/c")
    hub.sent.clear()
    with serve([], **home) as server:
        client = ollama.Client(server.url)
        assert client.pull("me/a").status == "success"
        for change, name in ((client.pull, "me/b"), (client.delete, "me/a")):
            with pytest.raises(ollama.ResponseError, match=r"--allow-.*403"):
                change(name)
        for name in ("me/b", tmp_path / "b"):
            assert server.http.post(CHAT, json=HI | {"model": str(name)}).status_code == 404
        assert not hub.sent

    with serve([], "--allow-pull", "--allow-delete", **home) as server:
        client = ollama.Client(server.url)
        *_, last, end = client.pull("me/b", stream=True)
        size = (tmp_path / "b/model.safetensors").stat().st_size
        assert (last.completed, last.total, end.status) == (size, size, "success")
        assert server.says("me/b") == "I am b"
        for name, cause in (("me/c", "no model of that name"), (tmp_path / "b", "no id")):
            with pytest.raises(ollama.ResponseError, match=cause):
                list(client.pull(str(name), stream=True))

        body = {"model": "me/a", "messages": [{"role": "user", "content": "2"}], "stream": True}
        with httpx.stream("POST", server.url + CHAT, json=body, trust_env=False) as busy:
            lines = busy.iter_lines()
            assert_one_line_error(anybit_command("rm", "me/a", **home), "is in use")
            with pytest.raises(ollama.ResponseError, match="is in use"):
                client.delete("me/a")
            assert next(lines).startswith("data: {")
        assert client.delete("me/b").status == "success"
        assert [model.model for model in client.list().models] == ["me/a"]
