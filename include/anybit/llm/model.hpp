#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "anybit/runtime/executor.hpp"
#include "anybit/runtime/prefix_cache.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// The format that a checkpoint's linear layers are quantized to while it loads. Those from `gguf`
/// to `mxfp4` cannot be asked for: they only say how a checkpoint is stored.
enum class Quantization : std::uint8_t {
  none,
  nf4,
  fp4,
  int8,
  gguf,
  gptq,
  awq,
  compressed_tensors,
  fp8,
  mlx,
  mxfp4,
  int5,
  /// "auto": `int8` for a model of under 3 billion weights, and else `int5`. But it is `nf4` with
  /// an adapter or double quantization, and `none` for embedders and classifiers.
  automatic
};

std::string_view to_string(Quantization quantization);
Quantization parse_quantization(std::string_view name);

/// The values of `model_type` that load.
std::vector<std::string> supported_architectures();

/// Told of what is odd in a checkpoint but does not stop it from loading, a line at a time.
using Note = std::function<void(const std::string&)>;

/// A setting that knows whether it was chosen. One that was not reads as `kUsual`, but some models
/// then take another.
template <class T, T kUsual>
class Choice {
 public:
  Choice() = default;
  Choice(T chosen) : chosen_(chosen) {}
  operator T() const { return value_or(kUsual); }
  T value_or(T usual) const { return chosen_.value_or(usual); }

 private:
  std::optional<T> chosen_;
};

/// GGUF files run at `fastest`.
using ModelPrecision = Choice<Precision, Precision::fast>;

/// What a model gives for a text.
enum class Task : std::uint8_t { generation, embedding, classification };
std::string_view to_string(Task task);

struct ModelOptions {
  /// A checkpoint that is already quantized runs as it is stored, whatever this is.
  Quantization quantization = Quantization::automatic;
  /// All but `exact` also keep the KV cache in f16 and, with nf4, fp4, int5 or int8, narrow the
  /// head.
  ModelPrecision precision;
  /// The backends to run on; `default_registry()` if null.
  const Registry* registry = nullptr;
  /// Told how many bytes of the checkpoint have been read.
  Progress progress;
  /// The folder of a PEFT LoRA adapter, which runs unmerged beside the weights; none if empty.
  std::filesystem::path adapter;
  /// For 4 bits: rounds the scales to 8 bits too, as bitsandbytes' double quantization does.
  bool double_quant = false;
  Note note;
  /// 8 keeps the KV cache in bytes. With 0, the precision decides.
  int kv_bits = 0;
  /// The folders of LoRA adapters that an `Engine`'s requests can ask for, by their names. They may
  /// change linear layers only, and cannot be combined with `adapter`.
  std::map<std::string, std::filesystem::path> adapters;
  /// A model with `longrope` has one set of rotations for short texts and one for long ones, and a
  /// token's logits must not depend on how long its text will get. This picks the second, with the
  /// model's whole context. Other models ignore it.
  bool long_context = false;
};

/// What one layer keeps of a sequence: all its keys and values. Not API.
struct LayerState {
  DType dtype;
  ops::KvLayout layout;
  /// The graph's input for the keys. That for the values follows.
  std::size_t input = 0;

  /// Of the keys, and as many of the values.
  std::size_t bytes_per_token() const {
    return static_cast<std::size_t>(layout.width() * size_of(dtype));
  }
};

/// A tensor of a recurrent layer's state, or a window's keys or values. Not API.
struct CellTensor {
  /// With one cell.
  TensorType type;
  /// Of the graph.
  std::size_t input;
};

struct ModelInfo {
  std::string architecture;
  Quantization quantization = Quantization::none;
  Precision precision = Precision::exact;
  std::int64_t vocab_size = 0;
  std::int64_t context_length = 0;
  std::int64_t layers = 0;
  /// By layer, but for those that read another's or have `cells`. Not API.
  std::vector<LayerState> state;
  /// From config.json and generation_config.json.
  Tokens end_tokens;
  /// The weights of the linear layers that every token of a prompt goes through.
  std::int64_t weights_per_token = 0;
  /// `quantization` is the checkpoint's own.
  bool already_quantized = false;
  /// Of the checkpoint's and the adapter's tensors.
  Digest weights;
  /// Covers those, the config, and how they are computed with.
  CacheKey cache_key;
  /// Throws FileError if a mapped file that the plan still reads has other contents now. Not API.
  std::function<void()> check_files;
  /// The positions that the plan has room for. Not API.
  std::int64_t planned_positions = 0;
  /// Some weights have blocks of 32, whose arithmetic has a revision of its own. Not API.
  bool has_short_groups = false;
  /// The bytes of the checkpoint's matrices in each of its formats, such as "Q4_K" or "bf16".
  std::map<std::string, std::size_t> formats;
  /// What the matrices take in memory once they are loaded.
  std::size_t weight_bytes = 0;
  /// The names of `ModelOptions::adapters`, with the key of each one's state.
  std::map<std::string, CacheKey> adapters;

  /// What `ModelOptions::long_context` gives, whether or not it is set; 0 if it changes nothing.
  std::int64_t long_context_length = 0;
  bool has_experts = false;
  Task task = Task::generation;
  /// The length of an embedding, or the number of a classifier's labels.
  std::int64_t output_size = 0;
  /// Every token sees the whole text, as in BERT. A batch then holds whole texts.
  bool is_encoder = false;
  /// The most rows of a batch, and the position of a text's first token. Not API.
  std::int64_t batch_tokens = 0, first_position = 0;
  /// How many segments a text can have. Not API.
  std::int64_t segments = 1;
  /// The state that does not grow with the text. Not API.
  std::vector<CellTensor> cells;
  /// If `cells` are pages of keys and values: how many positions their layers see. Not API.
  std::int64_t window = 0;
  /// The tokens that are never generated. From generation_config.json, or from a GGUF file.
  Tokens suppressed_tokens;
  /// Covers all that `cache_key` and `adapters` do, but for the backends and their last bits.
  Digest identity;

  /// What each token of a sequence takes in the KV cache.
  std::size_t state_bytes_per_token() const {
    std::size_t bytes = 0;
    for (const LayerState& layer : state) bytes += 2 * layer.bytes_per_token();
    return bytes;
  }
  /// Not API.
  std::size_t cell_bytes() const {
    std::size_t bytes = 0;
    for (const CellTensor& tensor : cells) bytes += tensor.type.bytes();
    return bytes;
  }
  /// What a sequence takes besides, however long it is: its recurrent state, or its full windows.
  /// Each of its checkpoints takes up to as much again.
  std::size_t fixed_state_bytes() const {
    return cell_bytes() * static_cast<std::size_t>(1 + ops::KvLayout::pages_for(window));
  }
};

/// What `Model::load` would give, but for `weights` and `cache_key`, without reading the weights.
ModelInfo describe_model(const std::filesystem::path& path, const ModelOptions& options = {});
/// The metadata of a GGUF file, as a JSON object. Long lists, such as the vocabulary, are null
/// unless they are asked for.
std::string gguf_metadata(const std::filesystem::path& file, bool long_lists = true);
/// Throws Unsupported unless GGUF models of this `general.architecture` load. Not API.
void check_gguf_architecture(const std::string& architecture, const std::string& source);

/// Each throws what `Model::load` would throw for the folder's config.json or adapter_config.json.
/// They need no other file, so a model can be refused before its weights are downloaded.
void check_config(const std::filesystem::path& folder);
void check_adapter_config(const std::filesystem::path& folder);

/// The weights and the planned graph of a language model. Immutable: any number of sessions, on
/// any threads, can share one.
class Model {
 public:
  /// The most tokens that go through the graph at once. Longer inputs are fed in batches.
  static constexpr std::int64_t kBatchTokens = 256;
  /// The most sequences that they belong to.
  static constexpr std::int64_t kBatchSequences = 64;

  /// Loads a Hugging Face folder, or a GGUF file. Throws FileError, FormatError, Unsupported or
  /// OutOfMemory.
  static std::shared_ptr<const Model> load(const std::filesystem::path& folder,
                                           const ModelOptions& options = {});

  /// Not API.
  Model(ModelInfo info, std::shared_ptr<const Plan> plan)
      : info_(std::move(info)), plan_(std::move(plan)) {}

  const ModelInfo& info() const { return info_; }
  const std::shared_ptr<const Plan>& plan() const { return plan_; }

 private:
  ModelInfo info_;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
