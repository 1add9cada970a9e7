#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "anybit/llm/media.hpp"
#include "anybit/runtime/executor.hpp"
#include "anybit/runtime/prefix_cache.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// What a checkpoint's linear layers are quantized to while it loads.
enum class Quantization : std::uint8_t {
  none,
  nf4,
  fp4,
  int8,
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

/// What a model gives for a text.
enum class Task : std::uint8_t { generation, embedding, classification };
std::string_view to_string(Task task);

struct ModelOptions {
  /// A checkpoint that is already quantized runs as it is stored, whatever this is.
  Quantization quantization = Quantization::automatic;
  /// All but `exact` also keep the KV cache in f16 and, with nf4, fp4, int5 or int8, narrow the
  /// head. If it is not set, it is `fast`, or `fastest` for a GGUF file.
  std::optional<Precision> precision;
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
  /// The folders of LoRA adapters that a request or a session can ask for, by their names. They
  /// may change linear layers only, and cannot be combined with `adapter`.
  std::map<std::string, std::filesystem::path> adapters;
  /// A model with `longrope` has one set of rotations for short texts and one for long ones, and a
  /// token's logits must not depend on how long its text will get. This picks the second, with the
  /// model's whole context. Other models ignore it.
  bool long_context = false;
  /// The most tokens that go through the graph at once, from 128 to 16,384. More take more working
  /// memory, and suit a GPU. It changes no result. With 0 it is `Model::kBatchTokens`, and on a GPU
  /// with 4 GB free `Model::kGpuBatchTokens`.
  std::int64_t batch_tokens = 0;
  /// A *drafting head* guesses the next tokens from the model's hidden states; see
  /// `SpeculationOptions`. This is the folder or GGUF file of one that was made for this model: its
  /// multi-token prediction (MTP) layer, a Gemma 4 assistant, or an EAGLE-3 head.
  std::filesystem::path draft_head = {};
  /// Without that, the checkpoint's own MTP layer is loaded, if it has one.
  bool own_draft_head = true;
  /// Or this file, which lies beside the model's. If it cannot be loaded, a note says why. Not API.
  std::filesystem::path head_beside = {};
  /// For a GGUF file: its `mmproj` file, which has the tower for pictures. If that does not suit
  /// the model, `TowerInfo::fault` says why.
  std::filesystem::path mmproj = {};
};

/// What a layer keeps of a sequence. Not API.
enum class StateKind : std::uint8_t {
  /// Something of each token, such as its keys and values, in pages.
  pages,
  /// The same, but only of the tokens that a window still sees.
  window,
  /// One state of a fixed size.
  recurrent
};

/// A tensor that the graph changes in place, with a *slot* for each page or state. Not API.
struct StateTensor {
  StateKind kind;
  /// The tensor with just one.
  TensorType slot;
  /// Among the graph's inputs.
  std::size_t input;
  /// A page is [any, kPageTokens, run].
  std::int64_t run = 1;
};

struct ModelInfo {
  std::string architecture;
  /// The name of a `Quantization`, or how the checkpoint is stored, such as "gguf" or "gptq".
  std::string quantization;
  Precision precision = Precision::exact;
  std::int64_t vocab_size = 0;
  std::int64_t context_length = 0;
  std::int64_t layers = 0;
  /// Layer by layer. Not API.
  std::vector<StateTensor> state;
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
  /// The bytes of the checkpoint's matrices in each of its formats, such as "Q4_K" or "bf16".
  std::map<std::string, std::size_t> formats;
  /// What the matrices take in memory once they are loaded.
  std::size_t weight_bytes = 0;
  /// The names of `ModelOptions::adapters`, with the key of each one's state.
  std::map<std::string, CacheKey> adapters;
  /// By the same names, what `weights` would be with that adapter. Not API.
  std::map<std::string, Digest> adapter_weights;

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
  /// The most positions that a layer sees whose state is a `window`. Not API.
  std::int64_t window = 0;
  /// The tokens that are never generated. From generation_config.json, or from a GGUF file.
  Tokens suppressed_tokens;
  /// Covers all that `cache_key` and `adapters` do, but for the backends and their last bits.
  Digest identity;
  /// A classifier reads the mean of a text's states, and not one token's. Not API.
  bool classifies_mean = false;
  /// For a table that stays on the host: writes a row for each of `tokens`, which follow those
  /// `before`. Not API.
  std::function<void(std::span<const std::int32_t> before, std::span<const std::int32_t> tokens,
                     std::span<float> rows)>
      look_up;
  /// The kind of its drafting head: "mtp", "assistant" or "eagle3". Empty if it has none.
  std::string draft_head;
  /// Of a head that keeps no state: for inputs of its model's graph, its own that take the same
  /// tensors. Not API.
  std::map<std::size_t, std::size_t> borrowed_state;
  /// Of a head with a vocabulary of its own: the model's token for each. Not API.
  Tokens draft_tokens;
  TowerInfo tower;

  /// Of one page or one recurrent state, in all layers. Not API.
  std::size_t slot_bytes(StateKind kind) const {
    std::size_t bytes = 0;
    for (const StateTensor& tensor : state) bytes += tensor.kind == kind ? tensor.slot.bytes() : 0;
    return bytes;
  }
  /// What each token of a sequence takes in the KV cache.
  std::size_t state_bytes_per_token() const {
    return slot_bytes(StateKind::pages) / ops::kPageTokens;
  }
  /// What a sequence takes besides, however long it is: its recurrent state, and its full windows.
  /// Each of its checkpoints takes up to as much again.
  std::size_t fixed_state_bytes() const {
    const auto pages = static_cast<std::size_t>(1 + ops::KvLayout::pages_for(window));
    return slot_bytes(StateKind::recurrent) + pages * slot_bytes(StateKind::window);
  }
};

/// What `Model::load` would give, but for `weights` and `cache_key`, without reading the weights.
ModelInfo describe_model(const std::filesystem::path& path, const ModelOptions& options = {});
/// The metadata of a GGUF file, as a JSON object. Long lists, such as the vocabulary, are null
/// unless they are asked for.
std::string gguf_metadata(const std::filesystem::path& file, bool long_lists = true);

/// For describing a model of whose files only some bytes are there. Not API. The first takes the
/// beginning of a file. The second takes one that has its header and its size, and gives where
/// those tensors begin and end that `describe_model` reads too.
bool has_whole_gguf_header(const std::filesystem::path& file);
std::vector<std::pair<std::size_t, std::size_t>> ranges_that_are_checked(
    const std::filesystem::path& file, bool is_gguf);

/// Each throws what `Model::load` would throw for the folder's config.json or adapter_config.json.
/// They need no other file, so a model can be refused before its weights are downloaded.
void check_config(const std::filesystem::path& folder);
void check_adapter_config(const std::filesystem::path& folder);
/// Whether a folder or a GGUF file is for `ModelOptions::draft_head`, and no model by itself. A
/// folder needs only its config.json.
bool is_draft_head(const std::filesystem::path& path);

/// The weights and the planned graphs of a language model. Immutable: any number of sessions, on
/// any threads, can share one.
class Model {
 public:
  /// The usual `ModelOptions::batch_tokens`. Longer inputs are fed in batches.
  static constexpr std::int64_t kBatchTokens = 256;
  static constexpr std::int64_t kGpuBatchTokens = 2048;
  /// The most sequences that they belong to.
  static constexpr std::int64_t kBatchSequences = 64;

  /// Loads a Hugging Face folder, or a GGUF file. Throws FileError, FormatError, Unsupported or
  /// OutOfMemory.
  static std::shared_ptr<const Model> load(const std::filesystem::path& folder,
                                           const ModelOptions& options = {});

  /// Not API.
  using Plans = std::map<std::string, std::shared_ptr<const Plan>, std::less<>>;
  Model(ModelInfo info, Plans plans, std::shared_ptr<const Model> head = {})
      : info_(std::move(info)), plans_(std::move(plans)), head_(std::move(head)) {}

  const ModelInfo& info() const { return info_; }
  /// The one that reads text, or another that the architecture has. Throws InvalidArgument.
  const std::shared_ptr<const Plan>& plan(std::string_view name = "text") const;
  bool has_plan(std::string_view name) const { return plans_.contains(name); }
  /// Its drafting head, or null. Not API.
  const Model* head() const { return head_.get(); }

 private:
  ModelInfo info_;
  Plans plans_;
  std::shared_ptr<const Model> head_;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
