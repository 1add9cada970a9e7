"""How often a trained model's tool calls are valid and right, beside llama-server's on one file.

Usage: tool_calls.py MODEL.gguf LLAMA_SERVER [OPTION...], where the options are llama-server's.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import httpx
import jsonschema

from servers import running

Json = dict[str, Any]
TEXT, NUMBER, WHOLE = {"type": "string"}, {"type": "number"}, {"type": "integer"}


def _tool(name: str, description: str, optional: str = "", **properties: Json) -> Json:
    required = [key for key in properties if key != optional]
    schema = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": description}
    return {
        "type": "function",
        "function": function | {"parameters": schema | {"additionalProperties": False}},
    }


def _one_of(choices: str) -> Json:
    return TEXT | {"enum": choices.split()}


TOOLS = [
    _tool(
        "get_weather",
        "The weather in a city.",
        "unit",
        city=TEXT,
        unit=_one_of("celsius fahrenheit"),
    ),
    _tool(
        "convert_money",
        "Converts money.",
        amount=NUMBER,
        source=_one_of("USD EUR JPY"),
        target=_one_of("USD EUR JPY"),
    ),
    _tool("set_timer", "Starts a timer.", minutes=WHOLE),
    _tool("write_file", "Writes a text file.", path=TEXT, text=TEXT),
    _tool(
        "add_to_list", "Adds items to the shopping list.", items={"type": "array", "items": TEXT}
    ),
    _tool("find_order", "Gives the id of a customer's last order.", customer=TEXT),
    _tool("cancel_order", "Cancels an order.", order_id=TEXT, refund={"type": "boolean"}),
]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
#: The messages, and the names and arguments of the calls that are right.
Task = tuple[list[Json], list[tuple[str, Json]]]


def _tasks() -> Iterator[Task]:
    """Ten kinds, five times each."""
    cities = ["Oslo", "Lima", "Cairo", "Hanoi", "Zürich"]
    foods = ["milk", "eggs", "rice", "apples", "tea", "salt"]
    for i, city in enumerate(cities):
        other, count, order = cities[i - 1], 7 + 6 * i, f"A-{4105 + 37 * i}"
        line = f'print("{city}")'
        asked: dict[str, list[tuple[str, Json]]] = {
            f"What is the weather in {city}, in Fahrenheit?": [
                ("get_weather", {"city": city, "unit": "fahrenheit"})
            ],
            f"Get the weather in both {city} and {other}.": [
                ("get_weather", {"city": one}) for one in (city, other)
            ],
            f"How many yen are {count}.50 euros?": [
                ("convert_money", {"amount": count + 0.5, "source": "EUR", "target": "JPY"})
            ],
            f"Set a timer for {i + 2} hours.": [("set_timer", {"minutes": 60 * (i + 2)})],
            f"Write the line {line} to the file src/{i}.py": [
                ("write_file", {"path": f"src/{i}.py", "text": line})
            ],
            f"Put {foods[i]} and {foods[i + 1]} on my shopping list.": [
                ("add_to_list", {"items": foods[i : i + 2]})
            ],
            f"Cancel order {order}, with no refund.": [
                ("cancel_order", {"order_id": order, "refund": False})
            ],
            f"In which country is {city}? Answer in one word.": [],
        }
        yield from (([{"role": "user", "content": text}], calls) for text, calls in asked.items())

        def after(text: str, name: str, arguments: Json, result: Json) -> list[Json]:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": "call_1", "type": "function", "function": function}
            return [
                {"role": "user", "content": text},
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "call_1", "content": json.dumps(result)},
            ]

        text = "Cancel the last order of Ada Lund, with a refund."
        messages = after(text, "find_order", {"customer": "Ada Lund"}, {"order_id": order})
        yield messages, [("cancel_order", {"order_id": order, "refund": True})]
        yield after(f"Is it warm in {city}?", "get_weather", {"city": city}, {"celsius": count}), []


def _is_valid(name: str, arguments: Any) -> bool:
    return name in SCHEMAS and bool(
        jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments)
    )


def _calls_of(message: Json, *, from_text: bool) -> list[tuple[str, Any]]:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(one["name"], json.loads(one["arguments"])) for one in functions]
    left = re.findall(r"(?s)<tool_call>(.*?)</tool_call>", message.get("content") or "")
    return calls + [(one["name"], one["arguments"]) for one in map(json.loads, left * from_text)]


def _judge(
    answer: httpx.Response, wanted: list[tuple[str, Json]], *, from_text: bool
) -> tuple[bool, bool]:
    """Valid: it has calls just if it should, and they fit their schemas. Right: they have the
    wanted values too. With `from_text`, calls that the server has left in the text count."""
    try:
        calls = _calls_of(answer.json()["choices"][0]["message"], from_text=from_text)
    except (LookupError, TypeError, ValueError):
        return False, False
    valid = bool(calls) == bool(wanted) and all(_is_valid(*one) for one in calls)
    pairs = zip(calls, wanted, strict=False)
    same = (
        all(a[0] == b[0] and all(a[1].get(k) == v for k, v in b[1].items()) for a, b in pairs)
        if valid
        else False
    )
    return valid, same and len(calls) == len(wanted)


def main() -> None:
    model, peer, *options = sys.argv[1:]
    commands = {
        "anybit": [sys.executable, "-m", "anybit", "serve", model, "--no-cache"],
        "llama-server": [peer, "--model", model, "--jinja", "--ctx-size", "4096", *options],
    }
    settings = {"tools": TOOLS, "temperature": 0, "max_tokens": 160, "parallel_tool_calls": True}
    settings["chat_template_kwargs"] = {"enable_thinking": False}
    for name, command in commands.items():
        with running(*command) as client:
            answers = [
                (client.post("/v1/chat/completions", json=settings | {"messages": asked}), wanted)
                for asked, wanted in _tasks()
            ]
        for from_text, how in ((False, "as served"), (True, "with the calls in its text")):
            verdicts = [_judge(*one, from_text=from_text) for one in answers]
            valid, right = map(sum, zip(*verdicts, strict=True))
            print(f"{name}, {how}: {valid} valid and {right} right of {len(answers)}", flush=True)


if __name__ == "__main__":
    main()
