"""The routes that tell of models: OpenAI's, Ollama's, and the one that the commands ask."""

import asyncio
import contextlib
import json
import re
import time
from pathlib import Path

from fastapi import FastAPI, Request
from pydantic import model_validator
from starlette.responses import Response

from anybit._core import __version__
from anybit.host.offers import Offer
from anybit.host.scheduler import Scheduler, Slot
from anybit.hub import catalog
from anybit.protocols.errors import Refusal
from anybit.protocols.fields import ForModel
from anybit.protocols.ollama import timestamp
from anybit.server.answers import as_json, read_body
from anybit.server.guard import OWN
from anybit.system.own_servers import environment
from anybit.text.dialect.reasoning import may_reason
from anybit.text.dialect.tools import Json

#: That of Ollama whose API this is. Apps refuse a server whose version they take for too old.
_VERSION = "0.24.0"
#: Go cannot count more than 292 years.
_FOR_EVER = 200 * 365 * 86400


class Named(ForModel):
    #: The older name of `model`. Ollama's program sends both, one of them empty.
    name: str | None = None

    @model_validator(mode="after")
    def _either(self) -> "Named":
        self.model = self.model or self.name
        return self


class _Opening(ForModel):
    path: str | None = None
    settings: Json
    environment: Json


def _summary(offer: Offer) -> Json:
    report, named = offer.report, offer.named
    size = re.search(r"(?<![a-z\d.])\d+(\.\d+)?[BM]\b", offer.model.name.replace("_", "-"), re.I)
    details = {
        "parent_model": "" if named is offer.model else offer.model.name,
        "format": "gguf" if offer.model.path.is_file() else "safetensors",
        "family": report["architecture"],
        "families": [report["architecture"]],
        "parameter_size": size[0].upper() if size else "",
        "quantization_level": offer.quantization,
    }
    kinds = {
        "generation": ["completion"],
        "embedding": ["embedding"],
        "transcription": ["transcription"],
    }.get(report["task"], [])
    kinds += ["vision"] * report["takes_pictures"]
    if report["task"] == "generation" and offer.chat_template:
        kinds += ["tools", *["thinking"] * may_reason(offer.chat_template)]
    return {
        **dict.fromkeys(("name", "model"), offer.name),
        "modified_at": timestamp(named.modified),
        "size": named.size,
        "digest": named.digest,
        "details": details,
        "capabilities": kinds,
    }


def _shown(models: Scheduler, offer: Offer) -> Json:
    summary, preset = _summary(offer), offer.model.preset
    family = summary["details"]["family"]
    parameters = (
        f"{name} {json.dumps(one, ensure_ascii=False)}"
        for name, value in preset.parameters.items()
        for one in (value if isinstance(value, list) else [value])
    )
    return {name: summary[name] for name in ("details", "modified_at", "capabilities")} | {
        "template": offer.chat_template,
        "system": preset.system,
        "parameters": "\n".join(parameters),
        "model_info": {
            "general.architecture": family,
            f"{family}.context_length": models.context_length(offer),
            f"{family}.block_count": offer.report["layers"],
            f"{family}.vocab_size": offer.report["vocab_size"],
        },
    }


def _running(models: Scheduler, slot: Slot) -> Json:
    assert slot.service
    offer = slot.offer
    on_cpu = slot.service.model.runtime.startswith(("cpu", "reference"))
    return _summary(Offer(offer.model, offer.model, offer.adapters, offer.settings)) | {
        "size": slot.bytes,
        "size_vram": 0 if on_cpu else slot.bytes,
        "expires_at": timestamp(time.time() + min(slot.seconds_left, _FOR_EVER)),
        "context_length": slot.service.context_length,
        "requests": slot.users,
    }


def _for_command(models: Scheduler, wanted: _Opening) -> Offer:
    """The very model that the command would load by itself."""
    offers = models.offers
    if (wanted.settings, wanted.environment) == (dict(offers.settings), environment()):
        path = wanted.path and Path(wanted.path)
        with contextlib.suppress(OSError):
            own = catalog.listed("", path) if path else catalog.find(wanted.model or "")
            for offer in offers.all().values():
                if own and own.is_same(offer.model) and not offer.adapters:
                    return offer
    raise Refusal(404, "this server does not have that model with those options")


def add_listings(app: FastAPI, models: Scheduler) -> None:
    def for_openai(offer: Offer) -> Json:
        fields = {"id": offer.name, "object": "model", "created": int(offer.named.modified)}
        return fields | {"owned_by": "anybit", "max_model_len": models.context_length(offer)}

    @app.get("/v1/models")
    def all_models() -> Response:
        return as_json({"object": "list", "data": list(map(for_openai, models.offers.that_run()))})

    @app.get("/v1/models/{name:path}")
    def one_model(name: str) -> Response:
        return as_json(for_openai(models.offers.find(name)))

    @app.get("/api/version")
    async def version() -> Response:
        return as_json({"version": _VERSION, "anybit": __version__})

    @app.get("/api/tags")
    def tags() -> Response:
        return as_json({"models": list(map(_summary, models.offers.that_run()))})

    @app.get("/api/ps")
    async def running() -> Response:
        return as_json({"models": [_running(models, s) for s in models.loaded if s.service]})

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        offer = await models.find(await read_body(Named, request.scope))
        return as_json(await asyncio.to_thread(_shown, models, offer))

    @app.post(f"{OWN}open", include_in_schema=False)
    async def open_for_command(request: Request) -> Response:
        wanted = await read_body(_Opening, request.scope)
        wanted.model = (await asyncio.to_thread(_for_command, models, wanted)).name
        async with models.using(wanted) as service:
            if service.model.task != "generation":
                raise Refusal(400, "it generates no text")
            return as_json(service.model.facts() | {"name": wanted.model})
