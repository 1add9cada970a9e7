import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

from checkpoints import ROOT, SMOLLM
from command import anybit_json


def finetune(out, *arguments, launcher=(), **environment):
    command = [sys.executable, *launcher, ROOT / "examples/finetune.py", out, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=1200)
    return [json.loads(log.read_text()) for log in sorted(out.glob("log-*.json"))]


def test_two_ranks_end_with_equal_weights(tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    first, second = finetune(
        tmp_path, "--steps", 2, "--length", 16, launcher=torchrun, GLOO_SOCKET_IFNAME=loopback
    )
    assert len(first["losses"]) == 2
    assert first["weights_sha256"] == second["weights_sha256"]
    assert (tmp_path / "adapter_model.safetensors").exists()


PEFT_GREEDY = """
import json, sys, torch
from oracle import load_oracle
from peft import PeftModel
from transformers import AutoTokenizer
model, adapter, prompt = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(model)(prompt, return_tensors="pt").input_ids
tuned = PeftModel.from_pretrained(load_oracle(model, "nf4"), adapter)
tokens = tuned.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1]:]
print(json.dumps(tokens.tolist()))
"""


def test_the_saved_adapter_gives_the_tokens_of_peft(tmp_path):
    finetune(tmp_path, "--steps", 4, "--length", 32, "--lr", 2e-3)
    prompt = "Early in the morning, the"
    stock = subprocess.run(
        [sys.executable, "-c", PEFT_GREEDY, SMOLLM, tmp_path, prompt],
        env=os.environ | {"ANYBIT_DISABLE": "1"},
        cwd=ROOT / "tests/python",
        stdout=subprocess.PIPE,
        check=True,
    )
    arguments = ("run", SMOLLM, prompt, "--raw", "--precision", "exact", "--max-tokens", 24)
    tuned = anybit_json(*arguments, "--adapter", tmp_path)["tokens"]
    assert tuned == json.loads(stock.stdout)
    assert tuned != anybit_json(*arguments)["tokens"]


@pytest.mark.parametrize("forgets", [False, True])
def test_only_the_answers_are_learned(tmp_path, forgets):
    recipe = runpy.run_path(ROOT / "examples/finetune.py")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    if forgets:
        answer = "message['content'] if loop.last or message['role'] != 'assistant' else '-'"
        tokenizer.chat_template = tokenizer.chat_template.replace(
            "message['content']", f"({answer})"
        )
    roles = ["user", "assistant"] * 2
    messages = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)]
    file = tmp_path / "chats.jsonl"
    file.write_text(f"\ufeff{json.dumps({'messages': messages})}\r\n\r\n")
    learned = [
        tokenizer.decode([label for label in example["labels"] if label != -100])
        for example in recipe["chat_examples"](file, tokenizer, 100)
    ]
    answers = ["text 1<|im_end|>", "text 3<|im_end|>"]
    assert learned == (answers if forgets else ["".join(answers)])
    with pytest.raises(SystemExit, match=r"line 1, has \d+ tokens"):
        list(recipe["chat_examples"](file, tokenizer, 10))
    file.write_text(json.dumps({"messages": messages[:1]}))
    with pytest.raises(SystemExit, match=r"line 1.*no message is the assistant's"):
        list(recipe["chat_examples"](file, tokenizer, 100))
    for role, expected in (("Assistant", "text 1<|im_end|>"), ("gpt", "the role 'gpt' is none of")):
        file.write_text(json.dumps({"messages": [messages[0], messages[1] | {"role": role}]}))
        try:
            [example] = recipe["chat_examples"](file, tokenizer, 100)
            found = tokenizer.decode([label for label in example["labels"] if label != -100])
        except SystemExit as error:
            found = str(error)
        assert expected in found
    tools = [{"type": "function", "function": {"name": "weather"}}]
    file.write_text(json.dumps({"messages": messages[:2], "tools": tools}))
    tokenizer.chat_template = "{{ tools[0].function.name }}" + tokenizer.chat_template
    [example] = recipe["chat_examples"](file, tokenizer, 100)
    assert tokenizer.decode(example["input_ids"]).startswith("weather")
    file.write_text(file.read_text(), encoding="utf-16")
    with pytest.raises(SystemExit, match="not UTF-8"):
        list(recipe["chat_examples"](file, tokenizer, 100))


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    options = "--chats", ROOT / "examples/chats.jsonl", "--batch", 2, "--accumulate", 2
    unbroken = finetune(tmp_path / "unbroken", *options, "--steps", 5)
    finetune(tmp_path / "broken", *options, "--steps", 2)
    assert finetune(tmp_path / "broken", *options, "--steps", 5, "--resume") == unbroken


@pytest.mark.slow
def test_the_loss_falls_and_follows_stock_bitsandbytes(tmp_path):
    def losses(name, *options, **environment):
        return np.array(
            finetune(tmp_path / name, "--steps", 50, *options, **environment)[0]["losses"]
        )

    stock = losses("stock", "--no-accelerate", ANYBIT_DISABLE="1")
    for precision in ("exact", "fast"):
        ours = losses(precision, "--precision", precision)
        print(ours[:5].mean(), "to", ours[-5:].mean(), "off by", np.abs(ours / stock - 1).max())
        assert len(ours) == 50
        assert ours[-5:].mean() < 0.9 * ours[:5].mean()
        np.testing.assert_allclose(ours, stock, rtol=0.01)
