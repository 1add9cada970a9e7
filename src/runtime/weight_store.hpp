// The store of what plans make of their constants: packed weights, converted ones, and copies on a
// device. An entry is found by a digest of what it was made from and how, and lives while a plan
// holds it. So a second plan of a model, or the same base under another adapter, adds no copy.
#pragma once

#include <memory>
#include <optional>

#include "anybit/core/digest.hpp"
#include "anybit/core/function_ref.hpp"
#include "anybit/ops/op.hpp"

namespace anybit {

/// The entry of this key. If there is none, `make` gives it.
std::shared_ptr<const Tensor> share_weights(const Digest& key, FunctionRef<Tensor()> make);

/// Of an op's name and attributes.
Digest fingerprint_of(const ops::Op& op);
/// Of a tensor's type and contents. Those are hashed unless they are `known`.
Digest fingerprint_of(const Tensor& tensor, const std::optional<Digest>& known);

}  // namespace anybit
