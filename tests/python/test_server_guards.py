"""What the server refuses, and how it lives through bad requests and clients that leave."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anybit
from command import anybit_command, assert_one_line_error
from scripted import write_scripted
from seeded import train
from serving import CHAT, ENDLESS, HI, connection, serve


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    scripts = {"1": ["red", " green", " blue"], "2": [b"\xc3", b"\xa9"]}
    return write_scripted(tmp_path_factory.mktemp("scripted") / "m", scripts)


@pytest.fixture(scope="module")
def server(model):
    with serve(model, "--queue", 4, "--parallel", 2) as started:
        yield started


def test_no_part_of_a_stop_string_is_sent(server):
    stream = server.http.post(CHAT, json=HI | {"stop": "een bl", "stream": True}).text
    *events, done = (event.removeprefix("data: ") for event in stream.strip().split("\n\n"))
    deltas = [json.loads(event)["choices"][0]["delta"].get("content") for event in events]
    assert (deltas, done) == (["", "red", " gr", None], "[DONE]")


def test_the_choices_of_a_stream_begin_in_order(server):
    for _ in range(20):
        events = server.http.post(CHAT, json=HI | {"n": 4, "stream": True}).text.split("\n\n")
        firsts = [json.loads(event.removeprefix("data: ")) for event in events[:4]]
        assert [chunk["choices"][0]["index"] for chunk in firsts] == [0, 1, 2, 3]


def test_a_part_of_a_character_has_its_true_bytes(server):
    body = {"messages": [{"role": "user", "content": "2"}], "logprobs": True}
    (choice,) = server.http.post(CHAT, json=body).json()["choices"]
    assert choice["message"]["content"] == "é"
    assert [one["bytes"] for one in choice["logprobs"]["content"]] == [[0xC3], [0xA9]]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1234"}, 200),
        ({"host": "[::1]:80", "origin": "http://[::1]:80"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_use_it(server, headers, status):
    assert server.http.post(CHAT, json=HI, headers=headers).status_code == status


def test_the_api_key_and_further_names(model):
    with serve(model, "--api-key", "secret", "--allow-host", "Box") as server:
        for headers, status in [
            ({}, 401),
            ({"authorization": "Bearer secre"}, 401),
            ({"x-api-key": b"\xff"}, 401),
            ({"authorization": "Bearer secret", "host": "box:8000"}, 200),
            ({"x-api-key": "secret"}, 200),
        ]:
            assert server.http.post(CHAT, json=HI, headers=headers).status_code == status
            assert server.http.get("/metrics", headers=headers).status_code == status
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        taken = anybit_command("serve", model, "--port", server.port)
        assert_one_line_error(taken, "cannot listen", str(server.port))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "must have a role and a content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "UTF-8"),
        ({"messages": [{"role": "user", "content": "x" * 200_000}]}, "context length"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "image_url: the model reads only text",
        ),
        ({"temperature": float("nan")}, "temperature"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"n": 5}, "the limit is 4"),
        ({"tool_choice": "required"}, "tools lacks"),
        ({"json_schema": {"$ref": "file:///no/such.json"}}, "schema cannot be used"),
        ({"json_schema": {"title": "x" * 200_000}}, "the limit is 200,000"),
        ({"functions": [{}]}, "functions: anybit does not support"),
    ],
)
def test_a_bad_request_is_told_why(server, change, cause):
    response = server.http.post(CHAT, content=json.dumps(HI | change))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_long_chains_of_rules_end_no_process(server):
    def references(count, depth):
        def nested(schema, levels):
            return nested({"anyOf": [schema]}, levels - 1) if levels else schema

        chain = {str(i): nested({"$ref": f"#/$defs/{i + 1}"}, depth) for i in range(count)}
        return {"json_schema": {"$ref": "#/$defs/0", "$defs": chain | {str(count): {}}}}

    def rules(form, count):
        return "\n".join(form.format(i, i + 1) for i in range(count))

    for form in (
        references(5500, 0),
        references(300, 40),
        {"tools": [{"name": "f", "parameters": references(27000, 0)["json_schema"]}]},
        {"grammar": f'start: r0\n{rules("r{}: r{}", 14000)}\nr14000: "a"'},
        {"grammar": f'start: R0\n{rules("R{}: R{}", 14000)}\nR14000: "a"'},
        {"grammar": "start: R0\n" + rules('R{}: ("a"|R{})+', 9000) + '\nR9000: "a"'},
        {"grammar": "root ::= r0\n" + rules('r{} ::= "a" r{}', 998) + '\nr998 ::= "a"'},
        {"grammar": rules('r{} ::= "a" r{}', 8000)},
    ):
        response = server.http.post(CHAT, json=HI | form | {"max_tokens": 3})
        assert response.status_code in (200, 400)
    assert "1,000 rules" in response.text


def test_a_body_in_another_spelling_or_too_large(server):
    for encoding in ("utf-8-sig", "utf-16"):
        assert server.http.post(CHAT, content=json.dumps(HI).encode(encoding)).status_code == 200
    for content in (b"", b"{", b"\xff\xff", b"[" * 100_000, b'{"messages": 1e999}'):
        assert server.http.post(CHAT, content=content).json()["error"]["message"]
        assert server.http.post(CHAT, content=content).status_code == 400
    assert server.http.post(CHAT, content=(b" " * 2**20 for _ in range(65))).status_code == 413
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n")
        client.sendall(b"Content-Length: 70000000\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 413"  # Before any of the body.
    assert server.http.get("/v1/nothing").json()["error"]["code"] == "not_found"


def test_a_full_queue_and_clients_that_leave(server):
    long_prompt = {"messages": [{"role": "user", "content": "x" * 99_000}]}
    with connection(server, ENDLESS | {"stream": True}), connection(server, long_prompt):
        server.wait_until(running=2)
        with connection(server, ENDLESS), connection(server, ENDLESS | {"stream": True}):
            server.wait_until(waiting=2)
            refused = server.http.post(CHAT, json=HI)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        server.wait_until(running=2, waiting=0)
    after = server.wait_until(running=0, held_bytes=0)
    assert after["anybit_idle_bytes"] < 50_000 * 512  # The long prompt was not read to its end.
    assert server.http.post(CHAT, json=HI).status_code == 200


def test_sigterm_lets_answers_end(model):
    with serve(model) as server, ThreadPoolExecutor(1) as client:
        answer = client.submit(server.http.post, CHAT, json=ENDLESS | {"max_tokens": 9000})
        server.wait_until(running=1)
        server.process.terminate()
        assert answer.result().json()["usage"]["completion_tokens"] == 9000
        assert server.process.wait(30) == 0


def test_adapters_by_name_and_a_cache_that_outlives_a_restart(tiny, tmp_path):
    adapter = train(tiny, tmp_path / "a", target_modules="all-linear")
    ask = {"prompt": "Hello there. " * 3, "temperature": 0, "max_tokens": 9}
    for cached in (0, 32):
        with serve(tiny, "--adapter", f"mine={adapter}", cache=()) as server:
            names = [model.id for model in server.openai.models.list()]
            for name, folder in zip(names, (None, adapter), strict=True):
                made = server.openai.completions.create(model=name, **ask)
                alone = anybit.load(tiny, quant="nf4", adapter=folder).generate(
                    ask["prompt"], max_tokens=9
                )
                assert (made.model, made.choices[0].text) == (name, alone.finish())
                assert made.usage.prompt_tokens_details.cached_tokens == cached
            unknown = server.http.post("/v1/completions", json=ask | {"model": str(adapter)})
            assert unknown.json()["error"]["code"] == "model_not_found"


ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.sampled_from(["", "\ud800", "\0", "<|end|>", "object", "(", "{{ 1 }}", 1e-45, 1e39]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "enum", "$ref", "0", "tools"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


def draw_from(draw, schema, definitions, depth=0):
    """A value that fits the API's schema, but for a part here and there."""
    if draw(st.integers(0, 40)) == 40:
        return draw(ANY_JSON)

    def inner(part):
        return draw_from(draw, part, definitions, depth + 1)

    if "$ref" in schema:
        return inner(definitions[schema["$ref"].rpartition("/")[2]])
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        return inner(draw(st.sampled_from(forms)))
    if "enum" in schema or "const" in schema:
        return draw(st.sampled_from(schema.get("enum") or [schema["const"]]))
    if fields := schema.get("properties"):
        more = draw(st.lists(st.sampled_from(list(fields)), max_size=4))
        return {name: inner(fields[name]) for name in [*schema.get("required", ()), *more]}
    least, most = schema.get("minimum"), schema.get("maximum", schema.get("exclusiveMaximum"))
    match schema.get("type"):
        case "array":
            return [inner(schema["items"]) for _ in range(draw(st.integers(1, 2)))]
        case "integer":
            return draw(st.integers(least and int(least), most and int(most)))
        case "number":
            return draw(st.floats(least, most))
        case "string":
            return draw(st.sampled_from(["1", "2", "a", "{}"]) | st.text(max_size=9))
        case "boolean":
            return draw(st.booleans())
        case "null":
            return None
    return draw(st.dictionaries(st.text(max_size=3), ANY_JSON, max_size=2))


def test_generated_requests_get_no_500(model):
    statuses = []
    with serve(model, "--memory", "1MB") as server:
        api = server.http.get("/openapi.json").json()
        posts = {path: one["post"] for path, one in api["paths"].items() if "post" in one}

        @settings(max_examples=1500, suppress_health_check=list(HealthCheck))
        @given(st.sampled_from(sorted(posts)), st.data())
        def check(path, data):
            (content,) = posts[path]["requestBody"]["content"].values()
            schema = content["schema"]
            body = draw_from(data.draw, schema, api["components"]["schemas"])
            response = server.http.post(path, content=json.dumps(body))
            statuses.append(response.status_code)
            assert response.status_code in (200, 400, *[403] * (path == "/api/pull")), response.text
            assert "server_error" not in response.text
            assert "api_error" not in response.text

        check()
        server.wait_until(running=0, waiting=0, held_bytes=0)
    assert min(statuses.count(200), statuses.count(400)) > 200


@pytest.mark.slow
def test_memory_stays_flat_for_20_minutes_with_clients_that_leave(smollm, tmp_path):
    end = time.monotonic() + 20 * 60

    def client(seed):
        choose, answered = random.Random(seed), 0
        while time.monotonic() < end:
            text = f"{choose.random()} " + "Tell me more. " * choose.choice([1, 1, 9, 60])
            path = choose.choice([CHAT, "/v1/messages"])
            body = {
                "messages": [{"role": "user", "content": text}],
                "max_tokens": choose.randrange(40),
                "stream": choose.random() < 0.5,
                **choose.choice(
                    [{}, {"logprobs": True}, {"regex": f"[a-z]{{9}}{choose.random()}"}]
                ),
            }
            if choose.random() < 0.4:
                with connection(server, body, path):
                    time.sleep(choose.random())
            else:
                response = httpx.post(server.url + path, json=body, timeout=300, trust_env=False)
                assert response.status_code == 200
                assert '"error"' not in response.text
                answered += 1
        return answered

    cache = ("--cache-dir", tmp_path, "--cache-size", "100MB")
    with serve(smollm, "--memory", "40MB", cache=cache) as server, ThreadPoolExecutor(12) as pool:
        clients, sizes = pool.map(client, range(12)), []
        while time.monotonic() < end:
            time.sleep(30)
            sizes.append(round(server.metrics()["process_resident_memory_bytes"] / 1e6))
        print("answered:", sum(clients), "MB:", sizes)
        print(server.wait_until(running=0, waiting=0, held_bytes=0))
    assert max(sizes[-10:]) < 1.03 * max(sizes[:10])
