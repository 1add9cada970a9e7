// Pictures and speech. A model's *tower* encodes each into rows, which stand in the prompt where
// tokens would.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "anybit/core/digest.hpp"
#include "anybit/core/tensor.hpp"

#pragma GCC visibility push(default)
namespace anybit::llm {

/// What a tower encodes at once: a picture, a tile of one, or a window of a recording.
struct Medium {
  /// [height, width, 3], or [samples] at 16 kHz.
  Shape shape;
  /// Of the contents. Whatever was computed for an equal digest and shape is reused.
  Digest digest;
  /// Gives f32 of that shape: pixels as the model's processor has normalized them, or samples from
  /// -1 to 1. It is called from another thread, and only if the tower has to run.
  std::function<Tensor()> read;
};

/// In a prompt, it stands for the next row of the request's media. A session then holds another
/// negative number in its place, which follows from the medium's digest.
inline constexpr std::int32_t kMediaToken = -1;

class __attribute__((visibility("hidden"))) Tower;

struct TowerInfo {
  /// "idefics3", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3" or "whisper". It is
  /// empty for a model that takes only text.
  std::string kind;
  /// Why a multimodal model's tower cannot be used, if that is so.
  std::string fault;
  /// A picture is cut into patches with sides of so many pixels. A square of `merge` by `merge`
  /// patches gives one row.
  std::int64_t patch = 0, merge = 1;
  std::int64_t most_patches = 0;
  /// If it is not 0, every picture must be a square with this side.
  std::int64_t side = 0;
  /// A prompt of a model for speech begins with these rows, for a window of up to so many samples.
  std::int64_t recording_rows = 0, most_samples = 0;
  /// What it takes in memory, once a first medium has come.
  std::size_t weight_bytes = 0;

  // The rest is not API.

  /// Of a row. Qwen3-VL's has, after the embedding, a part to add to each of the first layers.
  std::int64_t width = 0;
  /// In which layers a picture's rows see each other whole; and its usual rows, if in any.
  enum class Sight : std::uint8_t { causal, windows, all } sight = Sight::causal;
  std::int64_t usual_rows = 0;
  /// If not empty, rope turns by three coordinates, which have these shares of its pairs.
  std::vector<std::int64_t> rope_sections;
  /// The rows of a recording that the decoder sees. The others fill up a page.
  std::int64_t seen_rows = 0;
  /// What tables by token take a row for.
  std::int32_t token = 0;
  /// Those by name that were trained with a tower of their own.
  std::set<std::string> refused_adapters;
  std::shared_ptr<const Tower> tower;

  bool is_for_speech() const { return recording_rows != 0; }
  /// Of the tower's weights, which it reads at the first call.
  Digest digest() const;
};

}  // namespace anybit::llm
#pragma GCC visibility pop
