"""Seeded drafting heads in their published layouts, and oracles for their logits.

An oracle takes a text and how many of its last tokens are drafts, and gives the logits that follow.
"""

import json
import operator
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)

import anybit
from anybit import _core
from checkpoints import byte_tokenizer
from families import FAMILIES, GEMMA4, OTHER_FAMILIES, QWEN4, QWEN4_MOE
from oracle import load_oracle
from seeded import LLAMA, TOKENS, save_seeded

WITH_MTP = {
    name: (FAMILIES | OTHER_FAMILIES)[name]
    for name in ("qwen3.5", "qwen3.5-moe", "qwen3-next", "deepseek-v3", "glm4-moe", "glm4-moe-lite")
} | {"qwen4": QWEN4, "qwen4-exp": QWEN4_MOE | {"ple_layer_ids": [2]}}


#: The first has only likely tokens.
PROMPTS = [[token % 20 + 3 for token in TOKENS[:41]], TOKENS]


def save_base(folder, settings):
    byte_tokenizer().save(str(save_seeded(folder, settings) / "tokenizer.json"))
    return folder


def edit_config(folder, change):
    file = folder / "config.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def save_with_mtp(folder, settings):
    """A model with one more layer is saved, and that becomes the head's."""
    last, width = settings["num_hidden_layers"], settings["hidden_size"]
    is_qwen, streams = "qwen" in settings["model_type"], settings.get("hc_count")
    longer = settings | {"num_hidden_layers": last + 1}
    if is_qwen:
        kind = "indexed_attention" if streams else "full_attention"
        longer["layer_types"] = [*(["linear_attention", kind] * last)[-last:], kind]
    tensors = load_file(save_base(folder, longer) / "model.safetensors")
    layer = f"model.layers.{last}."
    names = ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    names = [layer + name for name in names]
    if is_qwen:
        tensors = {name.replace(layer, "mtp.layers.0."): value for name, value in tensors.items()}
        names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
    shapes = dict(zip(names, [[width], [width], [width, 2 * width], [width]], strict=True))
    if streams:
        shapes = {names[0]: [width], names[1]: [streams * width]}
        shapes |= {f"mtp.fc_{part}": [width, width] for part in ("embedding", "hidden")}
        for name in [name for name in tensors if name.startswith("model.hyper_connection_mixer")]:
            shapes["mtp" + name[len("model") : -len(".weight")]] = tensors[name].shape
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = 0.2 * torch.randn(shape) + ("norm" in name and not is_qwen)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def shorten(config):
        lists = {
            key: config[key][:last] for key in config if key.endswith("layer_types") and config[key]
        }
        count = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
        return config | lists | {"num_hidden_layers": last, count: 1}

    edit_config(folder, shorten)
    return folder


def input_of(module):
    """A list that holds the module's latest first argument."""
    seen = [None]
    module.register_forward_pre_hook(lambda _, arguments: operator.setitem(seen, 0, arguments[0]))
    return seen


def unrolled(step, features, text, drafts):
    """`step` gives logits and features for all rows. Each draft adds the last row of those."""
    length = len(text) - drafts
    for end in range(length, len(text) + 1):
        logits, own = step(features, torch.tensor([text[1:end]]))
        features = torch.cat([features, own[:, -1:]], 1)
    return logits[0, -1].numpy()


def mtp_oracle(folder):
    model = load_oracle(folder)
    config = model.config
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = config.layer_types[-1:]
    if "qwen" not in config.model_type:  # transformers knows only the published depths.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
    head = MtpModel.from_pretrained(model).eval()
    mixer = getattr(model.model, "hyper_connection_mixer", None)
    theirs = input_of(mixer or model.lm_head)
    own = input_of(head.layers[0].hyper_connection_mixer) if mixer else None

    def step(features, tokens):
        positions = torch.arange(1, tokens.shape[1] + 1)[None]
        if "qwen3_5" in config.model_type or mixer:
            positions = positions[None]
        states = head.forward_layer(0, features, positions, None, input_ids=tokens)
        return model.lm_head(states), own[0] if mixer else states

    @torch.no_grad()
    def oracle(text, drafts, first=0):
        model(torch.tensor([text[: len(text) - drafts - 1]]))
        return unrolled(step, theirs[0][:, first:], text[first:], drafts)

    return oracle


def save_assistant(folder, settings=GEMMA4):
    """For a model with these settings."""
    text = settings | {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3}
    text |= {
        "layer_types": settings["layer_types"][:3],
        "num_kv_shared_layers": 3,
        "vocab_size": settings.get("vocab_size", 97),
    }
    text |= {"use_double_wide_mlp": False, "final_logit_softcapping": None}
    if settings["model_type"] == "gemma4_text":
        text |= {"enable_moe_block": False}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    kind = settings["model_type"].replace("text", "assistant")
    torch.manual_seed(1)
    head = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=settings["hidden_size"])
    )
    for name, tensor in head.state_dict().items():
        tensor += 0.15 * torch.randn_like(tensor) * (name != "lm_head.weight")
    head.save_pretrained(folder)
    return folder


def assistant_oracle(base, folder):
    model, head = load_oracle(base), load_oracle(folder)
    window = model.config.sliding_window

    @torch.no_grad()
    def oracle(text, drafts):
        seen = len(text) - drafts - 1
        out = model(
            torch.tensor([text[:seen]]),
            output_hidden_states=True,
            return_shared_kv_states=True,
            use_cache=False,
        )
        # As in llama.cpp, the window includes the place of the query, which has no key.
        shared = dict(out.shared_kv_states)
        shared["sliding_attention"] = tuple(
            x[:, :, 1 - window :] for x in shared["sliding_attention"]
        )
        state = out.hidden_states[-1][:, -1:]
        for token in text[seen:]:
            both = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            out = head(
                inputs_embeds=both, position_ids=torch.tensor([[seen]]), shared_kv_states=shared
            )
            state = out.last_hidden_state
        return out.logits[0, -1].numpy()

    return oracle


class Eagle3(torch.nn.Module):
    """From transformers' parts, as its paper and llama.cpp have it."""

    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        config = AutoConfig.for_model(
            **LLAMA | {"num_hidden_layers": 1, "vocab_size": 97, "head_dim": 12}
        )
        config._attn_implementation = "sdpa"
        self.config, width = config, config.hidden_size

        def linear(inputs, outputs):
            return torch.nn.Linear(inputs, outputs, bias=False)

        torch.manual_seed(2)
        self.fc, self.norm = linear(3 * width, width), LlamaRMSNorm(width)
        self.lm_head = linear(width, settings["draft_vocab_size"])
        self.input_norm = LlamaRMSNorm(3 * width) if settings.get("norm_before_fc") else None
        norms = [LlamaRMSNorm(width) for _ in range(3 * ("fc_norm" in settings))]
        self.fc_norm = torch.nn.ModuleList(norms)
        self.embed_tokens = torch.nn.Embedding(97, width) if settings.get("own_embedding") else None
        self.midlayer = layer = torch.nn.Module()
        layer.self_attn, layer.mlp = LlamaAttention(config, 0), LlamaMLP(config)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                layer.self_attn,
                name,
                linear(2 * width, getattr(layer.self_attn, name).out_features),
            )
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            setattr(layer, name, LlamaRMSNorm(width))
        for parameter in self.parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)
        self.tokens = torch.randperm(97)[: settings["draft_vocab_size"]].sort().values

    def save(self, folder, *, as_speculators=False):
        folder.mkdir()
        tensors = self.state_dict() | {"d2t": self.tokens - torch.arange(len(self.tokens))}
        tensors["t2d"] = torch.isin(torch.arange(97), self.tokens)
        config = self.config.to_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}
        if as_speculators:
            tensors = {name.replace("midlayer", "layers.0"): one for name, one in tensors.items()}
            config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": config}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | self.settings))
        return folder

    def oracle(self, base):
        model, layer = load_oracle(base), self.midlayer
        depth = model.config.num_hidden_layers
        read = self.settings.get("eagle_aux_hidden_state_layer_ids", [2, depth // 2, depth - 3])
        if "eagle_config" in self.settings:
            read = [
                i + 1 for i in self.settings["eagle_config"]["eagle_aux_hidden_state_layer_ids"]
            ]
        window, last = self.settings.get("sliding_window", 1000), input_of(model.model.norm)

        def step(x, tokens):
            token = layer.input_layernorm(
                (self.embed_tokens or model.get_input_embeddings())(tokens)
            )
            normalized = layer.hidden_norm(x)
            turns = LlamaRotaryEmbedding(self.config)(x, torch.arange(x.shape[1])[None])
            back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
            x = normalized if self.settings.get("norm_before_residual") else x
            x = (
                x
                + layer.self_attn(
                    torch.cat([token, normalized], -1),
                    turns,
                    ((back >= 0) & (back < window))[None, None],
                )[0]
            )
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            logits = torch.full((*x.shape[:2], 97), -torch.inf)
            logits[..., self.tokens] = self.lm_head(self.norm(x))
            return logits, self.norm(x) if self.settings.get("norm_output") else x

        @torch.no_grad()
        def oracle(text, drafts):
            states = model(
                torch.tensor([text[: len(text) - drafts - 1]]), output_hidden_states=True
            ).hidden_states
            parts = [[*states[:-1], last[0]][i] for i in read]
            parts = [norm(one) for norm, one in zip(self.fc_norm, parts, strict=False)] or parts
            features = torch.cat(parts, -1)
            return unrolled(
                step,
                self.fc(self.input_norm(features) if self.input_norm else features),
                text,
                drafts,
            )

        return oracle


class Watched(anybit.Engine):
    """Its head drafts in every step, and `seen` gets the text, the drafts' count and the logits."""

    def __init__(self, model, memory=0):
        super().__init__(model)
        self.seen = seen = []

        def watch(text, drafts, logits):
            seen.append((text, drafts, np.frombuffer(logits, np.float32)))

        self._core = _core.Engine(model._core, 4, memory, model.cache, True, None, watch)


def answers(engine, prompts, allowed=(3, 11, 17), count=12):
    """Among so few tokens, a seeded head is often right."""
    options = {"logit_bias": dict.fromkeys(allowed, 100), "temperature": 1.5, "seed": 5}
    started = engine.submit_many(prompts, max_tokens=count, logprobs=2, **options)
    for answer in started:
        answer.finish()
    return started


def worst_error(seen, oracle):
    assert max(drafts for _, drafts, _ in seen) == 2
    errors = []
    for text, drafts, got in seen:
        wanted = oracle(text, drafts)[: len(got)]
        finite = np.isfinite(wanted)
        assert (np.isfinite(got) == finite).all()
        errors.append(np.abs(got[finite] - wanted[finite]).max() / np.abs(wanted[finite]).max())
    return max(errors)


def check_head(model, oracle):
    """Its logits are the oracle's, and the answers are those without it."""
    engine = Watched(model)
    for prompts in (PROMPTS[:1], PROMPTS):
        drafted = answers(engine, prompts)
    assert worst_error(engine.seen, oracle) < 1e-4
    plain = answers(anybit.Engine(model, speculate=False), PROMPTS)
    assert [one.logprobs for one in drafted] == [one.logprobs for one in plain]
    assert 0 < sum(one.guessed_right for one in drafted) < sum(len(one.logprobs) for one in drafted)
    return engine.seen


def check_heads_on(backend, folder):
    """They give the CPU's logits there, and change no answer."""
    small = {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 2}
    gemma = GEMMA4 | small | {"global_head_dim": 32, "num_kv_shared_layers": 0}
    gemma |= {"layer_types": GEMMA4["layer_types"][1:], "num_hidden_layers": 5}
    for base, head in (
        (save_with_mtp(folder / "qwen", FAMILIES["qwen3.5"] | small), True),
        (
            save_base(folder / "gemma", gemma),
            save_assistant(folder / "assistant", gemma | {"layer_types": GEMMA4["layer_types"]}),
        ),
    ):
        load = partial(anybit.load, base, draft_head=head, cache=False, quant="int8")
        model, prompts = load(backend=backend), [PROMPTS[0][:9], PROMPTS[1][:5]]
        drafted = answers(Watched(model), prompts, count=6)
        plain = answers(anybit.Engine(model, speculate=False), prompts, count=6)
        assert [one.logprobs for one in drafted] == [one.logprobs for one in plain]

        there, on_cpu = (Watched(load(backend=one, precision="exact")) for one in (backend, "cpu"))
        for engine in (there, on_cpu):
            answers(engine, prompts[:1], count=5)
        wanted = iter(logits for *_, logits in on_cpu.seen)
        assert worst_error(there.seen, lambda *_, wanted=wanted: next(wanted)) < 1e-4
