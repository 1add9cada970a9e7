#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {
namespace {

class StatelessKernel final : public Kernel {
 public:
  StatelessKernel(Driver& gpu, const Launcher& launcher) : gpu_(gpu), run_(launcher.run) {}
  void run(Node node) override { run_(gpu_, node); }

 private:
  Driver& gpu_;
  decltype(Launcher::run) run_;
};

class Backend final : public Extension {
 public:
  explicit Backend(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {
    add_float_ops(launchers_);
    add_attention_ops(launchers_);
    add_products(launchers_);
    add_quantized_ops(launchers_);
    add_recurrent_ops(launchers_);
    driver_->replace_kernels(launchers_);
  }

  Device& device() override { return *driver_; }
  const char* revision() const override { return revision_.c_str(); }
  const char* const* additions() const override {
    static constexpr auto kKnown = std::to_array<const char*>(
        {"choose_experts.groups", "choose_experts.shares", "paged_attention.cap",
         "paged_attention.chosen", "paged_attention.last_seen", "paged_attention.rotation",
         "self_attention.by_distance", "self_attention.window", nullptr});
    return kKnown.data();
  }

  const char* objection(Node node) const override {
    const auto found = launchers_.find(node.op());
    if (found == launchers_.end()) return "it has no kernel for this op";
    const auto check = found->second.objection;
    return check != nullptr ? check(driver_->features(), node) : nullptr;
  }

  std::size_t packed_bytes(Node node) override {
    const auto ask = launchers_.at(node.op()).packed_bytes;
    return ask != nullptr ? ask(*driver_, node) : 0;
  }
  void pack(Node node) override { launchers_.at(node.op()).pack(*driver_, node); }

  std::unique_ptr<Kernel> prepare(Node node) override {
    const Launcher& launcher = launchers_.at(node.op());
    std::unique_ptr<Kernel> kernel = launcher.prepare != nullptr
                                         ? launcher.prepare(*driver_, node)
                                         : std::make_unique<StatelessKernel>(*driver_, launcher);
    if (launcher.scratch_bytes != nullptr)
      kernel->scratch_bytes = static_cast<std::size_t>(launcher.scratch_bytes(node));
    return kernel;
  }

  void run_series(const Series& series) override {
    driver_->run_recorded(series.key(), [&] { Extension::run_series(series); });
  }

 private:
  std::unique_ptr<Driver> driver_;
  std::string revision_ = std::string("2").append(driver_->revision());
  Launchers launchers_;
};

}  // namespace

std::unique_ptr<Extension> make_extension(std::unique_ptr<Driver> driver) {
  return std::make_unique<Backend>(std::move(driver));
}

}  // namespace anybit::ext::gpu
