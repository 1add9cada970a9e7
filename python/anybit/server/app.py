"""The routes."""

import asyncio
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anybit._core import Error, FileError, __version__
from anybit.host.scheduler import Scheduler
from anybit.host.service import Service
from anybit.protocols.call import Call
from anybit.protocols.chat import ChatCompletion
from anybit.protocols.errors import Refusal
from anybit.protocols.fields import Fields
from anybit.protocols.messages import Messages
from anybit.protocols.own import OwnCall
from anybit.protocols.responses import Response as ResponseCall
from anybit.protocols.responses import not_found
from anybit.protocols.routes import CALLS
from anybit.protocols.tokens import Detokenize, Tokenize
from anybit.server.answers import ENTRY, SENDER, Answer, as_json, explain, read_body, refuse
from anybit.server.audio import AUDIO_CALLS, Transcribing
from anybit.server.changes import Pull, add_changes
from anybit.server.guard import OWN, Access, guard
from anybit.server.listings import Named, add_listings
from anybit.server.log import Entry, Log
from anybit.server.page import add_page
from anybit.text.dialect.tools import Json

#: The routes that show a conversation's prompt, and those that count its tokens.
_SHOWING: dict[str, type[Call]] = {
    "/apply-template": ChatCompletion,
    "/v1/messages/apply-template": Messages,
    "/v1/responses/apply-template": ResponseCall,
}
_COUNTING: dict[str, type[Call]] = {
    "/v1/messages/count_tokens": Messages,
    "/v1/responses/input_tokens": ResponseCall,
}


def _add_answer(app: FastAPI, path: str, name: str, make: Callable[[], Response]) -> None:
    async def answer() -> Response:
        return make()

    app.post(path, name=name, include_in_schema=not path.startswith(OWN))(answer)


def _describe_api(app: FastAPI) -> Json:
    """FastAPI does not know the bodies, since it would read them on the event loop."""
    bodies: dict[str, type[Fields]] = {
        **CALLS,
        **AUDIO_CALLS,
        **_SHOWING,
        **_COUNTING,
        "/tokenize": Tokenize,
        "/detokenize": Detokenize,
    }
    bodies |= {"/api/show": Named, "/api/delete": Named, "/api/pull": Pull}
    references, found = models_json_schema(
        [(kind, "validation") for kind in dict.fromkeys(bodies.values())],
        ref_template="#/components/schemas/{model}",
    )
    api = app.openapi()
    for path, kind in bodies.items():
        form = "multipart/form-data" if path in AUDIO_CALLS else "application/json"
        content = {form: {"schema": references[kind, "validation"]}}
        (route,) = api["paths"][path].values()
        route["requestBody"] = {"required": True, "content": content}
    return api | {"components": {"schemas": found["$defs"]}}


def _add_prompt(app: FastAPI, models: Scheduler, path: str, kind: type[Call]) -> None:
    def describe(service: Service, call: Call, sender: str) -> Response:
        tokens = service.prompt_of(call, sender)
        if path in _COUNTING:
            named = {"object": "response.input_tokens"} if kind is ResponseCall else {}
            return as_json(named | {"input_tokens": len(tokens)})
        return as_json(
            {"prompt": service.tokenizer_for(call.model).decode(tokens, keep_special=True)}
        )

    @app.post(path, name=path)
    async def prompt(request: Request) -> Response:
        call = await read_body(kind, request.scope)
        async with models.using(call) as service:
            return await asyncio.to_thread(describe, service, call, request.scope[SENDER])


def _add_tokens(app: FastAPI, models: Scheduler) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        call = await read_body(Tokenize, request.scope)
        chat = await read_body(ChatCompletion, request.scope) if call.messages else None

        def answer(service: Service) -> Response:
            tokenizer = service.tokenizer_for(call.model)
            tokens = (
                service.prompt_of(
                    chat.model_copy(update={"model": call.model}), request.scope[SENDER]
                )
                if chat
                else call.tokens(tokenizer)
            )
            return as_json(
                call.answer(tokenizer, tokens) | {"max_model_len": service.context_length}
            )

        async with models.using(call) as service:
            return await asyncio.to_thread(answer, service)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        call = await read_body(Detokenize, request.scope)
        async with models.using(call) as service:
            tokenizer, size = service.tokenizer_for(call.model), service.model.vocab_size
            return as_json(await asyncio.to_thread(call.answer, tokenizer, size))


def _add_stored(app: FastAPI, models: Scheduler) -> None:
    @app.get("/v1/responses/{name}")
    def stored(name: str, request: Request, cache_salt: str | None = None) -> Response:
        if not (turn := models.shared.memory(request.scope[SENDER], cache_salt).turn(name)):
            raise not_found(name)
        return as_json(turn["response"])

    @app.delete("/v1/responses/{name}")
    def forget(name: str, request: Request, cache_salt: str | None = None) -> Response:
        if not models.shared.memory(request.scope[SENDER], cache_salt).forget(name):
            raise not_found(name)
        return as_json({"id": name, "object": "response", "deleted": True})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(
            error.status_code, f"{request.method} {request.scope['path']:.80}: {error.detail}"
        )
    return refuse(request.scope, explain(error))


def create_app(models: Scheduler, access: Access, log: Log | None = None) -> ASGIApp:
    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="anybit", version=__version__, openapi_url=None)
    for kind in (ValidationError, HTTPException, Refusal, Error, RecursionError):
        app.add_exception_handler(kind, _refuse)
    for path, call in (CALLS | {f"{OWN}generate": OwnCall}).items():
        _add_answer(app, path, call.__name__, partial(Answer, models, call))
    for path, form in AUDIO_CALLS.items():
        _add_answer(app, path, form.__name__, partial(Transcribing, models, form))
    for path, shown in (_SHOWING | _COUNTING).items():
        _add_prompt(app, models, path, shown)
    for add in (add_listings, _add_tokens, _add_stored):
        add(app, models)
    add_changes(app, models, access)
    add_page(app)

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return as_json(_describe_api(app))

    @app.get("/health")
    async def health() -> Response:
        try:
            for slot in models.loaded if models.offers.is_single else ():
                if slot.service:
                    slot.service.model._core.check_files()
        except FileError:
            return as_json({"status": "a file of the model has changed; restart the server"}, 503)
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            generate_latest(models.shared.metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    guarded = guard(app, access)

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        entry = Entry(scope["method"], scope["path"])

        async def count(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry.status = message["status"]
                models.shared.metrics.requests.labels(entry.status).inc()
            await send(message)

        try:
            await guarded({**scope, ENTRY: entry}, receive, count)
        finally:
            is_poll = scope["path"].startswith(("/health", "/metrics", "/page/"))
            if log and not (is_poll and entry.status == 200):
                log.add(entry)

    return counted
