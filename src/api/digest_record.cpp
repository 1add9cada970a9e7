// What every x86-64 CPU with AVX2 and every 64-bit Arm must compute.
#include <map>

#include "api/digests.hpp"
#include "core/text.hpp"

namespace anybit {
namespace {

/// If a row changes on purpose, so must the keys of what users have cached: raise the number in
/// `CpuBackend::arithmetic` for a kernel, and `kArithmeticRevision` for a graph.
constexpr std::string_view kRecordedArithmetic = "cpu 2";
const std::map<std::string_view, std::string_view> kRecord{
    // exact, fast and fastest
    {"llama", "91281c3c ae2010dd ea637004"},
    {"mistral", "8fd8cc43 5cf798f2 81ba1f79"},
    {"qwen2", "80f58c27 4707743b c61b4bce"},
    {"qwen3", "96781d23 36a0bc92 5ddfb6f2"},
    {"qwen3_moe", "91e75baa 38471fc2 ad697026"},
    {"qwen3_5_text", "063d6adb 1b4fb7f0 4c1fb664"},
    {"qwen3_5_moe_text", "42864025 4e7a3ef1 837cbdad"},
    {"gemma3_text", "09d32f57 4f1b6a24 92d8e7a4"},
    {"gemma4_text", "afc92c2f 3b0a9362 1f19b365"},
    {"gpt_oss", "294cc3c3 eee60ee6 ccbca854"},
    {"phi3", "9a046541 37419c2c 50b288a3"},
    {"smollm3", "ddbffeab a2fab787 78a21091"},
    {"gpt2", "769ec50b 7164916a 845f4f19"},
    {"bert", "3e8f84ad 0c8e4048 6e7a95cf"},
    {"xlm-roberta", "d12381ab 3e2b0288 b0878976"},
    {"gemma2", "ea321628 ee8b391d c25cb413"},
    {"ministral3", "a1d2eb22 9b2539a8 0f7dfbeb"},
    {"lfm2_moe", "3f6d8d21 9f6cebf8 fbc3c0a0"},
    {"nemotron_h", "8c8f80b3 8dfa5f7b 3e416a96"},
    {"deepseek_v3", "08b5fe32 f453353a 090074c5"},
    {"modernbert", "2650ebbf 4019a8fb 2aedb8da"},
    {"mpnet", "3d5c6442 606c8801 9ed11ac6"},
    {"nomic_bert", "5ea37f8e 150611a2 f5e6502a"},
    {"mixtral", "7cc48dee c6cd65d4 2e162f24"},
    {"qwen3_next", "770d0154 71b8beca 29fe96b0"},
    {"gemma4_unified_text", "91791bc5 31f2a5bd d86ebe7c"},
    {"muse_glimmer_text", "919f4367 55439afc 4cb8f11a"},
    {"lfm2", "2553792d b508a838 53047f40"},
    {"lfm3", "c97c6913 65c675bd cc556722"},
    {"granitemoehybrid", "affabef2 90fde4e3 6c058dd1"},
    {"glm4_moe", "31deb8d4 435d2307 4c63a8c4"},
    {"glm4_moe_lite", "42dae298 fea5ab5f e1f19e18"},
    {"qwen4_text", "5368c322 79521f8e 3e8820bf"},
    {"qwen4_moe_text", "dddb1bc7 ca582fe8 fb27a978"},
    {"qwen4_exp_text", "8f31b85c 2c87c4a8 61f2064e"},
    {"affine", "e329d798 96d27d39 d18ca101"},
    {"bytes", "98e434df 14bda5ca f245e723"},
    {"floats", "2de0883c 2de0883c 2de0883c"},
    {"fp8", "3e156b04 3e156b04 3e156b04"},
    {"lookup", "967cab74 853f80c0 2e5e90fe"},
    {"ternary", "ad2b4c82 4c5bd106 1252eea8"},
    {"vectors", "5f7ffa10 a0c0d225 58b8ab50"},
    // NF4 and GGUF
    {"quantized files", "f2744ed4 6d1feeea"},
};

}  // namespace

bool has_recorded_digests(const Backend& backend) {
  return backend.arithmetic() == kRecordedArithmetic;
}

OpConformance compare_with_record(const std::vector<DigestRow>& rows) {
  OpConformance report{"digests"};
  for (const auto& [name, digests] : rows) {
    const auto found = kRecord.find(name);
    const std::string_view recorded = found != kRecord.end() ? found->second : "none";
    if (digests == recorded) {
      ++report.passed;
    } else {
      report.failures.push_back(
          concat(name, ": the digests are ", digests, ", but must be ", recorded));
    }
  }
  return report;
}

}  // namespace anybit
