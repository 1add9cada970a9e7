"""The requests that run the model, by their paths."""

from anybit.server.chat import ChatCompletion
from anybit.server.completions import Completion
from anybit.server.messages import Messages
from anybit.server.protocol import Call
from anybit.server.responses import Response
from anybit.server.search import Embeddings, Rerank, Search

CALLS: dict[str, type[Call] | type[Search]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": Messages,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
}
