"""Speech to text with Whisper, which hears a window of 30 seconds at a time.

A window is two requests to the engine, and the second finds the pages of the first. The first asks
for one token, whose alternatives tell the language, and whether anyone speaks. The second gives the
segments. If the last of those is cut off, the next window begins where that does.
"""

import hashlib
import math
import re
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import pairwise
from typing import Any

from anybit._core import FormatError, InvalidArgument
from anybit.llm.engine import Engine, EngineGeneration
from anybit.llm.guide import Form
from anybit.llm.loaded import LoadedModel
from anybit.llm.request import Encoded
from anybit.media import MEDIA_TOKEN, Medium
from anybit.media.sound import (
    QUIETEST,
    SAMPLE_RATE,
    Audio,
    Recording,
    is_steady,
    pause_before_sound,
)
from anybit.media.transcript import Segment, Transcript
from anybit.system.files import read_optional_json
from anybit.system.progress import Progress

#: From one timestamp to the next.
_STEP_SAMPLES = 320
#: No speech has fewer samples.
_SHORTEST = SAMPLE_RATE // 10
#: A window that seems silent may end with a first word, so this much of it is heard again.
_OVERLAP = 5 * SAMPLE_RATE
#: As in OpenAI's program: a text that compresses better than this repeats itself, and is tried
#: again at a higher temperature; and a window is silent if the model thinks so and doubts its text.
_REPEATING, _SILENT, _DOUBTFUL = 2.4, 0.6, -1.0
#: Whisper makes up words for a hiss. In a steady sound, this much suspicion of silence is enough.
_SILENT_IF_STEADY = 0.3
#: Recordings that are open at once.
_TOGETHER = 16


def expect_speech_model(model: LoadedModel) -> None:
    if model.task != "transcription":
        raise InvalidArgument(
            "the model hears no speech; use a Whisper, such as openai/whisper-base"
        )


def _compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


class Transcriber:
    """Of one recording. `Model.transcribe` explains the arguments."""

    def __init__(
        self,
        engine: Engine,
        audio: Audio,
        *,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        temperature: float = 0,
        name: str | None = None,
        cache_scope: str | None = None,
    ) -> None:
        model = engine.model
        expect_speech_model(model)
        self._engine, self._tower, self._tokenizer = engine, model._core.tower, model.tokenizer
        self._recording = Recording(audio, name)
        self._scope, self._temperature = cache_scope, temperature
        self._first_timestamp = self._token("notimestamps") + 1
        self._start = self._token("startoftranscript")
        self._task = self._token("translate" if translate else "transcribe")
        # A tokenizer for English alone has the languages' tokens too.
        settings = read_optional_json(model.folder / "generation_config.json")
        self._is_multilingual = settings.get("is_multilingual", model.vocab_size != 51864)
        tokens = range(self._start + 1, self._token("translate"))
        self._languages = {self._tokenizer.decode([t], keep_special=True)[2:-2]: t for t in tokens}
        if not self._is_multilingual:
            self._languages = {"en": self._token("en")}
        self.transcript = Transcript(language=self._code_of(language))

        most = (model.context_length - self._tower.recording_rows) // 2 - 1
        said = f" {prompt.strip()}" if prompt and prompt.strip() else ""
        words = self._tokenizer.encode(said, add_special_tokens=False, parse_special=False)
        self._before = [self._token("startofprev"), *words[-most:]] if words else []

    def _token(self, *names: str) -> int:
        for name in names:
            if (token := self._tokenizer.token_id(f"<|{name}|>")) is not None:
                return token
        raise FormatError(f"the tokenizer is not Whisper's: it has no token <|{names[0]}|>")

    def _code_of(self, language: str | None) -> str | None:
        if not language or str(language).lower() == "auto":
            return None
        if (code := re.split("[-_]", str(language).lower())[0]) not in self._languages:
            raise InvalidArgument(
                f"language is {language!r:.40}, but this model's are: {', '.join(self._languages)}"
            )
        return code

    @property
    def progress(self) -> tuple[float, float]:
        """The seconds that are done, and all as far as they are known."""
        return self.transcript.duration, max(self._recording.seconds, self.transcript.duration)

    def _submit(self, window: Medium, tokens: list[int], **options: Any) -> EngineGeneration:
        prompt = [MEDIA_TOKEN] * self._tower.recording_rows + tokens
        timed = None if options["max_tokens"] == 1 else self._first_timestamp
        encoded = Encoded(prompt, False, Form(self._tokenizer), [window], timed)
        return self._engine.submit(encoded, seed=0, cache_scope=self._scope, **options)

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._start])

    def _segments(self, tokens: list[int], samples: int) -> tuple[list[list[int]], int]:
        """The tokens of those that are whole, and the samples that they cover."""
        timed = [token >= self._first_timestamp for token in tokens]
        cuts = [i + 1 for i, both in enumerate(pairwise(timed)) if all(both)]
        covered = (tokens[cuts[-1] - 1] - self._first_timestamp) * _STEP_SAMPLES if cuts else 0
        if not covered or timed[-2:] == [False, True]:
            cuts, covered = [*cuts, len(tokens)], samples
        return [tokens[a:b] for a, b in pairwise([0, *cuts]) if a < b], min(covered, samples)

    def _add(self, tokens: list[int], seek: int, samples: int, **figures: float) -> None:
        start, end = ((t - self._first_timestamp) * _STEP_SAMPLES for t in (tokens[0], tokens[-1]))
        times = [
            (seek + min(at, samples)) / SAMPLE_RATE for at in (start, end if end > 0 else samples)
        ]
        if (text := self._text(tokens)).strip() and start < samples:
            segments = self.transcript.segments
            hundredths = seek * 100 // SAMPLE_RATE
            segments.append(
                Segment(len(segments), times[0], times[1], text, tokens, hundredths, **figures)
            )

    def _hear(
        self, window: Medium, seek: int, steady: bool
    ) -> Generator[EngineGeneration, None, int]:
        """Gives how many of its samples are done with."""
        (samples,) = window.shape
        yield (
            first := self._submit(
                window, [self._start], max_tokens=1, logprobs=100, logit_bias={self._start + 1: 1e4}
            )
        )
        likely = dict(first.logprobs[0].alternatives)
        no_speech = math.exp(likely.get(self._token("nospeech", "nocaptions"), -math.inf))
        if steady and no_speech > _SILENT_IF_STEADY:
            return samples
        language = self.transcript.language or max(
            self._languages, key=lambda code: likely.get(self._languages[code], -math.inf)
        )
        opening = [self._languages[language], self._task] if self._is_multilingual else []
        prompt = [*self._before, self._start, *opening]
        higher = [fifths / 5 for fifths in range(1, 6) if fifths / 5 > self._temperature]
        for temperature in (self._temperature, *higher):
            yield (
                answer := self._submit(
                    window, prompt, max_tokens=None, logprobs=0, temperature=temperature
                )
            )
            logprob = math.fsum(one.logprob for one in answer.logprobs) / (len(answer.tokens) + 1)
            if no_speech > _SILENT and logprob < _DOUBTFUL:
                return samples - _OVERLAP * (samples == self._tower.most_samples)
            if (ratio := _compression_ratio(self._text(answer.tokens))) <= _REPEATING:
                break
        self.transcript.language = language
        segments, covered = self._segments(answer.tokens, samples)
        for tokens in segments:
            self._add(
                tokens,
                seek,
                samples,
                temperature=temperature,
                avg_logprob=logprob,
                compression_ratio=ratio,
                no_speech_prob=no_speech,
            )
        return covered

    def steps(self) -> Generator[EngineGeneration | None]:
        """Each request must have ended before the next step. None is a window without sound."""
        seek = 0
        try:
            while len(samples := self._recording.peek(self._tower.most_samples)):
                covered = len(samples)
                # The first segment of a window begins within its first second.
                if (pause := pause_before_sound(samples)) > SAMPLE_RATE:
                    covered = (pause - _SHORTEST) // _STEP_SAMPLES * _STEP_SAMPLES
                    yield None
                elif covered >= _SHORTEST and samples.max() - samples.min() > 2 * QUIETEST:
                    window = Medium((covered,), hashlib.sha256(samples.data).digest(), samples.view)
                    covered = yield from self._hear(window, seek, is_steady(samples))
                else:
                    yield None
                self._recording.skip(covered)
                seek += covered
                self.transcript.duration = seek / SAMPLE_RATE
        finally:
            self._recording.close()


def run_together(transcribers: Sequence[Transcriber], report: Progress | None) -> Iterator[None]:
    """It pauses after each step, when there may be new segments."""
    waiting = deque(one.steps() for one in transcribers)
    running: deque[tuple[Generator[EngineGeneration | None], EngineGeneration | None]] = deque()
    try:
        while waiting or running:
            while waiting and len(running) < _TOGETHER:
                running.append((waiting.popleft(), None))
            steps, request = running[0]
            if request:
                request.finish()
            running.popleft()
            for request in steps:
                running.append((steps, request))
                break
            if report:
                shares = (
                    done / total for done, total in (t.progress for t in transcribers) if total
                )
                report(round(1000 * sum(shares)), 1000 * len(transcribers))
            yield
    finally:
        for steps, request in running:
            if request:
                request.close()
            steps.close()
