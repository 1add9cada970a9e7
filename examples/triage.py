"""From a QLoRA adapter to labels that fit a schema, each with a confidence.

It teaches a small model to send support tickets to a team, with finetune.py, which takes about
a minute and needs PyTorch. Then it labels new tickets, with the adapter and without.

    python examples/triage.py OUT
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import anybit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Name the team."
#: Made-up tickets, model-written and model-labelled.
EXAMPLES = {
    "billing": [
        "I was charged twice.",
        "Please send my invoice.",
        "I want a refund.",
        "My card was declined.",
        "Why did the price go up?",
        "Cancel my subscription.",
    ],
    "bugs": [
        "The app crashes on start.",
        "The page shows an error.",
        "The save button does nothing.",
        "It freezes when I upload.",
        "Search is broken.",
        "The screen goes blank.",
    ],
    "shipping": [
        "Where is my parcel?",
        "My order has not arrived.",
        "The box came damaged.",
        "Change my delivery address.",
        "The courier never came.",
        "Send me the tracking number.",
    ],
}
NEW_TICKETS = [
    "You took too much money from my card.",
    "The app shows an error when I log in.",
    "My package is two weeks late.",
]
SCHEMA = {
    "type": "object",
    "properties": {"team": {"enum": list(EXAMPLES)}},
    "required": ["team"],
    "additionalProperties": False,
}


def train(out: Path) -> None:
    chats = [
        [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": ticket},
            {"role": "assistant", "content": json.dumps({"team": team})},
        ]
        for team, tickets in EXAMPLES.items()
        for ticket in tickets
    ]
    out.mkdir(parents=True, exist_ok=True)
    data = out / "tickets.jsonl"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    script = Path(__file__).with_name("finetune.py")
    options = ["--chats", str(data), "--steps", "40", "--batch", "6"]
    subprocess.run([sys.executable, str(script), str(out), *options], check=True)


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    out = Path(sys.argv[1])
    if not (out / "adapter_config.json").exists():
        train(out)
    model = anybit.load(MODEL, adapters={"triage": out})
    for adapter in (None, "triage"):
        answers = model.generate_many(
            NEW_TICKETS, system=SYSTEM, adapter=adapter, schema=SCHEMA, logprobs=0
        )
        for ticket, answer in zip(NEW_TICKETS, answers, strict=True):
            # How likely the model was to write this very answer, had no schema held it.
            confidence = math.exp(sum(token.logprob for token in answer.logprobs))
            label = json.loads(answer.text) | {"confidence": round(confidence, 2)}
            print(json.dumps({"adapter": adapter, **label, "ticket": ticket}))


if __name__ == "__main__":
    main()
