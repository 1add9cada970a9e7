"""The plug-ins as `make plugins` builds them, and SYCL as `make test-sycl` does."""

import json
import re
import subprocess
import sys
from ctypes.util import find_library
from functools import cache
from importlib.metadata import version

import numpy as np
import pytest

import anybit
from checkpoints import ROOT, SMOLLM, write_tiny_llama
from command import anybit_command, anybit_json, assert_one_line_error, run
from documented import documented, found_in
from families import FAMILIES, VARIANTS
from gguf_files import TYPES, write_gguf
from heads import check_heads_on
from plugin_builds import BUILD
from seeded import LLAMA, TOKENS, logits, save_seeded, train
from split_mixture import LARGE_MIXTURE, check_split_mixture
from towers import check_tower_on

on_linux = pytest.mark.only_on("linux")
SYCL = pytest.param("sycl", marks=pytest.mark.sycl)
# These run the kernels of ext/gpu.
SHARING = [pytest.param("opencl", marks=on_linux), SYCL]
RUNNABLE = ["mlx", *SHARING]
# As on Intel's runtime for CPUs.
WITHOUT_EXACT_DIVISION = {
    "quantize_4bit": "no",
    "quantize_blockwise": "no",
    "paged_attention": "some",
}


@cache
def checked(backend):
    return anybit_json("check", backend)


@cache
def generated(backend):
    options = ("--precision", "exact", "--max-tokens", 8, "--explain", "--backend", backend)
    return anybit_json("run", SMOLLM, "The capital of France is", "--raw", "--no-cache", *options)


@pytest.mark.parametrize("backend", RUNNABLE)
def test_passes_the_conformance_kit_by_itself(backend):
    report = checked(backend)
    assert report["ok"]
    assert sum(counts["passed"] for counts in report["ops"].values()) > 1000


@pytest.mark.parametrize("backend", RUNNABLE)
def test_gives_the_greedy_tokens_of_the_cpu_and_keeps_its_state_there(backend):
    result = generated(backend)
    assert result["tokens"] == generated("cpu")["tokens"]
    assert len(result["tokens"]) == 8
    assert {place["backend"] for place in result["placements"] if not place["folded"]} == {backend}
    # For each token after the first, five numbers and the table of 256 pages go in, and the logits
    # or their shortlist come out.
    numbers = 49152 if backend == "mlx" else 64 * (2 * 8 + 1)
    assert result["copied"]["output"] == {
        "to_device": 7 * 4 * (5 + 256),
        "to_host": 7 * 4 * numbers,
    }
    assert result["copied"]["loading"]["to_device"] > 100e6


@pytest.mark.parametrize("backend", RUNNABLE)
def test_the_memory_api_covers_the_device(backend, tmp_path):
    folder = write_tiny_llama(tmp_path / "tiny")
    before = anybit.get_active_memory()
    model = anybit.load(folder, backend=backend, precision="exact")
    held = anybit.get_memory_by_device()[backend]["active"]
    assert 80_000 < held <= anybit.get_active_memory() - before
    previous = anybit.set_memory_limit(held + 1000)
    try:
        with pytest.raises(MemoryError, match=f"on {backend}"):
            model.session()
    finally:
        anybit.set_memory_limit(previous)
    assert model.session().feed([1, 2]).any()
    del model
    assert anybit.get_memory_by_device()[backend]["cache"] > 0
    anybit.clear_cache()
    assert (anybit.get_active_memory(), anybit.get_cache_memory()) == (before, 0)


@pytest.mark.parametrize("backend", RUNNABLE)
def test_works_from_several_threads_and_refuses_a_forked_child(backend, tmp_path):
    script = f"""
import anybit, os
from concurrent.futures import ThreadPoolExecutor
model = anybit.load({str(write_tiny_llama(tmp_path / "tiny"))!r}, backend={backend!r})
answer = lambda prompt: model.session().feed([ord(prompt)] * 9).tobytes()
with ThreadPoolExecutor(3) as pool:
    assert list(pool.map(answer, "abcdef")) == list(map(answer, "abcdef"))
if os.fork() == 0:
    try:
        answer("a")
    except anybit.Error as error:
        os._exit(0 if "forked" in str(error) else 1)
    os._exit(2)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("backend", SHARING)
def test_logits_do_not_depend_on_how_the_prompt_is_cut(backend, tmp_path):
    model = anybit.load(write_tiny_llama(tmp_path / "tiny"), backend=backend)
    tokens = list(range(150))
    session = model.session()
    for piece in (tokens[:1], tokens[1:140], tokens[140:149]):
        session.feed(piece)
    assert session.feed(tokens[149:]).tobytes() == model.session().feed(tokens).tobytes()


@pytest.mark.parametrize("backend", SHARING)
def test_atomics_under_contention(backend):
    subprocess.run([BUILD / f"bin/{backend}_atomics_test", "--gtest_brief"], check=True)


@on_linux
def test_a_device_is_chosen_by_its_variable():
    runtime = anybit_json("check", "mlx", "--op", "relu", ANYBIT_MLX_DEVICE="CPU")["runtime"]
    assert runtime == f"mlx {version('mlx')} (cpu)"
    for backend, variable in [("mlx", "ANYBIT_MLX_DEVICE"), ("opencl", "ANYBIT_OPENCL_DEVICE")]:
        result = anybit_command("check", backend, **{variable: "abacus"})
        assert_one_line_error(result, f"{variable} is 'abacus'", "one of: ")


def preloading(folder, source):
    """The environment in which these C functions stand in for a library's."""
    headers = "".join(f"#include <{name}.h>\n" for name in ("dlfcn", "stdio", "CL/cl"))
    (folder / "shim.c").write_text(headers + source)
    run("cc", "-shared", "-fPIC", folder / "shim.c", "-o", folder / "shim.so")
    return {"LD_PRELOAD": str(folder / "shim.so")}


DEVICES_ARE_GPUS = """
cl_int clGetDeviceInfo(cl_device_id id, cl_device_info what, size_t size, void* out, size_t* used) {
  __typeof__(clGetDeviceInfo)* real = dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), __func__);
  const cl_int status = real(id, what, size, out, used);
  if (what == CL_DEVICE_TYPE && out) *(cl_device_type*)out = CL_DEVICE_TYPE_GPU;
  return status;
}"""
# With 0 they do, and with -1 they do not.
GPU_FILES_EXIST = """
int access(const char* file, int mode) {
  int (*real)(const char*, int) = dlsym(dlopen("libc.so.6", RTLD_NOW), __func__);
  return __builtin_strncmp(file, "/dev/", 5) == 0 ? %d : real(file, mode);
}"""
# array::eval, which shows the setting that a GPU's kernels would read.
EVALUATIONS_SHOW_TF32 = """
void _ZN3mlx4core4evalESt6vectorINS0_5arrayESaIS2_EE(void* arrays) {
  void* mlx = dlopen("libmlx.so", RTLD_NOW);
  int (*setting)(const char*, int) = dlsym(mlx, "_ZN3mlx4core6config3getEPKci");
  fprintf(stderr, "tf32=%d\\n", setting("MLX_ENABLE_TF32", 1));
  ((void (*)(void*))dlsym(mlx, __func__))(arrays);
}"""


@on_linux
def test_a_gpu_that_is_not_checked_is_offered_once_and_runs_only_when_it_is_named(tmp_path):
    with_gpu = preloading(tmp_path, DEVICES_ARE_GPUS + GPU_FILES_EXIST % 0)
    command = ("run", write_tiny_llama(tmp_path / "tiny"), "Hi", "--max-tokens", 1)
    notes = [anybit_command(*command, **with_gpu, CUDA_VISIBLE_DEVICES="").stderr for _ in range(2)]
    assert [b"`anybit check opencl`" in note for note in notes] == [True, False]
    assert anybit_json("info", **with_gpu)["default_backend"] == "cpu"
    named = anybit_json("info", **with_gpu, ANYBIT_TENSOR_BACKEND="opencl")
    assert named["default_backend"] == "opencl"


@on_linux
def test_mlx_never_computes_in_tf32(tmp_path):
    watched = preloading(tmp_path, EVALUATIONS_SHOW_TF32)
    result = anybit_command("check", "mlx", "--op", "matmul", MLX_ENABLE_TF32="1", **watched)
    assert set(result.stderr.split()) == {b"tf32=0"}


@on_linux
def test_mlx_evaluates_the_nodes_between_two_attentions_at_once(tmp_path):
    folder, watched = (
        write_tiny_llama(tmp_path / "tiny"),
        preloading(tmp_path, EVALUATIONS_SHOW_TF32),
    )

    def evaluations(tokens):
        options = ("--backend", "mlx", "--max-tokens", tokens, "--no-cache")
        return anybit_command("run", folder, "A fish.", *options, **watched).stderr.count(b"tf32=")

    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    assert 0 < evaluations("3") - evaluations("2") <= 5 * layers + 2


@on_linux
def test_without_devices_everything_runs_on_the_cpu(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path)}
    info = anybit_json("info", **variables)
    failures = {plugin["name"]: plugin["failure"] for plugin in info["plugins"]}
    assert failures["cuda"].startswith("there is no CUDA device")
    assert failures["opencl"].startswith("there is no OpenCL device")
    result = anybit_json("run", write_tiny_llama(tmp_path / "tiny"), "Hi", **variables)
    assert result["runtime"].startswith("cpu (")
    if find_library("cuda") is None:
        assert "driver is not installed" in failures["cuda"]


@on_linux
def test_nvcc_builds_the_text_that_opencl_runs():
    start = '#line 1 "elements.cl"'
    opencl = (BUILD / "ext/opencl/anybit_opencl.cl").read_text().partition(start)[2]
    assert (BUILD / "ext/cuda/anybit_cuda.cu").read_text().partition(start)[2].startswith(opencl)
    assert all(file.read_text() in opencl for file in (ROOT / "ext/gpu/kernels").iterdir())
    assert not re.search(r"__(CUDA|OPENCL)", opencl)
    assert (BUILD / "ext/cuda/anybit_cuda.cu.fatbin").stat().st_size > 50_000


def test_the_documented_capabilities_are_those_of_the_code():
    table = documented("backend")
    for backend in anybit.backends():
        for column in ("tensor", "token", "cache", "portable state"):
            marked = table[backend["name"]][column] == "yes"
            assert marked == backend[column.replace(" ", "_")], (backend["name"], column)
        assert table[backend["name"]]["tensor type"] == backend["tensor_type"]


@pytest.mark.parametrize(
    ("backend", "column"),
    [
        ("cpu", "cpu"),
        ("mlx", "mlx"),
        pytest.param("opencl", "opencl, cuda, sycl", marks=on_linux),
        pytest.param("sycl", "opencl, cuda, sycl", marks=pytest.mark.sycl),
    ],
)
def test_the_documented_ops_are_those_of_the_code(backend, column):
    wanted = {op: row[column].split(":")[0] for op, row in documented("op").items()}
    if backend == "sycl":
        wanted |= WITHOUT_EXACT_DIVISION
    assert wanted == found_in(checked(backend))


@pytest.mark.parametrize("backend", RUNNABLE)
def test_an_engine_runs_on_a_plug_in_whether_or_not_it_knows_pages(backend, tmp_path):
    model = anybit.load(write_tiny_llama(tmp_path / "tiny"), backend=backend, precision="exact")
    prompts = ["A fish. " * count for count in (1, 9, 5)]  # Their pages come to lie in turns.
    together = model.generate_many(prompts, max_tokens=70, temperature=2, seed=1)
    on_cpu = anybit.load(model.folder, backend="cpu", precision="exact")
    for prompt, answer in zip(prompts, together, strict=True):
        assert answer.text == on_cpu.generate(prompt, max_tokens=70, temperature=2, seed=1).finish()


def backends_of(model):
    return {place["backend"] for place in model.placements if not place["folded"]}


@pytest.mark.parametrize("backend", RUNNABLE)
def test_a_device_runs_every_gguf_type_with_nothing_falling_back(backend, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
    vocabulary = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
    base = save_seeded(tmp_path / "base", LLAMA | sizes)
    path = write_gguf(base, tmp_path / "model.gguf", TYPES[::-1], vocabulary)
    on_device, on_cpu = (anybit.load(path, backend=b, precision="exact") for b in (backend, "cpu"))
    assert backends_of(on_device) == {backend}
    got, wanted = (model.session().feed_all(TOKENS) for model in (on_device, on_cpu))
    assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()
    assert (got.argmax(axis=1) == wanted.argmax(axis=1)).all()


@pytest.mark.parametrize("backend", RUNNABLE)
def test_a_device_serves_an_adapter_for_each_request_with_nothing_falling_back(backend, tmp_path):
    base = write_tiny_llama(tmp_path / "tiny")
    adapters = {
        "a": train(base, tmp_path / "a", r=4, target_modules=["q_proj", "v_proj"]),
        "b": train(base, tmp_path / "b", r=8, target_modules="all-linear", use_dora=True),
    }
    model = anybit.load(base, backend=backend, precision="exact", adapters=adapters)
    assert backends_of(model) == {backend}
    options = {"max_tokens": 20, "temperature": 2, "seed": 1}
    engine = anybit.Engine(model)
    answers = {name: engine.submit("A fish.", adapter=name, **options) for name in (None, "a", "b")}
    for name, answer in answers.items():
        alone = anybit.load(
            base, quant="nf4", backend="cpu", precision="exact", adapter=adapters.get(name)
        )
        assert answer.finish() == alone.generate("A fish.", **options).finish()
    engine.close()
    assert len({answer.text for answer in answers.values()}) == 3


@pytest.mark.parametrize("backend", RUNNABLE)
@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss", "gemma4-moe", "gemma3-capped"])
def test_a_device_runs_mixtures_and_hybrids_with_nothing_falling_back(backend, family, tmp_path):
    folder = save_seeded(tmp_path, (FAMILIES | VARIANTS)[family])
    on_device, on_cpu = (
        anybit.load(folder, backend=b, precision="exact") for b in (backend, "cpu")
    )
    assert backends_of(on_device) == {backend}
    got, wanted = (model.session().feed_all(TOKENS) for model in (on_device, on_cpu))
    assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()
    assert (got.argmax(axis=1) == wanted.argmax(axis=1)).all()
    session = on_device.session()
    session.feed(TOKENS[:40])
    allowed = (
        1e-4 * np.abs(wanted).max() if backend == "mlx" else 0
    )  # Its bits depend on the batch.
    assert np.abs([session.feed([token]) for token in TOKENS[40:44]] - got[40:44]).max() <= allowed


@pytest.mark.parametrize("backend", RUNNABLE)
@pytest.mark.parametrize("name", ["gemma3", "gemma4-large", "qwen3-vl"])
def test_a_device_reads_pictures(backend, name, tmp_path):
    check_tower_on(backend, tmp_path, name)


@pytest.mark.parametrize("backend", RUNNABLE)
def test_a_device_embeds_as_the_cpu_does(backend):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A fish.", "Two fish. " * 50]
    on_device, on_cpu = (anybit.load(name, backend=b, precision="exact") for b in (backend, "cpu"))
    assert backends_of(on_device) == {backend}
    assert np.abs(on_device.embed(texts) - on_cpu.embed(texts)).max() < 1e-5


@pytest.mark.parametrize(
    ("kind", "size"), [("Q4_0", 512), ("Q4_1", 512), ("Q4_K", 512), ("MXFP4", 96)]
)
def test_mlx_multiplies_the_codes_that_it_knows_as_they_are_stored(kind, size, tmp_path):
    base = save_seeded(tmp_path / "base", LLAMA | {"hidden_size": 256, "intermediate_size": size})
    vocabulary = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
    path = write_gguf(base, tmp_path / "model.gguf", [kind], vocabulary)
    on_mlx, on_cpu = (anybit.load(path, backend=b, precision="exact") for b in ("mlx", "cpu"))
    assert backends_of(on_mlx) == {"mlx"}
    got, wanted = (model.session().feed_all(TOKENS) for model in (on_mlx, on_cpu))
    assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize("backend", RUNNABLE)
def test_layers_that_the_device_has_no_room_for_run_on_the_cpu(backend, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 16}
    folder = save_seeded(tmp_path, LLAMA | sizes | {"max_position_embeddings": 96})
    options = {"quant": "none", "precision": "exact"}
    wanted = anybit.load(folder, backend="cpu", **options).session().feed_all(TOKENS)
    previous = anybit.set_memory_limit(50_000_000)  # The weights take 63 MB.
    try:
        with pytest.warns(UserWarning, match=r"does not fit the device, so \d\d MB"):
            model = anybit.load(folder, backend=backend, **options)
        got = model.session().feed_all(TOKENS)
    finally:
        anybit.set_memory_limit(previous)
    assert backends_of(model) == {backend, "cpu"}
    assert np.abs(got - wanted).max() < 1e-3 * np.abs(wanted).max()


@pytest.mark.parametrize("backend", RUNNABLE)
def test_experts_get_what_the_device_has_left(backend, tmp_path):
    folder = save_seeded(tmp_path, LARGE_MIXTURE)
    got = check_split_mixture(folder, backend, 40_000_000, quant="none", precision="exact")
    wanted = logits(folder, backend="cpu")[: len(got)]
    assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()


@on_linux
def test_a_start_without_a_gpu_loads_no_plugin(tmp_path):
    variables = preloading(tmp_path, GPU_FILES_EXIST % -1) | {"LD_DEBUG": "files"}

    def loaded(*options):
        result = anybit_command(
            "run", tmp_path / "tiny", "Hi", "--max-tokens", 1, *options, **variables
        )
        return set(re.findall(rb"anybit-plugins/anybit_(\w+)", result.stderr))

    write_tiny_llama(tmp_path / "tiny")
    assert (loaded(), loaded("--backend", "mlx")) == (set(), {b"mlx"})


@pytest.mark.parametrize("backend", SHARING)
def test_drafting_heads_run_on_a_device(backend, tmp_path):
    check_heads_on(backend, tmp_path)


@pytest.mark.parametrize("backend", SHARING)
def test_experts_that_fit_neither_device_nor_host_stay_in_their_file(backend, tmp_path):
    folder = save_seeded(tmp_path, LARGE_MIXTURE)
    held = anybit.get_memory_by_device().get(backend, {"active": 0})["active"]
    previous = anybit.set_memory_limit(25_000_000 + held)
    try:
        with pytest.warns(UserWarning, match="experts do not fit the memory limit"):
            model = anybit.load(folder, backend=backend, quant="none", precision="exact")
    finally:
        anybit.set_memory_limit(previous)
    wanted = logits(folder, backend="cpu")[:12]
    got = model.session().feed_all(TOKENS[:12])
    assert np.abs(got - wanted).max() < 1e-4 * np.abs(wanted).max()
