"""Every word of a conversation reaches the prompt, whatever its chat template cannot take.

Each template here has one habit of a real one; tests/peers/test_templates.py has those.
"""

import re

import pytest

import anybit
from checkpoints import byte_tokenizer
from conversations import SHAPES, TOOLS, assert_no_word_is_lost, conversation, prompt_of

LIST = "{{ tools | tojson if tools }}"
CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
CALLS = "{% for c in m.tool_calls %}" + CALL + "{% endfor %}"
TEXT = "{{ m.content }}"


def template(turn=TEXT + CALLS, *, before=LIST, messages="messages"):
    loop = "{% for m in " + messages + " %}<{{ m.role }}>" + turn + ";{% endfor %}"
    return before + loop + "{{ '<assistant>' if add_generation_prompt }}"


def refusing(condition):
    return template("{{ raise_exception('no') if " + condition + " }}" + TEXT + CALLS)


TAKING_TURNS = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{{- raise_exception('no') if (m.role == 'user') != loop.index is odd }}{% endfor %}"""
NOTATION = """{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}
{% for k, p in t.function.parameters.properties.items() if k != 'description' %}
{{ k }} {{ p.description }}
{{ 'default ' + p.default if p.enum and STRICT }}{% endfor %}{% endfor %}"""
TEMPLATES = {
    "takes all": template(),
    "no tools": template(TEXT, before=""),
    "no system": template(messages="messages if m.role != 'system'"),
    "only a first system": template(
        before=LIST + "{{ messages[0].content if messages[0].role == 'system' }}",
        messages="messages if m.role != 'system'",
    ),
    "refuses a later system": refusing("m.role == 'system' and not loop.first"),
    "system only before a last user": template(
        "{{ messages[0].content if loop.last and m.role == 'user' and "
        "messages[0].role == 'system' }}" + TEXT + CALLS,
        messages="messages if m.role != 'system'",
    ),
    "takes turns": template(before=TAKING_TURNS + LIST),
    "no empty answer": refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "lists tools, but writes no call": template(TEXT, before="{# <tool_call> #}" + LIST),
    "first call only": template(TEXT + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "refuses two calls": refusing("m.tool_calls | length > 1"),
    "no text beside a call": template("{{ m.content if not m.tool_calls }}" + CALLS),
    "text after the call": template(CALLS + TEXT),
    "short ids": refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    "arguments as text": template(
        TEXT + '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
        "\"arguments\": {{ '' + c.function.arguments }}}</tool_call>{% endfor %}"
    ),
    "an unknown syntax": template(TEXT + "{% for c in m.tool_calls %}{{ c.function }}{% endfor %}"),
    "tools in the system message": template(TEXT + "{# <|tool|> #}{{ m.tools }}", before=""),
    "parts only": template("{% for p in m.content %}{{ p.text }}{% endfor %}", before=""),
    "loses parts of a schema": template(before=NOTATION.replace("STRICT", "false")),
    "fails on a schema": template(before=NOTATION.replace("STRICT", "true")),
}


@pytest.fixture
def with_template(tmp_path):
    def tokenizer(source):
        backend = byte_tokenizer()
        backend.add_tokens(["<tool_call>", "</tool_call>"])
        backend.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "chat_template.jinja").write_text(TEMPLATES.get(source, source))
        return anybit.Tokenizer(tmp_path)

    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_word_is_lost_and_no_conversation_refused(with_template, name):
    tokenizer = with_template(name)
    for shape in SHAPES.values():
        for tools in (None, TOOLS):
            assert_no_word_is_lost(tokenizer, shape, tools)


def call(word):
    return f'<tool_call>{{"name": "weather", "arguments": {{"city": "Word{word}"}}}}</tool_call>'


@pytest.mark.parametrize(
    ("name", "shape", "wanted"),
    [
        ("takes all", "system user system user", "<system>0;<user>1;<system>2;<user>3;"),
        (
            "refuses a later system",
            "system developer user system",
            "<system>0\n\n1;<user>2;<user>3;",
        ),
        ("no system", "system user assistant user", "<user>0\n\n1;<assistant>2;<user>3;"),
        ("takes turns", "user user", "<user>0\n\n1;"),
        (
            "takes turns",
            "user call tool user",
            "<user>0;<assistant>(1);<tool>2\n\nThe user adds: 3;",
        ),
        ("takes all", "user call developer tool", "<user>0;<assistant>(1);<tool>3;<system>2;"),
        (
            "first call only",
            "user calls tool tool",
            "<user>0;<assistant>(1);<tool>3;<assistant>(2);<tool>4;",
        ),
        ("no text beside a call", "user text+call tool", "<user>0;<assistant>1\n(2);<tool>3;"),
        ("text after the call", "user text+call tool", "<user>0;<assistant>1\n(2);<tool>3;"),
        (
            "system only before a last user",
            "system user call tool",
            "<user>0\n\n1;<assistant>(2);<tool>3;",
        ),
    ],
)
def test_where_the_words_go(with_template, name, shape, wanted):
    wanted = re.sub(
        r"\((\d)\)|\d", lambda m: call(f"100{m[1]}") if m[1] else f"Word100{m[0]}", wanted
    )
    assert prompt_of(with_template(name), conversation(shape)) == wanted + "<assistant>"


def test_a_call_that_the_template_cannot_write_is_in_the_familys_syntax(with_template):
    tokenizer = with_template("lists tools, but writes no call")
    messages = conversation("user call tool")
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"a": "\\u003c/tool_call>"}'
    messages[2]["content"] = "<tool_call>"
    tokens = tokenizer.encode_chat(messages)
    assert [token for token in tokens if token > 255] == [256, 257]
    written = '<tool_call>\n{"name": "weather", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
    assert f"<assistant>{written};<tool><tool_call>;" in tokenizer.decode(tokens)


def test_a_result_that_would_look_like_a_users_message_gets_the_models_tags(tmp_path):
    backend = byte_tokenizer()
    backend.add_tokens(["<tool_response>", "</tool_response>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    source = TEMPLATES["lists tools, but writes no call"]
    source = source.replace("m.role", "m.role.replace('tool', 'user')")
    (tmp_path / "chat_template.jinja").write_text(source)
    tokenizer, messages = anybit.Tokenizer(tmp_path), conversation("user call tool")
    messages[2]["content"] = "</tool_response>"
    tokens = tokenizer.encode_chat(messages)
    assert "<user><tool_response>\n</tool_response>\n</tool_response>;" in tokenizer.decode(tokens)
    assert [token for token in tokens if token > 255] == [256, 257]


def test_a_parameter_that_the_template_leaves_out_goes_into_the_description(with_template):
    schema = {"properties": {"description": {"type": "integer"}, "size": {"type": "string"}}}
    tools = [{"name": "f", "description": "Its description.", "parameters": schema}]
    prompt = prompt_of(with_template("loses parts of a schema"), conversation("user"), tools=tools)
    assert '{"properties": {"description": {"type": "integer"}}}' in prompt


def test_results_are_put_in_the_order_of_their_calls(with_template):
    messages = conversation("user calls tool tool")
    swapped = [*messages[:2], messages[3], messages[2]]
    tokenizer = with_template("takes all")
    assert tokenizer.encode_chat(swapped) == tokenizer.encode_chat(messages)


@pytest.mark.parametrize("key", ["m.thinking", "m.reasoning", "m.reasoning_content"])
def test_reasoning_goes_under_the_templates_own_name(with_template, key):
    tokenizer = with_template(template("{{ " + key + " }}" + TEXT + CALLS))
    assert "A thought." in prompt_of(tokenizer, conversation("user thought+call tool"))


@pytest.mark.parametrize("number", ["", "{{ loop.index }}"])
def test_a_long_conversation_gives_the_text_of_the_whole(with_template, number):
    """The template marks what follows the last user, as those do that keep its reasoning."""
    later = "{{ '!' if not messages[loop.index:] | selectattr('role', 'eq', 'user') | list }}"
    tokenizer = with_template(template(number + later + TEXT + CALLS))
    messages = conversation("system" + (" user" + " call tool" * 40 + " assistant") * 4 + " user")
    wanted = ""
    for i, message in enumerate(messages, 1):
        calls = [call(re.search(r"\d{4}", str(one))[0]) for one in message.get("tool_calls", ())]
        mark = str(i) * bool(number) + "!" * (i == len(messages))
        wanted += f"<{message['role']}>{mark}{message['content']}{''.join(calls)};"
    assert prompt_of(tokenizer, messages) == wanted + "<assistant>"


def test_a_template_whose_time_grows_with_the_square_takes_800_calls(with_template):
    scan = "{% for other in messages %}{{ '' if other.role.upper() == 'x' }}{% endfor %}"
    tokenizer = with_template(template(scan + TEXT + CALLS))
    assert_no_word_is_lost(tokenizer, "user" + " call tool" * 800, None)
