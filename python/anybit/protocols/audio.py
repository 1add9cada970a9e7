"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations. Their bodies are forms."""

import math
from collections.abc import AsyncIterator
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from anybit.media.transcript import Transcript
from anybit.protocols.call import Streamed
from anybit.protocols.fields import Items, Unsupported
from anybit.text.dialect.tools import Json


def _own_model(name: str) -> str | None:
    """Clients that insist on one of OpenAI's names get the server's model for speech."""
    is_theirs = name == "whisper-1" or (name.startswith("gpt-") and "transcribe" in name)
    return None if is_theirs else name


class Transcription(Streamed):
    task = "transcription"
    translates: ClassVar[bool] = False

    model: Annotated[str, AfterValidator(_own_model)] | None = None
    file: Annotated[bytes, Field(strict=True)]
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    timestamp_granularities: Items[Literal["segment"]] | None = None
    include: Unsupported = None
    known_speaker_names: Unsupported = None

    def options(self) -> Json:
        own = self.model_dump(include={"language", "prompt", "temperature"})
        return own | {"translate": self.translates, "name": "file"}

    def whole(self, transcript: Transcript) -> Json | str:
        usage = {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
        if self.response_format == "verbose_json":
            task = "translate" if self.translates else "transcribe"
            language = transcript.language or "unknown"
            return transcript.as_json() | {"task": task, "language": language} | usage
        if self.response_format == "json":
            return {"text": transcript.text} | usage
        return {"srt": transcript.srt, "vtt": transcript.vtt}.get(
            self.response_format, transcript.text + "\n"
        )

    async def events(self, growing: AsyncIterator[Transcript]) -> AsyncIterator[Json]:
        sent, text = 0, ""
        async for transcript in growing:
            for segment in transcript.segments[sent:]:
                delta = segment.text if sent else segment.text.lstrip()
                sent, text = sent + 1, text + delta
                yield {"type": "transcript.text.delta", "delta": delta}
        yield {"type": "transcript.text.done", "text": text}


class Translation(Transcription):
    translates = True
