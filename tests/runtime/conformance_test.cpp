#include <cmath>

#include "runtime/partial_backend.hpp"

#include "testing.hpp"

namespace anybit {
namespace {

OpConformance check(const std::string& op, const PartialBackend::After& fault) {
  return check_conformance(PartialBackend(op, fault), *make_reference_backend(), {.ops = {op}})[0];
}

std::span<float> result(const KernelArgs& args) { return args.outputs[0].span<float>(); }

TEST(Conformance, PassesARightBackendAndCountsWhatItDeclines) {
  const OpConformance report = check("softmax", [](const KernelArgs&) {});
  EXPECT_THAT(report.failures, IsEmpty());
  EXPECT_GT(report.passed, 0);
  EXPECT_EQ(report.unsupported, 2 * report.passed);
}

TEST(Conformance, CatchesAnErrorOfOnePartInTenThousand) {
  for (const char* op :
       {"softmax", "quantized_matmul", "paged_attention", "rms_norm", "gelu", "rope"}) {
    const OpConformance report = check(op, [](const KernelArgs& args) {
      for (float& value : result(args)) value *= 1.0001F;
    });
    EXPECT_THAT(report.failures, testing::Contains(HasSubstr("but must have"))) << op;
  }
}

TEST(Conformance, CatchesFaultsAtTheEdges) {
  const std::vector<std::pair<const char*, PartialBackend::After>> faults{
      {"but must have",
       [](const KernelArgs& args) {
         if (result(args).size() % 8 == 7) result(args).back() = 0;
       }},
      {"must have nan",
       [](const KernelArgs& args) {
         for (float& value : result(args)) value = std::isnan(value) ? 0 : value;
       }},
      {"outside a buffer",
       [](const KernelArgs& args) { args.outputs[0].data<float>()[args.outputs[0].size()] = 0; }},
      {"outside a buffer", [](const KernelArgs& args) { *args.scratch = std::byte{0}; }},
      {"changed its input b",
       [](const KernelArgs& args) {
         for (float& value : args.inputs[1].span<float>()) value = 0;
       }},
      {"threw: empty", [](const KernelArgs& args) {
         if (result(args).empty()) throw std::runtime_error("empty");
       }}};
  for (const auto& [symptom, fault] : faults) {
    EXPECT_THAT(check("add", fault).failures, testing::Contains(HasSubstr(symptom)));
  }
}

TEST(Conformance, CatchesARowThatDependsOnTheOthers) {
  // One unit in the last place, which is within every tolerance.
  const OpConformance report = check("matmul", [](const KernelArgs& args) {
    for (float& value : result(args)) {
      if (args.outputs[0].shape().rows() == 1) value = std::nextafter(value, 0.0F);
    }
  });
  EXPECT_THAT(report.failures, Not(IsEmpty()));
  EXPECT_THAT(report.failures, Each(HasSubstr("with only 1 of its rows")));
}

TEST(Conformance, CatchesAKernelThatWritesAllThePlannedRows) {
  std::int64_t planned = 0;
  const OpConformance report = check("relu", [&](const KernelArgs& args) {
    const Tensor& out = args.outputs[0];
    if (out.size() > 0 && out.size() == planned / 2 + 1) out.data<float>()[out.size()] = 0;
    if (out.size() > 0) planned = out.size();
  });
  EXPECT_THAT(report.failures, testing::Contains(HasSubstr("of its rows")));
}

}  // namespace
}  // namespace anybit
