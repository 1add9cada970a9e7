"""Times `anybit.Trainer`, with rank 16 on every linear layer.

Usage: training_worker.py THREADS MODEL TOKENS. Each input line is `step` or `prompt`, and is
answered with its milliseconds.
"""

import sys
import time

import anybit


def main() -> None:
    anybit.set_num_threads(int(sys.argv[1]))
    model = anybit.load(sys.argv[2], quant="nf4", backend="cpu", cache=False)
    tokens = list(range(100, 100 + int(sys.argv[3])))
    trainer = anybit.Trainer(model, length=len(tokens))
    example = anybit.Example.of_tokens(tokens[:1], tokens[1:], 1 / len(tokens))
    for line in sys.stdin:
        start = time.perf_counter()
        if line.strip() == "step":
            trainer.step([example])
        else:
            model.session().feed(tokens)
        print(1000 * (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
