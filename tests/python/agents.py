"""Clients that hold a long conversation, each in the shape of a real agent's requests."""

import json
import secrets
import time

from anybit.text.dialect.syntaxes import fill
from scripted import choosing, write_scripted

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
SYSTEM = "You are an agent. " + "Keep to the rules of the project. " * 20
THOUGHT = "Let me think about what to do next, for a while. " * 3


class ChatClient:
    """As the frameworks: it does not send reasoning back."""

    path, showing = "/v1/chat/completions", "/apply-template"

    def __init__(self):
        self.history = [{"role": "system", "content": SYSTEM}]

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def answer_call(self, call, text):
        self.history.append({"role": "tool", "tool_call_id": call, "content": text})

    def body(self):
        tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA}}
        return {"messages": self.history, "tools": [tool]}

    def take(self, made):
        """Gives the ids of the calls, and the tokens of the prompt that were computed."""
        message, usage = made["choices"][0]["message"], made["usage"]
        self.history.append(message | {"reasoning_content": None})
        calls = [call["id"] for call in message.get("tool_calls", ())]
        return calls, usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


class Codex(ChatClient):
    path, showing = "/v1/responses", "/v1/responses/apply-template"

    def __init__(self):
        self.history = [{"role": "developer", "content": "Stay in the sandbox."}]
        self.say("<environment_context>...</environment_context>")

    def answer_call(self, call, text):
        self.history.append({"type": "function_call_output", "call_id": call, "output": text})

    def body(self):
        tools = [{"type": "function", "name": "read", "parameters": SCHEMA}, {"type": "web_search"}]
        return {"instructions": SYSTEM, "input": self.history, "tools": tools, "store": False}

    def take(self, made):
        self.history += made["output"]
        calls, usage = [i["call_id"] for i in made["output"] if "call_id" in i], made["usage"]
        return calls, usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]


class Continuing(Codex):
    """It sends only what is new."""

    previous = None

    def body(self):
        return super().body() | {"store": True, "previous_response_id": self.previous}

    def take(self, made):
        taken = super().take(made)
        self.history, self.previous = [], made["id"]
        return taken


class ClaudeCode:
    """Rebuilt from its documentation for gateways, and from its users' reports."""

    path, showing = "/v1/messages?beta=true", "/v1/messages/apply-template"

    def __init__(self):
        self.history = []

    def say(self, text):
        self.history.append({"role": "user", "content": [{"type": "text", "text": text}]})

    def answer_call(self, call, text):
        result = {"type": "tool_result", "tool_use_id": call, "content": text}
        reminder = {"type": "text", "text": "<system-reminder>Mind the list.</system-reminder>"}
        self.history.append({"role": "user", "content": [result, reminder][: 1 + len(text) % 2]})

    def body(self):
        billing = f"cc_version=2.1.37.0d9; cc_entrypoint=cli; cch={secrets.token_hex(3)[:5]};"
        marked = {"cache_control": {"type": "ephemeral"}}
        system = [f"x-anthropic-billing-header: {billing}", "You are a CLI.", SYSTEM]
        messages = json.loads(json.dumps(self.history))
        messages[-1]["content"][-1] |= marked
        return {
            "model": "claude-any",
            "max_tokens": 32000,
            "system": [{"type": "text", "text": text} | marked for text in system],
            "messages": messages,
            "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}],
            "metadata": {"user_id": "user_1_account__session_2"},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }

    def take(self, made):
        self.history.append({"role": "assistant", "content": made["content"]})
        calls = [block["id"] for block in made["content"] if block["type"] == "tool_use"]
        return calls, made["usage"]["input_tokens"]


CLIENTS = [ChatClient, Codex, Continuing, ClaudeCode]


def write_agent(folder, template, syntax, thinking, **options):
    """A model that reasons, and then calls or answers. Gives the fields that choose which."""
    thought = f"{thinking.opening}{THOUGHT}{thinking.end}{thinking.between}" if thinking else ""
    text = fill(syntax.text, TEXT="I will read it.") if syntax.opening else ""
    calling = thought + text + syntax.write([("read", {"path": "a.txt"})])
    answering = thought + (thinking.answer if thinking else "") + "It is done, as you have asked."
    write_scripted(folder, {"call": [calling], "answer": [answering]}, template, **options)
    return choosing(folder, calling), choosing(folder, answering)


def converse(server, client, calling, answering, turns=30):
    """For each turn but the first, the tokens that were computed, and those that are new: from
    where the client's new text begins to the prompt's end. A token is a byte."""
    calls, figures = [], []
    for turn in range(turns):
        text = f"Turn{turn:02} " + "has some text. " * (1 + turn % 4) + "!" * (turn % 3 == 0)
        client.answer_call(calls[0], text) if calls else client.say(text)
        body = client.body() | {"cache_salt": type(client).__name__}
        prompt = server.prompt(body, client.showing)
        new = prompt[prompt.index(f"Turn{turn:02}") :]
        will_call = turn % 5 < 3
        warmed = server.metrics().get("anybit_tokens_total:warmed", 0)
        response = server.http.post(client.path, json=body | (calling if will_call else answering))
        assert response.status_code == 200, response.text
        calls, computed = client.take(response.json())
        assert len(calls) == will_call, response.text
        figures.append((computed, len(new.encode())))
        for _ in range(100):  # As long as a tool or a person takes.
            if server.metrics().get("anybit_tokens_total:warmed", 0) > warmed:
                break
            time.sleep(0.01)
    return figures[1:]
