"""Whole models with `accelerate`, against the same models without it."""

import copy
import functools
import io

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from anybit import InvalidArgument
from anybit.torch import accelerate, explain
from families import GEMMA3, GEMMA4, QWEN3_MOE
from seeded import LLAMA

ALL = {"4-bit product with LoRA", "RMSNorm", "rope", "gated activation", "head and loss"}
TOKENS = (torch.arange(24).square() % 97).view(2, 12)
FAMILIES = {
    **{name: LLAMA | {"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3")},
    "gemma": LLAMA | {"model_type": "gemma", "head_dim": 16},
    "gemma2": LLAMA | {"model_type": "gemma2", "head_dim": 16, "final_logit_softcapping": 2.0},
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "qwen3-moe": QWEN3_MOE | {"mlp_only_layers": [1]},
}


def qlora(settings=LLAMA, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**{"vocab_size": 97, "eos_token_id": 2} | copy.deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for name in names:
        dense = model.get_submodule(name)
        sizes = dense.in_features, dense.out_features
        layer = bnb.nn.Linear4bit(*sizes, dense.bias is not None, dtype, quant_type="nf4")
        layer.load_state_dict(dense.state_dict())
        model.set_submodule(name, layer.to("cpu"))
    model.is_loaded_in_4bit = True
    targets = {"target_modules": names, "task_type": "CAUSAL_LM"}
    model = get_peft_model(model, LoraConfig(r=4, **targets | options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train()


def step(model, loss_of=lambda outputs: outputs.loss, **arguments):
    """The loss, and all gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = loss_of(model(**{"input_ids": TOKENS, "labels": TOKENS} | arguments))
    loss.backward()
    grads = [p.grad.flatten().float() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(grads)


def assert_alike(got, expected, within=2e-5):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).norm() <= within * theirs.norm()


def check(model, *args, within=2e-5, **arguments):
    expected = step(model, *args, **arguments)
    assert_alike(step(accelerate(model), *args, **arguments), expected, within)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_fused_and_keeps_its_gradients(name, reached, monkeypatch):
    model = qlora(FAMILIES[name], lora_dropout=0.2)
    keys, expected = list(model.state_dict()), step(model)
    reached.clear()
    monkeypatch.delattr("anybit.bnb.kernels.product_4bit")  # No layer may go through bitsandbytes.
    assert_alike(step(accelerate(model)), expected, 1e-4)
    assert set(explain(model).values()) >= ALL
    assert {"rope", "gate_backward", "rms_norm_backward", "cross_entropy"} <= set(reached)
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_no_further_from_float32_than_without(autocast, native, monkeypatch):
    for name in ("NATIVE_BF16", "NATIVE_TILES"):
        monkeypatch.setattr(f"anybit.bnb.kernels.{name}", native)
    model = qlora(dtype=torch.bfloat16)
    wide = copy.deepcopy(model).float()
    for module in wide.modules():
        module.compute_dtype = torch.float32
    exact = step(wide)[1]
    with torch.autocast("cpu", enabled=autocast):
        model = wide if autocast else model
        before, after = step(model)[1], step(accelerate(model))[1]
    assert (after - exact).norm() < 1.2 * (before - exact).norm()


def test_fast_precision_is_close_and_can_be_taken_back():
    model = qlora()
    expected = step(model)
    fast = step(accelerate(model, precision="fast"))
    assert_alike(fast, expected, 4e-3)
    assert (fast[1] - expected[1]).norm() > 1e-4 * expected[1].norm()
    assert_alike(step(accelerate(model)), expected)
    with pytest.raises(InvalidArgument, match="precision is 'fastest'"):
        accelerate(model, precision="fastest")


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = qlora(lora_dropout=0.2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    check(model)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"use_rslora": True}, {"modules_to_save": ["lm_head", "norm"]}]
)
def test_other_kinds_of_adapter(options):
    model = qlora(**options)
    check(model)
    listed = set(explain(model).values())
    assert ("4-bit product with LoRA" in listed) == ("use_dora" not in options)
    assert ("head and loss" in listed) == ("modules_to_save" not in options)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_the_head_of_a_multimodal_class(name):
    text = FAMILIES[name] | {"vocab_size": 97, "final_logit_softcapping": 2.0}
    sight = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(name, text_config=text, vision_config=sight)
    model = AutoModelForCausalLM.from_config(config).train()
    check(model, token_type_ids=torch.zeros_like(TOKENS), within=1e-4)
    assert explain(model)[""] == "head and loss"


def test_a_tuple_keeps_the_loss_of_the_router_before_the_logits():
    model = qlora(FAMILIES["qwen3-moe"])
    check(model, lambda got: got[1] + got[2].std(), output_router_logits=True, return_dict=False)


def test_everything_trained_without_an_adapter():
    config = AutoConfig.for_model(**LLAMA, vocab_size=97, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_config(config)
    check(model)
    expected, outputs = model(TOKENS).logits, model(TOKENS, labels=TOKENS)
    model.lm_head.weight.data.zero_()
    assert_alike([outputs.logits], [expected])


def test_an_adapter_can_still_be_switched_off():
    model = qlora()
    with model.disable_adapter(), torch.no_grad():
        expected = model(TOKENS).logits
        assert_alike([accelerate(model)(TOKENS).logits], [expected])


def test_generation_gives_the_same_tokens():
    model = qlora().eval()
    generate = functools.partial(model.generate, TOKENS, max_new_tokens=6, do_sample=False)
    expected = generate()
    accelerate(model)
    with torch.inference_mode():
        assert torch.equal(generate(), expected)


def test_every_hook_is_called_and_obeyed():
    calls = []

    def scaled(module, inputs, output):
        calls.append(module)
        return 0.9 * output if isinstance(output, torch.Tensor) else None

    model = qlora()
    plain = copy.deepcopy(model)
    accelerate(model)
    for end in ("lora_A.default", "base_layer", "act_fn", "layernorm", "_proj", "lm_head"):
        results = []
        for own in (model, plain):
            hooked = [module for name, module in own.named_modules() if name.endswith(end)]
            handles = [module.register_forward_hook(scaled) for module in hooked]
            calls.clear()
            results.append(step(own))
            assert set(calls) == set(hooked)
            for handle in handles:
                handle.remove()
        assert_alike(*results)


def test_a_changed_module_is_left_alone(monkeypatch):
    stock = modeling_llama.LlamaRMSNorm.forward
    halved = functools.wraps(stock)(lambda self, x: stock(self, x) / 2)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", halved)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    model = qlora()
    model.base_model.model.loss_function = lambda logits, **_: logits.square().mean()
    check(model)
    assert ALL - set(explain(model).values()) == {"RMSNorm", "rope", "head and loss"}


def test_a_copy_is_a_model_of_its_own(reached):
    model = accelerate(qlora())
    expected, twin, buffer = step(model), copy.deepcopy(model), io.BytesIO()
    torch.save(model, buffer)
    for parameter in model.parameters():
        parameter.data.zero_()
    reached.clear()
    assert_alike(step(twin), expected)
    assert "gate_backward" in reached
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    assert_alike(step(loaded), expected)
    assert explain(accelerate(loaded)) == explain(twin)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_logits_exist_only_for_who_reads_them(family):
    model = qlora(FAMILIES[family])
    expected = model(TOKENS, labels=TOKENS).logits
    check(model, lambda outputs: outputs.loss + outputs.logits[:, 1:].square().mean())
    check(qlora(FAMILIES[family]), lambda outputs: outputs[1].mul_(2).std(), return_dict=False)
    outputs = model(TOKENS, labels=TOKENS)
    outputs.loss.backward()
    assert outputs.logits.shape == expected.shape
    assert outputs.logits.values_now.cache_info().currsize == 0
    with torch.inference_mode():
        assert_alike([outputs.logits[:, 1:]], [expected[:, 1:]])
    for read in (outputs.logits.tolist(), outputs.logits.numpy(force=True)):
        assert_alike([torch.tensor(read)], [expected])


def test_batches_of_unequal_length_add_up_to_one_batch():
    model, labels = qlora(), TOKENS.clone()
    labels[1, 4:] = -100
    expected, count = step(model, labels=labels), torch.tensor(11 + 3)
    accelerate(model)
    parts = [
        step(model, input_ids=part, labels=part, num_items_in_batch=count)
        for part in (TOKENS[:1], TOKENS[1:, :4])
    ]
    assert_alike([sum(both) for both in zip(*parts, strict=True)], expected)


def test_labels_alone_say_what_is_learned():
    padded = torch.tensor([[5, 6, 7, 2, 2, 2], [5, 6, 7, 8, 9, 2]])
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [1] * 6])
    inputs = {"input_ids": padded, "attention_mask": mask}
    check(qlora(LLAMA | {"pad_token_id": 2}), **inputs, labels=padded.where(mask == 1, -100))
    check(qlora(), **inputs, labels=padded, ignore_index=7)
    check(qlora(), **inputs, labels=padded, shift_labels=padded.flip(1))


@pytest.mark.parametrize("count", [None, 0, 5])
def test_a_batch_without_labels_teaches_nothing(count):
    model = qlora()
    size = len(step(model)[1])
    labels = torch.full_like(TOKENS, -100)
    loss, grads = step(accelerate(model), labels=labels, num_items_in_batch=count)
    assert (loss, len(grads), grads.abs().max()) == (0, size, 0)
