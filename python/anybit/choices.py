"""The words that arguments and results choose from."""

from typing import Literal

Quant4 = Literal["nf4", "fp4"]
StoredQuant = Literal[Quant4, "int8"]
Quant = Literal["auto", StoredQuant, "int5", "none"]
#: What `Model.quant` is for a checkpoint that another tool than bitsandbytes has quantized.
Container = Literal[
    "gguf", "gptq", "awq", "auto-round", "compressed-tensors", "fp8", "modelopt", "mlx", "mxfp4"
]
Precision = Literal["fastest", "fast", "exact"]
StopReason = Literal[
    "running", "end_token", "max_tokens", "context_full", "stop_string", "cancelled", "error"
]
