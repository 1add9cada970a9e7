import json
import os
import signal
import subprocess
import time

import pytest

import anybit
from command import ANYBIT, anybit_command, assert_one_line_error
from scripted import write_scripted


def write_lines(file, lines, encoding="utf-8"):
    file.write_text("".join(json.dumps(line) + "\r\n" for line in lines), encoding, newline="")
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def texts(file):
    return [(line["custom_id"], line["text"]) for line in read_lines(file)]


def wait_for_lines(out, count, process):
    while not out.exists() or out.read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.01)


@pytest.fixture
def job(tiny, tmp_path):
    """A command that lacks only its output, and the answers that it must give."""
    lines = [{"id": i, "prompt": f"Line {i}", "seed": i, "max_tokens": 150} for i in range(600)]
    model = anybit.load(tiny)
    made = [
        model.generate(x["prompt"], seed=x["seed"], temperature=1, max_tokens=150) for x in lines
    ]
    command = [ANYBIT, "batch", "--no-cache", tiny, write_lines(tmp_path / "in.jsonl", lines)]
    return command, list(enumerate(generation.finish() for generation in made))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_line(tmp_path, encoding):
    model = write_scripted(tmp_path / "m", {"1": ["red", " green"]})
    body = {"messages": [{"role": "user", "content": "1"}], "max_tokens": 1}
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"prompt": "1", "stop": "ee"},
        {"custom_id": "c", "url": "/v1/images", "body": {}},
        {"prompt": "1", "temperature": -1},
        ["no object"],
        {"prompt": 5},
        {"url": "/v1/responses", "body": {"input": "1"}},
    ]
    out = tmp_path / "out.jsonl"
    result = anybit_command("batch", model, write_lines(tmp_path / "in", lines, encoding), out)
    assert (result.returncode, result.stderr.decode()) == (
        0,
        f"7 lines in {out}, 4 with an error\n",
    )
    chat, plain, *bad, last = read_lines(out)
    assert chat["custom_id"] == "a"
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == "red"
    assert (plain["text"], plain["error"]) == ("red gr", None)
    for line, cause in zip(bad, ["must POST", "temperature", "JSON object", "prompt"], strict=True):
        assert cause in line["error"]["message"]
    assert (last["line"], last["response"]["body"]["status"]) == (7, "completed")


def test_bytes_that_are_no_text_spoil_their_own_line(tiny, tmp_path):
    data = b'{"prompt": "caf\xe9"}\n\n{"prompt\n{"prompt": "Hi"}'
    assert anybit_command("batch", tiny, "-", tmp_path / "out", stdin=data).returncode == 0
    first, second, third = read_lines(tmp_path / "out")
    assert "not UTF-8" in first["error"]["message"]
    assert "line 3: not valid JSON" in second["error"]["message"]
    assert third["error"] is None


def test_it_answers_while_a_pipe_stays_open(tiny, tmp_path):
    with subprocess.Popen(
        [ANYBIT, "batch", tiny, "-", tmp_path / "o"], stdin=subprocess.PIPE
    ) as job:
        job.stdin.write(b'{"prompt": "Hi"}\n')
        job.stdin.flush()
        wait_for_lines(tmp_path / "o", 1, job)
    assert job.returncode == 0


def test_it_resumes_after_a_kill_with_nothing_lost_or_doubled(job, tmp_path):
    (command, expected), out = job, tmp_path / "out.jsonl"
    with subprocess.Popen([*command, out]) as process:
        wait_for_lines(out, 40, process)
        process.send_signal(signal.SIGSTOP)
        assert_one_line_error(anybit_command(*command[1:], out), "another job is writing")
        process.kill()
    os.truncate(out, out.stat().st_size - 100)  # As if in the middle of a line.
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 590
    for _ in range(2):
        subprocess.run([*command, out], check=True)
        assert out.read_bytes().startswith(kept)
        assert texts(out) == expected


def test_it_leaves_another_file_alone(tiny, tmp_path):
    first, out = write_lines(tmp_path / "a", [{"prompt": "Hi"}]), tmp_path / "out"
    anybit_command("batch", tiny, first, out)
    notes = tmp_path / "notes"
    notes.write_text("no line end")
    other = write_lines(tmp_path / "b", [{"prompt": "Ho"}])
    for source, target in ((other, out), (first, first), (first, notes)):
        before = target.read_bytes()
        assert_one_line_error(anybit_command("batch", tiny, source, target), "is no answer")
        assert target.read_bytes() == before
    assert_one_line_error(anybit_command("batch", tiny, tmp_path / "none", out), "cannot read")


def test_on_a_ray_cluster_that_loses_a_worker(job, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # All on the loopback address.
    import ray

    (command, expected), out = job, tmp_path / "out.jsonl"
    options = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
    with ray.init("local", _node_ip_address="127.0.0.1", **options) as cluster:
        address = cluster.address_info["address"]
        assert address.startswith("127.0.0.1:")
        with subprocess.Popen([*command, out, "--ray", address, "--threads", "1"]) as process:
            wait_for_lines(out, 40, process)
            workers = list(ray._private.state.actors().values())
            assert len(workers) == 2
            alive = [worker["Pid"] for worker in workers if worker["State"] == "ALIVE"]
            os.kill(alive[0], signal.SIGKILL)
            assert out.read_bytes().count(b"\n") < 500
            assert process.wait(200) == 0
    assert texts(out) == expected
