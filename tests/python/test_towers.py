"""Each family's pictures against transformers, from the file to the logits."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import anybit
import heads
from families import GEMMA4
from oracle import relative_error
from towers import (
    TOWERS,
    TWO,
    check_tower_in,
    check_tower_on,
    logits_after,
    oracle_logits_after,
    save_tower,
    transpose_experts,
)

pytestmark = pytest.mark.filterwarnings("error:.*has no place")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", TOWERS)
def test_two_pictures_of_odd_sizes(tmp_path, name, backend):
    check_tower_on(backend, tmp_path, name)


def test_experts_that_are_transposed_as_published(tmp_path):
    oracle = save_tower(tmp_path, "qwen3-vl-moe")
    transpose_experts(tmp_path)
    check_tower_in(tmp_path, *oracle)


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5", "gemma3", "mistral3"])
def test_an_adapter_changes_the_tower_too(tmp_path, name):
    base, processor = save_tower(tmp_path / "base", name)
    tuned = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    model = anybit.load(tmp_path / "base", adapter=adapter, quant="none", precision="exact")
    wanted = oracle_logits_after(tuned.eval(), processor, TWO)[1]
    assert relative_error(logits_after(model, TWO)[1], wanted) < 1e-4
    named = anybit.load(tmp_path / "base", adapters={"tuned": adapter})
    for generate in (named.generate, named.generate_async):
        with pytest.raises(anybit.Unsupported, match="changes the tower"):
            generate(TWO, adapter="tuned").finish()


def with_mtp(folder):
    settings = heads.WITH_MTP["qwen3.5"]
    save_tower(folder / "base", "qwen3.5", settings | {"mtp_num_hidden_layers": 1})
    donor = load_file(heads.save_with_mtp(folder / "donor", settings) / "model.safetensors")
    own = load_file(file := folder / "base/model.safetensors")
    save_file(own | {name: donor[name] for name in donor if name.startswith("mtp.")}, file)
    return anybit.load(folder / "base")


def with_assistant(folder):
    save_tower(folder / "base", "gemma4-large")
    head = heads.save_assistant(folder / "head", GEMMA4 | {"vocab_size": 300})
    return anybit.load(folder / "base", draft_head=head)


@pytest.mark.parametrize("load", [with_mtp, with_assistant])
def test_a_drafting_head_changes_no_answer(tmp_path, load):
    model, options = load(tmp_path), {"max_tokens": 30, "temperature": 1, "seed": 1, "logprobs": 1}
    assert model.draft_head
    plain = anybit.load(tmp_path / "base", draft_head=False)
    (wanted,), (got,) = (one.generate_many([TWO], **options) for one in (plain, model))
    assert got.logprobs == wanted.logprobs
