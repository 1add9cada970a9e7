"""Small seeded models that take pictures, with transformers' own processors."""

import copy
import io

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

import anybit
from checkpoints import byte_tokenizer
from families import (
    FAMILIES,
    GEMMA3,
    GEMMA4,
    GEMMA4_UNIFIED,
    MINISTRAL3,
    QWEN3_5,
    QWEN3_MOE,
    QWEN4,
    QWEN4_MOE,
)
from oracle import relative_error
from seeded import LLAMA, TOKENS

NAMED = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
SPECIAL = [
    *NAMED.values(),
    *("<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"),
    *(f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|video|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
]
ID = {token: 256 + i for i, token in enumerate(SPECIAL)}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %}"
    "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
LAYERS = {"hidden_size": 48, "intermediate_size": 52, "num_hidden_layers": 2}
SIGLIP = LAYERS | {"num_attention_heads": 4, "patch_size": 5, "image_size": 40}
QWEN = {
    "hidden_size": 48,
    "intermediate_size": 52,
    "depth": 3,
    "num_heads": 4,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 49,
}
DEEPSTACK = QWEN | {"deepstack_visual_indexes": [0, 2]}
BY_AXES = {
    "head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 3, 3]},
}
GEMMA4_TOWER = LAYERS | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 12,
    "patch_size": 4,
    "position_embedding_size": 200,
}


def idefics3(tokenizer):
    sizes = {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 40}}
    return hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=16)


def qwen(tokenizer):
    size = {"shortest_edge": 1024, "longest_edge": 6000}
    pictures = hf.Qwen2VLImageProcessorPil(patch_size=4, size=size)
    return hf.Qwen3VLProcessor(pictures, tokenizer, hf.Qwen3VLVideoProcessor())


def gemma3(tokenizer):
    pictures = hf.Gemma3ImageProcessorPil(size={"height": 40, "width": 40})
    return hf.Gemma3Processor(pictures, tokenizer, image_seq_length=16)


def gemma4(tokenizer):
    pictures = hf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    others = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4VideoProcessor()
    return hf.Gemma4Processor(others[0], pictures, tokenizer, others[1])


class UnifiedByPillow(hf.Gemma4UnifiedImageProcessor):
    """transformers has only torchvision's resizing for it, whose pixels are not quite Pillow's."""

    def aspect_ratio_preserving_resize(self, image, *arguments, **options):
        size = super().aspect_ratio_preserving_resize(image, *arguments, **options).shape[:0:-1]
        resized = Image.fromarray(image.permute(1, 2, 0).numpy()).resize(size, Image.BICUBIC)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1)


def gemma4_unified(tokenizer):
    pictures = UnifiedByPillow(patch_size=4, max_soft_tokens=70)
    others = hf.Gemma4UnifiedAudioFeatureExtractor(), hf.Gemma4UnifiedVideoProcessor()
    return hf.Gemma4UnifiedProcessor(others[0], pictures, tokenizer, others[1])


def pixtral(tokenizer):
    pictures = hf.PixtralImageProcessorPil(size={"longest_edge": 70}, patch_size=5)
    return hf.PixtralProcessor(pictures, tokenizer, patch_size=5, spatial_merge_size=2)


#: By processor: what the chat template writes for a picture, and the config's keys.
KINDS = {
    idefics3: ("<image>", {"image_token_id": ID["<image>"], "scale_factor": 2, "pad_token_id": 0}),
    qwen: (
        "<|vision_start|><|image_pad|><|vision_end|>",
        {
            "image_token_id": ID["<|image_pad|>"],
            "video_token_id": ID["<|video_pad|>"],
            "vision_start_token_id": ID["<|vision_start|>"],
        },
    ),
    gemma3: (
        "<start_of_image>",
        {"image_token_index": ID["<image_soft_token>"], "mm_tokens_per_image": 16},
    ),
    gemma4: ("<|image|>", {"image_token_id": ID["<|image|>"]}),
    gemma4_unified: ("<|image|>", {"image_token_id": ID["<|image|>"]}),
    pixtral: ("[IMG]", {"image_token_index": ID["[IMG]"]}),
}
#: The model type, the text model, the tower and the processor.
TOWERS = {
    "idefics3": ("idefics3", LLAMA, SIGLIP, idefics3),
    "smolvlm": ("smolvlm", LLAMA, SIGLIP, idefics3),
    "qwen3-vl": (
        "qwen3_vl",
        LLAMA | BY_AXES | {"model_type": "qwen3_vl_text", "num_hidden_layers": 3},
        DEEPSTACK,
        qwen,
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        QWEN3_MOE | BY_AXES | {"model_type": "qwen3_vl_moe_text"},
        DEEPSTACK,
        qwen,
    ),
    "qwen3.5": ("qwen3_5", QWEN3_5, QWEN, qwen),
    "qwen3.5-moe": ("qwen3_5_moe", FAMILIES["qwen3.5-moe"], QWEN, qwen),
    "qwen4": ("qwen4", QWEN4, QWEN, qwen),
    "qwen4-exp": ("qwen4_exp", QWEN4_MOE | {"eos_token_id": 9}, QWEN, qwen),
    "gemma3": ("gemma3", GEMMA3, SIGLIP | {"vision_use_head": False}, gemma3),
    "gemma4": ("gemma4", GEMMA4, GEMMA4_TOWER | {"use_clipped_linears": True}, gemma4),
    "gemma4-large": (
        "gemma4",
        GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        GEMMA4_TOWER | {"standardize": True},
        gemma4,
    ),
    "gemma4-unified": (
        "gemma4_unified",
        GEMMA4_UNIFIED | {"sliding_window": 75},
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80},
        gemma4_unified,
    ),
    "mistral3": (
        "mistral3",
        MINISTRAL3 | {"max_position_embeddings": 1024},
        SIGLIP | {"num_hidden_layers": 3, "image_size": 70, "head_dim": 12, "hidden_act": "silu"},
        pixtral,
    ),
}


def save_tower(folder, name, text=None, tower=None, **options):
    """Gives the model and its processor."""
    model_type, usual_text, usual_tower, make_processor = TOWERS[name]
    written, keys = KINDS[make_processor]
    named = NAMED if "gemma4" in name else {}
    if name == "gemma3":
        tokens = "<image_soft_token>", "<start_of_image>", "<end_of_image>"
        named = dict(zip(NAMED, tokens, strict=False))
    plain = byte_tokenizer()
    plain.add_special_tokens(SPECIAL)
    processor = make_processor(
        hf.PreTrainedTokenizerFast(
            tokenizer_object=plain, pad_token="<|video_pad|>", extra_special_tokens=named
        )
    )
    processor.chat_template = TEMPLATE.replace("PICTURE", written)
    processor.save_pretrained(folder)

    torch.manual_seed(0)
    text = {"max_position_embeddings": 1024} | usual_text | (text or {})
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=copy.deepcopy(text) | {"vocab_size": 300, "eos_token_id": 9, "pad_token_id": 0},
        vision_config=usual_tower | (tower or {}),
        **keys,
    )
    model = hf.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            buffer.fill_(-1.5 if key.endswith("min") else 2)
        elif key.endswith(("std_bias", "std_scale")):
            buffer.normal_()
    model.save_pretrained(folder, **options)
    return model.eval(), processor


def transpose_experts(folder):
    """As Qwen3-VL's published checkpoints have them."""
    tensors = load_file(file := folder / "model.safetensors")
    turned = {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
    save_file(tensors | turned, file)


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 3, width // 3, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


#: Two pictures, whose sides are no multiple of a patch.
TWO = asking("Compare ", noise(157, 61), " with ", noise(33, 94, 1), ", please.")


def logits_after(model, messages):
    """The conversation's length in tokens, and the logits of some tokens that follow it."""
    session = model.session()
    answer = model.generate(messages, session=session, max_tokens=1, logit_bias={5: 1e4})
    answer.finish()
    fed = len(session.tokens) - answer.prompt_tokens
    return answer.prompt_tokens, session.feed_all([5, *TOKENS[:20]][fed:])[-20:]


def oracle_logits_after(oracle, processor, messages):
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    more = torch.tensor([[5, *TOKENS[:20]]])
    tails = {"input_ids": more, "attention_mask": more * 0 + 1}
    for key in inputs.keys() & {*tails, "token_type_ids", "mm_token_type_ids"}:
        inputs[key] = torch.cat([inputs[key], tails.get(key, more * 0)], 1)
    # In float32, the oracle's own rounding would take up half of the tolerance.
    oracle.double().set_experts_implementation("eager")
    with torch.no_grad():
        return length, oracle(**inputs.to(torch.float64)).logits[0, -20:].numpy()


def check_tower_on(backend, folder, name):
    check_tower_in(folder, *save_tower(folder, name), backend)


def check_tower_in(folder, oracle, processor, backend="cpu"):
    length, wanted = oracle_logits_after(oracle, processor, TWO)
    model = anybit.load(folder, quant="none", precision="exact", backend=backend)
    own_length, got = logits_after(model, TWO)
    assert own_length == length
    assert relative_error(got, wanted) < 1e-4
