"""Conversations of the shapes that agents send. Each text in them is a word of its own."""

import itertools
import json
import re

TOOLS = [
    {
        "name": "weather",
        "description": "Word900 of the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Word901"},
                "description": {"type": "string", "description": "Word902"},
                "level": {"enum": [1, 2, 3], "default": 3, "type": "integer"},
                "unit": {"enum": ["Word903", None], "default": None},
                "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
            },
            "required": ["city"],
            "$defs": {
                "stop": {
                    "type": "object",
                    "properties": {"Word904": {"type": "number", "description": "Word905"}},
                }
            },
        },
    },
    {"name": "now", "description": "Word906"},
]
SHAPES = {
    "a system prompt": "system user assistant user",
    "instructions and a developer": "system developer user user",
    "a system message among the turns": "user assistant system user assistant user system",
    "a greeting first": "system assistant user",
    "only a system prompt": "system",
    "two answers in a row, and an empty one": "user assistant assistant user empty user",
    "a call": "system user call tool",
    "two calls in a turn": "user calls tool tool",
    "text and a call": "system user text+call tool text+calls tool tool assistant user",
    "a result and then text": "system user call tool user",
    "a developer between a call and its result": "user call developer tool",
    "a call that was never answered": "user call user",
    "a result of no call": "user tool user assistant tool assistant user",
    "arguments that were cut off": "user cut+call tool",
    "reasoning and text before a call": "user thought+text+call tool",
    "three rounds": "system user call tool call tool assistant user calls tool tool",
}


def conversation(shape):
    words = (f"Word{i}" for i in itertools.count(1000))
    messages, unanswered = [], []
    for kind in shape.split():
        message = {"role": "assistant" if kind == "empty" or "call" in kind else kind}
        has_text = kind != "empty" and ("call" not in kind or "text" in kind)
        message["content"] = next(words) if has_text else ""
        if "thought" in kind:
            message["reasoning_content"] = "A thought."
        for _ in range(("call" in kind) + ("calls" in kind)):
            arguments = json.dumps({"city": next(words)})[: -2 if "cut" in kind else None]
            unanswered.append(f"call_{len(messages)}_{len(unanswered)}")
            function = {"name": "weather", "arguments": arguments}
            call = {"id": unanswered[-1], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if kind == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "unknown"
        messages.append(message)
    return messages


def words_in(value):
    return set(re.findall(r"Word\d+", str(value)))


def prompt_of(tokenizer, messages, **options):
    return tokenizer.decode(tokenizer.encode_chat(messages, **options), keep_special=True)


def assert_no_word_is_lost(tokenizer, shape, tools):
    messages = conversation(shape)
    prompt = prompt_of(tokenizer, messages, tools=tools)
    assert words_in([messages, tools]) - words_in(prompt) == set(), prompt
    return prompt
