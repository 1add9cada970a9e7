"""Models and adapters by hub id give what their folders give."""

import sys

import numpy as np
import pytest

import anybit
from anybit.hub import gguf_files
from checkpoints import byte_tokenizer, edit_json
from command import anybit_command, anybit_json, assert_one_line_error, run
from gguf_files import byte_level_vocabulary, write_gguf
from seeded import LLAMA, save_seeded, train

SOME = {"target_modules": ["q_proj", "down_proj"]}


def answer(model, *options, **environment):
    report = anybit_json("run", model, "Hi", "--max-tokens", 8, *options, **environment)
    return report["prompt_tokens"], report["tokens"]


def cache_alone(hub, repo, *names):
    """As another program does."""
    script = f"import huggingface_hub as h; [h.hf_hub_download({repo!r}, n) for n in {names}]"
    run(sys.executable, "-c", script, **hub.environment)


def test_an_adapter_runs_on_the_base_that_it_names(hub, tiny, tmp_path):
    adapter = train(tiny, tmp_path / "adapter", **SOME)
    wanted = answer(tiny, "--adapter", adapter)
    assert answer(adapter) == wanted != answer(tiny)

    edit_json(adapter / "adapter_config.json", base_model_name_or_path="me/base", revision="old")
    (adapter / "config.json").write_text((tiny / "config.json").read_text())
    hub.publish("me/adapter", adapter)
    result = anybit_command("run", adapter, "Hi", **hub.environment)
    assert_one_line_error(result, "an adapter for me/base", "no model of that name")
    hub.publish("me/base", tiny, "old")
    assert answer("me/adapter", **hub.environment) == wanted
    assert answer("me/adapter", **hub.environment, HF_HUB_OFFLINE="1") == wanted


def test_what_another_program_left_out_of_the_cache_is_fetched(hub, tiny, tmp_path):
    adapter = train(tiny, tmp_path / "adapter", **SOME)
    (adapter / "chat_template.jinja").write_text("the adapter's {{ messages[0].content }}")
    edit_json(tiny / "tokenizer_config.json", chat_template="outranked")
    end = answer(tiny, "--adapter", adapter)[1][3]
    edit_json(tiny / "generation_config.json", eos_token_id=end)
    hub.publish("me/base", tiny)
    hub.publish("me/adapter", adapter)
    cache_alone(hub, "me/adapter", "adapter_config.json", "adapter_model.safetensors")
    cache_alone(hub, "me/base", "config.json", "model.safetensors", "tokenizer.json")

    command = ("run", "me/base", "Hi", "--adapter", "me/adapter")
    for arguments, cause in [
        (command, "me/adapter has no tokenizer_config.json, no chat_template.jinja"),
        (command[:3], "no generation_config.json"),
    ]:
        result = anybit_command(*arguments, **hub.environment, HF_HUB_OFFLINE="1")
        assert_one_line_error(result, cause, "name its folder")
    assert answer("me/base", *command[3:], **hub.environment) == answer(tiny, "--adapter", adapter)
    assert b"note" not in anybit_command(*command, **hub.environment, HF_HUB_OFFLINE="1").stderr


def test_revisions_subfolders_and_updates(hub, tiny, tmp_path):
    first, old = hub.publish("me/base", tiny), answer(tiny)
    assert answer("me/base", **hub.environment) == old
    (tiny / "additional_chat_templates").mkdir()
    (tiny / "additional_chat_templates/default.jinja").write_text("something new")
    new = answer(tiny)
    hub.publish("me/base", tiny)
    hub.publish("me/base", tiny, "nested", inside="a/b/")

    hub.failures["default.jinja"] = 403
    assert anybit_command("run", "me/base", "Hi", "--update", **hub.environment).returncode == 1
    assert answer("me/base", **hub.environment) == old != new
    assert answer("me/base", "--update", **hub.environment) == new
    assert answer("me/base", **hub.environment, HF_HUB_OFFLINE="1") == new
    assert answer("me/base", "--revision", first, **hub.environment) == old
    nested = ("--revision", "nested", "--subfolder", "a/b")
    assert answer("me/base", *nested, **hub.environment) == new
    assert answer("me/base", *nested, **hub.environment, HF_HUB_OFFLINE="1") == new
    assert answer(tmp_path, "--subfolder", tiny.name) == new
    for revision, cause in (("nested", "subfolder from: a/b"), ("none", "no such revision")):
        result = anybit_command("run", "me/base", "Hi", "--revision", revision, **hub.environment)
        assert_one_line_error(result, cause)


def test_one_429_is_tried_again(hub, tiny):
    hub.publish("me/base", tiny)
    hub.failures = {"me/base": 429, "model.safetensors": 429}
    assert answer("me/base", **hub.environment) == answer(tiny)
    assert not hub.failures


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"model_type": "mamba"}, "with transformers"),
        ({"rope_scaling": {"rope_type": "unheard-of"}}, "unheard-of"),
        ({"quantization_config": {"quant_method": "hqq"}}, "use the original"),
        # The original would not load either.
        ({"model_type": "mamba", "quantization_config": {"quant_method": "hqq"}}, "transformers"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config(hub, tiny, change, advice):
    edit_json(tiny / "config.json", **change)
    hub.publish("me/base", tiny)
    assert_one_line_error(anybit_command("run", "me/base", "Hi", **hub.environment), advice)
    assert hub.sent == ["config.json"]


def test_weights_under_the_name_that_the_config_gives(hub, tiny):
    wanted = answer(tiny)
    (tiny / "model.safetensors").rename(tiny / "other.safetensors")
    edit_json(tiny / "config.json", transformers_weights="other.safetensors")
    hub.publish("me/base", tiny)
    assert answer("me/base", **hub.environment) == wanted


def test_one_gguf_file_of_several_is_fetched_alone(hub, tiny, tmp_path):
    (folder := tmp_path / "files" / "F16").mkdir(parents=True)
    vocabulary = byte_level_vocabulary(tiny, "gpt-2")
    write_gguf(tiny, folder / "Tiny-F16.gguf", ["F16"], vocabulary, split_max_tensors=6)
    for name in ("Q4_0", "UD-Q4_0", "BF16"):
        write_gguf(
            tiny, folder.parent / f"Tiny-{name}.gguf", [name.removeprefix("UD-")], vocabulary
        )
    (folder.parent / "mmproj-F16.gguf").touch()
    (folder.parent / "config.json").write_text("{}")
    hub.publish("me/tiny", folder.parent)

    listing = anybit_command("run", "me/tiny:Q4", "Hi", **hub.environment)
    assert_one_line_error(
        listing, "has no Q4;", "me/tiny:NAME", " Q4_0 (", "UD-Q4_0 (", "BF16 (9", " kB)"
    )
    assert hub.sent == []

    wanted = answer(folder.parent / "Tiny-Q4_0.gguf")
    assert answer("me/tiny:q4_0", **hub.environment) == wanted
    assert hub.sent == ["Tiny-Q4_0.gguf"]
    assert answer("me/tiny:Tiny-Q4_0.gguf", **hub.environment, HF_HUB_OFFLINE="1") == wanted
    assert answer("me/tiny:F16", **hub.environment) == answer(folder)
    assert hub.sent[1:] == [f"F16/Tiny-F16-0000{part}-of-00002.gguf" for part in (1, 2)]

    # A name that only contains the choice does not stand in for it. A new version loses nothing.
    write_gguf(tiny, folder.parent / "Tiny-Q8_0-Q4_1-imatrix.gguf", ["Q4_1"], vocabulary)
    write_gguf(tiny, folder.parent / "Tiny-Q8_0.gguf", ["Q8_0"], vocabulary)
    hub.publish("me/tiny", folder.parent)
    for name in ("Q4_1", "Q8_0"):
        assert [*anybit_json("info", f"hf.co/me/tiny:{name}", **hub.environment)["formats"]] == [
            name
        ]
    assert answer("me/tiny:Q4_0", **hub.environment, HF_HUB_OFFLINE="1") == wanted

    hub.publish("me/one", folder)
    assert answer("me/one", **hub.environment) == answer(
        "me/one", **hub.environment, HF_HUB_OFFLINE="1"
    )


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Of 30 MB, in shards."""
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "vocab_size": 256}
    folder = save_seeded(tmp_path_factory.mktemp("large"), LLAMA | sizes)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("form", ["safetensors", "bitsandbytes", "gguf"])
def test_info_reads_only_headers(hub, large, tmp_path, form):
    local = folder = large
    if form == "bitsandbytes":
        anybit.quantize(large, local := (folder := tmp_path / "nf4"))
    elif form == "gguf":
        (folder := tmp_path / "files").mkdir()
        local = write_gguf(
            large,
            folder / "m.gguf",
            vocabulary=byte_level_vocabulary(large, "gpt-2"),
            keys={"general.description": "A header longer than the first range. " * 70_000},
            tensors={"rope_freqs.weight": np.ones(32, np.float32)},
        )
    hub.publish("me/large", folder)
    report = anybit_json("info", "me/large", **hub.environment)
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert not {*hub.sent} & {"m.gguf", "model.safetensors"}
    assert hub.sent_in_ranges < size / 5
    assert (report.pop("path"), report.pop("download_bytes")) == (
        None,
        pytest.approx(size, rel=0.01),
    )
    assert report.pop("file") == ("m.gguf" if form == "gguf" else None)
    assert report | {"path": str(local)} == anybit_json("info", local)


def test_a_mirror_that_sends_no_ranges(hub, tiny):
    hub.publish("me/base", tiny)
    hub.sends_ranges = False
    assert answer("me/base", **hub.environment) == answer(tiny)
    assert hub.sent.count("model.safetensors") == 1


def test_what_would_not_load_is_refused_from_its_headers(hub, tiny, tmp_path):
    (folder := tmp_path / "files").mkdir()
    vocabulary = byte_level_vocabulary(tiny, "gpt-2")
    write_gguf(
        tiny, folder / "m-A.gguf", vocabulary=vocabulary, tensors={"x": np.ones(1, np.int16)}
    )
    write_gguf(tiny, folder / "m-B.gguf", vocabulary=vocabulary | {"pre": "unheard-of"})
    hub.publish("me/gguf", folder)
    (tiny / "tokenizer.json").rename(tiny / "tekken.json")
    hub.publish("me/tekken", tiny)
    (tiny / "tekken.json").rename(tiny / "tokenizer.json")
    edit_json(tiny / "config.json", intermediate_size=77)
    hub.publish("me/shapes", tiny)
    for model, *causes in [
        ("me/gguf:A", "me/gguf/m-A.gguf: tensor x is of type I16"),
        ("me/gguf:B", "unheard-of"),
        ("me/gguf", "several", "me/gguf:NAME"),
        ("me/tekken", "only tekken.json", "GGUF"),
        ("me/shapes", "me/shapes: tensor", "calls for"),
    ]:
        assert_one_line_error(anybit_command("run", model, "Hi", **hub.environment), *causes)
    assert {*hub.sent} <= {"config.json", "generation_config.json"}


GB = 10**9
FILES = {
    "m-BF16.gguf": 54 * GB,
    "Q8_0/m-Q8_0-00001-of-00002.gguf": 20 * GB,
    "Q8_0/m-Q8_0-00002-of-00002.gguf": 9 * GB,
    "m-UD-Q4_K_XL.gguf": 17 * GB,
    "m-Q4_K_M.gguf": 16 * GB,
    "m-Q4_0_8_8.gguf": 15 * GB,
    "m-UD-IQ2_XXS.gguf": 8 * GB,
    "m.IQ1_S.gguf": 6 * GB,
    "mmproj-F16.gguf": GB,
    "MTP/m-F16-MTP.gguf": GB,
    "mtp-m-Q8_0.gguf": GB,
}


@pytest.mark.parametrize(
    ("memory", "choice", "wanted"),
    [
        (200, None, "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (32, None, "m-UD-Q4_K_XL.gguf"),
        (23, None, "m-UD-IQ2_XXS.gguf"),
        (4, None, "m.IQ1_S.gguf"),
        (4, "Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        (4, "mtp-m-Q8_0", "mtp-m-Q8_0.gguf"),
    ],
)
def test_the_best_file_that_fits_and_never_a_drafter(monkeypatch, memory, choice, wanted):
    monkeypatch.setattr(gguf_files, "get_memory_limit", lambda: memory * GB)
    assert gguf_files.choose("me/m", FILES, choice)[0] == wanted
    with pytest.raises(anybit.InvalidArgument, match="has no F16"):
        gguf_files.choose("me/m", FILES, "F16")
    assert gguf_files.choose("me/m", {"m-MTP-Q4_0.gguf": GB}, "Q4_0") == ["m-MTP-Q4_0.gguf"]
    with pytest.raises(anybit.InvalidArgument, match="several"):
        gguf_files.choose("me/m", {"m-7B-Q4_0.gguf": GB, "m-13B-Q8_0.gguf": GB}, None)


@pytest.mark.parametrize(
    ("file", "head"),
    [
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", "mtp-m-Q8_0.gguf"),
        ("m-F16.gguf", "MTP/m-F16-MTP.gguf"),
        ("m-UD-Q4_K_XL.gguf", "mtp-m.gguf"),
        ("other-Q8_0.gguf", None),
        ("m-MTP-Q8_0.gguf", None),
    ],
)
def test_the_head_of_a_file_is_of_its_type_or_the_smallest(file, head):
    assert (
        gguf_files.head_for(
            file, FILES | {"m-MTP-Q8_0.gguf": 0, "mtp-m.gguf": 1, "mtp-m-2B-Q8_0.gguf": 0}
        )
        == head
    )


@pytest.mark.parametrize(
    ("others", "tower"),
    [
        (["mmproj-m-4b-F16", "mmproj-m-4b-Q8_0", "n-Q4_0"], "mmproj-m-4b-Q8_0.gguf"),
        (["mmproj-model-f16-4B"], "mmproj-model-f16-4B.gguf"),
        (["mmproj-F16"], "mmproj-F16.gguf"),
        (["mmproj-F16", "n-Q4_0"], None),
        (["mmproj-other-F16"], None),
    ],
)
def test_the_tower_of_a_file_has_its_name_unless_that_is_the_only_model(others, tower):
    sizes = {f"{name}.gguf": 1 for name in ("m-4b-q4_0", *others)}
    assert gguf_files.mmproj_for("m-4b-q4_0.gguf", sizes) == tower


def test_a_load_says_which_file_it_takes_and_what_that_needs(hub, tiny, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in ("Q4_0", "Q8_0", "F16"):
        write_gguf(tiny, folder / f"m-{name}.gguf", [name], byte_level_vocabulary(tiny, "gpt-2"))
    hub.publish("me/m", folder)
    said = anybit_command("run", "me/m", "Hi", **hub.environment).stderr.decode()
    assert "taking m-Q8_0.gguf, the best of 3" in said
    assert "kB of memory" in said
    assert hub.sent == ["m-Q8_0.gguf"]
