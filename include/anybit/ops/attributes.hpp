// An op's attributes by name, for the edges at which they cross into another language.
#pragma once

#include <string>
#include <tuple>

#pragma GCC visibility push(default)
namespace anybit::ops {

/// Not API. A field that has attributes of its own stands for those, and an array of such fields
/// for those of each, as in `layers.0.bits`.
template <class Field, class Visitor>
void visit_attribute(const std::string& prefix, const char* name, Field& field,
                     const Visitor& visitor) {
  if constexpr (requires { field.attributes(); }) {
    const auto* next = field.attribute_names.data();
    std::apply([&](auto&... inner) { (visit_attribute(prefix, *next++, inner, visitor), ...); },
               field.attributes());
  } else if constexpr (requires { field[0].attributes(); }) {
    for (std::size_t i = 0; i < field.size(); ++i)
      visit_attribute(prefix + name + "." + std::to_string(i) + ".", name, field[i], visitor);
  } else {
    visitor(prefix.empty() ? name : (prefix + name).c_str(), field);
  }
}

/// Calls `visitor(name, field)` for each attribute of one of the structs in `Op`. The names are
/// those of the fields. They live for ever, except that one with a dot lives for the call.
template <class Known, class Visitor>
void for_each_attribute(Known& op, const Visitor& visitor) {
  if constexpr (requires { op.attributes(); }) visit_attribute("", "", op, visitor);
}

}  // namespace anybit::ops
#pragma GCC visibility pop
