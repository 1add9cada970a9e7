"""Models where other programs keep them, and small files that users attach."""

import hashlib
import json

from gguf_files import byte_level_vocabulary, write_gguf
from scripted import write_scripted


def saying(folder, *pieces, **options):
    """It answers `1` with these pieces, and `2` without end."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    return write_scripted(folder, {"1": list(pieces), "2": ["on ", "and ", "on "]}, **options)


def as_gguf(folder, path, kind="Q8_0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    template = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}|{% endfor %}"}
    return write_gguf(folder, path, [kind], byte_level_vocabulary(folder, "gpt-2"), template)


def into_ollama(root, name, **layers):
    """As its `manifest` package writes them. A layer is bytes, or data for JSON."""
    listed = []
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (root / f"blobs/sha256-{digest}").write_bytes(data)
        kind = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = root / "manifests/registry.ollama.ai/library" / name.replace(":", "/")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


def write_pdf(path, *pages):
    """A line of Latin-1 text on each page."""
    kids = " ".join(f"{4 + 2 * i} 0 R" for i in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 600 800] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for text in pages:
        own = f"/Resources << /Font << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R"
        drawn = f"BT /F 12 Tf 50 700 Td ({text}) Tj ET"
        objects.append(f"<< /Type /Page /Parent 2 0 R {own} >>")
        objects.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    whole, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n{0:010} 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(whole):010} 00000 n \n"
        whole += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(whole)}\n%%EOF\n"
    path.write_bytes((whole + table + end).encode("latin-1"))
    return path
