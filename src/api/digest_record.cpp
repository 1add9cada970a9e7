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
    {"llama", "ebcc8c3c 6558c385 be86e841"},
    {"mistral", "6d7c00a3 71a8ac26 5cbd90d8"},
    {"qwen2", "c9fa8f2f c93a8e82 38ca3f36"},
    {"qwen3", "3a79828d 7e545d47 53e19fb0"},
    {"qwen3_moe", "9b9fb6a9 3e8f4262 607662d7"},
    {"qwen3_5_text", "c1b6cf83 fd510e48 ee7b7910"},
    {"qwen3_5_moe_text", "aa4f8d32 b1506d2e dc4c7a8b"},
    {"gemma3_text", "313e9e0d 867b29de 3232dd69"},
    {"gemma4_text", "1840dc8e 5e354e95 8bb59bf1"},
    {"gpt_oss", "51521e01 57f166b4 43533be2"},
    {"phi3", "859aeed1 69dfb4aa e4343ed2"},
    {"smollm3", "32ac4834 91eac215 ba7da072"},
    {"gpt2", "4238b0a9 ef6e6375 708ff830"},
    {"bert", "3e8f84ad 0c8e4048 6e7a95cf"},
    {"xlm-roberta", "d12381ab 3e2b0288 b0878976"},
    {"gemma2", "46d1d57f 2e16e728 2c376b24"},
    {"ministral3", "68c55e2c 5d18e75c bc91b13e"},
    {"lfm2_moe", "74a60fff 9b807b4d d7886373"},
    {"nemotron_h", "1564520e c2b8d331 8cffb1ea"},
    {"deepseek_v3", "3a9aa948 2ac57e50 f83f4911"},
    {"modernbert", "2650ebbf 4019a8fb 2aedb8da"},
    {"mpnet", "3d5c6442 606c8801 9ed11ac6"},
    {"nomic_bert", "5ea37f8e 150611a2 f5e6502a"},
    {"mixtral", "9f69b48a 9c7c32f9 241055e9"},
    {"qwen3_next", "2632378c a4572fed ac930d9e"},
    {"gemma4_unified_text", "cc300120 21c0c91d 5a8a445c"},
    {"muse_glimmer_text", "18787759 6234eb24 e4533bac"},
    {"lfm2", "74ea0960 bcfa09a3 2340dcdf"},
    {"lfm3", "dd504e48 48d2fb11 15acaea9"},
    {"granitemoehybrid", "0f48c348 c1e06e93 5c8e44c8"},
    {"glm4_moe", "18d378f7 162b9554 b5b3dc69"},
    {"glm4_moe_lite", "00626df4 baef9f3e c4b69684"},
    {"qwen4_text", "97d90e66 b12e9ab0 be497976"},
    {"qwen4_moe_text", "ed1a022b f7f149a8 5b5a63d2"},
    {"qwen4_exp_text", "71cdf9a4 fa933f5e 69919f50"},
    {"affine", "e329d798 96d27d39 d18ca101"},
    {"bytes", "98e434df 14bda5ca f245e723"},
    {"floats", "2de0883c 2de0883c 2de0883c"},
    {"fp8", "3e156b04 3e156b04 3e156b04"},
    {"lookup", "967cab74 853f80c0 2e5e90fe"},
    {"ternary", "ad2b4c82 4c5bd106 1252eea8"},
    {"vectors", "5f7ffa10 a0c0d225 58b8ab50"},
    {"training qwen3_5_moe_text", "0dad2adf a6590f14 a6590f14"},
    {"training gpt_oss", "13ae29cd 08f9a198 08f9a198"},
    {"training nemotron_h", "0bc8f6c6 6ecc176f 6ecc176f"},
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
