#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {
namespace {

class Backend final : public Extension {
 public:
  explicit Backend(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {
    add_float_ops(launchers_);
    add_attention_ops(launchers_);
    add_products(launchers_);
    add_quantized_ops(launchers_);
    add_recurrent_ops(launchers_);
  }

  Device& device() override { return *driver_; }
  const char* revision() const override { return "2"; }

  const char* objection(Node node) const override {
    const auto found = launchers_.find(node.op());
    if (found == launchers_.end()) return "it has no kernel for this op";
    const auto check = found->second.objection;
    return check != nullptr ? check(driver_->features(), node) : nullptr;
  }

  std::size_t scratch_bytes(Node node) const override {
    const auto count = launchers_.at(node.op()).scratch_bytes;
    return count != nullptr ? static_cast<std::size_t>(count(node)) : 0;
  }

  void run(Node node) override { launchers_.at(node.op()).run(*driver_, node); }

  void run_series(const Series& series) override {
    driver_->run_recorded(series.key(), [&] { Extension::run_series(series); });
  }

 private:
  std::unique_ptr<Driver> driver_;
  Launchers launchers_;
};

}  // namespace

std::unique_ptr<Extension> make_extension(std::unique_ptr<Driver> driver) {
  return std::make_unique<Backend>(std::move(driver));
}

}  // namespace anybit::ext::gpu
