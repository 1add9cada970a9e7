"""Text that people wrote, for scoring quantized models. It comes from this machine's packages."""

import argparse
import gzip
import inspect
import subprocess
import tarfile
from pathlib import Path

from anybit.text.tokenizer import Tokenizer

#: Of each piece.
WINDOW = 512
_FORTUNES = Path("/usr/share/games/fortunes")
_HISTORY = Path("/usr/share/doc/debian-history/docs")


def _paragraphs(text: str, between: str) -> str:
    """The long ones, with their lines joined."""
    joined = (" ".join(part.split()) for part in text.split(between))
    return "\n\n".join(paragraph for paragraph in joined if len(paragraph) > 450)


def _sources() -> dict[str, list[str]]:
    subprocess.run([Path(__file__).parents[1] / "scripts/system-packages.sh", "texts"], check=True)
    topics = ("science", "politics", "people", "humorists")
    histories = (_HISTORY / f"project-history.{code}.txt.gz" for code in ("de", "fr", "es", "ru"))
    code = (argparse.HelpFormatter, tarfile.TarInfo, gzip.GzipFile, inspect.Signature)
    return {
        "prose": [_paragraphs((_FORTUNES / name).read_text("utf-8"), "\n%\n") for name in topics],
        "code": [text[len(text) // 2 :] for text in map(inspect.getsource, code)],
        "other languages": [
            _paragraphs(gzip.decompress(file.read_bytes()).decode(), "\n\n")[2000 * (i + 1) :]
            for i, file in enumerate(histories)
        ],
    }


def pieces(tokenizer: Tokenizer) -> dict[str, list[str]]:
    """Four of each kind: quotations, Python's library, and translations of Debian's history."""
    return {
        kind: [
            tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:WINDOW])
            for text in texts
        ]
        for kind, texts in _sources().items()
    }
