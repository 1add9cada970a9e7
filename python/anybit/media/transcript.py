"""What was said in a recording, as text and as subtitles."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Segment:
    """The fields are those of OpenAI's `verbose_json`. Times are in seconds."""

    id: int
    start: float
    end: float
    #: As the model has written it, as a rule after a space.
    text: str
    #: With the timestamps before and after the text.
    tokens: list[int]
    #: The rest is of its window of 30 seconds, which begins at `seek` hundredths of a second.
    seek: int
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


def _times(segment: Segment, point: str) -> str:
    def time(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{time(segment.start)} --> {time(segment.end)}"


def _line(segment: Segment) -> str:
    """Nothing in it may end a cue, or begin another."""
    return re.sub("-+>", "->", " ".join(segment.text.split()))


def _vtt_cue(segment: Segment) -> str:
    text = _line(segment).replace("&", "&amp;").replace("<", "&lt;")
    return f"{_times(segment, '.')}\n{text}\n\n"


#: By a format's name: what it begins with, and what each segment adds.
FORMATS: dict[str, tuple[str, Callable[[Segment], str]]] = {
    "text": ("", lambda segment: f"{_line(segment)}\n"),
    "srt": ("", lambda s: f"{s.id + 1}\n{_times(s, ',')}\n{_line(s)}\n\n"),
    "vtt": ("WEBVTT\n\n", _vtt_cue),
}


@dataclass
class Transcript:
    """What `Model.transcribe` gives."""

    segments: list[Segment] = field(default_factory=list)
    #: A code such as `en`. It is None if none was given, and nothing was said.
    language: str | None = None
    #: Of the recording, in seconds.
    duration: float = 0

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def _as(self, name: str) -> str:
        opening, write = FORMATS[name]
        return opening + "".join(map(write, self.segments))

    @property
    def srt(self) -> str:
        return self._as("srt")

    @property
    def vtt(self) -> str:
        return self._as("vtt")

    def as_json(self) -> dict[str, Any]:
        return {"text": self.text} | asdict(self)
