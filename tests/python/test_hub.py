"""Models and adapters by hub id give what their folders give."""

import sys

import pytest

from checkpoints import edit_json
from command import anybit_command, anybit_json, assert_one_line_error, run
from gguf_files import byte_level_vocabulary, write_gguf
from mock_hub import MockHub
from seeded import train

SOME = {"target_modules": ["q_proj", "down_proj"]}


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "hub") as server:
        yield server
        server.shutdown()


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

    listing = anybit_command("run", "me/tiny", "Hi", **hub.environment)
    assert_one_line_error(
        listing, "several", "me/tiny:NAME", " Q4_0 (", "UD-Q4_0 (", "BF16 (9", " kB)"
    )
    assert_one_line_error(
        anybit_command("run", "me/tiny:Q4", "Hi", **hub.environment), "has no Q4;"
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
