import codecs
import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios

import pytest

import anybit
from checkpoints import SMOLLM, edit_json
from command import ANYBIT, anybit_command, anybit_json, assert_one_line_error

QUESTION = "What is the capital of France?"


def test_answers_and_ends_with_speed_and_memory(smollm):
    result = anybit_command("run", SMOLLM, QUESTION, HF_HUB_OFFLINE="1")
    assert result.returncode == 0
    assert b"Paris" in result.stdout
    assert b"<|im_" not in result.stdout
    assert re.fullmatch(rb"prompt: .*/s .* output: .*/s .* peak memory: \d+ MB .*\n", result.stderr)


def test_stops_where_the_model_ends_its_turn(smollm):
    report = anybit_json("run", smollm, QUESTION, "--quant", "none")
    assert (report["text"], report["stop_reason"]) == (
        "The capital of France is Paris.",
        "end_token",
    )


def test_json_report_and_peak_memory(smollm):
    report = anybit_json("run", smollm, QUESTION)
    assert report["text"] == anybit.load(smollm).tokenizer.decode(report["tokens"])
    assert report["prompt_tokens"] > 20
    assert report["reused_prefix_len"] == 0
    assert min(report["prefill_tokens_per_s"], report["decode_tokens_per_s"]) > 0
    assert 90e6 < report["peak_tensor_memory"] < report["peak_memory"] < 350e6


def test_needs_no_pytorch(tiny):
    result = anybit_command("run", tiny, "Hi", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in result.stderr.decode().splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"torch", "transformers"}


def test_a_seed_repeats_the_sample(tiny):
    def sample(seed):
        options = ["--temperature", 3, "--top-k", 50, "--top-p", 0.99, "--seed", seed]
        return anybit_json("run", tiny, "Hi", *options)["tokens"]

    assert sample(1) == sample(1) != sample(2)


def test_template_system_and_raw(tiny):
    template = "{% for m in messages %}\n{{ m.role }}:{{ m.content }}{% endfor %}{{ bos_token }}"
    edit_json(tiny / "tokenizer_config.json", chat_template=template, bos_token={"content": "!"})
    templated = anybit_json("run", tiny, "Hi", "--system", "Be")
    assert templated["tokens"] == anybit_json("run", tiny, "system:Beuser:Hi!", "--raw")["tokens"]
    assert templated["prompt_tokens"] == len("system:Beuser:Hi!")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_stops_at_any_end_token(tiny, file):
    tokens = anybit_json("run", tiny, "Hi")["tokens"]
    edit_json(tiny / file, eos_token_id=[999, tokens[5]])
    assert anybit_json("run", tiny, "Hi")["tokens"] == tokens[: tokens.index(tokens[5])]


def test_other_spellings_give_the_same_result(tiny, tmp_path):
    text = "Grüße\naus der Ferne\n"
    windows = text.replace("\n", "\r\n")
    expected = anybit_json("run", tiny, text[:-1])["tokens"]
    perplexity = anybit_json("perplexity", tiny, "-", stdin=text.encode())
    for file in tiny.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    for data in (windows.encode("utf-8-sig"), windows.encode("utf-16")):
        assert anybit_json("run", tiny, "-", "--quant", "INT8", stdin=data)["tokens"] == expected
        (tmp_path / "text").write_bytes(data)
        assert anybit_json("perplexity", tiny, tmp_path / "text") == perplexity


def test_info_follows_the_environment():
    assert anybit_json("info")["default_backend"] == "cpu"
    assert anybit_json("info", ANYBIT_TENSOR_BACKEND="Reference")["default_backend"] == "reference"
    for target in anybit.cpu_targets():
        result = anybit_command("info", ANYBIT_CPU_TARGET=target.lower(), ANYBIT_NUM_THREADS="3")
        assert f"cpu ({target}, 3 threads)" in result.stdout.decode()


def start_long_run(smollm, **options):
    command = [ANYBIT, "run", smollm, "1, 2, 3, 4,", "--raw", "--max-tokens", "8000"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, **options)


def test_streams_and_leaves_cleanly_on_ctrl_c(smollm):
    def allow_interrupts():  # A background job inherits SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_long_run(smollm, stderr=subprocess.PIPE, preexec_fn=allow_interrupts) as process:
        assert process.stdout.read(3)
        process.send_signal(signal.SIGINT)
        rest, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, b"anybit: interrupted\n")
    assert rest.endswith(b"\n")


def test_a_terminal_shows_progress_and_a_closed_pipe_is_quiet(smollm):
    terminal, other_end = pty.openpty()
    fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with start_long_run(smollm, stderr=other_end) as process:
        os.close(other_end)
        assert process.stdout.read(3)
        process.stdout.close()
        assert process.wait(timeout=60) == 141
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as screen:
        while data := screen.read(4096):
            shown += data
    assert re.search(rb"loading +\d+%", shown)
    assert b"Error" not in shown


@pytest.mark.parametrize("quant", ["fp4", "int8"])
def test_other_formats_answer_too(smollm, quant):
    report = anybit_json("run", smollm, QUESTION, "--quant", quant, "--max-tokens", 12)
    assert report["quant"] == quant
    assert "Paris" in report["text"]


@pytest.mark.parametrize("lacking", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_hub_cache_that_lacks_the_template_says_so(tiny, tmp_path, lacking):
    if lacking != "tokenizer_config.json":
        (tiny / "tokenizer_config.json").write_text("{}")
    repo = tmp_path / "hub/models--me--tiny"
    (repo / "snapshots/abc").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("abc")
    for file in tiny.iterdir():
        (repo / "snapshots/abc" / file.name).symlink_to(file)
    result = anybit_command(
        "run", "me/tiny", "Hi", HF_HUB_CACHE=str(repo.parent), HF_HUB_OFFLINE="1"
    )
    assert_one_line_error(result, f"no {lacking}", str(repo / "snapshots/abc"))


def test_quantize_and_the_list_of_ops_come_as_json(tiny, tmp_path):
    report = anybit_json("quantize", tiny, tmp_path / "out", "--threads", 1)
    size = (tmp_path / "out/model.safetensors").stat().st_size
    assert report == {"folder": str(tmp_path / "out"), "quant": "nf4", "bytes": size}
    assert "softmax(x; dim)" in anybit_json("check", "--list")["ops"]


def test_explain_shows_what_was_fused(tiny):
    command = ("run", tiny, "Hi", "--max-tokens", 1, "--explain")
    fused = [place for place in anybit_json(*command)["placements"] if place["stands_for"]]
    assert {place["op"] for place in fused} == {"fused_linear", "paged_attention"}
    assert sum(place["nodes"] for place in fused) == 6  # Five in the layer, and the head.
    assert b"fused_linear (for rms_norm, 3 x quantized_matmul)" in anybit_command(*command).stderr
