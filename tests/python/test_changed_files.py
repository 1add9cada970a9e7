"""A loaded model gives its own answers or an error, whatever becomes of its files."""

import os
import shutil
import sys
import time

import numpy as np
import pytest

import anybit
from checkpoints import edit_json
from command import run
from gguf_files import byte_level_vocabulary, write_gguf
from serving import serve

ASK = {"prompt": "Hello", "temperature": 0, "max_tokens": 9}


def overwrite(file):
    """With other weights, under the same size and time."""
    before = file.stat()
    time.sleep(0.02)
    with file.open("r+b") as stream:
        stream.seek(5000)
        stream.write(bytes(before.st_size - 5000))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [overwrite, lambda file: os.truncate(file, 100)])
@pytest.mark.parametrize("quant", ["auto", "none"])
def test_a_server_lives_on_and_says_what_has_happened(tiny, damage, quant):
    with serve(tiny, "--quant", quant) as server:
        assert server.http.post("/v1/completions", json=ASK).status_code == 200
        damage(tiny / "model.safetensors")
        for _ in range(2):
            response = server.http.post("/v1/completions", json=ASK)
            assert response.status_code == 500
            assert "model.safetensors has been overwritten or cut short" in response.text
        assert server.http.get("/health").status_code == 503


def test_nothing_of_the_other_weights_is_kept(tiny, tmp_path):
    intact = anybit.load(shutil.copytree(tiny, tmp_path / "intact"))
    model = anybit.load(tiny)
    session = model.session()
    session.feed([200, 201])
    overwrite(tiny / "model.safetensors")
    for attempt in (lambda: session.feed([202]), lambda: model.generate("Hello").finish()):
        with pytest.raises(anybit.FileError, match="overwritten"):
            attempt()
    assert model.cache.entries() == []
    session.save(tmp_path / "saved")
    resumed = intact.resume(tmp_path / "saved")
    assert np.array_equal(resumed.feed([7]), intact.session().feed([200, 201, 7]))


def test_a_file_that_is_touched_replaced_or_removed_does_no_harm(tiny):
    edit_json(tiny / "config.json", eos_token_id=0)
    model, file = anybit.load(tiny), tiny / "model.safetensors"
    wanted = model.generate("Hello").finish()
    (tiny / "new").write_text("other")
    for change in (file.touch, lambda: (tiny / "new").replace(file), lambda: shutil.rmtree(tiny)):
        time.sleep(0.02)
        change()
        assert model.generate("Hello").finish() == wanted
    assert model.generate("Hello", choices=["yes"]).finish() == "yes"


def test_another_models_tokenizer_is_never_read(tiny, tmp_path):
    vocabulary = byte_level_vocabulary(tiny, "gpt-2") | {"eos_token_id": 0}
    file = write_gguf(tiny, tmp_path / "m.gguf", ["Q8_0"], vocabulary)
    used, unused, in_folder = anybit.load(file), anybit.load(file), anybit.load(tiny)
    used.generate("Hello", max_tokens=1).finish()
    other = vocabulary | {"tokens": vocabulary["tokens"][::-1]}
    write_gguf(tiny, tmp_path / "other.gguf", ["Q8_0"], other).replace(file)
    edit_json(tiny / "tokenizer.json", added_tokens=[])
    assert used.generate("Hello", choices=["yes"]).finish() == "yes"
    for model in (unused, in_folder):
        with pytest.raises(anybit.FileError, match="has changed since the model was loaded"):
            model.generate("Hello")


def test_a_file_that_is_cut_short_at_any_moment_ends_no_process(smollm, tmp_path):
    folder = shutil.copytree(smollm, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safet*"))
    script = f"""
import anybit, os, shutil, threading
file = {str(folder / "model.safetensors")!r}
for work in (anybit.load, lambda folder: anybit.quantize(folder, file + ".out")):
    shutil.copyfile({str(smollm / "model.safetensors")!r}, file)
    def cut():
        while not anybit.get_mapped_memory():
            pass
        os.truncate(file, 10**7)
    (thread := threading.Thread(target=cut)).start()
    try:
        work(os.path.dirname(file))
    except (anybit.FileError, anybit.FormatError) as error:
        print(error)
    thread.join()
"""
    lines = run(sys.executable, "-c", script).splitlines()
    assert len(lines) == 2, lines
    assert not list(folder.glob("*.out"))
