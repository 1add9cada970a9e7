"""The arguments and results that the kernels were written for."""

_DEQUANTIZE_4BIT = (
    "Tensor A, Tensor absmax, int blocksize, str quant_type, int[] shape, ScalarType dtype"
)
_DEQUANTIZE_BLOCKWISE = "Tensor A, Tensor absmax, Tensor code, int blocksize, ScalarType dtype"
_GEMV = "Tensor A, Tensor B, int[] shapeB, Tensor absmax, Tensor code, int blocksize"
_OPTIMIZER = (
    "str optimizer_name, Tensor(a0!) g, Tensor(a1!) p, Tensor(a2!) state1, Tensor(a3!)? state2"
)
_BETAS = "float beta1, float beta2, float beta3, float alpha, float eps"

SCHEMAS = {
    "quantize_blockwise": "(Tensor A, Tensor code, int blocksize) -> (Tensor, Tensor)",
    "dequantize_blockwise": f"({_DEQUANTIZE_BLOCKWISE}) -> Tensor",
    "dequantize_blockwise.out": f"({_DEQUANTIZE_BLOCKWISE}, Tensor! out) -> ()",
    "quantize_4bit": "(Tensor A, int blocksize, str quant_type, ScalarType quant_storage) -> "
    "(Tensor, Tensor)",
    "dequantize_4bit": f"({_DEQUANTIZE_4BIT}) -> Tensor",
    "dequantize_4bit.out": f"({_DEQUANTIZE_4BIT}, Tensor! out) -> ()",
    "gemv_4bit": f"({_GEMV}) -> Tensor",
    "gemv_4bit.out": f"({_GEMV}, Tensor! out) -> ()",
    "gemm_4bit": "(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type, "
    "Tensor? bias=None, Tensor? absmax_8bit=None, Tensor? absmax_code=None, "
    "Tensor? absmax_offset=None) -> Tensor",
    "int8_vectorwise_quant": "(Tensor A, float threshold=0.0) -> (Tensor, Tensor, Tensor?)",
    "int8_vectorwise_dequant": "(Tensor A, Tensor stats) -> Tensor",
    "int8_double_quant": "(Tensor A, float threshold=0.0) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor?)",
    "int8_linear_matmul": "(Tensor A, Tensor B) -> Tensor",
    "int8_linear_matmul.out": "(Tensor A, Tensor B, Tensor! out) -> ()",
    "int8_mm_dequant": "(Tensor A, Tensor row_stats, Tensor col_stats, ScalarType? dtype=None, "
    "Tensor? bias=None) -> Tensor",
    "int8_scaled_mm": "(Tensor A, Tensor B, Tensor row_stats, Tensor col_stats, Tensor? bias=None, "
    "ScalarType? dtype=None) -> Tensor",
    "int8_mixed_scaled_mm": "(Tensor A, Tensor CA, Tensor CB, Tensor SCA, Tensor SCB, "
    "Tensor? outlier_cols=None, Tensor? bias=None) -> (Tensor, Tensor?)",
    "optimizer_update_32bit": f"({_OPTIMIZER}, Tensor(a4!)? unorm_vec, float max_unorm, "
    f"float param_norm, {_BETAS}, float weight_decay, int step, float lr, float gnorm_scale, "
    "bool skip_zeros=False) -> ()",
    "optimizer_update_8bit_blockwise": f"({_OPTIMIZER}, {_BETAS}, int step, float lr, "
    "Tensor(a4!) qmap1, Tensor(a5!)? qmap2, Tensor(a6!) absmax1, Tensor(a7!)? absmax2, "
    "float weight_decay, float gnorm_scale, bool skip_zeros=False) -> ()",
}
