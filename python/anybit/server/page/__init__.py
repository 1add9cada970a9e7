"""The chat page: its files, and the two things that it asks of the server alone."""

import asyncio
import sys
from functools import cache
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Request
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from anybit.protocols.errors import Refusal
from anybit.protocols.fields import Fields
from anybit.server.answers import BODY, as_json, read_body

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
#: A browser runs the page's own scripts, loads nothing else, and takes no string as markup.
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_READING_SECONDS = 30


class _Markdown(Fields):
    text: Annotated[str, Field(max_length=100_000)]


@cache
def _parser() -> Any:
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def _steps(tokens: Any) -> list[Any]:
    """markdown.js makes elements of them, of the few kinds that it knows."""
    steps = []
    for token in tokens:
        if token.type == "inline":
            steps += _steps(token.children)
        elif not token.hidden:
            fields = {"type": token.type, "tag": token.tag, "nesting": token.nesting}
            steps.append(fields | {"text": token.content, "info": token.info, **token.attrs})
    return steps


def _file(name: str) -> Response:
    known = {file.name: file for file in files(__package__).iterdir()}
    if name not in known or not (kind := _TYPES.get(name.rpartition(".")[2])):
        raise HTTPException(404)
    return Response(known[name].read_bytes(), media_type=kind, headers=_HEADERS)


async def _text_of(data: bytes) -> str:
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    program = [sys.executable, "-m", "anybit.system.documents"]
    reader = await asyncio.create_subprocess_exec(
        *program, cwd="/", **pipes
    )  # It imports from there.
    try:
        text, error = await asyncio.wait_for(reader.communicate(data), _READING_SECONDS)
    except asyncio.TimeoutError:
        reader.kill()
        raise Refusal(400, f"it takes over {_READING_SECONDS} seconds to read") from None
    if reader.returncode:
        raise Refusal(400, (error.decode().splitlines() or ["it is damaged"])[-1])
    return text.decode()


def add_page(app: FastAPI) -> None:
    turn = asyncio.Lock()

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    def index() -> Response:
        return _file("index.html")

    app.get("/page/{name}", include_in_schema=False)(_file)

    @app.post("/page/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        text = (await read_body(_Markdown, request.scope)).text
        return await asyncio.to_thread(lambda: as_json(_steps(_parser().parse(text))))

    @app.post("/page/document", include_in_schema=False)
    async def document(request: Request) -> Response:
        async with turn:
            return as_json({"text": await _text_of(bytes(request.scope[BODY]))})
