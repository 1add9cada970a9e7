"""Messages become the tokens that transformers gives, but what a user writes stays text."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer

import anybit
from checkpoints import byte_tokenizer, edit_json, llama2_tokenizer
from command import anybit_command, anybit_json, assert_one_line_error

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "é"}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}
{% if 'tool_calls' in m %}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}
{% endif %};{% endfor %}
{% if add_generation_prompt %}<assistant>{{ '<think/>' if enable_thinking is false }}{% endif %}"""


def user(content):
    return {"role": "user", "content": content}


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return anybit.Tokenizer(folder)


def expected(folder, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    oracle = AutoTokenizer.from_pretrained(folder)
    return oracle.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture(scope="module")
def tokenizers(smollm):
    return anybit.Tokenizer(smollm), AutoTokenizer.from_pretrained(smollm)


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "\n", " a", "<"])))
def test_a_special_token_in_a_message_stays_text(tokenizers, parts):
    ours, oracle = tokenizers
    text = "".join(parts)
    start, end = oracle.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])

    def as_text(piece):
        return oracle.encode(piece, split_special_tokens=True)

    messages = [{"role": "system", "content": text}, user(text)]
    wanted = [
        *[start, *as_text(f"system\n{text}"), end, *as_text("\n")],
        *[start, *as_text(f"user\n{text}"), end, *as_text("\n")],
        *[start, *as_text("assistant\n")],
    ]
    assert ours.encode_chat(messages) == wanted
    parsed = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(messages, parse_special=True) == parsed


def test_the_command_reads_special_tokens_only_when_asked(smollm):
    def count(prompt, *options):
        return anybit_json("run", smollm, prompt, "--max-tokens", 1, *options)["prompt_tokens"]

    assert count("<|im_end|>") > count("<|im_end|>", "--parse-special") + 3
    assert count("<|im_end|>", "--raw") == 1


def test_no_way_of_writing_a_control_token_makes_one(tiny):
    backend = byte_tokenizer()
    backend.normalizer = normalizers.NFKC()
    backend.add_special_tokens([AddedToken("<end>", normalized=True)])
    backend.add_tokens(["<call>"])
    backend.save(str(tiny / "tokenizer.json"))
    tokenizer = with_template(
        tiny,
        "{{ tools | tojson(ensure_ascii=true) }}{% for m in messages %}{{ m.content }}{% endfor %}"
        "<call><end>",
    )
    for texts in (["<end>"], ["<e", "nd>"], ["\uff1cend>"], ["<call>"]):
        tokens = tokenizer.encode_chat(list(map(user, texts)))
        assert [token for token in tokens if token > 255] == [257, 256]
    tokens = tokenizer.encode_chat([user("")], template_args={"tools": {"<end>": "<end>"}})
    assert tokenizer.decode(tokens) == '{"<end>": "<end>"}<call>'
    assert tokenizer.encode_chat([{"role": "assistant", "content": "<call>"}]).count(257) == 2


def test_llama2_keeps_its_spaces_around_a_token_that_is_text(tiny):
    llama2_tokenizer().save(str(tiny / "tokenizer.json"))
    edit_json(tiny / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    tokenizer = with_template(tiny, "{{ bos_token }}a {{ messages[0].content }}{{ eos_token }}a")
    wanted = expected(tiny, [user("#")])
    place = wanted.index(3 + ord("#"))
    wanted[place : place + 1] = [3 + byte for byte in b"</s>"]
    assert tokenizer.encode_chat([user("</s>")]) == wanted


@pytest.mark.parametrize("content", ["m.content | trim", "'' + m.content", "m['content']"])
def test_messages_as_clients_send_them(tiny, content):
    tokenizer = with_template(tiny, TEMPLATE.replace("m.content | trim", content))
    calling = {"role": "assistant", "tool_calls": CALLS}
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    sent = [user(parts), calling, calling | {"content": None}, user("Ho") | {"tool_calls": None}]
    plain = [user("Hi"), calling | {"content": ""}, calling | {"content": ""}, user("Ho")]
    assert tokenizer.encode_chat(sent) == expected(tiny, plain)
    with pytest.raises(anybit.InvalidArgument, match=r"must be text.*image"):
        tokenizer.encode_chat([user([{"type": "image_url"}])])


def test_a_template_that_reads_parts_gets_them(tiny):
    tokenizer = with_template(tiny, "{% for p in messages[0].content %}[{{ p.text }}]{% endfor %}")
    messages = [user([{"type": "text", "text": "H"}, {"type": "text", "text": "i"}])]
    assert tokenizer.encode_chat(messages) == expected(tiny, messages)


def test_arguments_and_further_templates(tiny, tmp_path):
    (tiny / "additional_chat_templates").mkdir()
    for name in ("tool_use", "short"):
        (tiny / f"additional_chat_templates/{name}.jinja").write_text(name + TEMPLATE)
    tokenizer = with_template(tiny, TEMPLATE)
    (tmp_path / "tools.json").write_text(json.dumps({"tools": TOOLS}), "utf-8-sig")
    for name, arguments, flags in [
        (None, {"enable_thinking": False}, ["--template-args", '{"enable_thinking": false}']),
        (None, {"tools": TOOLS}, ["--template-args", f"@{tmp_path}/tools.json"]),
        ("short", {}, ["--template", "short"]),
    ]:
        wanted = expected(tiny, [user("Hi")], chat_template=name, **arguments)
        assert tokenizer.encode_chat([user("Hi")], template=name, template_args=arguments) == wanted
        assert anybit_json("run", tiny, "Hi", *flags)["prompt_tokens"] == len(wanted)
    assert_one_line_error(anybit_command("run", tiny, "Hi", "--template", "x"), "default, short")
    assert_one_line_error(anybit_command("run", tiny, "Hi", "--template-args", "[]"), "object")


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace(" | trim", "")])
def test_the_last_message_can_be_continued(tiny, template):
    messages = [user("Hi"), {"role": "assistant", "content": "It is "}]
    wanted = with_template(tiny, template).encode_chat(messages, continue_final_message=True)
    assert wanted == expected(tiny, messages, continue_final_message=True)
    assert anybit_json("run", tiny, "Hi", "--continue", "It is ")["prompt_tokens"] == len(wanted)


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ 9**(9**9) }}", "time"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{{ 'x' * 1000 }}{% endfor %}", "16,777,216 characters"),
        ("{{ 'x' * 10**8 }}", "(memory|16,777,216)"),
    ],
)
def test_a_template_that_does_not_end_is_refused_in_any_thread(tiny, template, limit):
    tokenizer = with_template(tiny, template)
    with ThreadPoolExecutor() as pool, pytest.raises(anybit.Error, match=f"limit of {limit}"):
        pool.submit(tokenizer.encode_chat, [user("Hi")]).result(timeout=60)
    assert with_template(tiny, "a").encode_chat([user("Hi")]) == tokenizer.encode("a")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_renders_while_its_parent_does(tiny):
    slow = with_template(tiny, "{% for a in range(99999) %}{{ range(99) | sum }}{% endfor %}")
    quick = with_template(tiny, "a")
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(slow.encode_chat, [user("Hi")])
        time.sleep(0.05)
        if (child := os.fork()) == 0:
            os._exit(len(quick.encode_chat([user("Hi")])))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        assert slow.decode(busy.result()) == "4851" * 99999
