// Cached keys and values are found by a model's cache key. So while the key stays the same, from
// release to release, the bits must too.
#include "core/text.hpp"
#include "llm/tiny_model.hpp"

namespace anybit::llm {
namespace {

struct Recorded {
  std::string_view target;
  std::string_view keys;
  std::string_view bits;
};

/// Digests of the models below. Never change a row's bits and keep its keys: raise
/// kArithmeticRevision, which changes them, and replace the rows with those that the test prints.
/// With and without the dot product extension, NEON has two rows at `fastest`.
const std::vector<Recorded> kRecorded{
    {"AVX3_DL", "6ff75a8ce1e66de4", "7e79c92cc42affd8"},
    {"AVX3", "67db70cd69536327", "7e79c92cc42affd8"},
    {"AVX2", "d5be588a5e65afa7", "0d4d5213892252e3"},
    {"SSE4", "7176f28b46d0a519", "9f5494968c148fd9"},
    {"SSSE3", "b2f75d463b03b71f", "9f5494968c148fd9"},
    {"EMU128", "50dca1cf8a698c5c", "2ba31724260a8a34"},
    {"NEON", "87cac44a6075483a", "5fcead1ac24cae10"},
    {"none", "cea58e2a388e1a90", "2183b0790ed28964"},
    {"AVX3_DL fastest", "39a356b565eb26b6", "fdbace2f079218e4"},
    {"AVX3_VNNI fastest", "259a76d9540111ee", "fdbace2f079218e4"},
    {"AVX3 fastest", "8829e76f8a5386d1", "6241f6344e997386"},
    {"AVX2_VNNI fastest", "fbefd4bb130036e6", "0a0396b480b1b597"},
    {"AVX2 fastest", "0ccbf44535dfdd5a", "a70cb05e5e5b52c7"},
    {"SSE4 fastest", "f14e427e814df0ed", "f46bf7d280d6620c"},
    {"SSSE3 fastest", "702d8bda863270b2", "f46bf7d280d6620c"},
    {"EMU128 fastest", "2c463bc0541bc729", "653c41401b958684"},
    {"none fastest", "1725fd7a46052841", "8ffa37c5be9db18b"},
    {"NEON fastest", "cef7e1b8575314b9", "a3b92f089621428d"},
    {"NEON fastest", "2025f83a580375ee", "6f3c31ac9feda19a"},
};

/// Weights that do not depend on the standard library's distributions.
void replace_weights(NamedTensors& weights) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [name, tensor] : weights) {
    const float unit = tensor.shape().rank() == 1 ? 0x1p-15F : 0x1p-17F;
    for (float& value : tensor.span<float>())
      value = (static_cast<float>(random() >> 16) - 0x1p15F) * unit;
  }
}

/// The digests of the keys and of the logits, in every quantization with each of these options.
std::pair<std::string, std::string> measure(const std::string& target,
                                            std::vector<ModelOptions> options) {
  const TinyModel llama([](nlohmann::json&, NamedTensors& weights) { replace_weights(weights); });
  const TinyModel gpt2([](nlohmann::json& config, NamedTensors& weights) {
    as_gpt2(config, weights);
    replace_weights(weights);
  });
  const Registry registry = only_cpu(target);
  Digest keys;
  Digest bits;
  for (const TinyModel* tiny : {&llama, &gpt2}) {
    for (const char* quantization : {"none", "nf4", "fp4", "int8"}) {
      for (ModelOptions& each : options) {
        each.quantization = parse_quantization(quantization);
        each.registry = &registry;
        const auto model = tiny->load(each);
        const Tensor logits = Session(model).feed_all(TinyModel::prompt(530));
        keys = keys.then(model->info().cache_key.digest);
        bits = bits.then(Digest::of(std::as_bytes(logits.span<float>())));
      }
    }
  }
  return {keys.hex().substr(0, 16), bits.hex().substr(0, 16)};
}

/// False if there is no row of that name.
bool compare(const std::string& name, const std::pair<std::string, std::string>& measured) {
  const auto& [keys, bits] = measured;
  const std::string row = concat("{\"", name, "\", \"", keys, "\", \"", bits, "\"},");
  if (std::ranges::count(kRecorded, name, &Recorded::target) == 0) {
    std::cout << "This instruction set has no row yet: " << row << "\n";
    return false;
  }
  const auto recorded = std::ranges::find(kRecorded, keys, &Recorded::keys);
  if (recorded != kRecorded.end()) {
    EXPECT_EQ(bits, recorded->bits) << name << ": the bits changed; raise kArithmeticRevision";
  } else {
    ADD_FAILURE() << "The keys changed, so users' caches go cold. If that is meant: " << row;
  }
  return true;
}

TEST(ArithmeticRevision, TheSameKeyMeansTheSameBits) {
  int compared = 0;
  for (const std::string& target : cpu_targets()) {
    // VNNI changes neither the keys nor the bits of these.
    compared +=
        compare(target.substr(0, target.find("_VNNI")),
                measure(target, {{.precision = Precision::exact}, {.precision = Precision::fast}}));
    compared += compare(target + " fastest",
                        measure(target, {{.precision = Precision::fastest, .kv_bits = 8}}));
  }
  EXPECT_GT(compared, 0);
}

}  // namespace
}  // namespace anybit::llm
