// Qwen3.5's layers, with sparse attention, several residual streams, and a table of n-grams.
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/heads.hpp"
#include "llm/architectures/qwen.hpp"
#include "llm/ngram_table.hpp"

namespace anybit::llm {
namespace {

/// Chooses the runs of earlier tokens that attention looks at.
class Indexer {
 public:
  Indexer(Decoder& d, const RopeSettings& rope, const AttentionStyle& attention)
      : d_(d),
        size_(d.config.size("indexer_head_dim")),
        op_{d.config.size("indexer_compress_ratio")} {
    const Config& config = d.config;
    if (config.size("indexer_kv_heads", 1) != 1) config["indexer_kv_heads"].reject("1");
    if (ops::kPageTokens % op_.run != 0)
      config["indexer_compress_ratio"].reject(concat("a divisor of ", ops::kPageTokens));
    if (config.size("indexer_budget") % op_.run != 0)
      config["indexer_budget"].reject(concat("a multiple of ", op_.run));
    if (size_ % 2 != 0 || size_ < attention.rotation.turned)
      config["indexer_head_dim"].reject(concat("even, and at least ", attention.rotation.turned));
    op_.most = config.size("indexer_budget") / op_.run;
    own_ = at_start_ = d.rotation(rope, attention.head_size, size_);
    const ValueId flat = d.b.add(ops::Reshape{{size_}}, {own_.table});
    at_start_.table = d.b.add(ops::Reshape{{2, size_ / 2}}, {over_run(flat, 1, 0)});
  }

  ValueId operator()(ValueId h, std::int64_t layer) const {
    const std::string name = d_.name_of(layer) + "self_attn.indexer.";
    const std::int64_t width = d_.config.size("indexer_n_heads") * size_;
    // GGUF has the two parts apart.
    const ValueId both = d_.b.weights().has(name + "k_proj.weight")
                             ? ValueId{}
                             : d_.b.linear(h, {name + "index_qk_proj", width + size_});
    ValueId q = both ? d_.slice(both, 0, width) : d_.b.linear(h, {name + "q_proj", width});
    ValueId k = both ? d_.slice(both, width, size_) : d_.b.linear(h, {name + "k_proj", size_});
    q = d_.rotated(d_.norm_in_pieces(q, size_, name + "q_layernorm"), own_, size_);
    const float share = 1 / static_cast<float>(op_.run);
    k = d_.rotated(d_.norm(over_run(k, share, share), name + "k_layernorm"), at_start_, size_);
    return d_.b.choose_keys(op_, q, k);
  }

 private:
  /// A weighted sum over the run that would end with each row.
  ValueId over_run(ValueId x, float first, float others) const {
    if (op_.run == 1) return x;
    const Tensor filters = Tensor::empty(DType::f32, {op_.run, size_});
    std::ranges::fill(filters.span<float>(), others);
    std::fill_n(filters.data<float>(), size_, first);
    return d_.b.recurrent(ops::CausalConv{}, {x, d_.b.constant(filters)}, {1, op_.run - 1, size_});
  }

  Decoder& d_;
  std::int64_t size_;
  ops::ChooseKeys op_;
  /// A run's key is turned by the position of its first token.
  Rotation own_, at_start_;
};

/// The residual streams, side by side in one value. A block reads a mix of them, and adds to each.
struct Streams {
  Decoder& d;
  const std::int64_t count = d.config["hc_count"].integer(2, 64, 4);
  const std::int64_t all = count * d.width;
  const double share = 1 / static_cast<double>(count);

  ValueId apart(ValueId x) const { return d.b.add(ops::Reshape{{count, d.width}}, {x}); }
  ValueId repeated(ValueId h) const {
    return d.b.gathered(h, all, [&](std::int64_t i) { return i % d.width; });
  }
  /// h for each stream, times that one's factor.
  ValueId spread(ValueId h, ValueId factors) const {
    return d.product(repeated(h),
                     d.b.gathered(factors, all, [&](std::int64_t i) { return i / d.width; }));
  }
  /// Each by itself, with weights of its own.
  ValueId norm(ValueId x, const std::string& name) const {
    const ValueId weights =
        d.sum(d.b.weights().vector(name + ".weight", all), d.b.filled(all, d.norm_offset));
    return d.b.add(ops::ScaleColumns{}, {d.norm_in_pieces(x, d.width, ""), weights});
  }

  ValueId mix(ValueId normalized, const std::string& name) const {
    ModelBuilder& b = d.b;
    const ValueId low =
        b.linear(normalized, {name + "input_mix_weight_down", d.config.size("hc_lowrank", 320)});
    const ValueId gates =
        b.linear(b.add(ops::Silu{}, {b.scaled(low, share)}), {name + "input_mix_weight_up", all});
    const ValueId shares =
        b.shifted(b.gathered(low, count, [](std::int64_t) { return -1; }), b.filled(count, share));
    return b.add(ops::MixExperts{},
                 {apart(d.product(b.add(ops::Sigmoid{}, {gates}), normalized)), shares});
  }

  /// With `narrows`, the block may give only the wanted rows.
  ValueId through(ValueId x, std::int64_t layer, const char* module, const Decoder::Block& block,
                  bool narrows) const {
    const std::string name = concat(d.name_of(layer), module, ".");
    const ValueId normalized = norm(x, name + "hc_norm");
    const ValueId scores = d.b.linear(normalized, {name + "block_inject_weight", count});
    const ValueId factors = d.b.scaled(d.b.add(ops::Sigmoid{}, {d.b.scaled(scores, share)}), 2);
    const ValueId h = block(mix(normalized, name), layer);
    if (!narrows) return d.sum(x, spread(h, factors));
    return d.sum(d.narrowed_if_last(x, layer), spread(h, d.narrowed_if_last(factors, layer)));
  }

  /// What the MTP layer begins with. GGUF has its two matrices side by side.
  ValueId from_features(ValueId embedding) const {
    ModelBuilder& b = d.b;
    const std::string name = d.name_of(d.layers);
    const ValueId features = apart(norm(mtp_features(d, all), name + "hnorm"));
    embedding = d.norm(embedding, name + "enorm");
    const auto flat = [&](ValueId x) { return b.add(ops::Reshape{{all}}, {x}); };
    if (b.checkpoint().gguf() != nullptr)
      return flat(
          b.linear(b.joined(apart(repeated(embedding)), features), {name + "eh_proj", d.width}));
    const ValueId each = repeated(b.linear(embedding, {name + "fc_embedding", d.width}));
    return d.sum(each, flat(b.linear(features, {name + "fc_hidden", d.width})));
  }

  /// Each stream takes as much of the n-grams' embedding as it agrees with that.
  ValueId with_ngrams(ValueId x, ValueId embedding, const std::string& name) const {
    ModelBuilder& b = d.b;
    const ValueId key = norm(b.linear(embedding, {name + "key_proj", all}), name + "norm_key");
    const ValueId value = b.linear(embedding, {name + "value_proj", d.width});
    const Shape row{1, d.width};
    const ValueId adding =
        b.constant(Tensor::from(std::vector(static_cast<std::size_t>(d.width), 1.0F), row));
    ValueId scores = b.add(ops::QuantizedMatmul{.shape = row},
                           {apart(d.product(key, norm(x, name + "norm_query"))), {}, adding});
    scores = b.scaled(b.add(ops::Reshape{{count}}, {scores}), 1 / std::sqrt(d.width));
    const ValueId taken =
        spread(value, b.add(ops::Sigmoid{}, {b.add(ops::SignedRoot{}, {scores})}));
    const ValueId around = d.convolution(norm(taken, name + "norm_conv"), name + "conv1d",
                                         d.config["ple_conv_kernel_size"].integer(2, 64, 4), false,
                                         ngram_size(d.config));
    return d.sum(x, d.sum(taken, b.add(ops::Silu{}, {around})));
  }
};

void build_any_qwen4(ModelBuilder& b, bool has_experts) {
  Config& config = b.config();
  config.set_defaults(
      concat(R"({"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 2,
      "num_experts": 512, "num_experts_per_tok": 10, "indexer_head_dim": 256, "indexer_budget": 2048,
      "indexer_compress_ratio": 4, "indexer_n_heads": )",
             has_experts ? "4}" : "16}"));
  RopeSettings rope(config);
  rope.may_be_partial = true;
  Decoder d(b, rope);
  AttentionStyle style = gated_attention(d);
  const Indexer indexer(d, rope, style);
  const Streams streams{d};

  std::vector<std::string> with_ngrams;
  for (std::int64_t i = 0; i < d.layers && !d.is_mtp; ++i) {
    const auto is_this = [&](const io::Json& id) { return id.integer(1, d.layers) == i + 1; };
    if (std::ranges::any_of(config["ple_layer_ids"].items(), is_this))
      with_ngrams.push_back(d.name_of(i) + "ple.");
  }
  const std::int64_t ngram_width = config.size("ple_embed_dim", d.width);
  const ValueId ngrams =
      with_ngrams.empty() ? ValueId{} : look_up_ngrams(b, with_ngrams, ngram_width);

  const auto mixer = [&](ValueId h, std::int64_t layer) {
    if (is_delta_net(d, layer)) return gated_delta_net(d, h, layer);
    style.chosen = indexer(h, layer);
    return d.attention(h, layer, style);
  };
  const auto feed_forward = [&](ValueId h, std::int64_t layer) {
    const std::string name = d.name_of(layer) + "mlp";
    return has_experts ? experts_and_shared_one(d, h, name, config["norm_topk_prob"].boolean(true))
                       : d.mlp(h, name, config.size("intermediate_size"));
  };
  ValueId x = b.token_rows(d.tokens);
  x = d.is_mtp ? streams.from_features(x) : streams.repeated(x);
  for (std::int64_t i = d.is_mtp ? d.layers : 0; i <= d.last_mixer; ++i) {
    if (const auto own = std::ranges::find(with_ngrams, d.name_of(i) + "ple.");
        own != with_ngrams.end())
      x = streams.with_ngrams(
          x, d.slice(ngrams, (own - with_ngrams.begin()) * ngram_width, ngram_width), *own);
    x = streams.through(x, i, "attn_hyper_connection", mixer, true);
    x = streams.through(x, i, "mlp_hyper_connection", feed_forward, false);
  }
  const std::string last =
      (d.is_mtp ? d.name_of(d.layers) : b.prefix()) + "hyper_connection_mixer.";
  const ValueId mixed = streams.mix(streams.norm(x, last + "hc_norm"), last);
  if (d.is_mtp) return finish_head(b, mixed, x);
  b.exposed.last = x;
  b.head(mixed, d.tokens);
}

}  // namespace

void build_qwen4(ModelBuilder& b) { build_any_qwen4(b, false); }
void build_qwen4_moe(ModelBuilder& b) { build_any_qwen4(b, true); }

}  // namespace anybit::llm
