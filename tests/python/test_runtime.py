import ast
import mmap

import numpy as np
import pytest

import anybit
from checkpoints import ROOT


def test_a_model_obeys_the_memory_limit_and_can_be_wired(tiny, smollm):
    previous = anybit.set_memory_limit(anybit.get_active_memory() + 5000)
    try:
        with pytest.raises(MemoryError, match="memory limit"):
            anybit.load(tiny)
    finally:
        anybit.set_memory_limit(previous)
    model, limit = anybit.load(smollm), 4 * mmap.PAGESIZE
    assert anybit.set_wired_limit(limit) == 0
    assert 0 < anybit.get_wired_memory() <= limit
    assert anybit.set_wired_limit(0) == limit
    assert model.generate("Hi", max_tokens=5).finish()


def test_a_session_file_may_be_under_the_home_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = anybit.load(tiny)
    session = model.session()
    session.feed([4, 2])
    session.save("~/story")
    assert (tmp_path / "story").exists()
    assert model.resume("~/story").tokens == [4, 2]


def test_the_stubs_name_all_that_the_module_has():
    stubs = ast.parse((ROOT / "python/anybit/_core.pyi").read_text())
    declared = {getattr(node, "name", None) for node in stubs.body}
    declared |= {node.target.id for node in stubs.body if isinstance(node, ast.AnnAssign)}
    assert {name for name in dir(anybit._core) if not name.startswith("_")} <= declared


def test_a_session_is_reused_but_never_mixed_up(tiny):
    model = anybit.load(tiny)
    session = model.session()
    first = model.generate("Prompt A", session=session)
    second = model.generate("Prompt B", session=session)
    with pytest.raises(anybit.InvalidArgument, match="used for something else"):
        first.finish()
    assert second.finish() == model.generate("Prompt B").finish()
    assert second.reused_prefix_len == len("Prompt ")
    with pytest.raises(anybit.InvalidArgument, match="another model"):
        anybit.load(tiny).generate("Hi", session=session)


def test_a_planned_op_gives_the_bits_of_a_call():
    x = np.random.default_rng(0).standard_normal((9, 128), np.float32)
    weight = anybit.quantize_4bit(x)
    op = anybit._core.product_op("nf4", shape=x.shape)
    planned = anybit._core.PlannedOp(op, [x, None, weight.packed, weight.absmax])
    np.testing.assert_array_equal(planned(x[:2]), anybit.matmul_4bit(x[:2], weight))
