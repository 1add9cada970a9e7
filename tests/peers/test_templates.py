"""The real chat templates in llama.cpp's source, which `make test-peers` unpacks."""

import re

import pytest

import anybit
from agents import CLIENTS, converse, write_agent
from answers import read_at_every_cut
from anybit.text.dialect import reasoning
from anybit.text.dialect.tools import Tool, Tools
from checkpoints import ROOT, byte_tokenizer
from conversations import SHAPES, TOOLS, assert_no_word_is_lost, conversation, prompt_of
from serving import serve

FOLDER = ROOT / "build/llama-cpp-source/models/templates"
#: Of the architectures that anybit runs, and of the families whose syntax it knows beforehand.
SUPPORTED = re.compile(
    "Qwen(?!3-ASR)|meta-llama|[Mm]istral|gemma-[24]-|gpt-oss|SmolLM3|Phi|deepseek|GLM|Hermes|Bielik"
    "|MiMo|Reka|Apriel|functionary|firefunction|MiniCPM|llm-jp|LFM|Nemotron|granite-4|muse-glimmer"
)
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if SUPPORTED.search(file.stem))
#: These write no calls, or only in a syntax that anybit does not read. It teaches them Hermes'.
TAUGHT = re.compile("SmolLM3|gemma-2|Phi-3.5|functionary-medium-v3.2|MiniCPM")
TEXT = {"type": "string"}
ARGUMENTS = {
    "code": 'if a < b:\n    print("é😀 \\n", {1: [2]})',
    "count": -3,
    "exact": True,
    "nested": {"list": [1.5, "x", {"k": False}]},
    "year": "2025",
}
TYPES = {"code": TEXT, "count": {"type": "integer"}, "exact": {"type": "boolean"}}
TYPES |= {"nested": {"type": "object"}, "year": {"anyOf": [TEXT, {"type": "null"}]}}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def thinking_of(name):
    return reasoning.find_thinking(lambda token: token in source_of(name))


@pytest.fixture
def tokenizer(name, tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (tmp_path / "chat_template.jinja").write_text(source_of(name))
    return anybit.Tokenizer(tmp_path)


def test_the_templates_are_there():
    assert len(NAMES) >= 35


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", NAMES)
def test_no_refusal_and_no_lost_word(tokenizer, shape):
    for tools in (None, TOOLS):
        assert_no_word_is_lost(tokenizer, SHAPES[shape], tools)


@pytest.mark.parametrize("name", NAMES)
def test_the_calls_in_a_prompt_are_read_back(tokenizer, name):
    tools = Tools([Tool("weather", "", {"type": "object", "properties": TYPES})])
    messages = conversation("user calls tool tool")
    # These put a string between quotes as it is, so no reader can tell what it was.
    plain = {"code": "if a < b:\n    print(é😀, {1: [2]})"} if name.startswith("LFM2.5") else {}
    wanted = [("weather", ARGUMENTS | plain), ("weather", {})]
    for call, (_, arguments) in zip(messages[1]["tool_calls"], wanted, strict=True):
        call["function"]["arguments"] = arguments
    template = tokenizer.chat_template()
    assert (template._abilities.syntax is None) == bool(TAUGHT.search(name))
    written = prompt_of(tokenizer, messages, tools=tools).partition("Word1000")[2]
    found = []
    for turn in re.split("Word100[34]", written):
        turn = turn if template.syntax.opening else turn[turn.find("{") :]
        parts = read_at_every_cut(turn, template.syntax, tools, thinking_of(name))
        found += [part for part in parts if part[0] == "weather"]
    assert found == wanted


@pytest.mark.parametrize("name", [name for name in NAMES if "gemma-4" in name])
def test_gemma_goes_on_with_its_turn_after_text_and_a_call(tokenizer):
    prompt = prompt_of(tokenizer, conversation("user text+call tool"), tools=TOOLS)
    assert "<|turn>model\nWord1001<|tool_call>" in prompt
    assert prompt.endswith("<tool_response|>")


@pytest.mark.parametrize("name", NAMES)
def test_a_long_conversation_in_pieces_is_the_whole(tokenizer, monkeypatch):
    turn = " user" + " thought+text+call tool calls tool tool" * 20 + " assistant"
    messages = conversation("system" + turn * 3 + " user call tool")
    in_pieces = tokenizer.encode_chat(messages, tools=TOOLS)
    monkeypatch.setattr("anybit.text.dialect.template._PIECE", 9999)
    assert tokenizer.encode_chat(messages, tools=TOOLS) == in_pieces


@pytest.mark.parametrize("name", NAMES)
def test_800_calls(tokenizer):
    assert_no_word_is_lost(tokenizer, "user" + " call tool" * 800, TOOLS)


#: A template of each family, with the kind of state that its models have.
FAMILIES = {
    **dict.fromkeys(["Qwen3.5-4B", "LFM2.5-8B-A1B", "LFM3", "ibm-granite-granite-4.0"], "hybrid"),
    **dict.fromkeys(["NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"], "hybrid"),
    **dict.fromkeys(["google-gemma-4-31B-it", "google-gemma-2-2b-it"], "windowed"),
    **dict.fromkeys(["openai-gpt-oss-120b", "muse-glimmer"], "windowed"),
    **dict.fromkeys(["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder"], "llama"),
    **dict.fromkeys(["meta-llama-Llama-3.1-8B-Instruct", "HuggingFaceTB-SmolLM3-3B"], "llama"),
    **dict.fromkeys([name for name in NAMES if "istral" in name], "llama"),
    **dict.fromkeys(["microsoft-Phi-3.5-mini-instruct", "GLM-4.7-Flash"], "llama"),
    **dict.fromkeys(["deepseek-ai-DeepSeek-R1-Distill-Llama-8B"], "llama"),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_30_turns_compute_only_what_is_new(tokenizer, name, tmp_path):
    thinking, folder = thinking_of(name), tmp_path / "m"
    reasons = thinking.start in source_of(name)
    scripts = write_agent(
        folder,
        "{% set bos_token = '<s>' %}{% set eos_token = '</s>' %}" + source_of(name),
        tokenizer.chat_template().syntax,
        thinking if reasons else None,
        special=[thinking.start] * thinking.is_special,
        kind=FAMILIES[name],
    )
    with serve(folder) as server:
        for client in CLIENTS:
            figures = converse(server, client(), *scripts)
            worst = max(computed - 1.1 * new for computed, new in figures)
            computed, new = map(sum, zip(*figures, strict=True))
            print(f"{name}, {client.__name__}: {computed} computed, {new} new; worst {worst:+.0f}")
            assert worst <= 32, (client, figures)


OWN = {"gemma4": "google-gemma-4-31B-it", "qwen3_5": "Qwen3.5-4B", "gpt_oss": "openai-gpt-oss-120b"}
PLAIN_TOOLS = [
    {
        "name": "weather",
        "description": "Of a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name."},
                "days": {"type": "integer", "default": 1},
                "stops": {"type": "array", "items": {"type": "string"}},
                "unit": {"type": "string", "enum": ["C", "F"]},
            },
            "required": ["city"],
        },
    },
    {"name": "now", "description": "The time."},
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("own", "name"), OWN.items())
def test_the_templates_for_ollamas_files_write_what_the_real_ones_do(
    tokenizer, own, shape, tmp_path
):
    source = (ROOT / f"python/anybit/text/templates/{own}.jinja").read_text()
    (tmp_path / "chat_template.jinja").write_text(source)
    ours, messages = anybit.Tokenizer(tmp_path), conversation(SHAPES[shape])
    for tools, thinks in [(None, True), (PLAIN_TOOLS, False)]:
        options = {"tools": tools, "template_args": {"enable_thinking": thinks}}
        assert prompt_of(ours, messages, **options) == prompt_of(tokenizer, messages, **options)
