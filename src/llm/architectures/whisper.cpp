// Whisper's tower is its encoder. A sequence begins with the encoder's rows, for which a layer only
// stores the keys and values of its cross-attention. So they are shared, budgeted and preempted as
// any pages are:
//
//   pages    [ the recording, filled up to whole pages ][ the text ]
//              └─ what cross-attention sees ─┘           └ self-attention
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/decoder.hpp"
#include "llm/media/spectrogram.hpp"

namespace anybit::llm {
namespace {

constexpr Names kWhisperNames{.last_norm = "layer_norm",
                              .before_mixer = "self_attn_layer_norm",
                              .before_feed_forward = "final_layer_norm",
                              .output = "out_proj",
                              .gate = nullptr,
                              .up = "fc1",
                              .down = "fc2",
                              .activation_key = "activation_function"};

/// `half` is "encoder" or "decoder". Gives the number of the encoder's rows.
std::int64_t take_whisper_config(ModelBuilder& b, const std::string& half) {
  Config& config = b.config();
  config.set_defaults(R"({"activation_function": "gelu", "rms_norm_eps": 1e-5,
      "max_position_embeddings": 448, "tie_word_embeddings": true})");
  config.spell("hidden_size", "d_model");
  config.spell("num_hidden_layers", half + "_layers");
  config.spell("num_attention_heads", half + "_attention_heads");
  config.spell("intermediate_size", half + "_ffn_dim");
  config.spell("max_position_embeddings", "max_target_positions");
  config.refuse_if_set("scale_embedding");
  return config["max_source_positions"].integer(2, 16384, 1500);
}

std::int64_t in_whole_pages(std::int64_t rows) {
  return ops::KvLayout::pages_for(rows) * ops::kPageTokens;
}

AttentionStyle whisper_attention(Decoder& d) {
  if (d.width % d.heads != 0)
    d.config["num_attention_heads"].reject(concat("a divisor of the width, ", d.width));
  d.centres = true;
  d.last_mixer = -1;
  return {.kv_heads = d.heads,
          .head_size = d.width / d.heads,
          .qkv_bias = true,
          .keys_lack_bias = true,
          .output_bias = true};
}

ValueId whisper_mlp(Decoder& d, ValueId h, std::int64_t layer) {
  return d.mlp(h, d.name_of(layer), d.config.size("intermediate_size"), true);
}

/// Each row of x has three neighbouring frames, channel by channel.
ValueId whisper_convolution(Decoder& d, ValueId x, const std::string& name) {
  ModelBuilder& b = d.b;
  const ValueId filters = b.weights().floats(name + ".weight", {d.width, b.width_of(x) / 3, 3});
  x = b.linear(x, b.add(ops::Reshape{{b.width_of(x)}}, {filters}),
               b.weights().vector(name + ".bias", d.width));
  return b.add(ops::Gelu{}, {x});
}

}  // namespace

void build_whisper_tower(ModelBuilder& b) {
  const std::int64_t rows = take_whisper_config(b, "encoder");
  const std::int64_t frames = 2 * rows;
  const std::int64_t bands = b.config()["num_mel_bins"].integer(1, 512, 80);
  b.set_prefix("encoder.");
  Names names = kWhisperNames;
  names.embedding = nullptr;
  Decoder d(b, names);
  const AttentionStyle style = whisper_attention(d);
  b.set_context_length(rows);
  b.info().batch_tokens = rows;
  TowerInfo& tower = b.info().tower;
  tower.kind = "whisper";
  tower.seen_rows = rows;
  tower.recording_rows = in_whole_pages(rows);
  tower.most_samples = frames * kFrameSamples;
  tower.width = d.width;

  b.input(Input::sequences);
  b.makers.emplace_back(
      [rows](const Tensor& /*samples*/) { return Tensor::zeros(DType::i32, {rows}); });
  // A first row stands for the frame before the window, which the second convolution takes as 0.
  b.makers.emplace_back([frames, bands](const Tensor& samples) {
    const Tensor mel = log_mel_spectrogram(samples.span<float>(), frames, bands);
    Tensor threes = Tensor::zeros(DType::f32, {1 + frames, 3 * bands});
    float* to = threes.data<float>() + 3 * bands;
    for (std::int64_t i = 0; i < frames * bands; ++i) {
      for (const std::int64_t at : {i - bands, i, i + bands})
        *to++ = at >= 0 && at < mel.size() ? mel.data<float>()[at] : 0;
    }
    return threes;
  });
  ValueId x = whisper_convolution(d, b.input("frames", {DType::f32, {1 + frames, 3 * bands}}),
                                  "encoder.conv1");
  const ValueId counts =
      b.constant(indices({1 + frames, 1}, [](std::int64_t i) { return i > 0 ? 1 : 0; }));
  x = d.scaled_rows(x, b.add(ops::Cast{DType::f32}, {counts}));
  x = b.add(ops::Embedding{},
            {x, b.constant(indices({rows, 3}, [](std::int64_t i) { return i / 3 * 2 + i % 3; }))});
  x = b.gathered(b.add(ops::Reshape{{3 * d.width}}, {x}), 3 * d.width,
                 [&](std::int64_t i) { return i % 3 * d.width + i / 3; });
  x = whisper_convolution(d, x, "encoder.conv2");

  x = d.sum(x, b.weights().floats("encoder.embed_positions.weight", {rows, d.width}));
  x = d.stack(
      x, [&](ValueId h, std::int64_t i) { return d.attention(h, i, style); },
      [&](ValueId h, std::int64_t i) { return whisper_mlp(d, h, i); });
  const Tensor filled_up =
      indices({tower.recording_rows}, [&](std::int64_t i) { return std::min(i, rows - 1); });
  b.output("rows",
           b.add(ops::Embedding{}, {d.norm(x, "encoder.layer_norm"), b.constant(filled_up)}));
}

void build_whisper(ModelBuilder& b) {
  const std::int64_t recording = in_whole_pages(take_whisper_config(b, "decoder"));
  b.set_prefix("model.decoder.");
  b.weights().ignore("model.encoder");
  b.weights().use_other_prefix(kHead, "proj_out");
  Decoder d(b, kWhisperNames);
  const std::int64_t positions = b.info().context_length;
  b.set_context_length(recording + positions);
  AttentionStyle own = whisper_attention(d);
  AttentionStyle across = own;
  own.follows_recording = true;
  across.last_seen = b.input(Input::last_seen);
  const ValueId media = b.input(Input::media, d.width);

  ValueId x = d.sum(b.token_rows(d.tokens),
                    b.embedding({b.prefix() + "embed_positions", {positions, d.width}},
                                b.input(Input::positions)));
  for (std::int64_t i = 0; i < d.layers; ++i) {
    const std::string layer = d.name_of(i);
    Decoder::KeysAndValues kv;
    d.names.attention = "self_attn";
    x = d.sum(x, d.attention(d.norm(x, layer + "self_attn_layer_norm"), i, own, kv));

    // Attention is the op that writes to pages. With a window of 1 it does little else.
    kv.table = Input::page_table;
    Decoder::KeysAndValues heard = kv;
    heard.places = Input::media_places;
    heard.k = b.linear(media, {layer + "encoder_attn.k_proj", d.width});
    heard.v = b.linear(media, {layer + "encoder_attn.v_proj", d.width, true});
    b.attention({.window = 1}, heard.k, heard);

    kv.places = Input::places;
    d.names.attention = "encoder_attn";
    x = d.sum(x, d.attention(d.norm(x, layer + "encoder_attn_layer_norm"), i, across, kv));
    x = d.sum(x, whisper_mlp(d, d.norm(x, layer + "final_layer_norm"), i));
  }
  d.finish(b.wanted_rows(x));
}

}  // namespace anybit::llm
