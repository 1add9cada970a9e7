"""Each fusion of `accelerate` by itself, against plain PyTorch in float64."""

import bitsandbytes as bnb
import pytest
import torch
from layers import INPUTS, OUTPUTS, linear_4bit, weight_of
from torch.nn import functional

from anybit import InvalidArgument, _core
from anybit.torch import functions
from anybit.torch.loss import causal_loss
from anybit.torch.products import Frozen
from tensors import assert_rounds_to, every_float, randn


def check_gradients(ours, formula, *inputs, roundings=4):
    """Also the second derivatives, which take another way."""
    results = []
    for function, kind in ((ours, lambda x: x.clone()), (formula, torch.Tensor.double)):
        leaves = [kind(x).requires_grad_() for x in inputs]
        y = function(*leaves)
        grad = randn(*y.shape, dtype=inputs[0].dtype, seed=9).to(y.dtype)
        first = torch.autograd.grad(y, leaves, grad, retain_graph=True)
        again = torch.autograd.grad(y.square(), leaves, grad, create_graph=True)
        second = torch.autograd.grad(sum(g.double().sum() for g in again), leaves)
        results.append([y, *first, *(second if inputs[0].dtype is torch.float32 else ())])
    for index, (got, expected) in enumerate(zip(*results, strict=True)):
        assert_rounds_to(got, expected, roundings * (1 if index <= len(inputs) else 8))


def plain_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weight


@every_float
@pytest.mark.parametrize("wide_weight", [False, True])
def test_rms_norm(dtype, wide_weight, reached):
    weight = randn(70, dtype=torch.float32 if wide_weight else dtype, seed=1)
    check_gradients(
        lambda x: functions.rms_norm(x, weight, 1e-3),
        lambda x: plain_norm(x, weight.double()),
        randn(2, 5, 70, dtype=dtype),
    )
    assert reached[:2] == ["rms_norm", "rms_norm_backward"]


def test_a_norm_whose_weight_is_trained():
    inputs = randn(2, 5, 70), randn(70, seed=1)
    check_gradients(lambda x, w: functions.rms_norm(x, w, 1e-3), plain_norm, *inputs)


@every_float
@pytest.mark.parametrize("name", functions.ACTIVATIONS)
def test_the_gate(dtype, name, reached):
    check_gradients(
        lambda a, b: functions.gate(a, b, name),
        lambda a, b: functions.ACTIVATIONS[name](a) * b,
        3 * randn(3, 700, dtype=dtype),
        randn(3, 700, dtype=dtype, seed=1),
    )
    assert reached[:2] == ["gate", "gate_backward"]


@every_float
@pytest.mark.parametrize("batch", [1, 2])
def test_rope(dtype, batch, reached):
    x, angles = randn(2, 7, 3, 20, dtype=dtype), randn(batch, 7, 10)
    cos, sin = (f(angles).repeat(1, 1, 2).to(dtype) for f in (torch.cos, torch.sin))

    def formula(x):
        turn = torch.complex(cos.double(), sin.double())[:, :, None, :10]
        turned = torch.complex(*x.chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag], -1)

    tables = functions.rope_tables(cos, sin, [x])
    check_gradients(lambda x: functions.Rope.apply(x, *tables), formula, x)
    assert reached[:2] == ["rope", "rope"]
    assert functions.rope_tables(cos.flip(-1) + torch.arange(20).to(dtype), sin, [x]) is None


@every_float
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("options", [{}, {"quant_type": "fp4", "compress_statistics": False}])
def test_a_4bit_layer_with_lora_after_a_norm(dtype, dropout, options):
    base, scales = linear_4bit(dtype, **options), randn(INPUTS, dtype=dtype, seed=3)
    frozen = Frozen(base.weight, "exact", dtype, base.weight.quant_state)

    def ours(x, a, b):
        torch.manual_seed(0)
        lora = functions.Lora(a, b, 1.5, dropout)
        return functions.layer(functions.rms_norm(x, scales, 1e-3), frozen, base.bias.data, lora)

    def formula(x, a, b):
        torch.manual_seed(0)
        x = plain_norm(x, scales)
        return x @ weight_of(base).T + base.bias + 1.5 * functional.dropout(x, dropout) @ a.T @ b.T

    shapes = (2, 20, INPUTS), (4, INPUTS), (OUTPUTS, 4)
    inputs = [randn(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    check_gradients(ours, formula, *inputs)


def test_a_layer_keeps_an_input_that_was_changed_after_its_norm():
    base = linear_4bit()
    frozen = Frozen(base.weight, "exact", torch.float32, base.weight.quant_state)
    x = functions.rms_norm(randn(3, INPUTS).requires_grad_(), torch.ones(INPUTS), 1e-3).mul_(2)
    a, b = randn(4, INPUTS).requires_grad_(), randn(OUTPUTS, 4)
    functions.layer(x, frozen, None, functions.Lora(a, b, 1, 0)).sum().backward()
    assert_rounds_to(a.grad, b.double().sum(0)[:, None] * x.double().sum(0), 4)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("quantized", [False, True])
def test_fast_products_keep_eleven_bits(backward, quantized):
    base = linear_4bit()
    weight = weight_of(base)
    stored = (base.weight, base.weight.quant_state) if quantized else (weight.float(), None)
    x = randn(40, OUTPUTS if backward else INPUTS)
    y = Frozen(stored[0], "fast", torch.float32, stored[1]).times(x, backward=backward)
    expected = x.double() @ (weight if backward else weight.T)
    assert 2**-18 < (y - expected).norm() / expected.norm() < 2**-10


def head_loss(hidden, weight, cap, labels, **options):
    return causal_loss(hidden, Frozen(weight, "exact", weight.dtype), cap, labels, **options)


@every_float
@pytest.mark.parametrize("cap", [0.0, 2.0])
def test_the_head_with_its_loss_over_several_chunks(dtype, cap, reached):
    labels = (randn(3, 200).abs() * 1000).long() % 150
    labels[0, 150:] = -100

    def formula(hidden, weight):
        logits = hidden @ weight.T
        logits = cap * torch.tanh(logits / cap) if cap else logits
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    inputs = randn(3, 200, 24, dtype=dtype), 0.3 * randn(150, 24, dtype=dtype, seed=1)
    check_gradients(
        lambda hidden, weight: head_loss(hidden, weight, cap, labels).to(dtype),
        formula,
        *inputs,
        roundings=8,
    )
    assert reached.count("cross_entropy") == 3


def test_labels_that_do_not_fit_are_refused():
    hidden, weight = randn(1, 3, 8), randn(5, 8)
    with pytest.raises(InvalidArgument, match="a label is 5, but must be below 5"):
        head_loss(hidden, weight, 0.0, torch.tensor([[0, 5, 1]]))
    with pytest.raises(ValueError, match="2 labels for 3 tokens"):
        head_loss(hidden, weight, 0.0, torch.tensor([[0, 1]]))


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW32bit", "Lion8bit", "AdEMAMix8bit"])
def test_small_tensors_step_in_one_call_with_the_bits_of_single_steps(kind, monkeypatch):
    counts, call_each = [], _core.call_each
    monkeypatch.setattr(
        _core, "call_each", lambda calls, n: (counts.append(len(calls)), call_each(calls, n))
    )
    ends = []
    for closure in (None, lambda: 0):  # With a closure, they go one by one.
        params = [torch.nn.Parameter(randn(size)) for size in (5, 5000, 300_000, 9000)]
        optimizer = getattr(bnb.optim, kind)(params, lr=0.1)
        for step in range(3):
            for param in params:
                param.grad = randn(len(param), seed=step + 1)
            optimizer.step(closure)
        ends.append(torch.cat(params))
    assert counts == [3] * 3
    assert torch.equal(*ends)


def test_an_optimizer_that_reads_its_update_sees_it():
    class Watching(bnb.optim.AdamW32bit):
        def update_step(self, group, p, *indices):
            super().update_step(group, p, *indices)
            self.seen = p.clone()

    param = torch.nn.Parameter(torch.zeros(3))
    param.grad = torch.ones(3)
    optimizer = Watching([param], lr=0.5)
    optimizer.step()
    torch.testing.assert_close(optimizer.seen, torch.full((3,), -0.5))
