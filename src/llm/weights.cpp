#include "llm/weights.hpp"

namespace anybit::llm {

void Weights::allow_missing_prefix(const std::string& prefix, const std::string& probe) {
  if (checkpoint_.has(probe)) missing_prefix_ = prefix;
}

std::string Weights::stored_name(const std::string& name) const {
  return name.starts_with(missing_prefix_) ? name.substr(missing_prefix_.size()) : name;
}

std::optional<Tensor> Weights::replacement(const std::string& name, const Shape& shape,
                                           io::Adapter::Saved where) const {
  return adapter_ != nullptr ? adapter_->replacement(name, shape, where) : std::nullopt;
}

}  // namespace anybit::llm
