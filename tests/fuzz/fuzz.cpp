// libFuzzer on each kind of file that anybit parses. Any input may give an anybit::Error, and
// nothing else. Usage: anybit_fuzz --target=NAME CORPUS_FOLDER [libFuzzer's options]
#include <map>

#include "core/file.hpp"
#include "io/quantized_files.hpp"
#include "io/safetensors.hpp"

namespace anybit::llm {
namespace {

namespace fs = std::filesystem;

struct Target {
  std::vector<std::string> seeds;
  std::function<void(std::string)> run;
};

std::string read(const fs::path& file) {
  std::ifstream in(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

void write(const fs::path& file, const std::string& bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
}

void put(std::string& bytes, std::size_t offset, const Digest& digest) {
  std::memcpy(bytes.data() + offset, &digest, sizeof(digest));
}

void load_and_run(const fs::path& folder) { Session(Model::load(folder)).feed(Tokens{1, 0}); }

Target safetensors(const fs::path& folder) {
  const std::string header = R"({"__metadata__": {"format": "pt"},
      "a": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]},
      "b": {"dtype": "I64", "shape": [], "data_offsets": [12, 20]},
      "c": {"dtype": "F8_E4M3", "shape": [0], "data_offsets": [20, 20]}})";
  const auto run = [path = folder / "fuzzed.safetensors"](const std::string& input) {
    // Plain JSON gets the right length before it, which mutations would rarely keep.
    write(path, input.starts_with('{') ? safetensors_bytes(input, std::string(20, 'x')) : input);
    const io::SafetensorsFile file(path);
    for (const auto& entry : file.entries()) file.tensor(entry.first).clone();
  };
  return {{header, safetensors_bytes(header, std::string(20, 'x'))}, run};
}

Target config(const fs::path& folder) {
  Target target;
  for (const char* change : {
           R"({"architectures": ["LlamaForCausalLM"], "head_dim": 16, "hidden_act": "gelu"})",
           R"({"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8,
               "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}})",
           R"({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 1e4}})",
           R"({"model_type": "mistral", "sliding_window": 1, "rms_norm_eps": 1e-5,
               "layer_types": ["full_attention", "sliding_attention"]})",
           R"({"model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1})",
           R"({"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 1, "n_positions": 9})",
           R"({"quantization_config": {"quant_method": "bitsandbytes"}, "eos_token_id": [1, 2]})",
       }) {
    nlohmann::json seed = nlohmann::json::parse(read(folder / "config.json"));
    seed.update(nlohmann::json::parse(change));
    target.seeds.push_back(seed.dump());
  }
  target.run = [folder](const std::string& input) {
    write(folder / "config.json", input);
    load_and_run(folder);
  };
  return target;
}

/// The JSON that bitsandbytes keeps in a tensor. We write it padded to a fixed size.
Target quant_state(const fs::path& folder) {
  constexpr std::size_t kSize = 256;
  const fs::path out = folder / "quantized";
  quantize_checkpoint(folder, out, {.double_quant = true});
  const std::string whole = read(out / "model.safetensors");
  const std::size_t first = whole.rfind('{', whole.find("\"quant_type\""));
  const auto run = [=](std::string input) {
    input.resize(kSize, ' ');
    write(out / "model.safetensors", std::string(whole).replace(first, kSize, input));
    load_and_run(out);
  };
  return {{whole.substr(first, kSize)}, run};
}

/// The input is a header. The data that follows is enough for the seeds.
Target gguf(const fs::path& folder) {
  Target target;
  for (const io::GgufType& type : io::gguf_types()) {
    if (type.read != nullptr) target.seeds.push_back(tiny_gguf(type).header);
  }
  target.run = [path = folder / "fuzzed.gguf",
                data = harmless_bytes(450'000)](const std::string& input) {
    write(path, input + data);
    gguf_metadata(path);
    load_and_run(path);
  };
  return target;
}

Target quantized_layers(const fs::path& /*folder*/) {
  const auto run = [](const std::string& input) {
    const TemporaryFolder folder;
    // The library copies and prints with recursion.
    if (std::ranges::count(input, '[') + std::ranges::count(input, '{') > 100) return;
    try {
      write_quantized_layer(folder, nlohmann::json::parse(input));
    } catch (const nlohmann::json::exception&) {
      return;
    }
    load_and_run(folder.path());
  };
  return {kQuantizedLayers, run};
}

/// The input is the header of an adapter in GGUF.
Target gguf_adapter(const fs::path& folder) {
  Target target;
  for (const std::uint32_t type : {1U, 8U}) target.seeds.push_back(tiny_gguf_adapter(type));
  target.run = [folder, data = harmless_bytes(20'000)](const std::string& input) {
    write(folder / "adapter.gguf", input + data);
    Session(Model::load(folder, {.adapter = folder / "adapter.gguf"})).feed(Tokens{1, 0});
  };
  return target;
}

Target adapter(const fs::path& folder) {
  const fs::path lora = folder / "lora";
  fs::create_directory(lora);
  const std::string header = R"({
      "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight":
          {"dtype": "F16", "shape": [2, 64], "data_offsets": [0, 256]},
      "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight":
          {"dtype": "F16", "shape": [64, 2], "data_offsets": [256, 512]}})";
  write(lora / "adapter_model.safetensors", safetensors_bytes(header, std::string(512, '1')));
  const auto run = [=](const std::string& input) {
    write(lora / "adapter_config.json", input);
    Session(Model::load(folder, {.adapter = lora})).feed(Tokens{1, 0});
  };
  return {{R"({"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": true})",
           R"({"peft_type": "LORA", "task_type": "CAUSAL_LM", "init_lora_weights": "gaussian",
               "rank_pattern": {"q_proj": 2, "layers.[0-9].*": 4}, "alpha_pattern": {"^m.+": 1}})"},
          run};
}

/// An input of odd length has its checksum mended, so that the checks behind it are reached.
Target prefix_cache(const fs::path& folder) {
  const auto model = Model::load(folder);
  const PrefixCacheOptions options{.memory_bytes = 0, .folder = folder / "cache"};
  Session first(model);
  first.feed(Tokens{1, 2});
  PrefixCache filled(options);
  first.store(filled);
  fs::path file;
  for (const auto& entry : fs::recursive_directory_iterator(options.folder)) {
    if (entry.is_regular_file() && entry.file_size() > 256) file = entry.path();
  }
  const auto run = [=](std::string input) {
    if (input.size() % 2 == 1 && input.size() > 256) {
      input.pop_back();
      const std::size_t tokens = static_cast<unsigned char>(input[12]);
      put(input, 240,
          Digest::of(input.substr(0, 240)).then(Digest::of(input.substr(256, 4 * tokens))));
    }
    write(file, input);
    PrefixCache cache(options);
    cache.list();
    Session session(model);
    const Tokens prompt{1, 2, 3};
    session.restore(cache, prompt);
    session.prefill(prompt);
  };
  return {{read(file), read(file) + "x"}, run};
}

Target saved_session(const fs::path& folder) {
  const auto model = Model::load(folder);
  const fs::path file = folder / "session";
  Session first(model);
  first.feed(Tokens{1, 2});
  first.save(file);
  const auto run = [=](std::string input) {
    if (input.size() >= sizeof(Digest)) {
      const std::size_t body = input.size() - sizeof(Digest);
      put(input, body, Digest::of(input.substr(0, body)));
    }
    write(file, input);
    Session::resume(model, file).feed(Tokens{3});
  };
  return {{read(file)}, run};
}

Target chosen;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::map<std::string, Target (*)(const fs::path&)> targets{
      {"--target=safetensors", safetensors},
      {"--target=config", config},
      {"--target=quant_state", quant_state},
      {"--target=adapter", adapter},
      {"--target=gguf", gguf},
      {"--target=gguf_adapter", gguf_adapter},
      {"--target=quantized_layers", quantized_layers},
      {"--target=prefix_cache", prefix_cache},
      {"--target=saved_session", saved_session}};
  if (*count < 3 || !targets.contains((*arguments)[1])) {
    for (const auto& target : targets)
      std::fprintf(stderr, "usage: anybit_fuzz %s CORPUS_FOLDER\n", target.first.c_str());
    std::exit(2);
  }
  set_num_threads(1);
  set_memory_limit(std::size_t{64} << 20);
  static const TinyModel tiny;
  chosen = targets.at((*arguments)[1])(tiny.path());
  const fs::path corpus = (*arguments)[2];
  for (std::size_t i = 0; i < chosen.seeds.size() && !fs::is_regular_file(corpus); ++i) {
    fs::create_directories(corpus);
    write(corpus / ("seed-" + std::to_string(i)), chosen.seeds[i]);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    chosen.run({data, size});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace anybit::llm
