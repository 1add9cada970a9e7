"""Runs llama.cpp's converter. It knows only published tokenizers, so it gets a plain one."""

import runpy
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "build/llama-cpp-source"
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import conversion  # noqa: E402


def set_vocab(self):
    if (self.dir_model / "processor_config.json").exists():  # Pictures need their special tokens.
        self.get_vocab_base_pre = lambda _: "gpt-2"
        self._set_vocab_gpt2()
        self.gguf_writer.add_token_merges(["1 0"])
        return
    self.gguf_writer.add_tokenizer_model("gpt2")
    self.gguf_writer.add_tokenizer_pre("gpt-2")
    self.gguf_writer.add_token_merges(["1 0"])
    self.gguf_writer.add_token_list([str(i) for i in range(self.hparams["vocab_size"])])


def get_model_class(*arguments, find=conversion.get_model_class, **options):
    found = find(*arguments, **options)
    for kind in (found, *vars(found).values()):  # Some hand their work to a class within.
        if isinstance(kind, type):
            kind.set_vocab = set_vocab
    return found


conversion.get_model_class = get_model_class
runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")
