import codecs
import json
import os
import pty
import select
import subprocess

import anybit
from checkpoints import edit_json
from command import ANYBIT, anybit_command, anybit_json, assert_one_line_error
from scripted import write_scripted
from shelves import write_pdf

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"

GREEDY = ("--temperature", "0")


def turns(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_remembers_and_computes_only_what_is_new(smollm):
    lines = b"My name is Ada.\n\nWhat is my name?\n/reset\nMy name is Ada.\n/quit\nNot read"
    options = ("--json", "--no-cache", "--quant", "none", "--max-tokens", 40)
    first, second, again = turns(anybit_command("chat", smollm, *GREEDY, *options, stdin=lines))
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
        return anybit_command("chat", tiny, *GREEDY, "--max-tokens", 5, stdin=data)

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


def test_files_and_saved_conversations(tiny, tmp_path):
    (tiny / "chat_template.jinja").write_text(TEMPLATE)
    letter, saved = tmp_path / "a letter.txt", tmp_path / "chat.json"
    letter.write_text("Dear Ada")

    def chat(lines, *options):
        return anybit_command(
            "chat", tiny, *GREEDY, "--json", "--max-tokens", 4, *options, stdin=lines.encode()
        )

    first = chat(f"/help\n/file {letter}\nWho?\n/save {saved}\nAnd?", "--system", "Be brief")
    assert b"/load PATH" in first.stderr
    messages = json.loads(saved.read_text())["messages"]
    assert [message["content"] for message in messages[:2]] == ["Be brief", "Dear Ada\n\nWho?"]
    assert turns(chat(f"/load {saved}\nAnd?"))[0]["tokens"] == turns(first)[1]["tokens"]
    failed = chat(f"/save {letter}\n/load {letter}\n/file\n/save {'x' * 300}\nHi")
    assert (failed.returncode, len(turns(failed)), letter.read_text()) == (1, 1, "Dear Ada")
    assert len(failed.stderr.splitlines()) == 4


class Terminal:
    """`anybit chat` with a person at the keys."""

    def __init__(self, *args):
        self._pid, self._keys = pty.fork()
        if self._pid == 0:
            os.execve(
                ANYBIT, [ANYBIT, "chat", *GREEDY, *map(str, args)], os.environ | {"TERM": "xterm"}
            )
        self._shown = b""

    def wait_for(self, text):
        while text.encode() not in self._shown:
            assert select.select([self._keys], [], [], 60)[0], self._shown
            self._shown += os.read(self._keys, 65536)
        self._shown = self._shown.partition(text.encode())[2]

    def press(self, keys):
        os.write(self._keys, keys.encode())

    def type(self, keys):
        self.wait_for("\x1b[?2004h")  # The editor asks the terminal to mark what is pasted.
        self.press(keys)

    def saved(self, file):
        self.type(f"/save {file}\r")
        self.type("\x04")
        assert os.waitpid(self._pid, 0)[1] == 0
        os.close(self._keys)
        return [message["content"] for message in json.loads(file.read_text())["messages"]]


def test_a_pasted_document_is_one_message_and_ctrl_c_loses_nothing(tmp_path):
    model = write_scripted(tmp_path / "m", {"1": ["yes"], "2": ["on ", "and ", "on "]})
    terminal = Terminal(model, "--max-tokens", 99_000)
    document = "\n\n".join(f"Paragraph {i}" for i in range(28)) + " 1"
    terminal.type(f"\x1b[200~{document}\x1b[201~\r")
    terminal.type("typed 1\x03")
    terminal.type("")
    terminal.wait_for(">")
    terminal.press("\x1b[A\r")
    terminal.type("2\r")
    terminal.wait_for("on and on")
    terminal.press("\x03")
    *whole, cut_off = terminal.saved(tmp_path / "chat.json")
    assert whole == [document, "yes", "typed 1", "yes", "2"]
    assert cut_off.startswith("on and on")


def test_a_full_context_offers_to_drop_the_oldest_turns(tiny, tmp_path):
    (tiny / "chat_template.jinja").write_text(TEMPLATE)
    terminal = Terminal(tiny, "--max-tokens", 1, "--system", "S")
    for letter in "abc":
        terminal.type(letter * 60 + "\r")
    terminal.type("y\r")
    kept = terminal.saved(tmp_path / "chat.json")
    assert (kept[0], kept[1::2]) == ("S", ["b" * 60, "c" * 60])


def test_it_samples_as_the_model_says_and_has_no_limit(tiny):
    edit_json(tiny / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    edit_json(tiny / "config.json", max_position_embeddings=300)
    edit_json(tiny / "generation_config.json", temperature=0.7, top_k=5)
    (turn,) = turns(anybit_command("chat", tiny, "--json", "--seed", 3, stdin=b"Hi\n"))
    wanted = anybit.load(tiny).generate("Hi", seed=3, temperature=0.7, top_k=5, max_tokens=None)
    assert (turn["text"], turn["stop_reason"]) == (wanted.finish(), "context_full")


def test_an_unknown_command_is_not_sent(tiny):
    edit_json(tiny / "tokenizer_config.json", chat_template="{{ messages[-1].content }}")
    lines = b"/clear\n/set x\n/reset all\n//bye\n/reset\n/usr/bin is it\n/reset\n// so\n"
    result = anybit_command("chat", tiny, "--json", "--max-tokens", 1, stdin=lines)
    assert [turn["prompt_tokens"] for turn in turns(result)] == [4, 14, 5]
    assert (result.returncode, result.stderr.count(b"there is no command")) == (1, 2)


def test_a_pdf_file_gives_its_text(tiny, tmp_path):
    def tokens(*words, **options):
        return anybit_json("run", tiny, *words, "--max-tokens", 4, **options)["tokens"]

    file = write_pdf(tmp_path / "no suffix", "Café", "Two")
    wanted = tokens("Café\n\nTwo\n\nSo?")
    assert tokens("So?", "--file", file) == wanted
    assert tokens("So?", "--file", "-", stdin=file.read_bytes()) == wanted
    assert_one_line_error(anybit_command("run", tiny, "--file", write_pdf(file, "")), "a scan")
    file.write_bytes(file.read_bytes()[:99])
    assert_one_line_error(anybit_command("run", tiny, "--file", file), "cannot be read as PDF")
