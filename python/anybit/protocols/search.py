"""OpenAI's embeddings, and reranking as Cohere and Jina define it."""

import base64
from abc import abstractmethod
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, StrictInt

from anybit._core import InvalidArgument
from anybit.llm.search import Found, Searcher
from anybit.protocols.call import new_id
from anybit.protocols.fields import Count, Fields, ForModel, Items, also
from anybit.protocols.limits import REFUSED_LIMITS
from anybit.system.progress import Progress
from anybit.text.dialect.tools import Json

MOST_TEXTS = 2048


class Search(ForModel):
    """A request's body."""

    binding = ("truncate", "dimensions", "top_n")
    refused = f"{REFUSED_LIMITS}|maxchunksperdoc|instruction"

    truncate: bool | None = also("truncate", "truncation")
    truncation_direction: Literal["right", "Right"] | None = None

    @abstractmethod
    def find(self, searcher: Searcher, report: Progress) -> Found: ...

    @abstractmethod
    def whole(self, found: Found) -> Json: ...


class Embeddings(Search):
    task = "embedding"

    input: (
        str
        | Annotated[Items[StrictInt], Field(min_length=1)]
        | Annotated[Items[str | Items[StrictInt]], Field(min_length=1, max_length=MOST_TEXTS)]
    )
    #: Says that the token ids in `input` are from this model's tokenizer.
    own_token_ids: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = also("dimensions", "output_dimension")
    prompt_name: str | None = None

    def find(self, searcher: Searcher, report: Progress) -> Found:
        given = self.input
        texts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        if not self.own_token_ids and not all(isinstance(text, str) for text in texts):
            raise InvalidArgument(
                "input has token ids, which clients make with OpenAI's tokenizer and not this "
                "model's. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length="
                'False). If the ids are this model\'s, say so with "own_token_ids": true'
            )
        return searcher.embed(
            texts,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            truncate=bool(self.truncate),
            report=report,
        )

    def whole(self, found: Found) -> Json:
        vectors = (
            [base64.b64encode(row.tobytes()).decode() for row in found.values]
            if self.encoding_format == "base64"
            else [row.tolist() for row in found.values]
        )
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        return {"object": "list", "data": data}


class Document(Fields):
    text: str


class Rerank(Search):
    task = "classification"

    query: str
    documents: Items[str | Document] = Field(
        max_length=MOST_TEXTS, validation_alias=AliasChoices("documents", "texts")
    )
    top_n: Count | None = also("top_n", "top_k")
    return_documents: bool | None = None
    instruction: str | None = None
    rank_fields: Items[Literal["text"]] | None = None

    def _texts(self) -> list[str]:
        return [given if isinstance(given, str) else given.text for given in self.documents]

    def find(self, searcher: Searcher, report: Progress) -> Found:
        """Cohere's protocol cuts a long query or document, unless it is told not to."""
        return searcher.rerank(
            self.query,
            self._texts(),
            prompt=self.instruction,
            truncate=self.truncate is not False,
            report=report,
        )

    def whole(self, found: Found) -> Json:
        scores, texts = found.values.tolist(), self._texts()
        best = sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n or None]
        results = [
            {"index": i, "relevance_score": scores[i]}
            | ({"document": {"text": texts[i]}} if self.return_documents else {})
            for i in best
        ]
        return {"id": new_id("rerank-"), "results": results}
