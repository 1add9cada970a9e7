#include "anybit/ops/op.hpp"

#include <algorithm>
#include <utility>

#include "anybit/ops/attributes.hpp"
#include "core/text.hpp"

namespace anybit::ops {
namespace {

bool contains(std::span<const std::size_t> positions, std::size_t input) {
  return std::find(positions.begin(), positions.end(), input) != positions.end();
}

template <std::size_t... Index>
std::array<Op, sizeof...(Index)> all_ops(std::index_sequence<Index...> /*alternatives*/) {
  return {Op(std::in_place_index<Index>)...};
}

}  // namespace

OutputTypes NextToken::infer(const Types& /*in*/) {
  reject("the input", "a tensor", "token ids, given to a token backend");
}

std::string_view name(const Op& op) {
  return std::visit([](const auto& known) { return known.name; }, op);
}

std::span<const char* const> input_names(const Op& op) {
  return std::visit([](const auto& known) { return std::span<const char* const>(known.inputs); },
                    op);
}

std::span<const char* const> output_names(const Op& op) {
  return std::visit(
      [](const auto& known) -> std::span<const char* const> {
        if constexpr (requires { known.outputs; }) return known.outputs;
        return kNames<"out">;
      },
      op);
}

std::span<const std::size_t> inputs_by_rows(const Op& op, InputTypes inputs) {
  return std::visit(
      [&]<class Known>(const Known& known) -> std::span<const std::size_t> {
        if constexpr (requires { &Known::mixes_rows; }) {
          if (known.mixes_rows(named_types<Known>(inputs))) return {};
        }
        if constexpr (requires { known.by_rows; }) return known.by_rows;
        return {};
      },
      op);
}

bool updates(const Op& op, std::size_t input) {
  return std::visit(
      [&](const auto& known) {
        if constexpr (requires { known.updates; }) return contains(known.updates, input);
        return false;
      },
      op);
}

bool inspects(const Op& op, std::size_t input) {
  return std::visit(
      [&](const auto& known) {
        if constexpr (requires { known.inspects; }) return contains(known.inspects, input);
        return false;
      },
      op);
}

std::vector<std::string> additions_in_use(const Op& op, InputTypes inputs) {
  std::vector<std::string> used;
  std::visit(
      [&](const auto& known) {
        if constexpr (requires { known.additions; }) {
          const auto note = [&](std::string_view member, bool is_used) {
            if (is_used && std::ranges::count(known.additions, member) != 0)
              used.push_back(concat(known.name, ".", member));
          };
          for (std::size_t i = 0; i < inputs.size(); ++i)
            note(known.inputs[i], inputs[i].has_value());
          for_each_attribute(known, [&]<class T>(const char* member, const T& field) {
            note(member, field != T{});
          });
        }
      },
      op);
  return used;
}

OutputTypes infer(const Op& op, InputTypes inputs) {
  try {
    if (const auto names = input_names(op); inputs.size() > names.size()) {
      reject("the number of inputs", concat(inputs.size()),
             concat("at most ", names.size(), " (", join(names), ")"));
    }
    return std::visit(
        [&]<class Known>(const Known& known) { return known.infer(named_types<Known>(inputs)); },
        op);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(concat(name(op), ": ", error.what()));
  }
}

void check_values(const Op& op, std::span<const Tensor> inputs) {
  std::visit(
      [&](const auto& known) {
        if constexpr (requires { known.updates; }) {
          for (const std::size_t index : known.updates) {
            if (index < inputs.size() && inputs[index].defined() && !inputs[index].writable()) {
              throw InvalidArgument(concat(known.name, ": ", known.inputs[index],
                                           " is read-only, but must be writable"));
            }
          }
        }
        if constexpr (requires { known.check_values(inputs); }) known.check_values(inputs);
      },
      op);
}

std::vector<Op> tensor_ops() {
  const auto all = all_ops(std::make_index_sequence<std::variant_size_v<Op>>());
  std::vector<Op> ops(all.begin(), all.end());
  std::erase_if(ops, [](const Op& op) { return std::holds_alternative<NextToken>(op); });
  return ops;
}

Op parse(std::string_view wanted) {
  if (equal_ignoring_case(wanted, "input") || equal_ignoring_case(wanted, "id")) return Identity{};
  static const auto kOps = all_ops(std::make_index_sequence<std::variant_size_v<Op>>());
  for (const Op& op : kOps) {
    if (equal_ignoring_case(wanted, name(op))) return op;
  }
  std::vector<std::string_view> names(kOps.size());
  std::ranges::transform(kOps, names.begin(), name);
  throw InvalidArgument(concat("op is '", wanted, "', but must be one of: ", join(names)));
}

std::vector<std::optional<TensorType>> types_of(std::span<const Tensor> tensors) {
  std::vector<std::optional<TensorType>> types(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) types[i] = tensors[i].type();
  }
  return types;
}

}  // namespace anybit::ops
