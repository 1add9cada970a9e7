"""Learns from a reward that a program can check, as GRPO does: a sum must be given in digits alone.

    python examples/reward.py my-adapter

For each question, the model samples a group of answers. Those that score above their group's mean
become likelier, and the others less likely.
"""

import argparse
import random
from statistics import mean, pstdev

import anybit

QUESTIONS, ANSWERS = 4, 8


def reward(text: str, right: int) -> float:
    """The share of the answer's characters that are the right number."""
    return len(str(right)) / len(text) if str(right) in text else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the folder for the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    model = anybit.load(args.model, quant="nf4")
    trainer, draw = anybit.Trainer(model), random.Random(0)
    for step in range(args.steps):
        examples, rewards = [], []
        for _ in range(QUESTIONS):
            a, b = draw.randrange(5), draw.randrange(5)
            group = model.generate_many(
                [f"What is {a} + {b}?"],
                n=ANSWERS,
                temperature=1,
                max_tokens=12,
                seed=draw.getrandbits(32),
            )
            scores = [reward(answer.text, a + b) for answer in group]
            rewards += scores
            for answer, score in zip(group, scores, strict=True):
                advantage = (score - mean(scores)) / (pstdev(scores) + 1e-6)
                examples.append(anybit.Example.of_answer(answer, advantage))
        trainer.step(examples, learning_rate=5e-4)
        model.set_adapter(trainer.save(args.out))
        print(f"step {step + 1}: reward {mean(rewards):.3f}", flush=True)


if __name__ == "__main__":
    main()
