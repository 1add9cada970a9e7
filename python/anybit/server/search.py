"""OpenAI's embeddings, and reranking as Cohere and Jina define it."""

import base64
from abc import abstractmethod
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, StrictInt

from anybit.progress import Progress
from anybit.search import Found, Searcher
from anybit.server.protocol import Count, Fields, new_id
from anybit.server.tools import Json

_MOST_TEXTS = 2048


class Search(Fields):
    """A request's body."""

    model: str | None = None

    @abstractmethod
    def find(self, searcher: Searcher, report: Progress) -> Found: ...

    @abstractmethod
    def whole(self, found: Found) -> Json: ...


class Embeddings(Search):
    input: (
        str
        | Annotated[list[StrictInt], Field(min_length=1)]
        | Annotated[list[str | list[StrictInt]], Field(min_length=1, max_length=_MOST_TEXTS)]
    )
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    prompt_name: str | None = None

    def find(self, searcher: Searcher, report: Progress) -> Found:
        given = self.input
        texts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        return searcher.embed(
            texts,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            report=report,
        )

    def whole(self, found: Found) -> Json:
        vectors = (
            [base64.b64encode(row.tobytes()).decode() for row in found.values]
            if self.encoding_format == "base64"
            else found.values.tolist()
        )
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        return {"object": "list", "data": data}


class Document(Fields):
    text: str


class Rerank(Search):
    query: str
    documents: list[str | Document] = Field(
        max_length=_MOST_TEXTS, validation_alias=AliasChoices("documents", "texts")
    )
    top_n: Count | None = None
    return_documents: bool | None = None
    instruction: str | None = None

    def _texts(self) -> list[str]:
        return [given if isinstance(given, str) else given.text for given in self.documents]

    def find(self, searcher: Searcher, report: Progress) -> Found:
        return searcher.rerank(self.query, self._texts(), prompt=self.instruction, report=report)

    def whole(self, found: Found) -> Json:
        scores, texts = found.values.tolist(), self._texts()
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n or None]
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": {"text": texts[i]}} if self.return_documents else {})
            for i in best
        ]
        return {"id": new_id("rerank-"), "results": results}
