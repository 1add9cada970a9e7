"""The pictures of a conversation, on their way into its prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from anybit._core import Error, InvalidArgument
from anybit.llm.loaded import LoadedModel
from anybit.media import Medium
from anybit.media.parts import (
    MOST_PICTURES,
    Source,
    count_pictures,
    is_picture,
    parts_of,
    picture_in,
)
from anybit.text.chat_template import TooLong
from anybit.text.dialect.pictures import Pictures


def with_images(messages: Sequence[Any], images: Sequence[Source]) -> list[Any]:
    """They go before the text of the last user's message."""
    if not isinstance(images, list | tuple):
        raise InvalidArgument(f"images is {images!r:.60}, but must be a list of pictures")
    roles = [isinstance(one, Mapping) and one.get("role") for one in messages]
    if "user" not in roles:
        raise InvalidArgument("images need a user's message to go with")
    place = len(roles) - 1 - roles[::-1].index("user")
    last = messages[place]
    own = parts_of(last) or [{"type": "text", "text": last.get("content") or ""}]
    parts = [*({"type": "image", "image": image} for image in images), *own]
    return [*messages[:place], {**last, "content": parts}, *messages[place + 1 :]]


class Gallery:
    """Takes the pictures out of one conversation."""

    def __init__(self, model: LoadedModel, context_length: int, *, open_paths: bool) -> None:
        self._model, self._room, self._open_paths = model, context_length, open_paths
        self._rows = 0
        self._tiles: list[list[Medium]] = []
        self.pictures: Pictures | None = None

    def _word_for(self, part: Mapping[str, Any]) -> str:
        processor = self._model._processor
        layout, tiles = processor.lay_out(picture_in(part, open_paths=self._open_paths))
        self._rows += sum(piece for piece in layout.prompt if isinstance(piece, int))
        if self._rows > self._room:
            size = f"the pictures have {self._rows} tokens or more"
            raise TooLong(
                f"{size}, but the model's context length is {self._room}", self._rows, self._room
            )
        self.pictures = self.pictures or Pictures(
            processor.family.placeholder, processor.family.around
        )
        self._tiles.append(tiles)
        return self.pictures.add(layout.prompt)

    def _as_text(self, part: Mapping[str, Any], role: object) -> dict[str, str]:
        """An agent cannot take back what a tool has given, so that never fails its request."""
        try:
            text = self._word_for(part)
        except Error as error:
            if isinstance(error, TooLong | MemoryError):
                raise
            if role != "tool":
                error.args = (f"{part.get('sent_as', part['type'])}: {error}",)
                raise
            cause = error if self._model.takes_pictures else "this model reads only text"
            text = f"[image left out: {cause}]"
        return {"type": "text", "text": text}

    def take(self, messages: Sequence[Any]) -> list[Any]:
        """The messages, with a word in place of each picture."""
        if (count := count_pictures(messages)) > MOST_PICTURES and self._model.takes_pictures:
            raise TooLong(f"the prompt has {count:,} pictures, and the limit is {MOST_PICTURES}")

        def without(message: Any) -> Any:
            if not any(map(is_picture, parts := parts_of(message))):
                return message
            role = message.get("role")
            return {
                **message,
                "content": [self._as_text(p, role) if is_picture(p) else p for p in parts],
            }

        return list(map(without, messages))

    @property
    def media(self) -> list[Medium]:
        """Once the prompt is written."""
        order = self.pictures.order if self.pictures else ()
        return [tile for number in order for tile in self._tiles[number]]
