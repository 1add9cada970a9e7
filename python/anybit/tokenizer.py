"""Text to token ids and back."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anybit import chat_template
from anybit._core import FileError, FormatError, InvalidArgument
from anybit.chat_template import Message
from anybit.files import read_optional_json, read_text

_INCOMPLETE = "\ufffd"


def _with_added_tokens(text: str, added: list[Any]) -> str:
    """transformers also takes the tokens that only tokenizer_config.json lists."""
    # Only this list is parsed at first, since the vocabulary takes long.
    found = re.search(r'"added_tokens"\s*:\s*\[', text)
    listed = json.JSONDecoder().raw_decode(text, found.end() - 1)[0] if found else []
    known = {token["content"] for token in listed}
    lacking = [token for token in added if token["content"] not in known]
    if not lacking:
        return text
    whole = json.loads(text)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    whole["added_tokens"] = listed + [plain | token for token in lacking]
    return json.dumps(whole)


def _parse(text: str, added: list[Any]) -> Any:
    """Without the settings for training batches, which would cut or pad a prompt unasked."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(_with_added_tokens(text, added))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and newer.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    """A model's tokenizer and chat template; see `Model.tokenizer`. An adapter's come first."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        def find(name: str) -> Path:
            return adapter / name if adapter and (adapter / name).exists() else folder / name

        path = find("tokenizer.json")
        if not path.exists():
            raise FileError(
                f"{folder} has no tokenizer.json; load the tokenizer in transformers and call "
                "save_pretrained to get one"
            )
        text = read_text(path)
        config = read_optional_json(find("tokenizer_config.json"))
        try:
            added = config.get("added_tokens_decoder") or {}
            self._tokenizer = _parse(
                text, [added[i] | {"id": int(i)} for i in sorted(added, key=int)]
            )
        except Exception as error:  # The library raises a plain Exception.
            raise FormatError(f"{path}: not a valid tokenizer: {error}") from None

        own = chat_template.find_template(adapter) if adapter else None
        self._template = own or chat_template.find_template(folder)
        self._special_tokens: dict[str, str] = {}
        for source in (read_optional_json(find("special_tokens_map.json")), config):
            for key, value in source.items():
                token = value.get("content") if isinstance(value, dict) else value
                if key.endswith("_token") and isinstance(token, str):
                    self._special_tokens[key] = token

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    @property
    def end_tokens(self) -> list[int]:
        """The end token that the tokenizer names, which a config may lack."""
        token = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the text is not UTF-8, at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """A conversation, up to where the assistant's next turn begins."""
        if self._template is None:
            raise InvalidArgument("the model has no chat template, so it takes plain text only")
        for message in messages:
            if not (isinstance(message, Mapping) and "role" in message and "content" in message):
                raise InvalidArgument(
                    f"a message must have a role and a content, not be {message!r:.60}"
                )
        text = chat_template.render(self._template, messages, self._special_tokens)
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


class TextStream:
    """Turns tokens into text as they come, and never gives out a part of a character.

    A token's text can depend on what precedes it (a leading space, say), so each is decoded
    together with the piece before it.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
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
