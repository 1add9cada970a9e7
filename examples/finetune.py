"""Fine-tunes a model with QLoRA on the CPU, and saves the adapter.

This is an ordinary transformers, PEFT and bitsandbytes program, but for one call of `accelerate`.

    python examples/finetune.py OUT --chats examples/chats.jsonl
    python examples/finetune.py OUT --chats examples/chats.jsonl --steps 60 --resume
    anybit serve HuggingFaceTB/SmolLM2-135M-Instruct --adapter OUT
"""

import argparse
import hashlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from anybit.torch import accelerate

#: The label of a token that is not to be learned.
IGNORE = -100
ROLES = ("system", "user", "assistant", "tool")
Example = dict[str, list[int]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the folder for the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--chats", type=Path, help='lines of {"messages": [...]}')
    data.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=1, help="examples at a time, in each process")
    parser.add_argument("--accumulate", type=int, default=1, help="batches for each step")
    parser.add_argument("--length", type=int, help="an example's most tokens (text 128, chat 1024)")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16")
    parser.add_argument("--precision", choices=("exact", "fast"), default="exact")
    parser.add_argument("--no-accelerate", action="store_true", help="leave that call out")
    parser.add_argument("--checkpointing", action="store_true", help="less memory, but slower")
    parser.add_argument("--save-steps", type=int, default=50, help="how often to save for --resume")
    parser.add_argument("--resume", action="store_true", help="go on from the last save in OUT")
    args = parser.parse_args()
    if args.length is None:
        args.length = 1024 if args.chats else 128
    if min(args.steps, args.batch, args.accumulate, args.save_steps) < 1 or args.length < 2:
        parser.error("--length must be at least 2, and the other counts at least 1")
    if not (args.chats or args.text).is_file():
        parser.error(f"{args.chats or args.text} is not a file")
    if args.resume and not any(args.out.glob("checkpoint-*")):
        parser.error(f"{args.out} has no save to resume from")
    return args


def messages_in(chat: dict[str, Any]) -> list[dict[str, Any]]:
    """A chat template passes over a role that it does not know, and nothing would be learned."""
    opening = [{"role": "system", "content": chat["system"]}] if chat.get("system") else []
    messages = [one | {"role": one["role"].strip().lower()} for one in opening + chat["messages"]]
    for message in messages:
        if message["role"] not in ROLES:
            raise ValueError(f"the role {message['role']!r} is none of {', '.join(ROLES)}")
    return messages


def answers_in(chat: dict[str, Any], tokenizer: Any) -> Iterator[tuple[str, list[range]]]:
    """The chat as text, and where the assistant speaks. It is one text, unless the template
    rewrites earlier turns, as those that drop old reasoning do."""
    messages, text = messages_in(chat), ""
    render = partial(tokenizer.apply_chat_template, tools=chat.get("tools"), tokenize=False)
    spans: list[range] = []
    for turn, message in enumerate(messages):
        if any(token in (message.get("content") or "") for token in tokenizer.all_special_tokens):
            raise ValueError("a message spells out one of the model's control tokens")
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        prompt = render(messages[:turn], add_generation_prompt=True)
        whole = render(messages[: turn + 1])
        for call in message.get("tool_calls") or ():
            if call.get("function", call)["name"] not in whole:
                raise ValueError("the model's chat template leaves out tool calls")
        if not whole.startswith(text):
            yield text, spans
            spans = []
        text = whole
        start = next(
            (i for i, letter in enumerate(prompt) if whole[i : i + 1] != letter), len(prompt)
        )
        spans.append(range(start, len(whole.rstrip())))
    if not spans:
        raise ValueError("no message is the assistant's")
    yield text, spans


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8: {error}") from None


def chat_examples(path: Path, tokenizer: Any, length: int) -> Iterator[Example]:
    for number, line in enumerate(read(path).split("\n"), 1):
        try:
            texts = list(answers_in(json.loads(line), tokenizer)) if line.strip() else []
        except Exception as error:  # Templates raise errors of their own.
            raise SystemExit(f"{path}, line {number}, is no chat to learn: {error!r}") from None
        for text, spans in texts:
            tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            if (count := len(tokens.input_ids)) > length:
                raise SystemExit(f"{path}, line {number}, has {count} tokens; raise --length")
            labels = [
                token if any(end - 1 in span for span in spans) else IGNORE
                for token, (_, end) in zip(tokens.input_ids, tokens.offset_mapping, strict=True)
            ]
            yield {"input_ids": tokens.input_ids, "labels": labels}


def text_examples(path: Path, tokenizer: Any, length: int) -> Iterator[Example]:
    tokens = tokenizer(read(path)).input_ids
    for start in range(0, len(tokens) - length + 1, length // 2):
        yield dict.fromkeys(("input_ids", "labels"), tokens[start : start + length])


def load_model(name: str, dtype: torch.dtype) -> Any:
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    base = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, quantization_config=nf4, device_map="cpu"
    )
    torch.manual_seed(0)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(base, lora)


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # Padding gets the label IGNORE by its place, so a real end token is still learned.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    read, path = (chat_examples, args.chats) if args.chats else (text_examples, args.text)
    if not (examples := list(read(path, tokenizer, args.length))):
        raise SystemExit(f"{path} is too short for one example")

    model = load_model(args.model, torch.bfloat16 if args.bf16 else torch.float32)
    if not args.no_accelerate:
        accelerate(model, precision=args.precision)
    settings = TrainingArguments(
        output_dir=args.out,
        use_cpu=True,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=args.checkpointing,
        optim="adamw_bnb_8bit",
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_steps=args.save_steps,
        save_total_limit=1,
        ddp_find_unused_parameters=False,  # That search would compute all the logits.
    )
    pad = DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=IGNORE)
    trainer = Trainer(model, settings, data_collator=pad, train_dataset=examples)
    trainer.train(resume_from_checkpoint=args.resume)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = torch.nn.utils.parameters_to_vector(trained).detach().numpy()
    log = {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weights_sha256": hashlib.sha256(weights.tobytes()).hexdigest(),
    }
    (args.out / f"log-{settings.process_index}.json").write_text(json.dumps(log) + "\n")
    if trainer.is_world_process_zero():
        model.save_pretrained(args.out)
        print(f"saved the adapter to {args.out}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
