"""Ollama's /api/chat, /api/generate, /api/embed and /api/embeddings."""

import json
import math
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timezone
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from anybit._core import InvalidArgument
from anybit.llm.generation import Piece
from anybit.llm.search import Found, Searcher
from anybit.protocols.call import Call, Sampling
from anybit.protocols.chat import AnyMessage, scored_tokens
from anybit.protocols.completions import Alternatives
from anybit.protocols.errors import Refusal
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Count, Items, Unsupported
from anybit.protocols.limits import REFUSED_LIMITS
from anybit.protocols.search import MOST_TEXTS, Search
from anybit.protocols.tools import GivenTool, Toolbox
from anybit.system.progress import Progress
from anybit.text.dialect.parts import Part, text_of
from anybit.text.dialect.tools import Json


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class Options(Sampling):
    """Those that say how to load a model, such as `num_ctx`, are ignored."""

    refused = REFUSED_LIMITS

    num_predict: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    repeat_last_n: int | None = None

    def as_fields(self) -> Json:
        """As `Call` has them."""
        fields = {name: getattr(self, name) for name in self.model_fields_set - {"repeat_last_n"}}
        fields |= {"num_predict": None} if (self.num_predict or 0) <= 0 else {}
        fields |= {"seed": None} if self.seed == -1 else {}
        return fields | ({"repetition_penalty": 1} if self.repeat_last_n == 0 else {})


class _Generating(Call):
    streams_lines = True

    stream: bool | None = True
    given_options: Options | None = Field(None, alias="options")
    format: Literal["", "json"] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    _began: float = PrivateAttr(default_factory=time.monotonic)
    _load_seconds: float = PrivateAttr(0)

    def _options(self, **own: Any) -> Json:
        self._load_seconds = time.monotonic() - self._began
        fields = self.given_options.as_fields() if self.given_options else {}
        if self.format:
            fields["json_schema"] = {"type": "object"} if self.format == "json" else self.format
        if self.think is not None:
            fields["enable_thinking"] = bool(self.think)
        return self.model_copy(update=fields).options(
            effort=self.think if isinstance(self.think, str) else None,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            ollama_defaults=True,
            **own,
        )

    @abstractmethod
    def _said(self, text: str, more: Json) -> Json:
        """The members that have a text, and the reasoning or calls."""

    def _head(self, model: str) -> Json:
        return {"model": model, "created_at": timestamp(time.time())}

    def _chunk(self, model: str, parts: Sequence[Part] = (), calls_before: int = 0) -> Json:
        calls = [
            {
                "id": call.id,
                "function": {"index": i, "name": call.name, "arguments": json.loads(call.text)},
            }
            for i, call in enumerate((part for part in parts if part.done), calls_before)
        ]
        more = {"thinking": text_of(parts, "reasoning"), "tool_calls": calls}
        said = self._said(text_of(parts, "text"), {k: v for k, v in more.items() if v})
        return self._head(model) | said | {"done": False}

    def _scores(self, reply: Reply, pieces: Sequence[Piece]) -> Json:
        return {"logprobs": scored_tokens(reply, pieces)} if self.logprobs else {}

    def _ending(self, reply: Reply) -> Json:
        generation, speed = reply.generation, reply.generation.decode_tokens_per_s
        return {
            "done": True,
            "done_reason": "length" if reply.cut_off else "stop",
            "total_duration": _nanoseconds(time.monotonic() - self._began),
            "load_duration": _nanoseconds(self._load_seconds),
            "prompt_eval_count": generation.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(generation.prefill_seconds),
            "eval_count": len(generation.tokens),
            "eval_duration": max(_nanoseconds(len(generation.tokens) / (speed or math.inf)), 1),
        }

    def _only_loading(self) -> Json:
        reason = "unload" if self.keep_alive == 0 else "load"
        return self._chunk(self.model or "") | {"done": True, "done_reason": reason}

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        chunk = self._chunk(model, reply.parts) | self._scores(reply, reply.pieces)
        return chunk | self._ending(reply)

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        """A call is sent once it is whole. One that is cut off comes last, as text."""
        (reply,) = replies
        async for piece in reply.steps():
            if piece.part.done:
                yield self._chunk(model, reply.calls[-1:], len(reply.calls) - 1)
            elif piece.part.kind in ("text", "reasoning") and (piece.part.text or self.logprobs):
                yield self._chunk(model, [piece.part]) | self._scores(reply, [piece])
        rest = "".join(p.written for p in reply.parts if p.kind == "call" and not p.done)
        yield self._chunk(model, [Part("text", rest, rest)]) | self._ending(reply)

    def error_events(self, model: str, refusal: Refusal) -> list[Json]:
        return [refusal.for_ollama()]

    def sign_of_life(self, model: str) -> Json:
        return self._chunk(model)


def _with_images(text: Any, images: Any) -> Any:
    """Ollama's are base64, and go before the text."""
    if not images:
        return text
    if not isinstance(text, str) or not isinstance(images, list):
        raise ValueError("images must be a list, and go with a content that is text")
    urls = (one if ":" in one[:20] else f"data:;base64,{one}" for one in map(str, images))
    pictures = ({"type": "image_url", "url": url, "sent_as": "images"} for url in urls)
    return [*pictures, {"type": "text", "text": text}]


def _as_openais(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    names = {"thinking": "reasoning_content", "tool_name": "name"}
    role = {"role": message["role"].lower()} if isinstance(message.get("role"), str) else {}
    given = {names.get(key, key): value for key, value in message.items() if value}
    content = _with_images(given.get("content", ""), given.pop("images", None))
    return given | {"content": content} | role


class Chat(_Generating):
    messages: Items[Annotated[AnyMessage, BeforeValidator(_as_openais)]] = Field([])
    tools: Items[GivenTool] | None = None

    def _said(self, text: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | more}

    def without_work(self) -> Json | None:
        return None if self.messages else self._only_loading()

    def ask(self) -> Ask:
        """A last message by the assistant is continued."""
        messages = [message.plain() for message in self.messages]
        last = messages[-1]
        is_begun = last["role"] == "assistant" and not last["tool_calls"]
        if is_begun and not last["content"] and len(messages) > 1:
            messages, is_begun = messages[:-1], False
        options = self._options(continue_final_message=is_begun)
        return Ask(self.model, options, messages, tools=Toolbox(self.tools).chosen(None, None))


# Clients hand a `context` back as it is. Ollama's has tokens, and leaves out what ends an answer.
# This one has the conversation as JSON, three bytes to a number. As in Ollama, it has no pictures.
def _packed(messages: Sequence[Json]) -> list[int]:
    data = json.dumps(messages, ensure_ascii=False).encode(errors="surrogatepass") + b"  "
    return [int.from_bytes(data[i : i + 3], "big") for i in range(0, len(data) - 2, 3)]


def _unpacked(context: Sequence[int]) -> list[Json]:
    try:
        messages = json.loads(b"".join(number.to_bytes(3, "big") for number in context))
        return [{"role": one["role"], "content": one["content"]} for one in messages]
    except (ValueError, OverflowError, TypeError, KeyError):
        raise InvalidArgument("context: it must be that of an answer of this server") from None


class Generate(_Generating):
    prompt: str = ""
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Items[Count] | None = None
    images: Items[str] | None = None
    template: Unsupported = None

    def _said(self, text: str, more: Json) -> Json:
        return {"response": text} | more

    def without_work(self) -> Json | None:
        return None if self.prompt or self.suffix or self.images else self._only_loading()

    def _conversation(self, images: Sequence[str] | None = None) -> list[Json]:
        earlier = _unpacked(self.context) if self.context else []
        if self.system:
            others = [one for one in earlier if one["role"] != "system"]
            earlier = [{"role": "system", "content": self.system}, *others]
        return [*earlier, {"role": "user", "content": _with_images(self.prompt, images)}]

    def ask(self) -> Ask:
        if self.raw and (self.system or self.context):
            raise InvalidArgument("a raw prompt takes no system and no context")
        if self.images and (self.raw or self.suffix):
            raise InvalidArgument("images need the chat template, so the prompt cannot be raw")
        if self.raw or self.suffix:
            options = self._options(suffix=self.suffix or None, template_args=None)
            return Ask(self.model, options, prompts=[self.prompt])
        if self.system or self.context or self.images:
            return Ask(self.model, self._options(), self._conversation(self.images))
        options = self._options(think_first=True)
        return Ask(self.model, options, prompts=[self.prompt], as_in_python=True)

    def _ending(self, reply: Reply) -> Json:
        if self.raw or self.suffix or not reply.tokenizer.has_chat_template:
            return super()._ending(reply)
        answer = {"role": "assistant", "content": text_of(reply.parts, "text")}
        return super()._ending(reply) | {"context": _packed([*self._conversation(), answer])}


class _Embedding(Search):
    task = "embedding"

    given_options: Json | None = Field(None, alias="options")


class Embed(_Embedding):
    refused = "prompt"

    input: str | Annotated[Items[str], Field(max_length=MOST_TEXTS)] = ""
    dimensions: Count | None = None
    _began: float = PrivateAttr(default_factory=time.monotonic)

    def find(self, searcher: Searcher, report: Progress) -> Found:
        return searcher.embed(
            [self.input] if isinstance(self.input, str) and self.input else self.input or [],
            dimensions=self.dimensions or None,
            normalize=True,
            truncate=bool(self.truncate),
            report=report,
        )

    def whole(self, found: Found) -> Json:
        return {
            "embeddings": found.values.tolist(),
            "total_duration": _nanoseconds(time.monotonic() - self._began),
            "prompt_eval_count": found.tokens,
        }


class EmbedOne(_Embedding):
    """The older route, whose vector is not normalized."""

    refused = "input"

    prompt: str = ""

    def find(self, searcher: Searcher, report: Progress) -> Found:
        texts = [self.prompt] if self.prompt else []
        return searcher.embed(texts, normalize=False, truncate=bool(self.truncate), report=report)

    def whole(self, found: Found) -> Json:
        return {"embedding": found.values.ravel().tolist()}
