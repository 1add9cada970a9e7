import json
import os
import subprocess
import sys

import numpy as np
import pytest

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
    assert first["losses"] != second["losses"]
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


@pytest.mark.slow
def test_the_loss_falls_and_follows_stock_bitsandbytes(tmp_path):
    ours = np.array(finetune(tmp_path / "ours")[0]["losses"])
    stock = np.array(finetune(tmp_path / "stock", ANYBIT_DISABLE="1")[0]["losses"])
    print(ours[:5].mean(), "to", ours[-5:].mean(), "off by", np.abs(ours / stock - 1).max())
    assert len(ours) == 30
    assert ours[-5:].mean() < 0.9 * ours[:5].mean()
    np.testing.assert_allclose(ours, stock, rtol=0.02)
