#include "llm/ngram_table.hpp"

#include "anybit/backends/platform.hpp"
#include "core/elements.hpp"
#include "core/text.hpp"
#include "io/table_rows.hpp"

namespace anybit::llm {
namespace {

using Numbers = std::vector<std::int64_t>;
using TokenSpan = std::span<const std::int32_t>;

class NGramTable {
 public:
  NGramTable(ModelBuilder& b, const std::string& module, std::int64_t width)
      : media_token_(b.info().tower.token) {
    const Config& config = b.config();
    const std::int64_t heads =
        (ngram_size(config) - 1) * config["heads_per_ngram"].integer(1, 256, 8);
    if (width % heads != 0)
      config["ple_embed_dim"].reject(concat("a multiple of the ", heads, " heads"));
    const io::Json ends =
        config[config.has("ngram_end_token") ? "ngram_end_token" : "eos_token_id"];
    end_token_ = (ends.items().empty() ? ends : ends.items()[0]).integer(0, INT32_MAX);

    b.weights().ignore(module);
    const io::Checkpoint& checkpoint = b.weights().checkpoint();
    const std::string name = b.weights().stored_name(module) + ".";
    // GGUF has them as settings.
    const auto numbers = [&](const char* key, std::int64_t count) {
      Numbers all;
      for (const io::Json& one : config[key].items()) all.push_back(one.integer(0, INT64_MAX));
      if (!config[key] && checkpoint.tensor(name + key).dtype() == DType::i64) {
        const Tensor stored = checkpoint.tensor(name + key);
        all.assign(stored.data<std::int64_t>(), stored.data<std::int64_t>() + stored.size());
      }
      if (std::ssize(all) != count)
        throw FormatError(concat(checkpoint.path().string(), ": ", name, key, " must be ", count,
                                 " integers of 64 bits"));
      return all;
    };
    multipliers_ = numbers("layer_multipliers", ngram_size(config));
    sizes_ = numbers("ngram_heads_vocab_sizes", heads);
    offsets_ = numbers("ngram_heads_offsets", heads);
    table_ = io::open_table(checkpoint, name + "ngram_embedding", width / heads);
    for (std::size_t head = 0; head < sizes_.size(); ++head) {
      if (offsets_[head] < 0 || sizes_[head] < 1 || sizes_[head] > table_.rows - offsets_[head])
        throw FormatError(concat(checkpoint.path().string(), ": the heads of ", name,
                                 "ngram_embedding do not fit its ", table_.rows, " rows"));
    }
  }

  /// [tokens · heads, a head's size]
  Tensor look_up(TokenSpan before, TokenSpan tokens) const {
    // The latest first. An n-gram reaches back only to an end token, which stands for all before
    // it.
    Numbers recent(multipliers_.size(), end_token_);
    const auto push = [&](std::int32_t token) {
      if (token < 0) token = media_token_;
      if (recent[0] == end_token_) std::ranges::fill(recent, end_token_);
      std::shift_right(recent.begin(), recent.end(), 1);
      recent[0] = token;
    };
    std::ranges::for_each(before.last(std::min(before.size(), recent.size())), push);
    const std::size_t heads_each = sizes_.size() / (recent.size() - 1);
    Numbers rows;
    for (const std::int32_t token : tokens) {
      push(token);
      std::uint64_t hash = 0;
      for (std::size_t i = 0, head = 0; i < recent.size(); ++i) {
        hash ^= static_cast<std::uint64_t>(recent[i]) * static_cast<std::uint64_t>(multipliers_[i]);
        for (; head < i * heads_each; ++head)
          rows.push_back(offsets_[head] + static_cast<std::int64_t>(
                                              hash % static_cast<std::uint64_t>(sizes_[head])));
      }
    }
    const io::QuantizedLayer layer = table_.some(rows);
    std::vector<Tensor> inputs{indices({std::ssize(rows)}, [](std::int64_t row) { return row; })};
    for (const Tensor& part : in_order(layer.read())) inputs.push_back(part);
    return host_registry().run(ops::QuantizedEmbedding{layer.format, layer.shape}, inputs)[0];
  }

 private:
  std::int32_t media_token_;
  std::int64_t end_token_;
  Numbers multipliers_, sizes_, offsets_;
  io::MappedTable table_;
};

}  // namespace

ValueId look_up_ngrams(ModelBuilder& b, std::span<const std::string> modules, std::int64_t width) {
  std::vector<NGramTable> tables;
  for (const std::string& module : modules) {
    if (b.weights().checkpoint().parts() == io::Checkpoint::Parts::all)
      tables.emplace_back(b, module + "ple_embedding", width);
  }
  const std::int64_t all = std::ssize(modules) * width;
  b.info().look_up = [tables, width, all](TokenSpan before, TokenSpan tokens,
                                          std::span<float> rows) {
    for (float* to = rows.data(); const NGramTable& table : tables) {
      const Tensor own = table.look_up(before, tokens);
      for (std::int64_t row = 0; row < std::ssize(tokens); ++row)
        std::copy_n(own.data<float>() + row * width, width, to + row * all);
      to += width;
    }
  };
  return b.input(Input::looked_up, all);
}

}  // namespace anybit::llm
