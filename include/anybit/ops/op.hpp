// The list of all ops, and what can be asked of any of them.
#pragma once

#include <variant>
#include <vector>

#include "anybit/ops/attention.hpp"
#include "anybit/ops/blockwise.hpp"
#include "anybit/ops/dense.hpp"
#include "anybit/ops/elementwise.hpp"
#include "anybit/ops/experts.hpp"
#include "anybit/ops/four_bit.hpp"
#include "anybit/ops/int8.hpp"
#include "anybit/ops/normalization.hpp"
#include "anybit/ops/optimizer.hpp"
#include "anybit/ops/product.hpp"
#include "anybit/ops/recurrent.hpp"
#include "anybit/ops/scatter.hpp"
#include "anybit/ops/shortlist.hpp"
#include "anybit/ops/training.hpp"

#pragma GCC visibility push(default)
namespace anybit::ops {

/// Token ids → the logits that follow them. The one op that is not on tensors; a token backend
/// runs it through `run_with_cache`.
struct NextToken {
  static constexpr std::string_view name = "next_token";
  ANYBIT_INPUTS(tokens);
  static OutputTypes infer(const Types& in);
};

using Op =
    std::variant<Identity, Cast, Relu, Silu, Gelu, Add, Mul, Softmax, RmsNorm, LayerNorm, Matmul,
                 Transpose, Reshape, Slice, Embedding, RopeTable, Rope, Quantize4Bit,
                 Dequantize4Bit, QuantizeBlockwise, DequantizeBlockwise, Int8VectorwiseQuant,
                 Int8DoubleQuant, Int8VectorwiseDequant, Int8Matmul, Int8MmDequant,
                 Int8ScaledMatmul, Int8MixedMatmul, QuantizeBlockInt8, OptimizerStep, ScatterReduce,
                 NextToken, ScaleColumns, QuantizedMatmul, FusedLinear, QuantizedEmbedding,
                 GatherColumns, PagedAttention, AddLora, SoftCap, ClampedSwiglu, ChooseExperts,
                 RoutedMatmul, MixExperts, Sigmoid, CausalConv, DeltaRule, SelfAttention,
                 RmsNormBackward, Gate, GateBackward, CrossEntropy, AddLoraBackward,
                 AttentionBackward, QuantizeInt5, Shortlist, SelectiveScan, ChooseKeys, SignedRoot,
                 Clamp, Div, CausalConvBackward, DeltaRuleBackward, SelectiveScanBackward>;

std::string_view name(const Op& op);
std::span<const char* const> input_names(const Op& op);
/// An op with one output calls it `out`.
std::span<const char* const> output_names(const Op& op);
/// Whether the op changes this input in place.
bool updates(const Op& op, std::size_t input);
/// Whether `check_values` reads the elements of this input, so that they must be on the host.
bool inspects(const Op& op, std::size_t input);

/// The inputs of a valid node whose row i, and no other, goes into row i of the output.
std::span<const std::size_t> inputs_by_rows(const Op& op, InputTypes inputs);

/// An op may gain an input or an attribute, which is left out or 0 where it is not used. This gives
/// the names of those that a valid node uses, such as "paged_attention.value_size".
std::vector<std::string> additions_in_use(const Op& op, InputTypes inputs);

/// Validates a node and gives its output types. Throws InvalidArgument.
OutputTypes infer(const Op& op, InputTypes inputs);
/// The checks that need the data, for inputs whose types are valid.
void check_values(const Op& op, std::span<const Tensor> inputs);

/// Every tensor op, with its default attributes.
std::vector<Op> tensor_ops();
/// The op of this name or alias, with its default attributes.
Op parse(std::string_view wanted);

/// The types of tensors; an undefined one has none.
std::vector<std::optional<TensorType>> types_of(std::span<const Tensor> tensors);

}  // namespace anybit::ops
#pragma GCC visibility pop
