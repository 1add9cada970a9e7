"""The options of `generate`. The oracles are transformers' logits processors and jsonschema."""

import json
import re
import threading

import jsonschema
import pytest
import torch
import transformers

import anybit
from anybit.text.stops import StopStrings
from checkpoints import edit_json
from command import anybit_command, anybit_json, assert_one_line_error
from oracle import load_oracle, oracle_logits
from scripted import write_scripted

TICKET = {
    "type": "object",
    "properties": {"team": {"enum": ["billing", "bugs"]}, "urgent": {"type": "boolean"}},
    "required": ["team", "urgent"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(smollm):
    return anybit.load(smollm)


def test_penalties_and_bias_follow_their_formulas(tiny):
    model = anybit.load(tiny)
    options = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4}
    generation = model.generate("Hello", max_tokens=60, logit_bias={5: 9.0}, **options)
    generation.finish()
    text = generation.prompt + generation.tokens
    logits = torch.tensor(model.session().feed_all(text))
    for i, token in enumerate(generation.tokens):
        end = len(generation.prompt) + i
        row = logits[end - 1].clone()
        row[5] += 9
        row = transformers.RepetitionPenaltyLogitsProcessor(1.3)(
            torch.tensor([text[:end]]), row[None]
        )
        counts = torch.bincount(
            torch.tensor(generation.tokens[:i], dtype=torch.long), minlength=256
        )
        assert int((row[0] - 0.4 * counts - 0.7 * (counts > 0)).argmax()) == token
    assert generation.text != model.generate("Hello", max_tokens=60).finish()


def test_min_p_keeps_what_transformers_keeps(tiny):
    model = anybit.load(tiny)
    logits = torch.tensor(model.session().feed(model.tokenizer.encode("Hi")))[None] / 3
    kept = transformers.MinPLogitsWarper(0.5)(None, logits)[0].isfinite().nonzero().flatten()
    drawn = model.generate_many(["Hi"], n=600, seed=0, max_tokens=1, temperature=3, min_p=0.5)
    assert 1 < len(kept) < 40
    assert {generation.tokens[0] for generation in drawn} == set(kept.tolist())


def test_log_probabilities_are_those_of_transformers(tiny):
    model = anybit.load(tiny, quant="none", precision="exact")
    options = {"logprobs": 3, "score_prompt": True, "temperature": 2, "seed": 1, "max_tokens": 9}
    generation = model.generate("Hello", **options)
    generation.finish()
    text = generation.prompt + generation.tokens
    expected = torch.as_tensor(oracle_logits(load_oracle(tiny), text)).log_softmax(-1)
    scored = generation.prompt_logprobs + generation.logprobs
    assert [one.token for one in scored] == text[1:]
    for row, (token, logprob, others) in zip(expected, scored, strict=False):
        assert logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert [other for other, _ in others] == row.topk(3).indices.tolist()


def test_a_stop_string_that_spans_tokens_is_never_given_out(tmp_path):
    model = anybit.load(write_scripted(tmp_path / "m", {"1": ["red", " green", " blue", " end"]}))
    generation = model.generate("1", stop=["never", "een bl"])
    assert list(generation) == ["red", " gr"]
    assert (generation.stop_reason, generation.stop_string) == ("stop_string", "een bl")
    assert model.generate("1", stop="endless").finish() == "red green blue end"
    with pytest.raises(anybit.InvalidArgument, match="stop takes"):
        model.generate("1", stop="")


@pytest.mark.parametrize("size", [1, 2, 3, 50])
def test_stop_strings_do_not_depend_on_the_cuts(size):
    text, stops = "aab aaabc abcd", StopStrings(["aaabc abx", "bc a", "aabc abcd"])
    pieces = (text[i : i + size] for i in range(0, len(text), size))
    assert "".join(stops.add(piece) for piece in pieces if not stops.found) == "aab aaa"


def test_an_answer_keeps_its_form(model):
    def answers(**form):
        made = model.generate_many(
            ["My card was charged twice"], n=4, temperature=1.5, seed=0, **form
        )
        assert {generation.stop_reason for generation in made} == {"end_token"}
        return [generation.text for generation in made]

    for text in answers(schema=TICKET):
        jsonschema.validate(json.loads(text), TICKET)
    assert all(re.fullmatch(r"\d{3}-é[a-c]", text) for text in answers(regex=r"[0-9]{3}-é[a-c]"))
    assert set(answers(choices=['"yes"', "no 🙂", "a|b"])) <= {'"yes"', "no 🙂", "a|b"}
    assert set(answers(grammar='start: "x" ("1" | "2")')) <= {"x1", "x2"}
    assert set(answers(grammar='root ::= "y" [12]')) <= {"y1", "y2"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "nothing"}}, "schema cannot be used"),
        ({"schema": {"$ref": "file:///no/such.json"}}, "schema cannot be used"),
        ({"schema": {"description": "x" * 300_000}}, "the limit is 200,000"),
        ({"regex": "("}, "regex cannot be used"),
        ({"choices": []}, "not empty"),
        ({"regex": "a", "choices": ["a"]}, "one thing only"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"min_p": "much"}, "min_p is 'much'"),
        ({"logprobs": 101}, "logprobs is 101"),
        ({"adapter": "none"}, "no adapter named"),
    ],
)
def test_a_bad_option_is_named(model, options, cause):
    with pytest.raises(anybit.InvalidArgument, match=cause):
        model.generate("Hi", **options)


def test_the_models_defaults_count_only_when_asked_for(tiny):
    settings = {"temperature": 5.0, "top_k": 9, "repetition_penalty": 1.5}
    edit_json(tiny / "generation_config.json", do_sample=True, **settings)
    model = anybit.load(tiny)

    def tokens(**options):
        return model.generate_many(["Hi"], max_tokens=20, seed=3, **options)[0].tokens

    assert tokens(model_defaults=True) == tokens(**settings) != tokens()
    assert tokens(model_defaults=True, top_k=2) == tokens(**settings | {"top_k": 2})
    command = ("run", tiny, "Hi", "--max-tokens", 20, "--seed", 3)
    assert anybit_json(*command, "--model-defaults")["tokens"] == tokens(**settings)
    assert anybit_json(*command)["tokens"] == tokens()


def test_speculation_changes_no_bit(model, smollm):
    prompt = "Say this again: The quick brown fox jumps over the lazy dog, and runs far away."
    draft = anybit.load(smollm, quant="int8")
    for sampling in ({}, {"temperature": 0.7, "seed": 5}):
        plain, *guessed = (
            model.generate(prompt, max_tokens=40, logprobs=2, **sampling, **how)
            for how in ({"speculate": False}, {}, {"draft": draft})
        )
        for generation in guessed:
            assert generation.finish() == plain.finish()
            assert generation.logprobs == plain.logprobs


def test_a_draft_needs_the_same_tokenizer(model, tiny):
    with pytest.raises(anybit.InvalidArgument, match="another tokenizer"):
        model.generate("Hi", draft=anybit.load(tiny))


def test_closing_and_cancelling(model):
    generation = model.generate("Count to 100.")
    first = next(generation)
    closer = threading.Thread(target=generation.close)
    closer.start()
    closer.join()
    assert (generation.finish(), generation.stop_reason) == (first, "cancelled")

    cancel, session = threading.Event(), model.session()
    threading.Timer(0.05, cancel.set).start()
    generation = model.generate("word " * 8000, raw=True, session=session, cancel=cancel)
    assert (generation.finish(), generation.stop_reason) == ("", "cancelled")
    assert len(session.tokens) < 4000


def test_on_the_command_line(smollm, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps(TICKET), encoding="utf-16")
    result = anybit_json(
        "run", smollm, "Hi", "--schema", schema, "--logprobs", 1, "--draft", smollm
    )
    jsonschema.validate(json.loads(result["text"]), TICKET)
    assert [one["token"] for one in result["logprobs"]] == result["tokens"]
    stopped = anybit_json("run", smollm, "Hi", "--schema", schema, "--stop", "urgent")
    assert stopped["text"] == result["text"].partition("urgent")[0]
    assert_one_line_error(
        anybit_command("run", smollm, "Hi", "--schema", "none"), "cannot read none"
    )
