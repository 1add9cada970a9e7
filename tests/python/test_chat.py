import codecs
import json
import os
import pty
import subprocess

from command import ANYBIT, anybit_command, anybit_json, assert_one_line_error

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"


def turns(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_remembers_and_computes_only_what_is_new(smollm):
    lines = b"My name is Ada.\n\nWhat is my name?\n/reset\nMy name is Ada.\n/quit\nNot read"
    options = ("--json", "--no-cache", "--quant", "none", "--max-tokens", 40)
    first, second, again = turns(anybit_command("chat", smollm, *options, stdin=lines))
    assert "Ada" in second["text"]
    assert second["reused_prefix_len"] >= first["prompt_tokens"] + len(first["tokens"]) - 1
    assert second["prompt_tokens"] - second["reused_prefix_len"] < 20
    assert again["tokens"] == first["tokens"]
    assert first["tokens"] == anybit_json("run", smollm, "My name is Ada.", *options)["tokens"]


def test_says_when_the_context_is_full_and_goes_on(tiny):
    (tiny / "chat_template.jinja").write_text(TEMPLATE)
    lines = b"Hi\n" + b"x" * 190 + b"\n/reset\n" + b"y" * 180
    result = anybit_command("chat", tiny, "--json", "--max-tokens", 10, stdin=lines)
    assert [turn["stop_reason"] for turn in turns(result)] == ["max_tokens", "context_full"]
    refused, cut_off = result.stderr.decode().splitlines()
    assert "the context is full" in refused
    assert "was not sent" in refused
    assert "the answer is cut off" in cut_off
    assert result.returncode == 1


def test_input_in_another_spelling(tiny):
    (tiny / "chat_template.jinja").write_text(TEMPLATE)

    def chat(data):
        return anybit_command("chat", tiny, "--max-tokens", 5, stdin=data)

    clean = chat("Hé\nHo\n".encode())
    assert clean.returncode == 0
    for data in (codecs.BOM_UTF8 + "Hé\r\nHo".encode(), "Hé\r\nHo\r\n".encode("utf-16")):
        assert chat(data).stdout == clean.stdout
    assert_one_line_error(chat(b"\xff\n"), "not UTF-8")


def test_on_a_terminal(tiny):
    (tiny / "chat_template.jinja").write_text(TEMPLATE)
    ours, theirs = pty.openpty()
    os.write(ours, b"Hi\n\x04")
    command = [ANYBIT, "chat", tiny, "--json", "--max-tokens", "3"]
    result = subprocess.run(command, stdin=theirs, capture_output=True, timeout=60, check=True)
    os.close(ours)
    os.close(theirs)
    assert b"/reset" in result.stderr
    assert [len(turn["tokens"]) for turn in turns(result)] == [3]


def test_needs_a_chat_template(tiny):
    assert_one_line_error(anybit_command("chat", tiny, stdin=b"Hi"), "no chat template")
