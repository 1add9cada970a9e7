"""The disk cache, as the command line and several processes use it."""

import os
import resource
import shutil
import stat
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anybit
from checkpoints import PROSE, edit_json
from command import ANYBIT, anybit_command, anybit_json, assert_one_line_error

TEXT = PROSE.read_text().encode("ascii", "ignore").decode()
SHORT = ("--max-tokens", 8)


@pytest.fixture
def model(tiny):
    edit_json(tiny / "config.json", max_position_embeddings=9000)
    return tiny


def reused(model, length=600, *options, **variables):
    return anybit_json("run", model, TEXT[:length], *SHORT, *options, **variables)[
        "reused_prefix_len"
    ]


def test_a_second_run_reuses_the_first(smollm, cache_home):
    arguments = ("run", smollm, "-", "--system", TEXT[:1500], *SHORT)
    assert anybit_json(*arguments, stdin=b"Who?")["reused_prefix_len"] == 0
    warm = anybit_json(*arguments, stdin=b"Where?")
    cold = anybit_json(*arguments, "--no-cache", stdin=b"Where?")
    assert (warm["tokens"], cold["reused_prefix_len"]) == (cold["tokens"], 0)
    assert 300 < warm["prompt_tokens"] - 12 < warm["reused_prefix_len"]

    for path in (cache_home.parent, cache_home, *cache_home.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    listing = anybit_command("cache", "list").stdout.decode()
    assert "HuggingFaceTB/SmolLM2-135M-Instruct (int8, fast)" in listing
    (entry,) = anybit_json("cache", "list")["entries"]
    assert entry["tokens"] < warm["prompt_tokens"] + 30  # The shared prefix is there once.
    assert entry["bytes"] == sum(file.stat().st_size for file in cache_home.iterdir())
    assert abs(entry["last_used"] - time.time()) < 600

    (cache_home / "mine.txt").write_text("kept")
    assert anybit_command("cache", "clear").returncode == 0
    assert [file.name for file in cache_home.iterdir()] == ["mine.txt"]


def test_where_it_is(model, tmp_path, cache_home):
    assert [reused(model, 600, "--no-cache") for _ in range(2)] == [0, 0]
    assert [reused(model, 600, "--cache-dir", tmp_path / "a é/b") for _ in range(2)] == [0, 599]
    assert not cache_home.exists()
    reused(model, XDG_CACHE_HOME="relative", HOME=str(tmp_path))
    assert (tmp_path / ".cache/anybit/prefixes-v1").is_dir()
    assert_one_line_error(anybit_command("run", model, "Hi", "--cache-size", "2"), "500MB")


def test_whatever_changes_the_bits_is_a_miss(model, tmp_path):
    assert [reused(model), reused(model, 300, "--threads", 3)] == [0, 299]
    for options in (["--quant", "fp4"], ["--precision", "exact"], ["--backend", "reference"]):
        assert reused(model, 600, *options) == 0
    for target in anybit.cpu_targets()[1:][-1:]:
        assert reused(model, ANYBIT_CPU_TARGET=target) == 0
    assert reused(shutil.copytree(model, tmp_path / "copy")) == 599

    weights = model / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"\1")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused(model) == 0
    edit_json(model / "config.json", rope_theta=500)
    assert reused(model) == 0


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 16]) + data[place:][1:]


@pytest.mark.parametrize(
    "damage",
    [flipped(place) for place in (0, 9, 13, 30, 70, 300, 5000, -1)]
    + [lambda data: data[:-1], lambda data: data[:100], lambda _: b"", lambda data: data + b"\0"],
)
def test_a_damaged_file_is_ignored_with_a_note(model, cache_home, damage):
    arguments = ("run", model, TEXT[:600], *SHORT)
    cold = anybit_command(*arguments)
    second = sorted(cache_home.iterdir(), key=lambda file: -file.stat().st_mtime_ns)[1]
    second.write_bytes(damage(second.read_bytes()))
    warm = anybit_command(*arguments)
    assert (warm.returncode, warm.stdout) == (0, cold.stdout)
    assert f"note: ignored a damaged cache file: {second}" in warm.stderr.decode()
    assert b"256 reused" in warm.stderr
    assert reused(model) == 599


def test_the_file_is_as_documented(model, cache_home):
    anybit_json("run", model, "abc", "--max-tokens", 1)
    (file,) = cache_home.iterdir()
    data = file.read_bytes()
    assert struct.unpack_from("<8sIIQ", data) == (b"anybitpc", 1, 3, 2 * 64 * 2)
    assert data[40:56][::-1].hex() == file.stem
    assert data[56:224].rstrip(b"\0").decode() == f"{model.name} (int8, fast)"
    assert list(struct.unpack_from("<3i", data, 256)) == anybit.load(model).tokenizer.encode("abc")
    assert len(data) == 256 + 3 * (4 + 256)


def test_a_full_or_unwritable_disk_costs_only_the_cache(model, tmp_path, cache_home):
    arguments = ("run", model, TEXT[:600], *map(str, SHORT))
    expected = anybit_command(*arguments, "--no-cache").stdout
    (tmp_path / "file").touch()
    unwritable = anybit_command(*arguments, "--cache-dir", tmp_path / "file/below")
    full = subprocess.run(
        [ANYBIT, *arguments],
        capture_output=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    for result in (unwritable, full):
        assert (result.returncode, result.stdout) == (0, expected)
        assert result.stderr.count(b"note: cannot cache prompts: cannot") == 1
    assert not list(cache_home.iterdir())


def test_the_size_cap_drops_what_was_used_longest_ago(model, cache_home):
    def run(letter):
        options = ("--max-tokens", 1, "--cache-size", "180kB")
        return anybit_json("run", model, letter + TEXT[:299], *options)["reused_prefix_len"]

    assert [run(letter) for letter in "abac"] == [0, 0, 299, 0]
    assert sum(file.stat().st_size for file in cache_home.iterdir()) <= 180_000
    assert [run("a"), run("c"), run("b")] == [299, 299, 0]


WRITER = """
import anybit, itertools, sys
cache = anybit.PrefixCache(sys.argv[2], memory_bytes=0, disk_bytes=400_000)
model = anybit.load(sys.argv[1], cache=cache)
for i in itertools.count():
    model.generate(str(i % 9) + "x" * 300, max_tokens=2).finish()
    if i == 0:
        print(flush=True)
"""


def test_processes_share_it_and_may_be_killed_at_any_moment(model, tmp_path):
    cold = anybit.load(model, cache=False)
    prompts = [str(i) + "x" * 300 for i in range(9)]
    expected = [cold.generate(prompt, max_tokens=6).finish() for prompt in prompts]
    warm = anybit.load(
        model, cache=anybit.PrefixCache(tmp_path, memory_bytes=0, disk_bytes=400_000)
    )
    hits = 0
    for _ in range(5):
        command = [sys.executable, "-c", WRITER, model, tmp_path]
        writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
        for writer in writers:
            writer.stdout.readline()
        for killed in (False, True):
            for writer in writers if killed else []:
                writer.kill()
                writer.communicate()
                assert writer.returncode == -9
            generations = [warm.generate(prompt, max_tokens=6) for prompt in prompts]
            assert [generation.finish() for generation in generations] == expected
            hits += sum(generation.reused_prefix_len for generation in generations)
    assert hits > 0
    assert not [note for note in warm.cache.take_notes() if "damaged" in note]


def test_a_kill_in_mid_write_leaves_only_a_partial_file(model, cache_home):
    script = f"""
import resource, signal, sys
from anybit.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
main(["run", {str(model)!r}, {TEXT[:600]!r}])
"""
    assert (
        subprocess.run(
            [sys.executable, "-B", "-c", script], capture_output=True, check=False
        ).returncode
        < 0
    )
    (partial,) = cache_home.iterdir()
    assert partial.stat().st_size == 9000
    assert "unfinished" in anybit_json("cache", "list")["entries"][0]["model"]
    # Time passes: the file grows old, and the count of the folder's bytes expires.
    os.utime(partial, (0, 0))
    (cache_home.parent / "prefixes-v1.used").write_bytes(bytes(24))
    assert reused(model) == 0
    assert not partial.exists()


def test_threads_share_a_model_and_its_cache(model):
    prompts = [TEXT[: 200 + 90 * i] + str(i) for i in range(8)] * 2
    cold, warm = anybit.load(model, cache=False), anybit.load(model)
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda text: warm.generate(text, max_tokens=9).finish(), prompts))
    assert texts == [cold.generate(text, max_tokens=9).finish() for text in prompts]
    assert warm.generate(prompts[-1]).reused_prefix_len == len(prompts[-1]) - 1


def test_a_session_resumes_in_another_process_with_the_same_bits(smollm, tmp_path):
    tokens = list(range(100, 445))
    script = f"""
import anybit, sys
anybit.set_num_threads(3)
session = anybit.load(sys.argv[1]).session()
session.feed({tokens[:-5]})
session.save(sys.argv[2])
"""
    subprocess.run([sys.executable, "-c", script, smollm, tmp_path / "first"], check=True)
    model = anybit.load(smollm)
    session = model.resume(tmp_path / "first")
    session.save(tmp_path / "second")
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()
    assert session.tokens == tokens[:-5]
    np.testing.assert_array_equal(session.feed(tokens[-5:]), model.session().feed(tokens))


def test_memory_grows_linearly_with_the_context(model):
    loaded = anybit.load(model)

    def peak(length):
        anybit.reset_peak_memory()
        before = anybit.get_active_memory()
        loaded.session().feed([1] * length)
        return anybit.get_peak_memory() - before

    keys_and_values = 2 * 64 * 2
    assert keys_and_values <= (peak(8000) - peak(800)) / 7200 <= 1.2 * keys_and_values
