"""Drafting heads. Their mistakes never show in an answer, so their logits are held directly."""

import gc
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import anybit
from anybit import _core
from checkpoints import edit_json
from command import anybit_command, anybit_json, assert_one_line_error
from families import FAMILIES, GEMMA4, GEMMA4_UNIFIED, QWEN3_5
from gguf_files import TYPES, byte_level_vocabulary, write_gguf
from heads import (
    PROMPTS,
    WITH_MTP,
    Eagle3,
    Watched,
    answers,
    assistant_oracle,
    check_head,
    mtp_oracle,
    save_assistant,
    save_base,
    save_with_mtp,
    worst_error,
)
from seeded import LLAMA, TOKENS

pytestmark = pytest.mark.filterwarnings("error:.*(has no place|is not used)")
EXACT = {"quant": "none", "precision": "exact"}
DEEP_LLAMA = LLAMA | {"num_hidden_layers": 7}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("qwen"), QWEN3_5)


@pytest.mark.parametrize("name", WITH_MTP)
def test_an_mtp_layer_is_used_by_default(tmp_path, name):
    model = anybit.load(save_with_mtp(tmp_path, WITH_MTP[name]), **EXACT)
    assert model.draft_head == "mtp"
    seen = check_head(model, mtp_oracle(tmp_path))
    assert {len(logits) for _, _, logits in seen} == {25, 97}  # The likely tokens, or all.


@pytest.mark.parametrize("settings", [GEMMA4, FAMILIES["gemma4-moe"], GEMMA4_UNIFIED])
def test_an_assistant(tmp_path, settings):
    base, head = save_base(tmp_path / "base", settings), save_assistant(tmp_path / "head", settings)
    model = anybit.load(base, draft_head=head, **EXACT)
    assert model.draft_head == "assistant"
    check_head(model, assistant_oracle(base, head))


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (DEEP_LLAMA, {"draft_vocab_size": 80}),
        (
            GEMMA4,
            {"draft_vocab_size": 97, "fc_norm": True, "norm_output": True}
            | {"use_sliding_window": True, "sliding_window": 9}
            | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}},
        ),
        (
            FAMILIES["gpt-oss"] | {"num_hidden_layers": 4},
            {"draft_vocab_size": 97, "norm_before_fc": True, "own_embedding": True},
        ),
        (
            QWEN3_5,
            {
                "draft_vocab_size": 90,
                "norm_before_residual": True,
                "eagle_aux_hidden_state_layer_ids": [1, 2, 4],
            },
        ),
    ],
)
def test_eagle3(tmp_path, target, settings):
    base, head = save_base(tmp_path / "base", target), Eagle3(settings)
    folder = head.save(tmp_path / "head", as_speculators="norm_before_residual" in settings)
    model = anybit.load(base, draft_head=folder, **EXACT)
    assert model.draft_head == "eagle3"
    check_head(model, head.oracle(base))


@pytest.mark.parametrize("quant", ["int8", "nf4"])
@pytest.mark.parametrize("kv_bits", [None, 8])
def test_a_head_changes_no_bit_of_a_quantized_model(tmp_path, qwen, quant, kv_bits):
    gemma = save_base(tmp_path / "base", GEMMA4)
    for base, head in ((qwen, True), (gemma, save_assistant(tmp_path / "head"))):
        model, bare = (
            anybit.load(base, quant=quant, kv_bits=kv_bits, draft_head=one) for one in (head, False)
        )
        assert bare.draft_head is None
        assert np.array_equal(model.session().feed_all(TOKENS), bare.session().feed_all(TOKENS))
        drafted = answers(Watched(model), PROMPTS, count=80)
        plain = answers(anybit.Engine(bare, speculate=False), PROMPTS, count=80)
        assert [one.logprobs for one in drafted] == [one.logprobs for one in plain]
        assert all(one.guessed_right > 0 for one in drafted)


@pytest.mark.parametrize("name", ["qwen3.5", "glm4-moe", "qwen4"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_head_finds_the_prefix_that_its_model_finds(tmp_path, name, restarts):
    base = save_with_mtp(tmp_path / "base", WITH_MTP[name] | {"max_position_embeddings": 400})
    cache = anybit.PrefixCache(tmp_path / "cache") if restarts else False
    model = anybit.load(base, cache=cache, batch_tokens=128, **EXACT)
    engine, prompt = Watched(model), TOKENS * 2 + TOKENS[:9]
    (first,) = answers(engine, [prompt])
    engine = Watched(model) if restarts else engine
    (second,) = answers(
        engine, [prompt + [one.token for one in first.logprobs] + TOKENS[:5]], count=6
    )
    assert second.reused_prefix_len >= 128
    assert worst_error(engine.seen[-6:], mtp_oracle(base)) < 1e-4


def test_a_head_begins_after_a_prefix_that_it_has_not_seen(tmp_path):
    base = save_with_mtp(tmp_path, WITH_MTP["glm4-moe"])
    model = anybit.load(base, **EXACT)
    model.generate(TOKENS[:50], max_tokens=1, speculate=False).finish()
    engine, oracle = Watched(model), mtp_oracle(base)
    (answer,) = answers(engine, [TOKENS])
    assert answer.reused_prefix_len == 50
    assert worst_error(engine.seen, lambda *arguments: oracle(*arguments, first=50)) < 1e-4


def test_preempted_requests_draft_again(tmp_path):
    base = save_with_mtp(tmp_path, WITH_MTP["glm4-moe"])
    model = anybit.load(base, cache=False, **EXACT)
    engine = Watched(model, memory=5 * 32 * 768)
    prompts = [TOKENS[:20], TOKENS[20:40]]
    drafted = answers(engine, prompts, count=90)
    assert engine.stats["set_aside"] > 0
    plain = answers(anybit.Engine(model, speculate=False), prompts, count=90)
    assert [one.logprobs for one in drafted] == [one.logprobs for one in plain]
    assert worst_error(engine.seen[-8:], mtp_oracle(base)) < 1e-4


def test_a_session_goes_on_with_a_head_and_without(qwen, tmp_path):
    bare, model = (anybit.load(qwen, draft_head=one) for one in (None, True))
    for first, second in ((bare, model), (model, bare)):
        session = first.session()
        session.feed(TOKENS[:50])
        session.save(tmp_path / "session")
        resumed = second.resume(tmp_path / "session")
        assert np.array_equal(resumed.feed(TOKENS[50:]), session.feed(TOKENS[50:]))


def test_the_original_drafts_for_its_quantized_copy_with_that_ones_output_head(tmp_path):
    base = save_with_mtp(tmp_path / "base", QWEN3_5 | {"vocab_size": 30_000})
    with pytest.warns(match="MTP layer is left out"):
        anybit.quantize(base, tmp_path / "nf4")
    models, sizes = [], []
    for head in (False, base):
        before = anybit.get_active_memory()
        models.append(anybit.load(tmp_path / "nf4", draft_head=head))
        sizes.append(anybit.get_active_memory() - before)
    assert sizes[1] < sizes[0] / 2
    assert answers(Watched(models[1]), PROMPTS)[0].guessed_right > 0


def test_a_damaged_mtp_layer_is_left_out(tmp_path):
    file = save_with_mtp(tmp_path, QWEN3_5) / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.zeros(3, 3)}, file)
    with pytest.warns(match=r"head is not used.*mtp\.fc\.weight has shape"):
        model = anybit.load(tmp_path)
    assert model.draft_head is None
    assert len(answers(anybit.Engine(model), PROMPTS)[0].logprobs) == 12


def test_the_wrong_head_is_refused(tmp_path, qwen):
    gemma, assistant = save_base(tmp_path / "gemma", GEMMA4), save_assistant(tmp_path / "assistant")
    narrow = save_base(tmp_path / "narrow", DEEP_LLAMA | {"hidden_size": 32})
    eagle = Eagle3({"draft_vocab_size": 80}).save(tmp_path / "eagle")
    for base, head, cause in (
        (qwen, assistant, "for a Gemma 4"),
        (save_base(tmp_path / "wide", GEMMA4 | {"global_head_dim": 20}), assistant, "heads of 40"),
        (narrow, eagle, "hidden size of 64, and the model's is 32"),
        (narrow, qwen, "hidden size of 64, and the model's is 32"),
        (qwen, gemma, "is no drafting head"),
        (eagle, True, "is a drafting head; name the model"),
    ):
        with pytest.raises(anybit.InvalidArgument, match=cause):
            anybit.load(base, draft_head=head)


def test_the_command_takes_a_head_as_its_draft(tmp_path, qwen):
    base = save_base(tmp_path / "base", DEEP_LLAMA | {"vocab_size": 300})
    eagle = Eagle3({"draft_vocab_size": 80}).save(tmp_path / "eagle")
    options = ("run", base, "Hello there", "--raw", "--max-tokens", "20", "--temperature", "0")
    drafted, plain = (
        anybit_json(*options, *more) for more in (["--draft", eagle], ["--no-speculation"])
    )
    assert drafted["text"] == plain["text"]
    assert_one_line_error(anybit_command(*options, "--draft", eagle, "--no-speculation"), "unused")
    assert_one_line_error(
        anybit_command(*options, "--draft", save_assistant(tmp_path / "other")), "for a Gemma 4"
    )
    assert anybit_json("info", qwen)["draft_head"] == "mtp"


def test_the_likely_logits_are_the_first_of_all_in_every_format(tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "head_dim": 64}
    base = save_base(tmp_path / "base", LLAMA | wide | {"vocab_size": 260})
    head = save_base(tmp_path / "head", LLAMA | wide | {"vocab_size": 260, "num_hidden_layers": 1})
    tensors = {
        k: v
        for k, v in load_file(head / "model.safetensors").items()
        if "layers" in k or "norm" in k
    }
    tensors |= {
        k: torch.cat([v, v], 1)
        for k, v in tensors.items()
        if k[-13:] in ("q_proj.weight", "k_proj.weight", "v_proj.weight") and "attn" in k
    }
    tensors |= {
        "fc.weight": torch.randn(256, 768),
        "model.layers.0.hidden_norm.weight": torch.ones(256),
    }
    save_file(tensors, head / "model.safetensors")
    edit_json(head / "config.json", draft_vocab_size=260)
    vocabulary = byte_level_vocabulary(base, "gpt-2")
    files = [
        write_gguf(base, tmp_path / f"{kind}.gguf", [kind], vocabulary, exact=("_proj.weight",))
        for kind in TYPES
    ]
    for path in (base, *files):
        model, found = anybit.load(path, draft_head=head, cache=False), []
        for others in ([], [[200] * 41]):
            answers(engine := Watched(model), [PROMPTS[0], *others], count=3)
            found.append(engine.seen[0][2])
        assert len(found[1]) == 260
        assert np.array_equal(found[0], found[1][:65]), path.name


def test_a_gguf_head_comes_and_goes_with_its_model(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    settings = QWEN3_5 | {"vocab_size": 260, "num_hidden_layers": 3, "full_attention_interval": 2}
    base = save_base(tmp_path / "base", settings)
    vocabulary = byte_level_vocabulary(base, "gpt-2")
    for kind in ("F16", "F32"):
        write_gguf(base, folder / f"m-{kind}.gguf", [kind], vocabulary)
    own = {
        f"blk.3.nextn.{name}norm.weight": np.ones(64, np.float32)
        for name in ("e", "h", "shared_head_")
    }
    own["blk.3.nextn.eh_proj.weight"] = np.eye(64, 128, dtype=np.float32)
    longer = save_base(tmp_path / "longer", settings | {"num_hidden_layers": 4})
    write_gguf(
        longer,
        folder / "mtp-m-F32.gguf",
        ["F32"],
        vocabulary,
        {"qwen35.nextn_predict_layers": 1},
        own,
    )
    assert anybit.load(folder / "m-F16.gguf").draft_head == "mtp"
    assert anybit_json("info", folder / "m-F16.gguf")["draft_head"] == "mtp"

    hub.publish("me/m", folder)
    for kind in ("F16", "F32"):
        anybit_json("run", f"me/m:{kind}", "Hi", "--raw", "--max-tokens", 3, **hub.environment)
    assert hub.sent == ["m-F16.gguf", "mtp-m-F32.gguf", "m-F32.gguf"]
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    freed = [
        anybit_json("rm", f"me/m:{kind}", **hub.environment)["removed"][0]["freed"]
        for kind in ("F16", "F32")
    ]
    assert freed == [sizes["m-F16.gguf"], sizes["m-F32.gguf"] + sizes["mtp-m-F32.gguf"]]

    (folder / "mtp-m-F32.gguf").write_bytes(b"GGUF")
    with pytest.warns(match=r"head is not used: .*mtp-m-F32\.gguf"):
        assert anybit.load(folder / "m-F16.gguf").draft_head is None


def test_a_head_on_the_hub_needs_no_tokenizer(hub, tmp_path):
    base = save_base(tmp_path / "base", DEEP_LLAMA | {"vocab_size": 300})
    hub.publish("me/eagle", Eagle3({"draft_vocab_size": 80}).save(tmp_path / "eagle"))
    options = ("run", base, "Hello", "--raw", "--max-tokens", 5)
    for offline in ("0", "1"):
        drafted = anybit_json(
            *options, "--draft", "me/eagle", **hub.environment, HF_HUB_OFFLINE=offline
        )
        assert drafted["tokens"] == anybit_json(*options)["tokens"]


def test_a_list_of_tokens_needs_an_output_head_of_its_own(tmp_path):
    file = Eagle3({"draft_vocab_size": 80}).save(tmp_path / "head") / "model.safetensors"
    save_file({name: one for name, one in load_file(file).items() if "lm_head" not in name}, file)
    with pytest.raises(anybit.FormatError, match="d2t is there, but lm_head is missing"):
        anybit.load(save_base(tmp_path / "base", DEEP_LLAMA), draft_head=file.parent)


def test_heads_of_other_settings_share_no_cached_state(tmp_path):
    base, cache = save_base(tmp_path / "base", DEEP_LLAMA), anybit.PrefixCache()
    firsts = []
    for i, settings in enumerate([{"use_sliding_window": True, "sliding_window": 9}, {}, {}]):
        head = Eagle3({"draft_vocab_size": 97} | settings).save(tmp_path / f"head{i}")
        model = anybit.load(base, draft_head=head, cache=cache if i < 2 else anybit.PrefixCache())
        if i == 2:  # As for the second, only the model finds the prompt.
            model.generate(TOKENS, max_tokens=1, speculate=False).finish()
        answers(engine := Watched(model), [TOKENS])
        firsts.append(engine.seen[0][2])
    assert np.array_equal(firsts[1], firsts[2])


def test_a_head_whose_file_changes_stops_drafting_and_fails_no_request(tmp_path):
    head = Eagle3({"draft_vocab_size": 97, "own_embedding": True}).save(tmp_path / "head")
    model = anybit.load(save_base(tmp_path / "base", DEEP_LLAMA), draft_head=head, cache=False)
    (before,) = answers(Watched(model), [TOKENS])
    with (head / "model.safetensors").open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(range(100)))
    (after,) = answers(engine := Watched(model), [TOKENS])
    assert (after.logprobs, engine.seen) == (before.logprobs, [])


def test_a_head_that_nobody_named_leaves_the_memory_to_its_model(qwen):
    gc.collect()
    room = anybit_json("info", qwen)["weight_bytes"] * 13 // 10
    usual = anybit.set_memory_limit(anybit.get_active_memory() + room)
    try:
        with pytest.warns(match="too little memory"):
            report = _core.describe_model(qwen, _core.ModelOptions(None, None, None, False, None))
    finally:
        anybit.set_memory_limit(usual)
    assert not report["draft_head"]
