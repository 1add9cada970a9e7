"""What must hold for a model in any stored format."""

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file

import anybit
from checkpoints import byte_tokenizer
from oracle import load_oracle, oracle_logits, relative_error
from seeded import LLAMA, TOKENS, logits, save_seeded, train

#: Its 192 is a group of 128 and a short one.
WIDE = LLAMA | {"hidden_size": 128, "intermediate_size": 192}


def save_base(folder, settings=WIDE):
    """In f16, as quantizers write the tensors that they leave alone."""
    save_seeded(folder, settings, torch.float16)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def check_quantized(base, stored, weights, scratch):
    """`weights` has those of the quantized modules. A quantizer may have rounded the others too."""
    model = load_oracle(base)
    plain = {
        n: t
        for n, t in load_file(stored / "model.safetensors").items()
        if n.removesuffix(".weight") not in weights
    }
    assert weights
    model.load_state_dict(plain | {f"{n}.weight": t for n, t in weights.items()}, strict=False)
    model.save_pretrained(scratch / "plain")
    check_stored(stored, scratch / "plain", scratch)


def check_stored(path, dequantized, scratch):
    expected = oracle_logits(load_oracle(dequantized), TOKENS)
    assert relative_error(logits(path, "nf4"), expected) < 1e-4

    fast = anybit.load(path, precision="fast").session().feed_all(TOKENS)
    assert relative_error(fast, expected) < 2e-2  # Most of it is from the KV cache's 16 bits.

    model = anybit.load(path, precision="fastest")
    assert model.already_quantized
    whole = model.session().feed_all(TOKENS)
    # Seeded models magnify roundings: this is up to 0.04, where real ones lose next to nothing.
    assert np.median(abs(whole - expected)) < 0.08 * np.median(abs(expected))

    session = model.session()
    session.feed(TOKENS[:40])
    session.save(scratch / "session")
    threads = anybit.get_num_threads()
    anybit.set_num_threads(3)
    try:
        resumed = anybit.load(path, precision="fastest").resume(scratch / "session")
        pieces = [resumed.feed_all(TOKENS[a:b]) for a, b in [(40, 41), (41, 44), (44, 70)]]
    finally:
        anybit.set_num_threads(threads)
    assert np.array_equal(np.concatenate(pieces), whole[40:])

    check_adapter(
        path, dequantized, scratch / "adapter", target_modules="all-linear", use_dora=True
    )


def check_adapter(path, dequantized, folder, **settings):
    adapter = train(dequantized, folder, **settings)
    expected = oracle_logits(PeftModel.from_pretrained(load_oracle(dequantized), adapter), TOKENS)
    assert relative_error(logits(path, adapter=adapter), expected) < 1e-4
