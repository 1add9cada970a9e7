"""Fine-tunes a model with QLoRA and 8-bit AdamW on the CPU, and saves the adapter.

This is an ordinary transformers, PEFT and bitsandbytes program: installing anybit is what makes it
fast. Only --bf16 calls anybit by name.

    python examples/finetune.py OUT
    torchrun --standalone --nproc-per-node 2 examples/finetune.py OUT
"""

import argparse
import hashlib
import json
import os
from pathlib import Path

import bitsandbytes as bnb
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the folder for the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128, help="tokens per step and process")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    args = parser.parse_args()
    if args.steps < 1 or args.length < 2:
        parser.error("--steps must be at least 1, and --length at least 2")
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


def load_model(name: str, dtype: torch.dtype) -> torch.nn.Module:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    base = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, quantization_config=nf4, device_map="cpu"
    )
    torch.manual_seed(0)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model: torch.nn.Module = get_peft_model(base, lora)
    if dtype != torch.float32:
        from anybit.torch import accelerate

        accelerate(model)
    return model.train()


def main() -> None:
    args = parse_arguments()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    text = args.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids)
    if len(tokens) < args.length:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
    args.out.mkdir(parents=True, exist_ok=True)

    model = runner = load_model(args.model, torch.bfloat16 if args.bf16 else torch.float32)
    if ranks > 1:
        dist.init_process_group("gloo")
        runner = torch.nn.parallel.DistributedDataParallel(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = bnb.optim.AdamW8bit(trainable, lr=args.lr)

    random = torch.Generator().manual_seed(rank)
    losses = []
    for _ in (bar := trange(args.steps, desc="training", disable=rank != 0)):
        start = int(torch.randint(len(tokens) - args.length + 1, (), generator=random))
        batch = tokens[None, start : start + args.length]
        loss = runner(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}")

    weights = torch.nn.utils.parameters_to_vector(trainable).detach().numpy()
    log = {"losses": losses, "weights_sha256": hashlib.sha256(weights.tobytes()).hexdigest()}
    (args.out / f"log-{rank}.json").write_text(json.dumps(log) + "\n")
    if rank == 0:
        model.save_pretrained(args.out)  # type: ignore[operator]
        print(f"saved the adapter to {args.out}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
