"""Files, pipes, terminals and signals around the command."""

import contextlib
import fcntl
import json
import os
import pty
import resource
import signal
import subprocess
import termios

import pytest

from command import ANYBIT, anybit_command, anybit_json, assert_one_line_error

ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"


def in_shell(script, *arguments):
    command = ["sh", "-c", script, "sh", ANYBIT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=120, stdin=subprocess.DEVNULL)


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [ANYBIT, *arguments], stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
            while data := screen.read(4096):
                shown += data
    return shown


def test_a_file_goes_before_the_prompt(tiny, tmp_path):
    (tiny / "chat_template.jinja").write_text(ECHO)
    (tmp_path / "doc").write_bytes("Grüße\r\nAda\r\n".encode("utf-16"))
    options = ("--max-tokens", 9, "--no-cache", "--temperature", 0)

    def answer(command, *arguments, stdin=b""):
        report = anybit_json(command, tiny, *options, *arguments, stdin=stdin)
        return report["prompt_tokens"], report["tokens"]

    wanted = answer("run", "Grüße\nAda\n\nWho?")
    assert answer("run", "--file", tmp_path / "doc", "Who?") == wanted
    assert answer("run", "Who?", "--file", "-", stdin="Grüße\nAda\n".encode()) == wanted
    assert answer("run", "--file", tmp_path / "doc", "--file", "-", stdin=b"Who?") == wanted
    assert answer("chat", "--file", tmp_path / "doc", stdin=b"Who?\n") == wanted
    assert_one_line_error(anybit_command("run", tiny, "-", "--file", "-", stdin=b"a"), "only once")
    assert_one_line_error(
        anybit_command("run", tiny, "Hi", "--file", tmp_path / "no"), "cannot read"
    )


def test_chat_turns_to_the_terminal_after_reading_a_pipe(tiny):
    (tiny / "chat_template.jinja").write_text(ECHO)
    ours, theirs = pty.openpty()
    os.write(ours, b"Who?\n\x04")
    result = subprocess.run(
        [ANYBIT, "chat", tiny, "--file", "-", "--json"],
        input=b"Ada",
        capture_output=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(theirs, termios.TIOCSCTTY),
        timeout=60,
    )
    os.close(ours)
    os.close(theirs)
    assert json.loads(result.stdout)["prompt_tokens"] == len("Ada\n\nWho?")


def test_input_that_is_not_read_is_noted_and_left(tiny):
    result = in_shell('echo document | { "$@" >/dev/null; cat; }', "run", tiny, "Hi")
    assert result.stdout == b"document\n"
    assert b"--file" in result.stderr
    silent, kept_open = os.pipe()
    result = subprocess.run(
        [ANYBIT, "run", tiny, "Hi"], stdin=silent, capture_output=True, timeout=60
    )
    os.close(silent)
    os.close(kept_open)
    assert (result.returncode, b"--file" in result.stderr) == (0, False)


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-be", "utf-16-le", "utf-16-be", "latin-1"])
def test_an_encoding_is_never_misread(tiny, encoding):
    (tiny / "chat_template.jinja").write_text(ECHO)
    data = ("Hi there\n" if encoding != "latin-1" else "Grüße\n").encode(encoding)
    for command in (["run", tiny, "-"], ["perplexity", tiny, "-"], ["chat", tiny]):
        assert_one_line_error(anybit_command(*command, stdin=data), "not UTF-8", "encoding")


def test_escapes_reach_pipes_and_json_but_no_terminal(tiny):
    escape = "\x1b]0;title\x07\x9b"
    content = json.loads((tiny / "tokenizer.json").read_text())
    content["decoder"] = {"type": "Replace", "pattern": {"Regex": ".+"}, "content": escape}
    (tiny / "tokenizer.json").write_text(json.dumps(content))
    answer = ("run", tiny, "Hi", "--max-tokens", "1")
    assert (
        anybit_command(*answer).stdout.decode()
        == anybit_json(*answer)["text"] + "\n"
        == escape + "\n"
    )
    shown = [on_terminal(*answer), on_terminal("run", escape, "Hi"), on_terminal("info", escape)]
    named = tiny.rename(tiny.with_name(escape))
    anybit_command("run", named, "Hi" * 50, "--quant", "nf4")
    shown.append(on_terminal("cache", "list"))
    (named / "chat_template.jinja").write_text(f"{{{{ raise_exception('{escape}') }}}}")
    shown.append(on_terminal("run", named, "Hi"))
    for text in shown:
        assert b"]0;title" in text
        assert not set(text.decode()) & {"\x1b", "\x07", "\x9b"}


def test_closed_streams(tiny):
    answer = anybit_command("run", tiny, "Hi").stdout
    for redirection in (
        "2>&-",
        "2>/dev/full" if os.access("/dev/full", os.W_OK) else "",
        "<&- 2>&-",
    ):
        result = in_shell(f'"$@" {redirection}', "run", tiny, "Hi")
        assert (result.returncode, result.stdout) == (0, answer)
    for command in (["run", tiny, "Hi"], ["info"], ["--help"]):
        assert_one_line_error(in_shell('"$@" >&-', *command), "standard output is closed")
    result = in_shell('"$@" 2>&-', "run", tiny / "no", "Hi")
    assert (result.returncode, result.stdout) == (1, b"")


def test_ctrl_c_while_the_package_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'anybit.llm.model'"
        " and os.kill(os.getpid(), signal.SIGINT))"
    )
    result = anybit_command("info", PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


@pytest.mark.only_on("linux")
def test_huge_inputs_are_refused_before_they_are_tokenized(tiny, tmp_path):
    def capped(*arguments):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))

        return subprocess.run([ANYBIT, *arguments], capture_output=True, preexec_fn=cap)

    for megabytes, cause in ((100, "16,777,216 characters"), (10, "context length is 200")):
        (tmp_path / "prompt").write_text("some words " * (megabytes * 10**6 // 11))
        assert_one_line_error(capped("run", tiny, "--file", tmp_path / "prompt"), cause)
    (tiny / "chat_template.jinja").write_text(ECHO)
    assert_one_line_error(capped("run", tiny, "--file", tmp_path / "prompt"), cause)
    for name, cause in (("tokenizer.json", "67,108,864"), ("config.json", "limit of 33554432")):
        os.truncate(tiny / name, 3 * 10**9)
        assert_one_line_error(capped("run", tiny, "Hi"), name, cause)
