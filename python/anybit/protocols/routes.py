"""The requests that run the model, by their paths."""

from anybit.protocols import ollama
from anybit.protocols.call import Call
from anybit.protocols.chat import ChatCompletion
from anybit.protocols.completions import Completion
from anybit.protocols.infill import Infill
from anybit.protocols.messages import Messages
from anybit.protocols.responses import Response
from anybit.protocols.search import Embeddings, Rerank, Search

CALLS: dict[str, type[Call] | type[Search]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": Messages,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/rerank": Rerank,
    "/infill": Infill,
    "/api/chat": ollama.Chat,
    "/api/generate": ollama.Generate,
    "/api/embed": ollama.Embed,
    "/api/embeddings": ollama.EmbedOne,
}
