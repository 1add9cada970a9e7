"""What `anybit run` and `anybit chat` ask of their user's own server. It is not a public API."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict

from anybit.protocols.call import Call
from anybit.protocols.errors import Refusal
from anybit.protocols.exchange import Ask, Reply
from anybit.system.process_memory import memory_figures
from anybit.text.dialect.tools import Json


class OwnCall(Call):
    streams_lines = True

    prompt: str | list[Json]
    #: Those of `Model.generate`.
    arguments: Json

    def ask(self) -> Ask:
        if isinstance(self.prompt, str):
            return Ask(self.model, self.arguments, prompts=[self.prompt], as_in_python=True)
        return Ask(self.model, self.arguments, self.prompt, as_in_python=True)

    def whole(self, model: str, replies: Sequence[Reply]) -> Json:
        return replies[0].generation.outcome() | memory_figures()

    async def events(self, model: str, replies: Sequence[Reply]) -> AsyncIterator[Json]:
        async for piece in replies[0].steps():
            yield {"text": piece.text, "part": asdict(piece.part)}
        yield {"outcome": self.whole(model, replies)}

    def error_events(self, model: str, refusal: Refusal) -> list[Json]:
        return [refusal.for_ollama()]

    def sign_of_life(self, model: str) -> Json:
        return {}
