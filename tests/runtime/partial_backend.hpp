#pragma once

#include <functional>

#include "testing.hpp"

namespace anybit {

/// A backend that serves one op by way of the reference, and then calls `after`.
class PartialBackend final : public Backend {
 public:
  using After = std::function<void(const KernelArgs&)>;

  explicit PartialBackend(
      std::string op, After after = [](const KernelArgs&) {})
      : op_(std::move(op)), after_(std::move(after)) {}

  std::string name() const override { return "partial"; }
  std::string runtime() const override { return "partial"; }
  BackendCapabilities capabilities() const override { return {.tensor = true}; }
  bool supports(const ir::Node& node, InputTypes inputs) const override {
    return node.name() == op_ && KernelRequest{node, inputs, {}}.type(0).dtype == DType::f32;
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    struct Wrapped final : Kernel {
      std::unique_ptr<Kernel> inner;
      After after;
      void run(const KernelArgs& args) const override {
        inner->run(args);
        after(args);
      }
    };
    ++prepared;
    auto kernel = std::make_unique<Wrapped>();
    kernel->inner = make_reference_backend()->prepare(request);
    kernel->after = after_;
    return kernel;
  }

  mutable int prepared = 0;

 private:
  std::string op_;
  After after_;
};

}  // namespace anybit
