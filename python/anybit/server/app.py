"""The routes."""

import asyncio
import base64
import hashlib
import re
import time
from importlib.resources import files

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anybit._core import Error, FileError, __version__
from anybit.server.answers import Answer, as_json, explain, read_body, refuse
from anybit.server.calls import CALLS
from anybit.server.errors import Refusal
from anybit.server.guard import Access, Guard
from anybit.server.messages import Messages
from anybit.server.protocol import Call
from anybit.server.search import Search
from anybit.server.service import Service
from anybit.server.tools import Json

_COUNT_TOKENS = "/v1/messages/count_tokens"


def _page() -> HTMLResponse:
    """A browser runs its one script and style, and loads nothing else."""
    html = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return HTMLResponse(html, headers={"content-security-policy": policy})


def _add_call(app: FastAPI, service: Service, path: str, kind: type[Call] | type[Search]) -> None:
    async def answer() -> Response:
        return Answer(service, kind)

    app.post(path, name=kind.__name__)(answer)


def _describe_api(app: FastAPI) -> Json:
    """FastAPI does not know the bodies, since it would read them on the event loop."""
    bodies = CALLS | {_COUNT_TOKENS: Messages}
    references, found = models_json_schema(
        [(kind, "validation") for kind in CALLS.values()],
        ref_template="#/components/schemas/{model}",
    )
    api = app.openapi()
    for path, kind in bodies.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        api["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return api | {"components": {"schemas": found["$defs"]}}


def _add_models(app: FastAPI, service: Service) -> None:
    created = int(time.time())

    def describe(name: str) -> Json:
        fields = {"id": name, "object": "model", "created": created, "owned_by": "anybit"}
        return fields | {"max_model_len": service.context_length}

    @app.get("/v1/models")
    async def models() -> Response:
        names = (service.name, *service.model.adapters)
        return as_json({"object": "list", "data": list(map(describe, names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return as_json(describe(service.adapter_for(name) or service.name))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            error.status_code, f"{request.method} {request.scope['path']:.80}: {error.detail}"
        )
    return refuse(request.scope["path"], explain(error))


def create_app(service: Service, access: Access) -> ASGIApp:
    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="anybit", version=__version__, openapi_url=None)
    for kind in (ValidationError, HTTPException, Refusal, Error, RecursionError):
        app.add_exception_handler(kind, _refuse)
    for path, call in CALLS.items():
        _add_call(app, service, path, call)
    _add_models(app, service)

    @app.post(_COUNT_TOKENS)
    async def count_tokens(request: Request) -> Response:
        call = await read_body(Messages, request.scope)
        count = await asyncio.to_thread(lambda: service.count_tokens(call.ask()))
        return as_json({"input_tokens": count})

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return as_json(_describe_api(app))

    @app.get("/health")
    async def health() -> Response:
        try:
            service.model._core.check_files()
        except FileError:
            return as_json({"status": "a file of the model has changed; restart the server"}, 503)
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.get("/", include_in_schema=False)(_page)
    guarded = Guard(app, access)

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if message["type"] == "http.response.start":
                service.metrics.requests.labels(message["status"]).inc()
            await send(message)

        await guarded(scope, receive, count)

    return counted
