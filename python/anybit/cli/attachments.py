"""The files that go into a message: texts, pictures and recordings."""

import argparse
import mimetypes
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import anybit
from anybit.cli import documents
from anybit.media import parts, pictures
from anybit.system.documents import text_in
from anybit.system.files import decoding, name_of

#: Not every system's table of types has these.
_SOUNDS = (".flac", ".m4a", ".mkv", ".oga", ".ogg", ".opus")
#: A text, or a message's part with a picture.
Attachment = str | dict[str, Any]


def add_attachment_arguments(parser: argparse.ArgumentParser, place: str) -> None:
    documents.add_file_argument(parser, f"put this text, PDF file, picture or sound before {place}")
    parser.add_argument(
        "--speech-model",
        metavar="MODEL",
        help="the Whisper that writes down what a sound says, such as openai/whisper-base",
    )


def _words_of(file: Path, speech_model: str | None) -> str:
    if speech_model is None:
        raise anybit.InvalidArgument(
            f"{file} is a recording; add --speech-model openai/whisper-base to put its words into "
            "the prompt, or use `anybit transcribe`"
        )
    if text := anybit.load(speech_model, progress=True).transcribe(file, progress=True).text:
        return text
    raise anybit.InvalidArgument(f"no speech was heard in {file}")


def _read(file: Path | None, speech_model: str | None) -> Attachment:
    with decoding(file) as stream:
        start = stream.buffer.peek(4096)[:4096]
        is_binary = b"\0" in start and stream.encoding != "utf-16"
        if is_binary and (kind := pictures.media_type(start)):
            data = stream.buffer.read(pictures.LARGEST_FILE + 1)
            try:
                pictures.Picture(data)
            except anybit.Error as error:
                raise type(error)(f"{name_of(file)}: {error}") from None
            return parts.as_part(data, kind)
        kind = mimetypes.guess_type(file)[0] or "" if file and is_binary else ""
        if kind.startswith("image/"):
            raise anybit.FormatError(f"{file} is a picture of another kind; save it as PNG or JPEG")
        if not file or not (
            kind.startswith(("audio/", "video/")) or (is_binary and file.suffix.lower() in _SOUNDS)
        ):
            return text_in(stream, file).rstrip("\n")
    return _words_of(file, speech_model)


def read_attachments(files: Sequence[Path | None], args: argparse.Namespace) -> list[Attachment]:
    documents.check_input_is_read_once(files)
    return [_read(file, args.speech_model) for file in files]


def content_of(attachments: Sequence[Attachment]) -> str | list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    for are_texts, run in groupby(attachments, lambda one: isinstance(one, str)):
        if are_texts:
            content.append({"type": "text", "text": "\n\n".join(map(str, run))})
        else:
            content += (one for one in run if not isinstance(one, str))
    has_pictures = any(map(parts.is_picture, content))
    return content if has_pictures else "".join(part["text"] for part in content)
