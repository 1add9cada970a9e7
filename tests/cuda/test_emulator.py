"""The emulator itself, through the driver's own calls and small kernels in PTX."""

import ctypes
import re
import shutil
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
import pytest

from card import EMULATOR
from checkpoints import ROOT
from command import run
from plugin_builds import BUILD

HEAD = """
.version 8.0
.target sm_90
.extern .shared .align 16 .b8 room[];
.visible .entry test(.param .u64 buffer) .maxntid 64, 1, 1 {
  .reg .pred %p;
  .reg .b32 %r<16>, %lane;
  .reg .b64 %start, %own;
  ld.param.u64 %start, [buffer];
  mov.u32 %lane, %tid.x;
  mad.wide.u32 %own, %lane, 64, %start;
"""
MOST_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
OUT_OF_MEMORY = 2


class Refused(Exception):
    pass


class Launch(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 6),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Driver:
    """Its attributes are the driver's calls, without their prefix."""

    def __init__(self, library):
        self.library = library
        self.DevicePrimaryCtxReset_v2(0)
        self.CtxPushCurrent_v2(None)

    def __getattr__(self, name):
        def call(*arguments):
            if status := getattr(self.library, "cu" + name)(*arguments):
                self.library.cuGetErrorString(status, byref(text := c_char_p()))
                raise Refused(status, text.value.decode())

        return call

    def allocate(self, size):
        self.MemAlloc_v2(byref(buffer := c_uint64()), c_size_t(size))
        return buffer

    def load(self, body):
        self.ModuleLoadData(byref(module := c_void_p()), f"{HEAD}{body} ret; }}".encode())
        self.ModuleGetFunction(byref(kernel := c_void_p()), module, b"test")
        return kernel

    def launch(self, kernel, buffer, blocks=1, threads=32, shared_bytes=1024, stream=None):
        launch = Launch((blocks, 1, 1, threads, 1, 1), shared_bytes, stream)
        self.LaunchKernelEx(byref(launch), kernel, (c_void_p * 1)(ctypes.addressof(buffer)), None)

    def read(self, buffer, shape):
        words = np.empty(shape, np.uint32)
        self.MemcpyDtoH_v2(words.ctypes, buffer, c_size_t(words.nbytes))
        return words

    def compute(self, body, words):
        """Each lane has a row of 16 `words`, at %own. Gives what the kernel leaves of them."""
        buffer = self.allocate(words.nbytes)
        self.MemcpyHtoD_v2(buffer, words.ctypes, c_size_t(words.nbytes))
        self.launch(self.load(body), buffer, threads=len(words))
        return self.read(buffer, words.shape)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A copy, since a plug-in in this process may be using the original."""
    return ctypes.CDLL(shutil.copy(EMULATOR, tmp_path_factory.mktemp("emulator") / "copy.so"))


@pytest.fixture
def driver(library):
    driver = Driver(library)
    yield driver
    driver.CtxPopCurrent_v2(None)


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    """By name, a row for each lane."""
    nvcc = re.search(r"ANYBIT_NVCC:FILEPATH=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    headers = ROOT / "build/cutlass/cutlass_library/source/include"
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = ROOT / "tests/cuda/cute_layouts.cu"
    run(nvcc, "-std=c++17", "-x", "c++", "-c", f"-I{headers}", source, "-o", f"{program}.o")
    run("c++", f"{program}.o", "-o", program)
    lines = (line.split() for line in run(program).splitlines())
    return {name: np.array(indices, int).reshape(32, -1) for name, *indices in lines}


def words_of(*parts):
    rows = np.concatenate([np.ascontiguousarray(part).view(np.uint32) for part in parts], axis=1)
    return np.pad(rows, ((0, 0), (0, 16 - rows.shape[1])))


def loads(count):
    return "".join(f"ld.global.u32 %r{i}, [%own+{4 * i}];" for i in range(count))


STORE = "st.global.v4.u32 [%own], {%r0, %r1, %r2, %r3};"
MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3}, "
    "{%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r0, %r1, %r2, %r3};"
)


def test_mma_has_the_layouts_of_cute(driver, cute):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-50, 50, shape) for shape in [(16, 16), (8, 16), (16, 8)])

    def held(matrix, name, dtype):  # CuTe counts down the columns.
        return matrix.ravel(order="F")[cute[name]].astype(dtype)

    words = words_of(held(c, "c", np.float32), held(a, "a", np.float16), held(b, "b", np.float16))
    got = driver.compute(loads(10) + MMA + STORE, words)[:, :4].view(np.float32)
    assert np.array_equal(got, held(a @ b.T + c, "c", np.float32))


def test_ldmatrix_has_the_layouts_of_cute(driver, cute):
    # The lanes' lines lie in memory in another order than the lanes'.
    body = """
      xor.b32 %r4, %lane, 13;
      mad.lo.u32 %r4, %r4, 32, room;
      st.shared.v4.u32 [%r4], {%r0, %r1, %r2, %r3};
      bar.warp.sync -1;
      ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%r0, %r1, %r2, %r3}, [%r4];
    """
    got = driver.compute(loads(4) + body + STORE, words_of(cute["from"].astype(np.uint16)))
    assert np.array_equal(got[:, :4].view(np.uint16), cute["to"])


def test_halves_round_as_in_numpy(driver):
    random = np.random.default_rng(1)
    for _ in range(40):
        bits = random.integers(0, 2**16, (3, 64, 2), np.uint16)
        bits &= random.choice(np.uint16([0xFFFF, 0x8FFF, 0xFFE0]))
        a, b, c = bits.view(np.float16)
        got = driver.compute(
            loads(3) + "fma.rn.f16x2 %r0, %r0, %r1, %r2;" + STORE, words_of(a, b, c)
        )
        with np.errstate(all="ignore"):
            wanted = (a.astype(float) * b + c).astype(np.float16)
        assert np.array_equal(got[:, :1].view(np.float16), wanted, equal_nan=True)


def test_new_memory_is_nan(driver):
    buffer = driver.allocate(32 * 64)
    driver.launch(driver.load("ld.shared.v4.u32 {%r0, %r1, %r2, %r3}, [room];" + STORE), buffer)
    assert np.isnan(driver.read(buffer, (32, 16)).view(np.float32)).all()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("setp.lt.u32 %p, %lane, 32; @%p ret; bar.sync 0;", "not all threads reach `bar.sync"),
        ("setp.lt.u32 %p, %lane, 5; @%p ret;" + MMA, "not all threads reach `mma"),
        ("st.shared.u32 [room], %lane;", "a race in shared memory"),
        ("ld.shared.u32 %r0, [room+1024];", "out of bounds, which end at 1024"),
        ("ld.global.u32 %r0, [%own+64];", "out of bounds, which end at 4096"),
        ("ld.global.u32 %r0, [%own+2];", "misaligned"),
        ("ld.global.u32 %r0, [0];", "in no buffer"),
        ("sin.approx.f32 %r0, %r1;", "does not know `sin.approx"),
    ],
)
def test_a_faulty_kernel_is_refused(driver, body, cause):
    with pytest.raises(Refused, match=cause):
        driver.compute(body, np.zeros((64, 16), np.uint32))


def test_a_fault_shows_when_the_host_waits_and_then_stays(driver):
    driver.launch(driver.load("ld.global.u32 %r0, [0];"), buffer := driver.allocate(4))
    for _ in range(2):
        with pytest.raises(Refused, match="in no buffer"):
            driver.read(buffer, 1)


def test_a_launch_keeps_to_the_limits(driver):
    kernel, buffer = driver.load(""), driver.allocate(4)
    for sizes, cause in [
        ({"blocks": 2**31}, "a grid has"),
        ({"blocks": 0}, "a grid has"),
        ({"threads": 96}, "from 1 to 64 threads"),
        ({"shared_bytes": 48 * 1024 + 16}, "more shared memory than its kernel has asked for"),
    ]:
        with pytest.raises(Refused, match=cause):
            driver.launch(kernel, buffer, **sizes)
    driver.FuncSetAttribute(kernel, MOST_SHARED_BYTES, 227 * 1024)
    driver.launch(kernel, buffer, shared_bytes=227 * 1024)
    with pytest.raises(Refused, match="less shared memory"):
        driver.FuncSetAttribute(kernel, MOST_SHARED_BYTES, 228 * 1024)


def test_memory_runs_out(driver, monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_MEMORY", "1000")
    driver.DevicePrimaryCtxReset_v2(0)
    first = driver.allocate(600)
    with pytest.raises(Refused) as refusal:
        driver.allocate(600)
    assert refusal.value.args[0] == OUT_OF_MEMORY
    driver.MemFree_v2(first)
    assert driver.allocate(600).value != first.value


def test_a_graph_has_the_launches_as_they_were_captured(driver):
    kernel, buffer = driver.load("atom.global.add.u32 %r0, [%start], 1;"), driver.allocate(4)
    driver.MemsetD8_v2(buffer, 0, c_size_t(4))
    driver.StreamCreate(byref(stream := c_void_p()), 1)
    driver.StreamBeginCapture_v2(stream, 2)
    driver.launch(kernel, buffer, stream=stream)
    with pytest.raises(Refused, match="only launches can be captured"):
        driver.read(buffer, 1)
    with pytest.raises(Refused, match="not in the stream that is captured"):
        driver.launch(kernel, buffer)
    driver.StreamEndCapture(stream, byref(graph := c_void_p()))
    driver.GraphInstantiateWithFlags(byref(ready := c_void_p()), graph, c_uint64(0))
    assert driver.read(buffer, 1) == 0
    for _ in range(3):
        driver.GraphLaunch(ready, None)
    assert driver.read(buffer, 1) == 3 * 32

    driver.MemFree_v2(buffer)
    driver.GraphLaunch(ready, None)
    with pytest.raises(Refused, match="has been freed"):
        driver.StreamSynchronize(None)
