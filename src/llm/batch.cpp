#include "llm/batch.hpp"

#include <algorithm>
#include <utility>

#include "core/allocator.hpp"
#include "core/text.hpp"

namespace anybit::llm {

void check_tokens(const ModelInfo& info, std::span<const std::int32_t> tokens, std::size_t after,
                  std::int64_t context) {
  if (tokens.empty()) throw InvalidArgument("the prompt is empty");
  if (std::cmp_greater(after + tokens.size(), context)) {
    const bool has_longer = context == info.context_length && info.long_context_length > context;
    const std::string advice =
        has_longer ? concat("; the option long_context makes it ", info.long_context_length) : "";
    throw InvalidArgument(concat("the prompt has ", after + tokens.size(), " tokens, but ",
                                 context < info.context_length
                                     ? "the memory budget limits the context length to "
                                     : "the model's context length is ",
                                 context, advice));
  }
  for (const std::int32_t token : tokens) {
    if (token < 0 || token >= info.vocab_size) {
      throw InvalidArgument(
          concat("token ", token, " is not in the model's vocabulary of ", info.vocab_size));
    }
  }
}

void expect_generator(const Model& model) {
  if (const Task task = model.info().task; task != Task::generation) {
    throw InvalidArgument(concat("the model is for ", to_string(task),
                                 ", and generates no text; use ",
                                 task == Task::embedding ? "embed" : "rerank"));
  }
}

Tensor resized(const Tensor& old, std::int64_t count) {
  Tensor result =
      allocate_tensor({old.dtype(), old.shape().with(0, count)}, WhenFreed::release, old.device());
  const std::int64_t kept = std::min(count, old.shape()[0]);
  copy(old.slice(0, kept), result.slice(0, kept));
  return result;
}

BatchRunner::BatchRunner(const Model& model, std::int64_t most_pieces)
    : info_(model.info()),
      cells_(model, most_pieces),
      executor_(model.plan()),
      inputs_(kBatchInputs + 2 * info_.state.size() + info_.cells.size()) {
  const auto rows = [&] { return Tensor::empty(DType::i32, {info_.batch_tokens}); };
  const Shape table{most_pieces, ops::KvLayout::pages_for(model.info().planned_positions)};
  buffers_ = {rows(),
              rows(),
              rows(),
              rows(),
              rows(),
              rows(),
              Tensor::zeros(DType::i32, table),
              Tensor::zeros(DType::i32, table),
              rows(),
              rows(),
              rows()};
}

void BatchRunner::run(std::span<const Piece> pieces, const KvCache& cache, const Tensor& logits) {
  const auto set = [](const Tensor& buffer, std::int64_t index, auto value) {
    buffer.data<std::int32_t>()[index] = static_cast<std::int32_t>(value);
  };
  const BatchInputs<Tensor>& all = buffers_;
  std::int64_t sequence = 0;
  std::int64_t row = 0;
  std::int64_t wanted = 0;
  for (const Piece& piece : pieces) {
    if (piece.trail != nullptr) {
      const auto own = [&](const Tensor& cells) {
        return cells.span<std::int32_t>().subspan(static_cast<std::size_t>(row),
                                                  piece.tokens.size());
      };
      piece.trail->begin(piece.guesses, {own(all.from_cells), own(all.to_cells),
                                         all.window_table.slice(sequence, 1).span<std::int32_t>()});
    }
    for (std::size_t i = 0; i < piece.tokens.size(); ++i, ++row) {
      set(all.tokens, row, piece.tokens[i]);
      set(all.positions, row, piece.start + i);
      set(all.sequences, row, sequence);
      set(all.adapters, row, piece.adapter);
      set(all.segments, row, i >= piece.second);
      if ((piece.wants_first ? i + 1 : piece.tokens.size() - i) > piece.wanted) continue;
      set(all.wanted_rows, wanted, row);
      set(all.wanted_adapters, wanted++, piece.adapter);
    }
    const std::int64_t table_row = sequence++ * all.page_table.shape()[1];
    for (std::size_t page = 0; page * kPageTokens < piece.start + piece.tokens.size(); ++page)
      set(all.page_table, table_row + static_cast<std::int64_t>(page), page_at(piece.pages, page));
  }
  const std::array<Tensor, kBatchInputs> used{
      all.tokens.slice(0, row),          all.positions.slice(0, row),
      all.sequences.slice(0, row),       all.adapters.slice(0, row),
      all.wanted_rows.slice(0, wanted),  all.wanted_adapters.slice(0, wanted),
      all.page_table.slice(0, sequence), all.window_table.slice(0, sequence),
      all.from_cells.slice(0, row),      all.to_cells.slice(0, row),
      all.segments.slice(0, row)};
  std::ranges::copy(used, inputs_.begin());
  // Views that own nothing, or the old pages and cells would stay alive while they grow.
  for (std::size_t i = 0; i < cache.tensors().size(); ++i)
    inputs_[info_.state[i / 2].input + i % 2] = cache.tensors()[i].unowned();
  for (std::size_t i = 0; i < cells_.tensors().size(); ++i)
    inputs_[info_.cells[i].input] = cells_.tensors()[i].unowned();
  executor_.run(inputs_, {&logits, 1});
  if (info_.check_files) info_.check_files();
  for (const Piece& piece : pieces) {
    if (piece.trail != nullptr) piece.trail->commit();
  }
}

}  // namespace anybit::llm
