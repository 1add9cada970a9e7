"""Four real models with room for two, under a crowd, for a long time."""

import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import anybit
from checkpoints import PROSE, SMOLLM
from serving import connection, serve

pytestmark = [pytest.mark.slow, pytest.mark.only_on("linux")]

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
#: The two largest count as 927 MB, the three smallest as 955, and the server as 100.
BUDGET = 1030 * 10**6
SECONDS = float(os.environ.get("SOAK_MINUTES", "20")) * 60


def requests_for(model):
    words = PROSE.read_text().split()
    for i in range(8):
        sampling = {"seed": i, "temperature": i % 2, "max_tokens": 8 + 3 * i, "logprobs": 2}
        yield {"model": model, "prompt": " ".join(words[: 5 + 25 * i])} | sampling


def answer(server, body):
    response = server.http.post("/v1/completions", json=body, timeout=300)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def own_memory(process):
    """Without the pages of mapped files, which the system takes back when it needs them."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])


def test_every_answer_is_that_of_a_server_with_its_model_alone(tmp_path):
    wanted, models = [], [SMOLLM, LARGER, str(tmp_path / "small"), str(tmp_path / "larger")]
    for model, out in zip(models[:2], models[2:], strict=True):
        anybit.quantize(model, out)
    for model in models:
        with serve(model) as server:
            wanted += [(body, answer(server, body)) for body in requests_for(model)]

    options = ("--total-memory", f"{BUDGET // 10**6}MB", "--memory", "50MB")
    with serve(models, *options, cache=("--cache-dir", tmp_path)) as server:
        end, empty = time.monotonic() + SECONDS, own_memory(server.process)

        def client(seed):
            choose, count = random.Random(seed), 0
            while time.monotonic() < end:
                body, choices = choose.choice(wanted)
                if choose.random() < 0.1:
                    with connection(server, body | {"stream": True}, "/v1/completions"):
                        time.sleep(choose.random())
                extra = choose.choice([{}] * 8 + [{"keep_alive": 0}, {"keep_alive": "1s"}])
                assert answer(server, body | extra) == choices
                count += 1
            return count

        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(client, seed) for seed in range(6)]
            peak = most = 0
            while not all(one.done() for one in clients):
                peak, most = max(peak, own_memory(server.process)), max(most, len(server.loaded()))
                time.sleep(0.05)
        count = sum(one.result() for one in clients)
        print(f"{count} answers; {empty / 1e6:.0f} MB when empty, and at most {peak / 1e6:.0f} MB")
        assert (most, peak <= BUDGET) == (2, True)
        assert "anybit_requests_total:500" not in server.metrics()
