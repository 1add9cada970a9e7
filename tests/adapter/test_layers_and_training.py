import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
from layers import INPUTS, OUTPUTS, linear_4bit, linear_8bit, weight_4bit, weight_of

import anybit
from anybit.torch import accelerate
from tensors import assert_rounds_to, every_float, randn

both_layers = pytest.mark.parametrize("make", [linear_4bit, linear_8bit])


def check_forward_and_backward(layer, dtype, weight):
    x = randn(2, 5, INPUTS, dtype=dtype).requires_grad_()
    grad = randn(2, 5, OUTPUTS, dtype=dtype, seed=1)
    y = layer(x)
    y.backward(grad)
    assert_rounds_to(y, x.double() @ weight.T + layer.bias)
    assert_rounds_to(x.grad, grad.double() @ weight)
    assert_rounds_to(layer.bias.grad, grad.double().sum((0, 1)).to(layer.bias.dtype), 2)
    return x, grad


def saved(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@every_float
@pytest.mark.parametrize(
    "options",
    [{}, {"quant_type": "fp4", "compress_statistics": False}, {"quant_storage": torch.bfloat16}],
)
def test_linear4bit_runs_both_passes_fused(dtype, options, reached):
    layer = linear_4bit(dtype, **options)
    reached.clear()
    check_forward_and_backward(layer, dtype, weight_of(layer))
    assert reached == ["quantized_matmul", "quantized_matmul"]


@every_float
def test_linear8bitlt_trains_on_anybit(dtype, reached):
    layer = linear_8bit().train()
    reached.clear()
    check_forward_and_backward(layer, dtype, weight_of(layer))
    assert reached == ["quantized_matmul", "quantized_matmul"]


def test_linear8bitlt_in_eval_mode_is_llm_int8(reached):
    layer, x = linear_8bit().eval(), randn(9, INPUTS).requires_grad_()
    reached.clear()
    y = layer(x)
    y.sum().backward()
    assert reached == ["int8_vectorwise_quant", "int8_mixed_matmul", "quantized_matmul"]
    expected = x.double() @ weight_of(layer).T + layer.bias
    assert (y - expected).norm() < 0.01 * expected.norm()
    assert_rounds_to(x.grad, weight_of(layer).sum(0).expand(9, -1))


def test_embeddings(reached):
    table, ids = randn(20, 64), torch.tensor([[3, 19, 3]])
    for kind, error in [(bnb.nn.EmbeddingNF4, 0.15), (bnb.nn.Embedding8bit, 0.01)]:
        layer = kind(20, 64)
        layer.load_state_dict({"weight": table})
        assert (layer.to("cpu")(ids) - table[ids]).norm() < error * table[ids].norm()
    assert {"quantize_4bit", "dequantize_4bit", "int8_vectorwise_quant"} <= set(reached)


@both_layers
def test_second_derivatives_still_work(make):
    layer, x = make(), randn(3, INPUTS).requires_grad_()
    (first,) = torch.autograd.grad(layer(x).square().sum() / 2, x, create_graph=True)
    first.sum().backward()
    assert_rounds_to(x.grad, (weight_of(layer).T @ weight_of(layer)).sum(0).expand(3, -1), 2)


@both_layers
def test_eval_then_save_then_train_leaves_the_weights_alone(make):
    layer, x = make(), randn(3, INPUTS)
    before = copy.deepcopy(layer.state_dict())
    with torch.no_grad():
        y = layer.eval()(x)
    state = saved(layer.state_dict())
    assert all(torch.equal(state[key], before[key]) for key in before)

    other = make(seed=1).eval()
    if make is linear_4bit:
        stats = {key: value for key, value in state.items() if key.startswith("weight.")}
        other.weight = bnb.nn.Params4bit.from_prequantized(
            state["weight"], stats, device="cpu", module=other
        )
    else:
        other.load_state_dict(state)
    with torch.no_grad():
        assert torch.equal(other(x), y)
    check_forward_and_backward(layer.train(), torch.float32, weight_of(layer))
    assert torch.equal(layer.weight.data, before["weight"])


def test_no_repacking_on_cpus_with_avx512_bf16(monkeypatch):
    monkeypatch.setattr(bnb.functional.lib, "has_avx512bf16_cpu", lambda: True, raising=False)
    assert not linear_4bit().support_avx512bf16_for_cpu


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("outlier", [1, 300])
def test_where_stock_computes_in_bf16_float32_is_rounded_less(monkeypatch, kind, outlier):
    monkeypatch.setattr(bnb.functional.lib, "has_avx512bf16_cpu", lambda: True, raising=False)
    monkeypatch.setattr("anybit.bnb.kernels.NATIVE_TILES", False)
    layer, x = linear_4bit(quant_type=kind), randn(9, INPUTS)
    x[:, 5] *= outlier
    wanted = x.double() @ weight_of(layer).T + layer.bias
    in_bf16 = x.bfloat16().double() @ weight_of(layer).bfloat16().double().T + layer.bias
    with torch.no_grad():
        rounded, exact = layer.eval()(x), layer.train()(x)
    assert_rounds_to(exact, wanted)
    assert not torch.equal(rounded, exact)
    assert (rounded - wanted).norm() < (in_bf16 - wanted).norm() / 2

    # A layer in bf16 has the same arithmetic, and rounds only its result.
    narrow = linear_4bit(torch.bfloat16, quant_type=kind).eval()
    layer.bias = narrow.bias = None
    with torch.no_grad():
        assert torch.equal(narrow(x.bfloat16()), layer.eval()(x.bfloat16().float()).bfloat16())


@pytest.mark.parametrize(
    "kind",
    [bnb.optim.AdamW32bit, bnb.optim.AdamW8bit, bnb.optim.PagedLion8bit, bnb.optim.AdEMAMix8bit],
)
def test_an_optimizer_resumes_exactly(kind, reached):
    def train(pause):
        param = torch.nn.Parameter(randn(70, 70))
        optimizer = kind([param], lr=0.1)
        for step in range(10):
            if step == pause:
                state, optimizer = saved(optimizer.state_dict()), kind([param])
                optimizer.load_state_dict(state)
            param.grad = randn(70, 70, seed=step)
            optimizer.step()
        return param

    assert torch.equal(train(pause=5), train(pause=None))
    assert reached == ["optimizer_step"] * 20


def test_weights_are_not_copied():
    weight = bnb.functional.quantize_4bit(randn(2048, 2048), quant_type="nf4")
    anybit.reset_peak_memory()
    y = bnb.matmul_4bit(randn(1, 2048), weight[0].t(), weight[1])
    assert anybit.get_peak_memory() - anybit.get_active_memory() < 16384
    assert_rounds_to(y, randn(1, 2048).double() @ weight_4bit(*weight).T)


@both_layers
def test_torch_compile(make, reached):
    layer = make().eval()
    results = []
    for function in (
        layer,
        torch.compile(layer, fullgraph=make is linear_4bit and bnb.__version__ >= "0.50"),
    ):
        reached.clear()
        x = randn(3, INPUTS).requires_grad_()
        y = function(x)
        y.sum().backward()
        results.append((y, x.grad))
        assert reached[-1] == "quantized_matmul"  # The backward pass too.
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_torch_compile_keeps_the_bits_of_the_int8_training_path(reached):
    layer, x = linear_8bit().train(), randn(3, INPUTS).half()
    with torch.no_grad():
        expected = layer(x)
        reached.clear()
        assert torch.equal(torch.compile(layer)(x), expected)
    assert reached == ["quantized_matmul"]


def test_calls_from_several_threads():
    layer, inputs = linear_4bit(), [randn(200, INPUTS, seed=i) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, results, strict=True))


@pytest.mark.only_on("linux")
def test_runs_on_as_many_of_pytorchs_own_threads_as_it_has():
    def thread_count():
        return len(list(Path("/proc/self/task").iterdir()))

    x, previous = randn(1 << 20), torch.get_num_threads()
    try:
        torch.set_num_threads(7)
        x.sum()
        before = thread_count()
        bnb.functional.quantize_4bit(x)
        assert thread_count() <= before
        torch.set_num_threads(19)
        before = thread_count()
        bnb.functional.quantize_4bit(x)
        assert thread_count() == before + 12
    finally:
        torch.set_num_threads(previous)


class Quantizing(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.parent = randn(4, 1 << 18), os.getpid()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if os.getpid() != self.parent:
            torch.set_num_threads(2)  # PyTorch's own parallel ops would hang now.
        return bnb.functional.quantize_4bit(self.x[index])[0].numpy().tobytes()


def test_forked_data_loader_workers():
    data = Quantizing()
    expected = [data[i] for i in range(4)]
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_accelerate_serves_dense_layers_forward_and_backward(dtype, reached):
    model = torch.nn.Sequential(torch.nn.Linear(INPUTS, OUTPUTS, dtype=dtype))
    keys = list(model.state_dict())
    layer = saved(accelerate(model))[0]
    x, grad = check_forward_and_backward(layer, dtype, layer.weight.double())
    assert_rounds_to(layer.weight.grad, grad.double().flatten(0, 1).T @ x.double().flatten(0, 1))
    assert reached == ["quantized_matmul", "matmul", "matmul"]
    assert list(model.state_dict()) == keys


def test_accelerate_leaves_float32_alone_but_follows_autocast(reached):
    layer, x = accelerate(torch.nn.Linear(INPUTS, OUTPUTS)), randn(3, INPUTS)
    expected = layer(x)
    assert not reached
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_rounds_to(y, expected, 2)


@pytest.mark.parametrize(
    ("tiles", "forward"), [(False, "quantized_matmul"), (True, "dequantize_4bit")]
)
def test_many_bf16_rows_go_to_pytorch_where_it_is_faster(monkeypatch, reached, tiles, forward):
    monkeypatch.setattr("anybit.bnb.kernels.NATIVE_BF16", True)
    monkeypatch.setattr("anybit.bnb.kernels.NATIVE_TILES", tiles)
    monkeypatch.setattr("anybit.bnb.kernels._MANY_ROWS", 10)
    layer = linear_4bit(torch.bfloat16)
    reached.clear()
    check_forward_and_backward(layer, torch.bfloat16, weight_of(layer))
    assert reached == [forward, "dequantize_4bit"]


@pytest.mark.parametrize(
    "options", [{}, {"compress_statistics": False, "quant_storage": torch.float32}]
)
def test_inference_gives_what_training_does(options, reached):
    layer, x = linear_4bit(**options), randn(2, 3, INPUTS)
    expected = layer(x)
    reached.clear()
    with torch.inference_mode():
        assert torch.equal(layer(x), expected)
    assert reached == ["quantized_matmul"]


def test_an_empty_batch_has_an_empty_gradient():
    layer = linear_4bit()
    x = torch.empty(0, layer.in_features, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("grad", [False, True])
def test_vmap_over_a_layer(grad):
    layer, x = linear_4bit().requires_grad_(False), randn(3, 2, INPUTS).requires_grad_(grad)
    if bnb.__version__ < "0.50":  # Its autograd function refuses vmap, with or without anybit.
        with pytest.raises(RuntimeError, match="setup_context"):
            torch.vmap(layer)(x)
        return
    y = torch.vmap(layer)(x)
    assert_rounds_to(y, x.double() @ weight_of(layer).T + layer.bias)
    if grad:
        y.sum().backward()
        assert_rounds_to(x.grad, weight_of(layer).sum(0).expand(x.shape))
