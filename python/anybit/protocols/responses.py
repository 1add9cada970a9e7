"""OpenAI's /v1/responses."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cache, cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, TypeAdapter, model_validator

from anybit.protocols.call import Call, blocks, new_id
from anybit.protocols.chat import scored_tokens
from anybit.protocols.completions import Alternatives
from anybit.protocols.errors import Refusal
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Items, Unsupported
from anybit.protocols.limits import FormatSettings
from anybit.protocols.memory import Memory
from anybit.protocols.response_items import CALL_ITEMS, InputReference, Item, messages_of
from anybit.protocols.tools import CustomInput, GivenTool, Toolbox, ToolChoice
from anybit.text.dialect.parts import Part
from anybit.text.dialect.tools import Json

_ITEMS = TypeAdapter(Items[Item])
#: By the type of an item, the beginning of the events that stream it.
_STREAMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


def not_found(name: str, param: str | None = None) -> Refusal:
    """The same for another client's, so that nobody learns of those."""
    reason = f"no stored response or item has the id {name!r:.80}; send the whole conversation"
    return (
        Refusal(400, f"{param}: {reason}", param, "previous_response_not_found")
        if param
        else Refusal(404, reason)
    )


class Response(Call):
    names_events = True

    input: str | Items[Item] | None = None
    instructions: str | None = None
    tools: Items[GivenTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: FormatSettings | None = None
    top_logprobs: Alternatives | None = None
    include: Items[str] | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    background: Unsupported = None
    moderation: Unsupported = None

    _id: str = PrivateAttr(default_factory=lambda: new_id(""))
    _created: int = PrivateAttr(default_factory=lambda: int(time.time()))
    #: The body as it came; this turn's items, with references resolved; and those before.
    _body: Json = PrivateAttr(default_factory=dict)
    _own: list[Json] = PrivateAttr(default_factory=list)
    _earlier: list[Json] = PrivateAttr(default_factory=list)
    _memory: Memory | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _with_body(cls, given: Any, validate: Any) -> "Response":
        made: Response = validate(given)
        if not (made.input or made.input == "" or made.previous_response_id):
            raise ValueError("input: a request needs this, or a previous_response_id")
        made._body = given
        is_text = isinstance(made.input, str)
        made._own = (
            [{"role": "user", "content": made.input}] if is_text else given.get("input") or []
        )
        return made

    @property
    def _scored(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())

    @cached_property
    def _toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def recall(self, memory: Memory) -> None:
        @cache
        def output_of(response: str) -> dict[str, Json]:
            turn = memory.turn(f"resp_{response}")
            return {item["id"]: item for item in turn["response"]["output"]} if turn else {}

        def referred(name: str) -> Json:
            """Each only once, or a small request could make a huge prompt."""
            items = output_of(name.partition("_")[2].partition("_")[0])
            if name not in items:
                raise not_found(name, "input")
            return items.pop(name)

        if before := self.previous_response_id:
            if (turns := memory.turns(before)) is None:
                raise not_found(before, "previous_response_id")
            self._earlier = [
                i for one in turns for i in (*one["input"], *one["response"]["output"])
            ]
        for i, item in enumerate(self.input if isinstance(self.input, list) else ()):
            if isinstance(item, InputReference):
                self._own[i] = referred(item.id)
        self._memory = None if self.store is False or not memory.store.most_bytes else memory

    def ask(self) -> Ask:
        logprobs = self.top_logprobs or 0 if self._scored else None
        options = self.options(logprobs=logprobs, form=self.text)
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += messages_of(_ITEMS.validate_python(self._earlier + self._own), self._toolbox)
        tools = self._toolbox.chosen(self.tool_choice, self.parallel_tool_calls)
        return Ask(self.model, options, messages or [{"role": "user", "content": ""}], tools=tools)

    def _call(self, part: Part, *, whole: bool) -> Json:
        kind, text = self._toolbox.kind_of(part.name), part.text if whole else ""
        given, namespace = self._toolbox.given.get(part.name, (None, None))
        item, member = CALL_ITEMS.get(kind, CALL_ITEMS["function"])
        call: Json = {"type": item, "call_id": part.id}
        if item in _STREAMS:
            call |= {"name": (given and given.name) or part.name}
            call |= {"namespace": namespace} if namespace else {}
            return call | {member: CustomInput().add(text) if kind == "custom" else text}
        arguments = json.loads(text) if whole and part.done else {}
        arguments = {"type": "exec", "env": {}} | arguments if kind == "local_shell" else arguments
        return (
            call | {member: arguments} | ({"execution": "client"} if kind == "tool_search" else {})
        )

    def _item(self, index: int, part: Part, reply: Reply | None) -> Json:
        """Without `reply`, as it is before its first word."""
        status = "completed" if reply else "in_progress"
        is_last = reply and reply.cut_off and index == len(reply.parts) - 1
        if reply and not part.done and (is_last or part.kind == "call"):
            status = "incomplete"
        item = {"id": f"{part.kind}_{self._id}_{index}", "status": status}
        if part.kind == "call":
            return item | self._call(part, whole=bool(reply))
        content = [self._content(part, reply)] if reply else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _content(self, part: Part, reply: Reply | None) -> Json:
        text = part.text if reply else ""
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = scored_tokens(reply, reply.pieces) if reply and self._scored else []
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _begun(self, model: str) -> Json:
        echoed = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}
        return self.model_dump(include=echoed | {"previous_response_id"}) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self._body.get("tool_choice") or "auto",
            "tools": self._body.get("tools") or [],
            "store": self._memory is not None,
            "usage": None,
        }

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        prompt, answer = reply.generation.prompt_tokens, len(reply.generation.tokens)
        cached = {"cached_tokens": reply.generation.reused_prefix_len, "cache_write_tokens": 0}
        response: Json = self._begun(model) | {
            "status": "incomplete" if reply.cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
            "output": [self._item(index, part, reply) for index, part in enumerate(reply.parts)],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": cached,
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": prompt + answer,
            },
        }
        if self._memory:
            turn = {"input": self._own, "response": response}
            self._memory.keep(response["id"], self.previous_response_id or None, turn)
        return response

    def _block_events(
        self, stage: str, index: int, part: Part, reply: Reply, text: CustomInput
    ) -> Iterator[Json]:
        def event(kind: str, **fields: Any) -> Json:
            return {"type": f"response.{kind}", "output_index": index, **fields}

        is_call, begun = part.kind == "call", self._item(index, part, None)
        stream = _STREAMS.get(begun["type"])
        place: Json = {"item_id": begun["id"]} | ({} if is_call else {"content_index": 0})
        more: Json = {"logprobs": []} if part.kind == "text" else {}
        if stage == "start" and stream:
            yield event("output_item.added", item=begun)
            if not is_call:
                yield event("content_part.added", part=self._content(part, None), **place)
        elif stage == "delta" and stream:
            delta = text.add(part.text) if "input" in begun else part.text
            yield event(f"{stream}.delta", delta=delta, **place, **more)
        elif stage == "stop":
            item = self._item(index, part, reply)
            own: Json = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            if stream:
                yield event(f"{stream}.done", **own or {"text": part.text}, **place, **more)
            else:  # Its arguments are an object, so it comes whole.
                yield event("output_item.added", item=item)
            if not is_call:
                yield event("content_part.done", part=self._content(part, reply), **place)
            yield event("output_item.done", item=item)

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": self._begun(model)}
        yield self.sign_of_life(model)
        text = CustomInput()
        async for stage, index, part in blocks(replies[0]):
            text = CustomInput() if stage == "start" else text
            events = self._block_events(stage, index, part, replies[0], text)
            # The last events of a block have all its log probabilities.
            for event in await asyncio.to_thread(list, events) if stage == "stop" else events:
                yield event
        response = await asyncio.to_thread(self.whole, model, replies)
        yield {"type": f"response.{response['status']}", "response": response}

    def error_events(self, model: str, refusal: Refusal) -> list[Json]:
        error = {"code": refusal.code or "invalid_prompt", "message": str(refusal)}
        failed = self._begun(model) | {"status": "failed", "error": error}
        told = {"type": "error", **error, "param": refusal.param}
        return [told, {"type": "response.failed", "response": failed}]

    def sign_of_life(self, model: str) -> Json:
        """Codex waits for events, and does not count comments."""
        return {"type": "response.in_progress", "response": self._begun(model)}

    def numbered(self, event: Json, number: int) -> Json:
        return {"type": event["type"], "sequence_number": number} | event
