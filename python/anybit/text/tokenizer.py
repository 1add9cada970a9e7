"""Text to token ids and back."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

from anybit._core import FormatError, InvalidArgument, Unsupported
from anybit.text import chat_template, gguf, infill
from anybit.text.chat_template import Message, TooLong
from anybit.text.control_tokens import ControlTokens
from anybit.text.definition import build, read_definition, to_json
from anybit.text.dialect.pictures import Pictures
from anybit.text.dialect.syntaxes import RESULT_TAGS, SYNTAXES, markers_of
from anybit.text.dialect.template import Template
from anybit.text.dialect.tools import Tools, tools_of, with_parsed_calls
from anybit.text.ollama import Preset

_INCOMPLETE = "\ufffd"
#: A long text is counted in pieces of so many characters. A cut adds fewer tokens than the slack.
_PIECE, _SLACK = 2**16, 64


def _encode(tokenizer: Any, text: str, *, add_special_tokens: bool, most: int | None) -> list[int]:
    chat_template.check_length(len(text))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"the text is not UTF-8, at character {error.start}") from None
    if most is not None and len(text) > _PIECE:
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(tokenizer.encode(text[start : start + _PIECE]).ids) - _SLACK
            if count > most:
                raise TooLong(
                    f"the prompt has over {count} tokens, but the model's context length is {most}",
                    count,
                    most,
                )
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


class Tokenizer:
    """A model's tokenizer and chat templates; see `Model.tokenizer`. An adapter's come first."""

    def __init__(
        self, folder: Path, adapter: Path | None = None, preset: Preset | None = None
    ) -> None:
        self.preset = preset or Preset()
        definition = read_definition(folder, adapter)
        # Grammars and control tokens need it later, when the files may be others.
        self._json = to_json(definition.content)
        try:
            self._tokenizer = build(self._json)
        except Exception as error:  # The library raises a plain Exception.
            what = "the tokenizer" if folder.is_file() else "tokenizer.json"
            raise FormatError(f"{folder}: {what} is not valid: {error}") from None
        self._added = definition.content["added_tokens"]
        self._added_spellings = {token["content"] for token in self._added}
        self._named = definition.named
        self._other_ends = (
            gguf.end_tokens(lambda token: self.token_id(token) is not None) + definition.ends
            if folder.is_file()
            else []
        )
        self._has_byte_tokens = "ByteFallback" in str(definition.content.get("decoder"))
        own = chat_template.find_templates(adapter) if adapter else {}
        self._templates = own or chat_template.find_templates(folder)
        self._fitting: dict[str, Template] = {}
        self._for_grammars: dict[tuple[int, ...], Any] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """Their sources, by name; the usual one is `default`."""
        return self._templates

    def fingerprint(self) -> str:
        """Of all that decides a conversation's tokens, and where its answer ends."""
        parts = [self._json, self._named, self._templates, self._other_ends]
        parts += self.preset.opened([])
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def token_id(self, spelling: str) -> int | None:
        token = self._tokenizer.token_to_id(spelling)
        return None if token is None else int(token)

    def for_grammars(self, end_tokens: tuple[int, ...]) -> Any:
        """The vocabulary as llguidance takes it."""
        if end_tokens not in self._for_grammars:
            import llguidance

            try:
                made = llguidance.LLTokenizer(self._json, eos_token=list(end_tokens) or 0)
            except ValueError as error:
                raise Unsupported(f"the bytes of this tokenizer are unknown: {error}") from None
            self._for_grammars[end_tokens] = made
        return self._for_grammars[end_tokens]

    @property
    def _vocabulary(self) -> Any:
        return next(iter(self._for_grammars.values()), None) or self.for_grammars(())

    def is_control(self, token: int) -> bool:
        """Whether a grammar must name this token by its id, and cannot spell it."""
        return bool(self._vocabulary.is_special_token(token))

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be a part of a character. For a special token it is
        its spelling."""
        vocabulary = self._vocabulary
        return (
            bytes(vocabulary.decode_bytes([token])) if 0 <= token < vocabulary.vocab_size else b""
        )

    @property
    def end_tokens(self) -> list[int]:
        """The end tokens that the tokenizer knows, which a config may lack."""
        ids = map(
            self._tokenizer.token_to_id, (self._named.get("eos_token", ""), *self._other_ends)
        )
        return list(dict.fromkeys(token for token in ids if token is not None))

    def is_added(self, spelling: str) -> bool:
        """Whether it is one token wherever it stands."""
        return spelling in self._added_spellings

    @cached_property
    def _control(self) -> ControlTokens:
        known = [*markers_of(*SYNTAXES.values()), *RESULT_TAGS, *infill.MARKERS]
        written = "\n".join([*self._templates.values(), *known])
        return ControlTokens(self._tokenizer, self._added, written, self._json)

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        parse_special: bool = True,
        context_length: int | None = None,
    ) -> list[int]:
        """A special token's spelling in the text, such as `</s>`, becomes that token, unless
        `parse_special` is false.

        A long text that cannot fit `context_length` is refused before all of it is tokenized.
        """
        if not isinstance(text, str):
            raise InvalidArgument(f"text is {text!r:.60}, but must be a string")
        encode = partial(_encode, add_special_tokens=add_special_tokens, most=context_length)
        if parse_special:
            return encode(self._tokenizer, text)
        chat_template.check_length(len(text))
        return self._control.encode(self._control.marked(text), encode)

    def frame(self, texts: int) -> tuple[list[list[int]], int | None]:
        """The special tokens before, between and after one text or two; and how many of those
        belong to the first segment, if there is a second."""
        word = self.encode("a", add_special_tokens=False)
        framed = self._tokenizer.encode_batch(["a" if texts == 1 else ("a", "a")])[0]
        rest, kinds, gaps = list(framed.ids), list(framed.type_ids), []
        for _ in range(texts):
            start = next((i for i in range(len(rest)) if rest[i : i + len(word)] == word), 0)
            gaps.append(rest[:start])
            del rest[: start + len(word)]
        return [*gaps, rest], kinds.index(1) - len(word) if 1 in kinds else None

    @cached_property
    def start_tokens(self) -> list[int]:
        """What every text began with in training. Some tokenizers leave that to their template."""
        (before, _), _ = self.frame(1)
        start = self.token_id(self._named.get("bos_token", ""))
        by_template = any("bos_token" in template for template in self._templates.values())
        return [start] if not before and by_template and start is not None else before

    def chat_template(self, name: str | None = None, *, has_tools: bool = False) -> Template:
        source = chat_template.choose(self._templates, name, has_tools=has_tools)
        return self._fitting.setdefault(
            source, Template(source, self._named, self._added_spellings)
        )

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools | Sequence[Mapping[str, Any]] | None = None,
        template: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        parse_special: bool = False,
        context_length: int | None = None,
        pictures: Pictures | None = None,
    ) -> list[int]:
        """A conversation, up to where the assistant's next turn begins.

        `anybit.Options` explains the options, and `encode` the context length.
        """
        listed = [tool.plain() for tool in tools_of(tools).offered if not tool.deferred]
        given, arguments, listed = chat_template.as_plain_data(
            [messages, template_args or {}, listed]
        )
        if (
            not isinstance(given, list)
            or not isinstance(arguments, dict)
            or "messages" in arguments
        ):
            raise InvalidArgument("messages must be a list, and template_args a dict without them")
        has_tools = bool(listed) or arguments.get("tools") is not None
        chosen = self.chat_template(template, has_tools=has_tools)
        given = [with_parsed_calls(chat_template.tidy(one, chosen.source)) for one in given]
        if not parse_special:
            given = [self._control.marked(message, message["role"]) for message in given]
            arguments, listed = self._control.marked([arguments, listed])
        text = chosen.render(
            given, listed, arguments, continuing=continue_final_message, pictures=pictures
        )
        if pictures:
            text = pictures.write(self._control.split(text, pictures.placeholder))
        encode = partial(_encode, add_special_tokens=False, most=context_length)
        tokens = (
            encode(self._tokenizer, text) if parse_special else self._control.encode(text, encode)
        )
        return (
            pictures.with_rows(tokens, self.token_id(pictures.placeholder)) if pictures else tokens
        )

    def encode_infill(
        self,
        prefix: str,
        suffix: str,
        files: Sequence[tuple[str, str]] = (),
        *,
        context_length: int | None = None,
    ) -> list[int]:
        """A prompt that asks for the text between two others. `files` has the names and texts of
        further files. A special token's spelling in any of them stays text."""
        if not isinstance(prefix, str) or not isinstance(suffix, str):
            raise InvalidArgument("with a suffix, that and the prompt must be strings")
        texts = self._control.marked(chat_template.as_plain_data([prefix, suffix, files]))
        encode = partial(_encode, add_special_tokens=True, most=context_length)
        return self._control.encode(infill.infill_prompt(self.is_added, *texts), encode)

    @cached_property
    def _bytes(self) -> dict[int, int]:
        """The tokens that stand for one byte, where the vocabulary spells them `<0x41>`."""
        if not self._has_byte_tokens:
            return {}
        ids = {self._tokenizer.token_to_id(f"<0x{byte:02X}>"): byte for byte in range(256)}
        return {token: byte for token, byte in ids.items() if token is not None}

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        """The text, by default without special tokens. Stray bytes become U+FFFD, and the rows of
        a picture nothing."""
        tokens = [token for token in tokens if token >= 0]
        # The library gives up on a whole run of byte tokens if one is stray, so it gets valid runs.
        mended: list[int] = []
        for are_bytes, run in groupby(tokens, self._bytes.__contains__):
            if are_bytes:
                valid = bytes(self._bytes[token] for token in run).decode(errors="replace").encode()
                mended += (self._tokenizer.token_to_id(f"<0x{byte:02X}>") or 0 for byte in valid)
            else:
                mended += run
        return str(self._tokenizer.decode(mended, skip_special_tokens=not keep_special))


class TextStream:
    """Turns tokens into text as they come, and never gives out a part of a character.

    A token's text can depend on what precedes it (a leading space, say), so each is decoded
    together with the piece before it.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), keep_special: Sequence[str] = ()
    ) -> None:
        self._decode = tokenizer.decode
        self._kept = {tokenizer.token_id(spelling): spelling for spelling in keep_special}
        tails = (list(context[-length:]) for length in range(1, 9))
        self._context = next((tail for tail in tails if self._is_whole(self._decode(tail))), [])
        self._pending: list[int] = []

    @staticmethod
    def _is_whole(text: str) -> bool:
        return bool(text) and _INCOMPLETE not in text

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        if token in self._kept:
            return self.finish() + self._kept[token]
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def finish(self) -> str:
        """What was held back, without a last character that was cut off."""
        text = self._pending_text().rstrip(_INCOMPLETE)
        self._pending = []
        return text
