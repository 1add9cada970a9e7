"""The parts of `anybit.Tokenizer`."""
