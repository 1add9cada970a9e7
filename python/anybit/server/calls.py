"""The requests that generate text, by their paths."""

from anybit.server.chat import ChatCompletion
from anybit.server.completions import Completion
from anybit.server.messages import Messages
from anybit.server.protocol import Call
from anybit.server.responses import Response

CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": Messages,
}
