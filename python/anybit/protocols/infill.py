"""llama-server's /infill."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated

from pydantic import Field

from anybit.protocols.call import Call
from anybit.protocols.exchange import Ask, Reply
from anybit.protocols.fields import Fields, Items
from anybit.text.dialect.tools import Json

_STOP_TYPES = {"end_token": "eos", "stop_string": "word"}


class File(Fields):
    filename: str = ""
    text: str


class Infill(Call):
    input_prefix: str
    input_suffix: str
    input_extra: Items[File] | None = None
    #: The last of the text before the gap.
    prompt: str = ""
    t_max_predict_ms: Annotated[float, Field(le=1e9)] | None = None

    def ask(self) -> Ask:
        files = [(file.filename, file.text) for file in self.input_extra or ()]
        options = self.options(suffix=self.input_suffix, files=files)
        seconds = max(self.t_max_predict_ms or 0, 0) / 1000
        return Ask(self.model, options, prompts=[self.input_prefix + self.prompt], seconds=seconds)

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        generation = replies[0].generation
        return {
            "content": generation.text,
            "model": model,
            "stop": True,
            "stop_type": _STOP_TYPES.get(generation.stop_reason, "limit"),
            "stopping_word": generation.stop_string or "",
            "truncated": False,
            "tokens_predicted": len(generation.tokens),
            "tokens_evaluated": generation.prompt_tokens,
            "tokens_cached": generation.reused_prefix_len,
        }

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        async for piece in replies[0].steps():
            yield {"content": piece.text, "stop": False}
        yield self.whole(model, replies) | {"content": ""}
