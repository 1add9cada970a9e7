"""Many requests at once. The oracle is each alone, with its adapter loaded as the only one."""

import asyncio
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import anybit
from checkpoints import PROSE, ROOT, edit_json
from command import run
from seeded import train

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def seeded_request(seed, scale):
    choose = random.Random(seed)
    text = PROSE.read_text()
    start = choose.choice([0, 0, choose.randrange(5000)])
    prompt = text[start : start + choose.choice([2, 10, 30, 90]) * scale] + f" {seed}"
    return prompt, {
        "adapter": choose.choice([None, "a", "b"]),
        "max_tokens": choose.choice([1, 9, 30, 100]),
        "temperature": choose.choice([0, 0.7, 1.2]),
        "top_p": choose.choice([1, 0.9]),
        "repetition_penalty": choose.choice([None, 1.1]),
        "stop": choose.choice([None, None, "e "]),
        "seed": seed,
        "logprobs": 2,
        **choose.choice([{}, {}, {"schema": SCHEMA}, {"regex": "(ab|cd){5,30}"}]),
    }


def check_a_crowd(base, folder, *, scale, memory):
    adapters = {
        "a": train(base, folder / "a", r=4, target_modules=["q_proj", "v_proj"]),
        "b": train(base, folder / "b", r=8, target_modules="all-linear", use_dora=True),
    }
    requests = [seeded_request(seed, scale) for seed in range(200)]
    oracles = {
        n: anybit.load(base, quant="nf4", adapter=adapters.get(n), cache=False)
        for n in (None, "a", "b")
    }
    expected = []
    for prompt, options in requests:
        model = oracles[options["adapter"]]
        expected.append(model.generate(prompt, speculate=False, **options | {"adapter": None}))
        expected[-1].finish()

    model = anybit.load(base, adapters=adapters, cache=False)
    cached = anybit.load(base, adapters=adapters)
    engines = [
        anybit.Engine(model, parallel=16, speculate=False),
        anybit.Engine(cached, parallel=16, memory=memory, draft=anybit.load(base, quant="fp4")),
        anybit.Engine(model, parallel=3),
    ]
    for engine in engines:

        def answer(i, engine=engine):
            generation = engine.submit(requests[i][0], **requests[i][1])
            if i % 9 == 0:
                next(generation, None)
                generation.close()
            generation.finish()
            return generation

        with ThreadPoolExecutor(16) as clients:
            answers = list(clients.map(answer, range(200)))
        for got, wanted in zip(answers, expected, strict=True):
            if got.stop_reason == "cancelled":
                assert got.logprobs == wanted.logprobs[: len(got.logprobs)]
            else:
                assert (got.text, got.stop_reason) == (wanted.text, wanted.stop_reason)
                assert got.logprobs == wanted.logprobs
        engine.close()
        assert engine.stats["held_bytes"] == 0
        assert any(got.reused_prefix_len for got in answers)
        print(engine.stats, "guessed right:", sum(got.guessed_right for got in answers))
    assert engines[1].stats["set_aside"] > 0


def test_200_requests_get_the_bits_that_they_get_alone(tiny, tmp_path):
    edit_json(tiny / "config.json", eos_token_id=255)
    check_a_crowd(tiny, tmp_path, scale=1, memory=8 * 32 * 256)


@pytest.mark.slow
def test_the_same_on_a_real_model(smollm, tmp_path):
    check_a_crowd(smollm, tmp_path, scale=8, memory=11 * 32 * 23040)


def test_many_prompts_in_one_call(tiny):
    model = anybit.load(tiny)
    options = {"temperature": 4, "max_tokens": 12}
    made = model.generate_many(["Hi", [7, 8]], n=2, seed=5, **options)
    alone = [model.generate(p, seed=s, **options).finish() for p in ("Hi", [7, 8]) for s in (5, 6)]
    assert [generation.text for generation in made] == alone
    with pytest.raises(anybit.InvalidArgument, match="vocabulary"):
        model.generate_many(["Hi", [999]])


def test_the_async_form(smollm):
    model = anybit.load(smollm)

    async def main():
        streamed, awaited, dropped = (model.generate_async("Hi", max_tokens=n) for n in (9, 9, 999))
        pieces = [piece async for piece in streamed]
        endless = model.generate_async("Hi", max_tokens=None, logit_bias={2: -1e9})
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(endless.finish_async(), 0.1)
        await endless.finish_async()
        dropped.close()
        return pieces, await awaited.finish_async(), endless.stop_reason

    pieces, text, reason = asyncio.run(main())
    assert "".join(pieces) == text == model.generate("Hi", max_tokens=9).finish()
    assert reason == "cancelled"


def test_a_failure_reaches_its_own_reader_alone(tiny):
    engine = anybit.Engine(anybit.load(tiny))
    bad = engine.submit("Hi", logit_bias=dict.fromkeys(range(256), float("-inf")))
    good = engine.submit("Hi", max_tokens=5)
    with pytest.raises(anybit.Error, match="no token"):
        bad.finish()
    good.finish()
    assert (bad.stop_reason, good.stop_reason) == ("error", "max_tokens")


def test_a_program_may_end_in_the_middle_of_an_answer(smollm):
    program = (
        "import anybit, sys; next(anybit.load(sys.argv[1]).generate_async('Hi', regex='a{999}'))"
    )
    assert run(sys.executable, "-c", program + "; print('done')", smollm) == "done\n"


@pytest.mark.slow
def test_the_example_goes_from_an_adapter_to_labels(tmp_path):
    lines = run(sys.executable, ROOT / "examples/triage.py", tmp_path).splitlines()
    before, after = (list(map(json.loads, some)) for some in (lines[-6:-3], lines[-3:]))
    assert [label["team"] for label in after] == ["billing", "bugs", "shipping"]
    assert max(label["confidence"] for label in before) < min(x["confidence"] for x in after)
