"""The step of training, against PEFT on PyTorch in float64, and against what serving gives."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file

import anybit
from anybit import Example
from checkpoints import byte_tokenizer
from families import FAMILIES, GEMMA3, OTHER_FAMILIES, QWEN3_5, VARIANTS, save_multimodal
from gguf_files import dequantized_by_transformers, write_gguf
from oracle import load_oracle
from seeded import GPT2, LLAMA, TOKENS, logits, save_seeded, train

# Three of Qwen's recurrent layers in a row magnify rounding so much that PyTorch's own gradients in
# float32 are off by up to 1.4e-4.
SHALLOW = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
ALL = {"llama": LLAMA, "gpt2": GPT2} | FAMILIES | OTHER_FAMILIES | VARIANTS
ALL |= {name: ALL[name] | SHALLOW for name in ALL if name.startswith(("qwen3.5-moe", "qwen3-next"))}
# With six of Gemma 4's layers and heads of 512, they are off by up to 2.3e-4.
ALL["gemma4-wide-heads"] = ALL["gemma4-wide-heads"] | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
}
WIDE = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
VOCABULARY = {"model": "gpt2", "tokens": [str(i) for i in range(97)]}
# Two examples in one pass, with gaps, a token that is to be avoided, and an end that is left out.
EXAMPLES = [
    Example(TOKENS, [0] * 9 + [0.5] * 30 + [0] * 4 + [-0.25] + [1] * 24 + [0] * 2),
    Example(TOKENS[::-1][:37], [0] + [1] * 36),
]


def begun(model, noise=0, **options):
    """A trainer whose matrices B are no longer zero, so that those A have gradients too."""
    trainer = anybit.Trainer(model, **{"rank": 3, "alpha": 5, "length": 128} | options)
    parameters = trainer._core.state()[0]
    parameters += np.random.default_rng(noise).normal(0, 0.05, len(parameters))
    return trainer


def gradient_of(trainer, examples=EXAMPLES):
    return next(trainer._gradients([examples]))[1].copy()


class AllInFloat64(torch.overrides.TorchFunctionMode):
    """transformers turns to float32 within norms, routers and recurrent layers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(one):
            return torch.float64 if one is torch.float32 else one

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{key: wide(one) for key, one in (kwargs or {}).items()})


def torch_loss(model, examples):
    loss = 0
    for one in examples:
        tokens = torch.tensor([one.tokens])
        scores = model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1)
        taken = scores.gather(1, tokens[0, 1:, None])[:, 0]
        loss = loss - (taken * torch.tensor(one.weights[1:], dtype=taken.dtype)).sum()
    return loss


def worst_error(trainer, base, folder):
    """Of any matrix's gradient, relative to its norm."""
    base = base.double()
    base.set_experts_implementation("eager")  # The others have no float64.
    model = PeftModel.from_pretrained(base, trainer.save(folder), is_trainable=True).double()
    with AllInFloat64():
        torch_loss(model, EXAMPLES).backward()
    ours, errors = gradient_of(trainer), []
    for module in trainer._core.modules:
        layer = model.base_model.model.get_submodule(module)
        for matrix in (layer.lora_A["default"].weight, layer.lora_B["default"].weight):
            own, ours = np.split(ours, [matrix.numel()])
            theirs = np.zeros_like(own) if matrix.grad is None else matrix.grad.numpy().ravel()
            errors.append(np.linalg.norm(own - theirs) / (np.linalg.norm(theirs) + 1e-4))
    assert len(ours) == 0
    return max(errors)


def served(model, examples=EXAMPLES):
    scores = [model.session().score(one.tokens) for one in examples]
    return [
        [score for score, weight in zip(own, one.weights[1:], strict=True) if weight]
        for own, one in zip(scores, examples, strict=True)
    ]


@pytest.mark.parametrize("name", ALL)
def test_gradients_are_pytorchs_and_log_probabilities_the_servers(tmp_path, name):
    base = save_seeded(tmp_path / "base", ALL[name])
    exact = anybit.load(base, quant="none", precision="exact")
    # Qwen4's gate for n-grams takes a square root, whose slope has no bound at zero. The usual
    # noise puts one so near there that PyTorch's own gradient in float32 is off by 1e-3.
    trainer = begun(exact, noise=2 if name == "qwen4-moe" else 0)
    assert worst_error(trainer, load_oracle(base), tmp_path / "exact") < 1e-4

    model = anybit.load(base, quant="nf4")
    trainer = begun(model)
    assert np.array_equal(gradient_of(begun(model, recompute=True)), gradient_of(trainer))
    model.set_adapter(trainer.save(tmp_path / "nf4"))
    assert trainer.logprobs(EXAMPLES) == served(model)


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "IQ2_XS", "TQ1_0", "F16"])
def test_through_the_weights_of_a_gguf_file(tmp_path, kind):
    base = save_seeded(tmp_path / "base", WIDE)
    path = write_gguf(base, tmp_path / "model.gguf", [kind], vocabulary=VOCABULARY)
    floats = dequantized_by_transformers(path, tmp_path / "floats")
    exact = begun(anybit.load(path, precision="exact"))
    assert worst_error(exact, load_oracle(floats), tmp_path / "exact") < 1e-4
    model = anybit.load(path, kv_bits=8)
    trainer = begun(model)
    model.set_adapter(trainer.save(tmp_path / "usual"))
    assert trainer.logprobs(EXAMPLES) == served(model)


def test_the_usual_precision_has_nearly_the_exact_gradient(tmp_path):
    base = save_seeded(tmp_path, WIDE)
    exact, fast = (
        gradient_of(begun(anybit.load(base, quant="nf4", precision=precision)))
        for precision in ("exact", "fast")
    )
    assert np.linalg.norm(fast - exact) < 0.05 * np.linalg.norm(exact)


def test_many_rows_and_passes_sum_to_the_gradients_of_each_example_alone(tmp_path):
    model = anybit.load(save_seeded(tmp_path, LLAMA), quant="none", precision="exact")
    examples = [Example(TOKENS[i:], [0] + [1] * (69 - i)) for i in range(20)]
    trainer = begun(model, length=1280)
    alone = sum(gradient_of(trainer, [one]).astype(float) for one in examples)
    assert np.linalg.norm(gradient_of(trainer, examples) - alone) < 1e-5 * np.linalg.norm(alone)
    step = begun(model).step(examples)
    assert step.gradient_norm == pytest.approx(np.linalg.norm(alone), rel=1e-5)
    assert step.logprobs == trainer.logprobs(examples)


def test_a_model_for_pictures_is_trained_on_text(tmp_path):
    save_multimodal(tmp_path / "base", GEMMA3)
    model = anybit.load(tmp_path / "base", quant="nf4")
    trainer = begun(model)
    model.set_adapter(trainer.save(tmp_path / "adapter"))
    assert trainer.logprobs(EXAMPLES) == served(model)


@pytest.mark.parametrize("settings", [LLAMA, GPT2, QWEN3_5])
def test_an_adapter_in_gguf_is_the_same(tmp_path, settings):
    base = save_seeded(tmp_path / "base", settings)
    trainer = begun(anybit.load(base, quant="none"), alpha=6)
    folder, file = (trainer.save(tmp_path / name) for name in ("adapter", "adapter.gguf"))
    assert np.array_equal(logits(base, adapter=file), logits(base, adapter=folder))


def test_it_goes_on_from_an_adapter_of_peft(tmp_path):
    base = save_seeded(tmp_path / "base", LLAMA)
    theirs = train(base, tmp_path / "theirs", r=2, target_modules=["q_proj", "down_proj"])
    model = anybit.load(base, adapter=theirs)
    trainer = anybit.Trainer(model)
    assert trainer.logprobs(EXAMPLES) == served(model)
    ours = trainer.save(tmp_path / "ours")
    np.testing.assert_equal(
        *(load_file(one / "adapter_model.safetensors") for one in (ours, theirs))
    )
    dora = train(base, tmp_path / "dora", target_modules=["q_proj"], use_dora=True)
    with pytest.raises(anybit.Unsupported, match="only from plain LoRA"):
        anybit.Trainer(anybit.load(base, adapter=dora))


def test_a_running_engine_takes_the_new_adapter(tmp_path):
    base = save_seeded(tmp_path / "base", LLAMA | {"vocab_size": 300})
    byte_tokenizer().save(str(base / "tokenizer.json"))
    model = anybit.load(base)
    options = {"temperature": 1, "seed": 1, "logprobs": 0, "logit_bias": {2: -np.inf}}
    before = model.generate("Hi", max_tokens=1500, **options).finish()
    trainer, engine = begun(model), anybit.Engine(model)
    begun_before = engine.submit("Hi", max_tokens=1500, **options)
    model.set_adapter(trainer.save(tmp_path / "adapter"))
    after = engine.submit("Hi", max_tokens=20, **options)
    after.finish()
    assert begun_before.finish() == before
    assert not before.startswith(after.text)
    example = Example.of_answer(after, 1)
    assert trainer.logprobs([example]) == [[token.logprob for token in after.logprobs]]
    model.set_adapter(None)
    assert engine.submit("Hi", max_tokens=1500, **options).finish() == before


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (Example([1, 2], [1, 1]), "0 for the first"),
        (Example([1, 2], [0]), "weight for each token"),
        (Example([1, 2], [0, np.nan]), "finite"),
        (Example([1, 97], [0, 1]), "vocabulary"),
        (Example([1] * 129, [0] * 129), "more tokens than the length"),
        (Example("ab", [0, 1]), "token ids"),
        ([1, 2], "anybit.Example"),
    ],
)
def test_a_bad_example_changes_nothing(tmp_path, example, cause):
    trainer = begun(anybit.load(save_seeded(tmp_path, LLAMA)))
    before = trainer.logprobs(EXAMPLES)
    with pytest.raises(anybit.InvalidArgument, match=cause):
        trainer.step([*EXAMPLES, example])
    assert (trainer.steps, trainer.logprobs(EXAMPLES)) == (0, before)
