"""The sources that the fusions were written for, by their `fingerprint`.

They are those of transformers 5.0 to 5.27, PEFT 0.17 to 0.22 and bitsandbytes 0.49 to 0.51. To add
one, read the new source first: the fusion has to compute the same.
"""

#: bitsandbytes' `Linear4bit.forward`, and that of PEFT's LoRA layer around it.
LINEARS_4BIT = ("d0a93a438a96", "d9cb39e8b8a3")
LORAS = ("ef9efaff6ad3", "0561cc5cf04f")
#: A feed-forward network's `forward`.
GATES = ("f225b300bf44",)
#: `apply_rotary_pos_emb` with `rotate_half`: for queries and keys together, and for either.
ROPES = ("1f65b91b3f37", "d62b5190590f")
#: `ForCausalLMLoss` with `fixed_cross_entropy`.
LOSSES = ("e9134f14a39c",)

#: A norm's `forward` with its `_norm`: the name of its eps, and what it does with its weight.
NORMS = {
    "558b4af23a8c": ("variance_epsilon", "promoting"),  # Llama, Mistral, Qwen 2 and 3
    "7dbb70c5051e": ("eps", "from one"),  # Gemma 1 to 3, Qwen 3.5
    "9bf011aca02a": ("eps", "plain"),  # Gemma 4
    "427591fdf4ff": ("variance_epsilon", "plain"),
}

#: What a language model's `forward` does with `logits`: whether its config may cap them.
HEADS = {
    **dict.fromkeys(("18c215eb514e", "f7cf4da2cde0", "85c15ee60afa", "b6cf5b7172e1"), False),
    **dict.fromkeys(("caef88c356c3", "f23ecf766c68"), True),
    "924249fe2c09": False,  # The multimodal classes of Gemma 3, Mistral 3 and Qwen 3.5
    "9862cd7883d1": True,  # and of Gemma 4
}
