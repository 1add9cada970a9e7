import json
import os
import shutil
import signal
import subprocess
import time

import pytest

import anybit
from clusters import kill_a_worker, local_cluster
from command import ANYBIT, anybit_command, assert_one_line_error
from scripted import write_scripted
from seeded import train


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


def test_on_a_ray_cluster_that_loses_a_worker(job, tmp_path):
    (command, expected), out = job, tmp_path / "out.jsonl"
    with (
        local_cluster() as address,
        subprocess.Popen([*command, out, "--ray", address, "--threads", "1"]) as process,
    ):
        wait_for_lines(out, 40, process)
        kill_a_worker()
        assert out.read_bytes().count(b"\n") < 500
        assert process.wait(200) == 0
    assert texts(out) == expected


def batch(model, source, out, *options):
    return anybit_command("batch", model, source, out, *options)


def test_it_resumes_only_with_the_same_weights_and_options(tiny, tmp_path):
    lines = [{"prompt": f"Line {i}", "max_tokens": 9} for i in range(4)]
    start, whole = write_lines(tmp_path / "a", lines[:2]), write_lines(tmp_path / "b", lines)
    first, second, reworded, warmer = (
        shutil.copytree(tiny, tmp_path / f"run{i}/final") for i in range(4)
    )
    with (second / "model.safetensors").open("r+b") as file:
        file.seek(5000)
        file.write(b"\1")
    (reworded / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (warmer / "generation_config.json").write_text('{"temperature": 2}')
    adapter = train(tiny, tmp_path / "adapter", target_modules=["q_proj"])
    out = tmp_path / "out"
    assert batch(first, start, out, "--quant", "nf4").returncode == 0
    before = out.read_bytes()
    for model, source, *options in [
        (second, start),
        (second, whole, "--resume-unchecked"),
        (reworded, whole),
        (warmer, whole),
        (first, whole, "--adapter", adapter),
        (first, whole, "--quant", "int8"),
        (first, whole, "--kv-bits", 8),
    ]:
        result = batch(model, source, out, "--quant", "nf4", *options)
        assert_one_line_error(result, "other weights, another adapter or other options")
        assert out.read_bytes() == before
    # The folder's name and the options that change only the speed do not count.
    assert (
        batch(tiny, whole, out, "--quant", "nf4", "--threads", 1, "--parallel", 2).returncode == 0
    )
    assert batch(first, whole, tmp_path / "unbroken", "--quant", "nf4").returncode == 0
    assert texts(out) == texts(tmp_path / "unbroken")


def test_a_line_that_lacked_memory_is_tried_again(tiny, tmp_path):
    sizes = [(5, 5), (150, 5), (5, 5), (5, 150), (500, 5), (5, 5)]
    lines = [{"prompt": "x" * prompt, "max_tokens": answer} for prompt, answer in sizes]
    source, out = write_lines(tmp_path / "in", lines), tmp_path / "out"
    for _ in range(2):
        result = batch(tiny, source, out, "--memory", "20kB")
        assert result.returncode == 1
        assert b"2 of them failed" in result.stderr
        codes = [line["error"] and line["error"]["code"] for line in read_lines(out)]
        assert codes == [
            None,
            "out_of_memory",
            None,
            "out_of_memory",
            "context_length_exceeded",
            None,
        ]
    out.chmod(0o600)
    before = read_lines(out)
    result = batch(tiny, source, out)
    assert (result.returncode, result.stderr.endswith(b"1 with an error\n")) == (0, True)
    batch(tiny, source, tmp_path / "unbroken")
    after, unbroken = read_lines(out), read_lines(tmp_path / "unbroken")
    assert [line.get("text") for line in after] == [line.get("text") for line in unbroken]
    assert [after[i] for i in (0, 2, 4, 5)] == [before[i] for i in (0, 2, 4, 5)]
    assert out.stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob(".*"))


def test_no_part_of_a_plain_line_is_dropped(tmp_path):
    model = write_scripted(tmp_path / "m", {"1": ["red", " green"]})
    messages = [{"role": "user", "content": "1"}]
    lines = [
        {"prompt": "1", "system": None, "raw": True, "max_tokens": None, "n_predict": 1},
        {"prompt": "1", "system": "Be brief."},
        {"prompt": "1", "system": "Be brief.", "raw": True},
        {"prompt": [16], "system": "Be brief."},
        {"prompt": "1", "messages": messages},
        {"messages": messages, "raw": True},
    ]
    batch(model, write_lines(tmp_path / "in", lines), tmp_path / "out")
    raw, chat, *refused = read_lines(tmp_path / "out")
    assert raw["text"] == "red"
    assert chat["response"]["body"]["usage"]["prompt_tokens"] == len("Be brief.1")
    for line, cause in zip(refused, ["system", "system", "prompt", "raw"], strict=True):
        assert cause in line["error"]["message"]


def test_a_line_that_was_refused_is_answered_once_it_is_corrected(tiny, tmp_path):
    good = {"prompt": "Hi", "max_tokens": 3}
    beside = {"url": "/v1/completions", "body": {"prompt": "Hi"}, "max_tokens": 3}
    lines = [good, beside, good | {"raw": "false"}, good | {"prompt": ["a", "b"]}, good]
    source, out = write_lines(tmp_path / "in", lines), tmp_path / "out"
    assert batch(tiny, source, out).returncode == 0
    causes = [line["error"]["message"] for line in read_lines(out)[1:4]]
    assert [cause.split()[0] for cause in causes] == ["beside", "raw", "a"]
    assert batch(tiny, write_lines(source, [good] * 5), out).returncode == 0
    assert batch(tiny, source, tmp_path / "fresh").returncode == 0
    assert texts(out) == texts(tmp_path / "fresh")
