"""Ollama's own program, and LangChain's classes for it, against one port."""

import json
import re
import subprocess
import sys

import numpy as np

import anybit
from checkpoints import MINILM, RERANKER, ROOT, SMOLLM
from mock_hub import MockHub
from serving import serve
from shelves import saying

OLLAMA = ROOT / "build/ollama/bin/ollama"


def alone(*command, home, **environment):
    result = subprocess.run(
        list(map(str, command)),
        env={"HOME": str(home), "OLLAMA_NO_CLOUD": "1"} | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    return result.returncode, result.stdout if result.returncode == 0 else result.stderr


def test_the_program(tmp_path):
    with MockHub(tmp_path / "hub") as hub:
        hub.publish("me/small", saying(tmp_path / "m", "<think>", "hm", "</think>", "Hello."))
        with serve([], "--allow-pull", "--allow-delete", **hub.environment) as server:

            def ollama(*words, status=0):
                ended, said = alone(OLLAMA, *words, home=tmp_path, OLLAMA_HOST=server.url)
                assert ended == status, said
                return said

            assert ollama("run", "me/small", "1").split()[-1] == "Hello."  # It pulls first.
            assert re.search(r"me/small +\w{12} +\d+ KB", ollama("list"))
            assert re.search(r"me/small .* 100% CPU +\d+ +\d minutes from now", ollama("ps"))
            assert re.search(r"architecture +llama", ollama("show", "me/small"))
            ollama("stop", "me/small")
            assert "me/small" not in ollama("ps")
            assert "couldn't find model" in ollama("stop", "me/other", status=1)
            assert "no model of that name" in ollama("pull", "me/other", status=1)
            ollama("run", "me/small", "1", "--keepalive", "1h")
            ollama("rm", "me/small")
            assert "me/small" not in ollama("list")
        hub.shutdown()


def test_the_program_embeds(tmp_path):
    with serve(MINILM) as server:
        _, said = alone(OLLAMA, "run", MINILM, "a fish", home=tmp_path, OLLAMA_HOST=server.url)
    assert np.float32(json.loads(said)).tolist() == anybit.load(MINILM).embed("a fish").tolist()


def test_the_example_answers_from_the_right_file(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "prose.txt").write_text((ROOT / "examples/prose.txt").read_text())
    (folder / "boat.md").write_text("The key to the boat house hangs behind the green clock.")
    with serve([SMOLLM, MINILM, RERANKER]) as server:
        words = [folder, "Where is the key to the boat house?", "--url", server.url]
        example = [sys.executable, ROOT / "examples/documents.py", *words, "--model", SMOLLM]
        _, said = alone(*example, home=tmp_path)
        assert server.loaded() == sorted([SMOLLM, MINILM, RERANKER]), said
    assert "green clock" in said
    assert f"From: {folder / 'boat.md'}" in said
