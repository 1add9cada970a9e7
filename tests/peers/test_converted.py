"""Seeded models that went through llama.cpp's own converter, against transformers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import anybit
import heads
from checkpoints import byte_tokenizer, edit_json
from command import run
from families import (
    GEMMA4,
    GEMMA4_UNIFIED,
    GRANITE_HYBRID,
    MUSE_GLIMMER,
    OTHER_FAMILIES,
    save_multimodal,
)
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, save_seeded
from test_families import in_pieces
from test_search import EMBEDDING_GEMMA, GEMMAS_DENSE, MODERN_BERT, NOMIC_BERT, save_embedder
from towers import TOWERS, TWO, logits_after, oracle_logits_after, save_tower, transpose_experts

pytestmark = pytest.mark.filterwarnings("error:.*has no place")
#: The converter takes Nemotron's heads to be of 64.
MODELS = OTHER_FAMILIES | {
    name: OTHER_FAMILIES[name] | {"mamba_num_heads": 8, "mamba_head_dim": 16}
    for name in ("nemotron-h", "nemotron-h-moe")
}
del MODELS["gemma4-unified"], MODELS["qwen4"]
#: The converter knows these by the keys and words of their published configs.
AS_PUBLISHED = {
    "granitemoehybrid": {"layer_types": GRANITE_HYBRID["layer_types"]},
    "nomic_bert": {
        "n_positions": 8192,
        "activation_function": "swiglu",
        "rotary_emb_base": 1000,
        "rotary_emb_fraction": 1.0,
        "rotary_emb_scale_base": None,
        **dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved"], False),
        **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
    },
}


def convert_to(path, folder, *options):
    config = folder / "config.json"
    settings = json.loads(config.read_text())
    settings |= AS_PUBLISHED.get(settings.get("model_type"), {})
    if "mlp" in settings.get("layers_block_type", []):
        # With the defaults that transformers adds, the converter takes Nemotron for a mixture.
        del settings["num_experts_per_tok"], settings["n_routed_experts"], settings["model_type"]
        settings["hybrid_override_pattern"] = "M-*-M-"
    for part in (settings, settings.get("text_config", {})):
        if "indexer_budget" in part:  # Or transformers renames the type that the converter wants.
            settings.pop("model_type", None)
    config.write_text(json.dumps(settings).replace("indexed_attention", "full_attention"))
    script = Path(__file__).with_name("convert.py")
    run(sys.executable, script, folder, "--outtype", "f32", "--outfile", path, *options)
    return path


def convert(folder, *options):
    return anybit.load(
        convert_to(folder.parent / "model.gguf", folder, *options), precision="exact"
    )


@pytest.mark.parametrize("name", MODELS)
def test_decoders(tmp_path, name):
    base = save_seeded(tmp_path / "base", MODELS[name])
    wanted = oracle_logits(load_oracle(base), TOKENS)
    model = convert(base, *["--no-mtp"] * name.startswith("qwen"))
    assert relative_error(in_pieces(model), wanted) < 1e-4


@pytest.mark.parametrize("settings", [MUSE_GLIMMER, GEMMA4_UNIFIED])
def test_multimodal_checkpoints(tmp_path, settings):
    with torch.no_grad():
        wanted = save_multimodal(tmp_path / "base", settings)(input_ids=torch.tensor([TOKENS]))
    byte_tokenizer().save(str(tmp_path / "base/tokenizer.json"))
    assert relative_error(in_pieces(convert(tmp_path / "base")), wanted.logits[0].numpy()) < 1e-4


@pytest.mark.parametrize(
    ("settings", "dense"), [(MODERN_BERT, ()), (NOMIC_BERT, ()), (EMBEDDING_GEMMA, GEMMAS_DENSE)]
)
def test_embedders(tmp_path, settings, dense):
    folder = save_embedder(tmp_path, settings, "mean", dense=dense)
    tokens = torch.tensor([TOKENS])
    with torch.no_grad():
        features = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        wanted = SentenceTransformer(str(folder))(features)["sentence_embedding"].numpy()
    model = convert(folder, *["--sentence-transformers-dense-modules"] * bool(dense))
    assert np.abs(model.embed([TOKENS], normalize=True) - wanted).max() < 1e-4


# The converter leaves DeepSeek-V3's layer out, and knows no dense Qwen4.
@pytest.mark.parametrize("name", sorted(heads.WITH_MTP.keys() - {"deepseek-v3", "qwen4"}))
def test_mtp_layers_in_the_file_and_beside_it(tmp_path, name):
    base = heads.save_with_mtp(tmp_path / "base", heads.WITH_MTP[name])
    oracle = heads.mtp_oracle(base)
    heads.check_head(convert(base), oracle)
    path = convert_to(tmp_path / "other-F32.gguf", base, "--no-mtp")
    assert anybit.load(path).draft_head is None
    convert_to(tmp_path / "mtp-other-F32.gguf", base, "--mtp")
    heads.check_head(anybit.load(path, precision="exact"), oracle)


def test_an_assistant(tmp_path):
    base, head = heads.save_base(tmp_path / "base", GEMMA4), heads.save_assistant(tmp_path / "head")
    oracle = heads.assistant_oracle(base, head)
    byte_tokenizer().save(str(head / "tokenizer.json"))
    convert_to(tmp_path / "mtp-model.gguf", head)
    heads.check_head(convert(base), oracle)


def test_eagle3(tmp_path):
    base = heads.save_base(tmp_path / "base", LLAMA | {"num_hidden_layers": 7})
    head = heads.Eagle3({"draft_vocab_size": 80, "norm_before_fc": True})
    file = convert_to(
        tmp_path / "eagle.gguf", head.save(tmp_path / "head"), "--target-model-dir", base
    )
    heads.check_head(
        anybit.load(base, draft_head=file, quant="none", precision="exact"), head.oracle(base)
    )


@pytest.mark.parametrize("name", sorted(TOWERS.keys() - {"idefics3", "qwen4"}))
def test_towers_from_mmproj_files(tmp_path, name):
    base = tmp_path / "base"
    # Such a file has none of these sizes, which are then the published ones.
    text = {"max_position_embeddings": 4096} | (
        {"sliding_window": 300} if "unified" in name else {}
    )
    if name == "gemma4":  # The file tells a causal one only by its published widths.
        text["use_bidirectional_attention"] = "vision"
    if name == "smolvlm":
        text["architectures"] = ["LlamaForCausalLM"]
    oracle = save_tower(base, name, text)
    edit_json(
        base / "config.json", audio_config={"audio_embed_dim": 8} if "unified" in name else None
    )
    if "gemma4" in name:
        oracle[1].image_processor.max_soft_tokens = 280
    if "qwen" in name:
        oracle[1].image_processor.size.shortest_edge = 2**16
        oracle[1].image_processor.size.longest_edge = 2**24
    if name == "gemma3":
        tensors = load_file(file := base / "model.safetensors")
        save_file({k.replace("tower.", "tower.vision_model."): v for k, v in tensors.items()}, file)
    if name == "qwen3-vl-moe":
        transpose_experts(base)
    convert_to(tmp_path / "mmproj-model.gguf", base, "--mmproj")
    model = convert(base, *["--no-mtp"] * name.startswith(("qwen3.5", "qwen4")))
    length, wanted = oracle_logits_after(*oracle, TWO)
    own_length, got = logits_after(model, TWO)
    assert own_length == length
    assert relative_error(got, wanted[:, : model.vocab_size]) < 1e-4
