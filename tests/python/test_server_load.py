"""No request costs more than its size calls for, or holds up the others."""

import asyncio
import json
import select
import socket
import struct
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import anybit
from anybit.host.budget import Budget
from anybit.host.offers import Offer, Offers
from anybit.host.scheduler import Scheduler
from anybit.host.service import Service
from anybit.hub import catalog
from anybit.protocols.chat import ChatCompletion
from anybit.server.answers import BODY, ENTRY, SENDER, Answer
from anybit.server.log import Entry
from command import anybit_command
from scripted import write_scripted
from serving import CHAT, ENDLESS, HI, connection, serve

AMBIGUOUS = 'start: s\ns: s s | "a" | "b"'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted") / "m", {"1": ["red", " green"]})


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


@pytest.mark.only_on("linux")
def test_a_long_list_is_refused_at_its_first_bad_item(model):
    nulls = [None] * 1_000_000
    with serve(model) as server:
        before = peak_megabytes(server)
        for path, body, place in [
            ("/v1/completions", {"prompt": [1.5] * 100_000}, "prompt.0"),
            ("/v1/completions", {"prompt": nulls}, "prompt.0"),
            ("/v1/completions", {"prompt": [nulls]}, "prompt.0.0"),
            (CHAT, {"messages": nulls}, "messages.0"),
            (CHAT, {"messages": [{"role": "user", "content": nulls}]}, "messages.0.content.0"),
            (CHAT, HI | {"tools": nulls}, "tools.0"),
            (CHAT, HI | {"stop": nulls}, "stop.0"),
            (CHAT, HI | {"logit_bias": {f"x{i}": "" for i in range(300_000)}}, "logit_bias.x0"),
            (CHAT, HI | {f"x{i}": 1 for i in range(300_000)}, "the limit is 256"),
            ("/v1/messages", {"messages": [{"role": "user", "content": nulls}]}, "content.0"),
            ("/v1/responses", {"input": nulls}, "input.0"),
            ("/v1/embeddings", {"input": nulls}, "input"),
            ("/v1/rerank", {"query": "", "documents": nulls}, "documents"),
        ]:
            assert place in server.http.post(path, json=body).json()["error"]["message"]
        assert peak_megabytes(server) - before < 150


def test_connections_that_send_nothing_give_way_and_are_closed(model):
    with serve(model, files=256) as server, ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        silent = [stack.enter_context(socket.create_connection(address)) for _ in range(300)]
        silent[-1].sendall(b"GET /health HTTP/1.1\r\n")
        silent[-2].sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert server.http.get("/health").status_code == 200
        assert server.http.post(CHAT, json=HI).status_code == 200
        with connection(server, ENDLESS | {"max_tokens": 90_000}) as busy:
            for client in silent:
                client.settimeout(60)
                assert client.recv(1) == b""
            # It has been silent as long, but waits for its answer.
            assert not select.select([busy], [], [], 0)[0] or busy.recv(12) == b"HTTP/1.1 200"


def test_an_answer_has_a_largest_size(model):
    with serve(model) as server:
        for body in (
            HI | {"n": 128, "top_logprobs": 100},
            HI | {"n": 128, "top_logprobs": 100, "max_tokens": 100, "stream": True},
            ENDLESS | {"n": 4, "top_logprobs": 100},  # It shows only after 1,237 tokens.
        ):
            refused = server.http.post(CHAT, json=body)
            assert refused.status_code == 400
            assert "the limit is 500,000" in refused.text
        scored = {"prompt": "x" * 6000, "echo": True, "logprobs": 100, "max_tokens": 0}
        assert "the limit is 500,000" in server.http.post("/v1/completions", json=scored).text
        for body in (
            HI | {"top_logprobs": 100},
            HI | {"n": 128, "top_logprobs": 9, "max_tokens": 9},
        ):
            choices = server.http.post(CHAT, json=body).json()["choices"]
            assert {choice["message"]["content"] for choice in choices} == {"red green"}


def test_a_grammar_that_gets_ever_slower_passes_its_budget(model):
    engine = anybit.Engine(anybit.load(model))
    endless = {"max_tokens": None, "logit_bias": {256: -100}}
    slow = engine.submit("1", grammar=AMBIGUOUS, **endless)
    other = engine.submit("1", **endless)
    with pytest.raises(anybit.InvalidArgument, match="passed their budget"):
        slow.finish()
    other.close()
    assert len(other.tokens) > 3 * len(slow.tokens)  # They did not go in step.
    with pytest.raises(anybit.InvalidArgument, match="passed their budget"):
        engine.model.generate("1", grammar=AMBIGUOUS, **endless).finish()


def test_a_stream_that_has_fallen_behind_lets_the_loop_run(model):
    """Or it would not notice that its client has left, and asyncio would log each failed write."""
    service, own = Service(anybit.Engine(anybit.load(model)), "m", 9), catalog.listed("m", model)
    models = Scheduler(Offers([Offer(own, own)], {}), lambda *_: service, Budget(2**40), 60, 9)
    body = json.dumps(ENDLESS | {"stream": True, "max_tokens": 300})
    sent = []

    async def answer():
        left = asyncio.Event()

        async def send(message):
            sent.append(message)
            if len(sent) == 2:
                time.sleep(0.1)
                while not service.engine.stats["steps"] or service.engine.stats["running"]:
                    time.sleep(0.01)
                left.set()

        scope = {"path": CHAT, BODY: body, SENDER: "", ENTRY: Entry("POST", CHAT)}
        await Answer(models, ChatCompletion)(scope, left.wait, send)

    asyncio.run(answer())
    assert sent[0]["status"] == 200
    assert len(sent) < 7


def test_clients_that_reset_their_streams_leave_the_log_quiet(model):
    with serve(model) as server:
        for _ in range(10):
            with connection(server, ENDLESS | {"stream": True}) as client:
                client.recv(1)
                time.sleep(0.05)
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert server.wait_until(running=0, waiting=0)["anybit_held_bytes"] == 0


def test_a_cache_that_cannot_be_written_is_told_of_once_and_at_once(model, tmp_path):
    (tmp_path / "file").touch()
    cache = ("--cache-dir", tmp_path / "file/cache")
    long = {"messages": [{"role": "user", "content": "x" * 99 + "1"}]}
    with serve(model, cache=cache) as server:
        assert "note: cannot cache prompts" in server.notes.get(timeout=60)
        assert server.http.post(CHAT, json=long).status_code == 200
    with serve(model, cache=("--cache-dir", tmp_path / "later")) as server:
        (tmp_path / "later/prefixes-v1").rmdir()
        (tmp_path / "later/prefixes-v1").touch()
        for _ in range(2):
            assert server.http.post(CHAT, json=long).status_code == 200
        assert "note: cannot cache prompts" in server.notes.get(timeout=60)
    lines = (json.dumps(long) + "\n").encode() * 3
    result = anybit_command("batch", model, "-", tmp_path / "out", *cache, stdin=lines)
    assert (result.returncode, result.stderr.count(b"note: cannot cache prompts")) == (0, 1)
