"""The text of a file that a user attaches: plain text, or PDF.

As a program it reads one from standard input, so that a damaged file cannot end a server.
"""

import io
import sys
from pathlib import Path
from typing import BinaryIO

from anybit._core import Error, FormatError, InvalidArgument
from anybit.system.files import LONGEST_TEXT, decoding, name_of, read_all

_LARGEST_PIPED = 2**28


def _of_pdf(data: BinaryIO, name: str) -> str:
    import pypdfium2

    pages, length = [], 0
    try:
        for page in pypdfium2.PdfDocument(data if data.seekable() else data.read(_LARGEST_PIPED)):
            text = page.get_textpage().get_text_bounded()
            page.close()
            # PDFium writes a hyphen at a line's end so.
            pages.append("\n".join(text.replace("\x02", "").replace("\0", "").splitlines()))
            if (length := length + len(text)) > LONGEST_TEXT:
                raise FormatError(f"{name} is too long: the limit is {LONGEST_TEXT:,} characters")
    except pypdfium2.PdfiumError as error:
        raise FormatError(f"{name} cannot be read as PDF: {error}") from None
    if not "".join(pages).strip():
        raise InvalidArgument(f"{name} has no text; if it is a scan, run it through OCR first")
    return "\n\n".join(pages)


def text_in(stream: "io.TextIOWrapper[io.BufferedReader]", file: Path | None) -> str:
    if stream.buffer.peek(4).startswith(b"PK\x03\x04"):
        raise FormatError(f"{name_of(file)} is an archive, as .docx is; save it as text or PDF")
    is_pdf = stream.buffer.peek(5).startswith(b"%PDF-")
    text = _of_pdf(stream.buffer, name_of(file)) if is_pdf else read_all(stream, file)
    if not text or text.isspace():
        raise InvalidArgument(f"{name_of(file)} has no text")
    return text


def read_document(file: Path | None) -> str:
    """None is standard input."""
    with decoding(file) as stream:
        return text_in(stream, file)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(read_document(None).encode(errors="replace"))
    except Error as error:
        sys.exit(str(error).replace(name_of(None), "it"))
