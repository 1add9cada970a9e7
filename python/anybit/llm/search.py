"""Embeddings and reranking: from texts to the tokens that the model reads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from anybit import _core
from anybit._core import InvalidArgument
from anybit.llm.options import whole
from anybit.ops._call import call_one
from anybit.system.progress import Progress
from anybit.text.chat_template import TooLong
from anybit.text.sentence_settings import read_settings
from anybit.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# What Qwen3's reranker was trained to read.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_USUAL_TASK = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Found:
    #: A row or a number for each text.
    values: "NDArray[np.float32]"
    #: How many tokens were read.
    tokens: int


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of two texts fits. The longer loses first, and keeps an odd token of the room."""
    if first > second:
        return _shares(second, first, room)[::-1]
    first = min(first, max(room // 2, room - second))
    return first, min(second, room - first)


def _cut(tokens: list[int], limit: int, closing: int) -> list[int]:
    """At most `limit` of the tokens: the first, and the `closing` last ones."""
    if len(tokens) <= limit:
        return tokens
    return tokens[: max(limit - closing, 0)] + tokens[len(tokens) - closing :]


def _listed(name: str, texts: object) -> Sequence[object]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Sequence):
        raise InvalidArgument(f"{name} is {texts!r:.60}, but must be a list of strings")
    return texts


class Searcher:
    def __init__(self, core: _core.Model, path: Path, tokenizer: Tokenizer) -> None:
        self._core = core
        self._tokenizer = tokenizer
        self.settings = read_settings(path, core.context_length)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and not isinstance(prompt, str):
            raise InvalidArgument(f"prompt is {prompt!r:.60}, but must be a string")
        if prompt is not None and name is not None:
            raise InvalidArgument("give either a prompt or a prompt's name")
        prompts, name = self.settings.prompts, name or self.settings.usual_prompt
        if prompt is None and name is not None and name not in list(prompts):
            known = ", ".join(prompts) or "none"
            raise InvalidArgument(f"the model has no prompt named {name!r:.60}; it has: {known}")
        return prompts.get(name or "", "") if prompt is None else prompt

    def _words(self, text: object, prompt: str = "") -> list[int]:
        if not isinstance(text, str):
            raise InvalidArgument(f"a text is {text!r:.60}, but must be a string")
        text = (prompt + text).lower() if self.settings.lowercase else prompt + text
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _check_length(self, what: str, tokens: int, *, truncate: bool) -> None:
        """Two texts that differ only past the limit would get the same result."""
        if tokens > self.settings.limit and not truncate:
            raise TooLong(
                f"{what} has {tokens} tokens, but the model's maximum context length is "
                f"{self.settings.limit}; split it, or set the option truncate to cut it"
            )

    def embed(
        self,
        texts: Sequence[str | Sequence[int]],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        report: Progress | None = None,
    ) -> Found:
        """Token ids are read as they are."""
        if self._core.task != "embedding":
            raise InvalidArgument(f"the model is for {self._core.task}, and gives no embeddings")
        settings = self.settings
        if dimensions is not None and whole("dimensions", dimensions, 31) == 0:
            raise InvalidArgument("dimensions is 0, but must be positive")
        prompt = self._prompt(prompt, prompt_name)
        (before, after), _ = self._tokenizer.frame(1)
        rows = []
        for i, text in enumerate(_listed("texts", texts)):
            row = text if isinstance(text, list) else [*before, *self._words(text, prompt), *after]
            self._check_length(f"text {i}", len(row), truncate=truncate)
            rows.append(_cut(row, settings.limit, len(after)))
        skip = len(before) + len(self._words(prompt)) if prompt and not settings.pools_prompt else 0
        normalize = settings.normalize if normalize is None else bool(normalize)
        size = dimensions or settings.dimensions or 0
        vectors = self._core.embed(rows, [], settings.pooling, normalize, skip, size, report)
        return Found(vectors, sum(map(len, rows)))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        prompt: str | None = None,
        truncate: bool = False,
        report: Progress | None = None,
    ) -> Found:
        if self._judges:
            score = self._ask
        elif self._core.task == "classification" and self._core.output_size == 1:
            score = self._classify
        else:
            raise InvalidArgument("the model is no reranker, which has one label, or is Qwen3's")
        listed = _listed("documents", documents)
        found = score(query, listed, self._prompt(prompt, None), truncate, report)
        if not self.settings.sigmoid:
            return found
        # NumPy's exponential has other bits on other CPUs.
        return Found(call_one("sigmoid", found.values), found.tokens)

    def _classify(
        self,
        query: str,
        documents: Sequence[object],
        prompt: str,
        truncate: bool,
        report: Progress | None,
    ) -> Found:
        (before, between, after), second = self._tokenizer.frame(2)
        frame = len(before) + len(between) + len(after)
        room = max(self.settings.limit - frame, 0)
        asked = self._words(query, prompt)
        rows, seconds = [], []
        for i, words in enumerate(map(self._words, documents)):
            length = frame + len(asked) + len(words)
            self._check_length(f"document {i} with the query", length, truncate=truncate)
            left, right = _shares(len(asked), len(words), room)
            rows.append([*before, *asked[:left], *between, *words[:right], *after])
            seconds.append(len(rows[-1]) if second is None else second + left)
        logits = self._core.embed(rows, seconds, "cls", False, 0, 0, report)
        return Found(logits[:, 0], sum(map(len, rows)))

    @cached_property
    def _judges(self) -> bool:
        """As a classifier, it has the labels yes and no, or their difference."""
        core = self._core
        answers = core.task == "generation" or (
            core.task == "classification" and core.output_size <= 2
        )
        return core.architecture == "qwen3" and answers and self._tokenizer.has_chat_template

    def _question(self, query: str, document: object, task: str) -> list[int]:
        if not (isinstance(query, str) and isinstance(document, str)):
            raise InvalidArgument("the query and each document must be a string")
        if "document" in self._tokenizer.chat_templates.get("default", ""):
            turns = {"system": task} if task else {}
            turns |= {"query": query, "document": document}
        else:
            text = f"<Instruct>: {task or _USUAL_TASK}\n<Query>: {query}\n<Document>: {document}"
            turns = {"system": _JUDGE, "user": text}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return self._tokenizer.encode_chat(messages, template_args={"enable_thinking": False})

    def _ask(
        self,
        query: str,
        documents: Sequence[object],
        prompt: str,
        truncate: bool,
        report: Progress | None,
    ) -> Found:
        """How much likelier the answer is yes than no. What the questions share is read once."""
        import numpy as np

        yes, no = (self._tokenizer.token_id(word) for word in ("yes", "no"))
        if yes is None or no is None:
            raise InvalidArgument("the model is no reranker: it has no tokens for yes and no")
        limit, empty = self.settings.limit, self._question(query, "", prompt)
        if len(empty) >= limit:
            raise TooLong(f"the query leaves no room for a document in {limit} tokens")
        questions = []
        for i, document in enumerate(documents):
            tokens = self._question(query, document, prompt)
            self._check_length(f"document {i} with the query", len(tokens), truncate=truncate)
            closing = len(os.path.commonprefix([tokens[::-1], empty[::-1]]))  # noqa: RUF071
            questions.append(_cut(tokens, limit, closing))
        if self._core.task == "classification":
            labels = self._core.embed(questions, [], "lasttoken", False, 0, 0, report)
            return Found(labels[:, 0] - labels[:, 1:].sum(axis=1), sum(map(len, questions)))
        session = _core.Session(self._core)
        scores = np.zeros(len(documents), np.float32)
        for i, tokens in enumerate(questions):
            held = len(os.path.commonprefix([session.tokens, tokens[:-1]]))  # noqa: RUF071
            session.rewind(held)
            logits = session.feed(tokens[held:])
            scores[i] = logits[yes] - logits[no]
            if report:
                report(i + 1, len(documents))
        return Found(scores, sum(map(len, questions)))
