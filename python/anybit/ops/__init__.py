"""The ops, on NumPy arrays and PyTorch tensors. Programs use them as `anybit.relu` and so on.

Results are of the same kind as the first argument. Contiguous input is never copied, the GIL is
released while an op runs, and nothing is recorded for autograd. docs/ops.md has each contract.
"""
