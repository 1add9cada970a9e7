#include "runtime/plugin/node_view.hpp"

#include <algorithm>
#include <cstring>
#include <set>
#include <type_traits>

#include "anybit/ops/attributes.hpp"
#include "core/process_wide.hpp"

namespace anybit::plugin {
namespace {

static_assert(ANYBIT_PLUGIN_I64 == static_cast<int>(DType::i64) &&
              ANYBIT_PLUGIN_MAX_RANK == Shape::kMaxRank);

using Attributes = std::vector<anybit_plugin_attribute>;

/// The names of ops and of choices are views of string literals.
const char* c_string(std::string_view literal) {
  return literal.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
}

/// The same name, for ever.
const char* lasting(const char* name) {
  struct Names : std::set<std::string, std::less<>> {};
  return std::strchr(name, '.') == nullptr ? name
                                           : ProcessWide<Names>()->emplace(name).first->c_str();
}

template <class T>
void add(Attributes& list, const char* name, const T& field) {
  if constexpr (requires { field.has_value(); }) {
    if (field) add(list, name, *field);
  } else if constexpr (std::is_same_v<T, Shape>) {
    list.push_back({.name = name, .integers = field.begin(), .count = field.rank()});
  } else if constexpr (std::is_same_v<T, decltype(WeightFormat::codebook)>) {
    list.push_back({.name = name, .reals = field.data(), .count = field.size()});
  } else if constexpr (std::is_floating_point_v<T>) {
    list.push_back({.name = name, .real = field});
  } else if constexpr (std::is_integral_v<T> || std::is_same_v<T, DType>) {
    list.push_back({.name = name, .integer = static_cast<std::int64_t>(field)});
  } else {
    list.push_back({.name = name, .text = c_string(to_string(field))});
  }
  if constexpr (std::is_same_v<T, Quant4>)
    list.push_back({.name = "codebook", .reals = codebook(field).values.data(), .count = 16});
}

anybit_plugin_tensor describe(const TensorType& type) {
  anybit_plugin_tensor result{.dtype = static_cast<std::int32_t>(type.dtype),
                              .rank = static_cast<std::int32_t>(type.shape.rank())};
  std::copy(type.shape.begin(), type.shape.end(), result.shape);
  return result;
}

anybit_plugin_tensor describe(const Tensor& tensor) {
  anybit_plugin_tensor result = describe(tensor.type());
  const DeviceAddress address = tensor.device() ? tensor.address() : DeviceAddress{tensor.raw()};
  result.buffer = address.buffer;
  result.offset = address.offset;
  return result;
}

}  // namespace

Attributes attributes_of(const ops::Op& op) {
  Attributes list;
  const auto add_field = [&](const char* name, const auto& field) {
    add(list, lasting(name), field);
  };
  std::visit([&](const auto& known) { ops::for_each_attribute(known, add_field); }, op);
  return list;
}

NodeView::NodeView(const ops::Op& op, std::span<const anybit_plugin_attribute> attributes,
                   InputTypes inputs, std::span<const Tensor> constants) {
  const std::size_t input_count = ops::input_names(op).size();
  for (std::size_t i = 0; i < input_count; ++i) {
    const std::optional<TensorType> type = i < inputs.size() ? inputs[i] : std::nullopt;
    if (i < constants.size() && constants[i].defined()) {
      inputs_.at(i) = describe(constants[i]);
    } else {
      inputs_.at(i) = type ? describe(*type) : anybit_plugin_tensor{.dtype = ANYBIT_PLUGIN_ABSENT};
    }
  }
  const OutputTypes outputs = ops::infer(op, inputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) outputs_.at(i) = describe(outputs[i]);
  node_ = {.size = sizeof(anybit_plugin_node),
           .op = c_string(ops::name(op)),
           .attributes = attributes.data(),
           .attribute_count = attributes.size(),
           .inputs = inputs_.data(),
           .input_count = input_count,
           .outputs = outputs_.data(),
           .output_count = outputs.size(),
           .scratch = describe(TensorType{DType::u8, {0}}),
           .input_names = ops::input_names(op).data(),
           .output_names = ops::output_names(op).data(),
           .packed = describe(TensorType{DType::u8, {0}})};
}

void NodeView::bind_packed(const Tensor& packed) { node_.packed = describe(packed); }

void NodeView::bind(std::span<const Tensor> inputs, std::span<const Tensor> outputs,
                    const Tensor& scratch) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) inputs_.at(i) = describe(inputs[i]);
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) outputs_.at(i) = describe(outputs[i]);
  node_.scratch = describe(scratch);
}

}  // namespace anybit::plugin
