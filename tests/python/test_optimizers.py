"""50 steps beside torch.optim, or beside the paper's update, in float64."""

import pickle

import numpy as np
import pytest
import torch

import anybit
from tensors import every_float, randn

SIZE = 1500
STEPS = 50
NAMES = ["adam", "ademamix", "momentum", "lion", "rmsprop", "adagrad", "lamb", "lars"]
both_widths = pytest.mark.parametrize("bits", [32, 8])


def gradient(step, dtype=torch.float32):
    return (0.3 * randn(SIZE, seed=1000) + randn(SIZE, seed=step)).to(dtype)


def train(name, bits=32, steps=STEPS, dtype=torch.float32, **options):
    param = randn(SIZE, dtype=dtype)
    state = anybit.make_optimizer_state(name, param, bits)
    for step in range(1, steps + 1):
        anybit.optimizer_step(gradient(step, dtype), param, state, **options)
    return param, state


def with_torch(make):
    param = randn(SIZE).double()
    optimizer = make([param])
    for step in range(1, STEPS + 1):
        param.grad = gradient(step).double()
        optimizer.step()
    return param


def with_formulas(name, lr, weight_decay, max_unorm=0.0, gnorm_scale=1.0):
    p = randn(SIZE).double()
    m = slow = v = torch.zeros_like(p)
    for t in range(1, STEPS + 1):
        g = gnorm_scale * gradient(t).double()
        if name == "lion":  # Chen et al., 2023
            u, m = torch.sign(0.9 * m + 0.1 * g), 0.999 * m + 0.001 * g
        elif name == "lars":
            u = m = 0.9 * m + g + weight_decay * p
        else:  # Pagliardini et al., 2024; without the slow average it is AdamW.
            m, slow, v = 0.9 * m + 0.1 * g, 0.9999 * slow + 0.0001 * g, 0.999 * v + 0.001 * g * g
            alpha = 5 if name == "ademamix" else 0
            u = (m / (1 - 0.9**t) + alpha * slow) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        if max_unorm:
            u = u * min(1, max_unorm * p.norm() / u.norm())
        p = p - lr * (u + (0 if name == "lars" else weight_decay * p))
    return p


def assert_follows(param, expected, bits):
    if bits == 32:
        torch.testing.assert_close(param.double(), expected, rtol=1e-5, atol=1e-5)
    else:  # Eight bits keep a state to a few percent, and so the distance travelled.
        assert (param - expected).norm() < 0.05 * (expected - randn(SIZE)).norm()


@both_widths
@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("adam", torch.optim.AdamW, {}),
        ("momentum", torch.optim.SGD, {"momentum": 0.9}),
        ("rmsprop", torch.optim.RMSprop, {"alpha": 0.9}),
        ("adagrad", torch.optim.Adagrad, {"eps": 1e-8}),
    ],
)
def test_follows_torch_optim(name, theirs, options, decay, bits):
    expected = with_torch(lambda params: theirs(params, lr=0.01, weight_decay=decay, **options))
    assert_follows(train(name, bits, lr=0.01, weight_decay=decay)[0], expected, bits)


def test_adamw_with_a_large_rate_and_decay():
    expected = with_torch(lambda params: torch.optim.AdamW(params, lr=0.1, weight_decay=0.5))
    assert_follows(train("AdamW", lr=0.1, weight_decay=0.5)[0], expected, 32)


@both_widths
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ademamix", {}),
        ("lion", {}),
        ("lamb", {"max_unorm": 0.2}),
        ("lars", {"max_unorm": 0.5, "gnorm_scale": 0.5}),
    ],
)
def test_follows_the_formulas(name, options, bits):
    options = {"lr": 0.01, "weight_decay": 0.1, **options}
    assert_follows(train(name, bits, **options)[0], with_formulas(name, **options), bits)


@every_float
@pytest.mark.parametrize("name", NAMES)
def test_a_half_parameter_is_the_float_one_rounded_each_step(name, dtype):
    wide = randn(SIZE, dtype=dtype).float()
    state = anybit.make_optimizer_state(name, wide)
    for step in range(1, STEPS + 1):
        anybit.optimizer_step(gradient(step, dtype).float(), wide, state, lr=0.05)
        wide = wide.to(dtype).float()
    assert torch.equal(train(name, dtype=dtype, lr=0.05)[0].float(), wide)


@both_widths
@pytest.mark.parametrize("name", NAMES)
def test_five_steps_save_load_and_five_more_are_ten(name, bits):
    param, state = pickle.loads(pickle.dumps(train(name, bits, steps=5)))
    for step in range(6, 11):
        anybit.optimizer_step(gradient(step), param, state)
    assert torch.equal(param, train(name, bits, steps=10)[0])


@both_widths
@pytest.mark.parametrize("name", NAMES)
def test_skip_zeros_and_gradients_that_are_not_finite(name, bits):
    param, state = train(name, bits, steps=2)
    before, grad = param.clone(), gradient(3)
    grad[:3] = torch.tensor([0, torch.nan, torch.inf])
    anybit.optimizer_step(grad, param, state, skip_zeros=True, weight_decay=0.1)
    assert param[0] == before[0]
    assert (param[3:] != before[3:]).float().mean() > 0.99
    anybit.optimizer_step(gradient(4), param, state)
    assert (~param.isfinite()).nonzero().flatten().tolist() == [1, 2]


@both_widths
def test_column_slices_are_updated_in_place(bits):
    whole, grads = randn(40, 30).numpy(), randn(40, 60, seed=1).numpy()
    untouched, expected = whole.copy(), whole[:, 5:25].copy()
    for param, grad in [(whole[:, 5:25], grads[:, ::3]), (expected, grads[:, ::3].copy())]:
        anybit.optimizer_step(grad, param, anybit.make_optimizer_state("adam", param, bits))
    assert not np.array_equal(whole, untouched)
    untouched[:, 5:25] = expected
    assert np.array_equal(whole, untouched)


def test_needs_no_temporaries_and_gives_the_same_bits_on_any_threads():
    results = []
    try:
        for threads in (1, 2, 5):
            anybit.set_num_threads(threads)
            param, grad = randn(1 << 21).numpy(), randn(1 << 21, seed=1).numpy()
            state = anybit.make_optimizer_state("lamb", param, 8)
            anybit.reset_peak_memory()
            norm = anybit.optimizer_step(grad, param, state, max_unorm=0.1)
            assert anybit.get_peak_memory() - anybit.get_active_memory() < 1024
            results.append((norm, param.tobytes(), state.state2.tobytes()))
    finally:
        anybit.set_num_threads(0)
    assert results[0] == results[1] == results[2]


def test_bad_arguments_change_nothing():
    param, state = train("adam", steps=1)
    before = param.clone()
    for grad, options, cause in [
        (gradient(2), {"lr": np.nan}, "lr is nan"),
        (gradient(2), {"beta2": 1}, "beta2 is 1"),
        (gradient(2)[:5], {}, r"grad is f32\[5\]"),
        (param, {}, "overlaps grad"),
    ]:
        with pytest.raises(anybit.InvalidArgument, match=cause):
            anybit.optimizer_step(grad, param, state, **options)
    assert torch.equal(param, before)
    assert state.step == 1


@pytest.mark.parametrize("name", ["adam", "ademamix"])
def test_a_tiny_second_moment_does_not_blow_up_the_next_step(name):
    param, grad = torch.zeros(256), torch.zeros(256)
    grad[:2] = torch.tensor([1, 3e-4])
    state = anybit.make_optimizer_state(name, param, 8)
    anybit.optimizer_step(grad, param, state, lr=1e-3)
    anybit.optimizer_step(torch.zeros(256), param, state, lr=1e-3)
    assert 1e-3 < param.abs().max() < 2e-3
    assert not param[2:].any()


def test_a_schedule_may_overshoot_zero():
    assert torch.equal(train("adam", steps=1, lr=-1e-17)[0], randn(SIZE))
