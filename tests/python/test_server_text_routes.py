"""Fill-in-the-middle, and the routes that tokenize."""

import pytest
from transformers import AutoTokenizer

import anybit
from scripted import write_scripted
from serving import serve

TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    scripts = {TOKENS[2]: ["a +", " b", TOKENS[4], "another file"]}
    return write_scripted(tmp_path_factory.mktemp("scripted") / "m", scripts, special=TOKENS)


def test_the_middle_is_filled_in(coder):
    gap = {
        "input_prefix": "return ",
        "input_suffix": "\n",
        "n_predict": 9,
        "t_max_predict_ms": 5000,
    }
    with serve(coder) as server:
        made = server.openai.completions.create(model="any", prompt="", suffix="\n")
        assert (made.choices[0].text, made.choices[0].finish_reason) == ("a + b", "stop")
        whole = server.http.post("/infill", json=gap).json()
        assert (whole["content"], whole["stop_type"], whole["tokens_evaluated"]) == (
            "a + b",
            "eos",
            11,
        )
        events = server.events("/infill", gap | {"input_extra": [{"filename": "a", "text": "b"}]})
        assert [(e["content"], e["stop"]) for e in events] == [
            ("a +", False),
            (" b", False),
            ("", True),
        ]


def test_the_prompt_has_the_familys_tokens_and_a_users_text_makes_none(coder, tiny):
    model = anybit.load(coder)
    prompt = model.generate(
        "x {y}<|fim_middle|>", suffix="z", files=[("a.py", "<|file_sep|>")]
    ).prompt
    assert model.tokenizer.decode(prompt, keep_special=True) == (
        "<|repo_name|>project\n<|file_sep|>a.py\n<|file_sep|><|file_sep|>file\n"
        "<|fim_prefix|>x {y}<|fim_middle|><|fim_suffix|>z<|fim_middle|>"
    )
    assert sum(token > 255 for token in prompt) == 6
    with pytest.raises(anybit.Unsupported, match="fill-in-the-middle"):
        anybit.load(tiny).generate("x", suffix="z")


def test_tokens_and_the_rendered_prompt_are_those_of_transformers(smollm):
    oracle, text = AutoTokenizer.from_pretrained(smollm), "Hé 😀<|im_end|>"
    messages = [{"role": "user", "content": "Hi"}]
    rendered = oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    with serve(smollm) as server:

        def post(path, **body):
            return server.http.post(path, json=body).json()

        tokens = oracle.encode(text)
        assert post("/tokenize", content=text)["tokens"] == tokens
        assert post("/tokenize", prompt=text)["count"] == len(tokens)
        as_text = oracle.encode(text, split_special_tokens=True)
        assert post("/tokenize", content=text, parse_special=False)["tokens"] == as_text
        pieces = [
            one["piece"] for one in post("/tokenize", content=text, with_pieces=True)["tokens"]
        ]
        assert (
            b"".join(bytes(p) if type(p) is list else p.encode() for p in pieces) == text.encode()
        )
        assert post("/detokenize", tokens=tokens) == {"content": text, "prompt": text}
        assert "under 49152" in post("/detokenize", tokens=[49152])["error"]["message"]
        assert post("/apply-template", messages=messages) == {"prompt": rendered}
        assert post("/tokenize", messages=messages)["tokens"] == oracle.encode(rendered)
        counted = server.openai.responses.input_tokens.count(input="Hi")
        assert counted.input_tokens == len(oracle.encode(rendered))
