#include "llm/batch.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// A larger batch keeps a GPU busy while its kernels are launched, and so need not be replayed.
constexpr std::size_t kMostPadded = 64;

/// 1, 2, 4, and then multiples of eight, which tensor cores take at once.
std::size_t padded(std::size_t count) {
  return count <= 2 ? count : count <= 4 ? 4 : (count + 7) / 8 * 8;
}

}  // namespace

void check_tokens(const ModelInfo& info, TokenSpan tokens, std::size_t after, std::int64_t context,
                  bool has_media) {
  if (tokens.empty()) throw InvalidArgument("the prompt is empty");
  if (info.tower.is_for_speech() && !has_media && std::cmp_less(after, info.tower.recording_rows))
    throw InvalidArgument("the model turns speech into text, and takes no prompt; use transcribe");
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
    if ((token < 0 && !has_media) || token >= info.vocab_size) {
      throw InvalidArgument(
          concat("token ", token, " is not in the model's vocabulary of ", info.vocab_size));
    }
  }
}

const Model& expect_generator(const std::shared_ptr<const Model>& model) {
  if (const Task task = model->info().task; task != Task::generation) {
    throw InvalidArgument(concat("the model is for ", to_string(task),
                                 ", and generates no text; use ",
                                 task == Task::embedding ? "embed" : "rerank"));
  }
  return *model;
}

BatchRunner::BatchRunner(const Model& model, StatePool& pool, std::int64_t most_pieces)
    : plan_(*model.plan()),
      pool_(pool),
      info_(model.info()),
      executor_(model.plan()),
      inputs_(plan_.graph().inputs().size()),
      outputs_(plan_.graph().outputs().size()) {
  const ir::Graph& graph = plan_.graph();
  if (graph.output_names().back() == kFeatures)
    features_ = Tensor::empty(graph.type(graph.outputs().back()));
  if (plan_.is_replayed() && !borrows() && info_.task == Task::generation &&
      !info_.tower.is_for_speech()) {
    padding_.emplace(pool);
    most_pieces =
        std::min(static_cast<std::int64_t>(padded(static_cast<std::size_t>(most_pieces) + 1)),
                 Model::kBatchSequences);
  }
  for (std::size_t place = 0; place < inputs_.size(); ++place) {
    const ir::Graph::ValueInfo& declared = graph.info(graph.inputs()[place]);
    const std::optional<Input> input = find_input(declared.name);
    if (!input) continue;
    const auto index = static_cast<std::size_t>(*input);
    const auto& [dtype, shape] = declared.type;
    const bool is_table = kInputs[index].rows == RowPer::sequence;
    buffers_[index] = {Tensor::zeros(dtype, is_table ? shape.with(0, most_pieces) : shape), place};
    most_.at(static_cast<std::size_t>(kInputs[index].rows)) =
        static_cast<std::size_t>(buffers_[index].tensor.shape()[0]);
  }
}

template <class T>
std::span<T> BatchRunner::rows(Input input, std::size_t first, std::size_t count) const {
  const Tensor& buffer = buffers_[static_cast<std::size_t>(input)].tensor;
  if (!buffer.defined()) return {};
  const auto width = static_cast<std::size_t>(buffer.size() / buffer.shape()[0]);
  return {buffer.data<T>() + first * width, count * width};
}

void BatchRunner::fill(Input input, std::size_t first, std::size_t count,
                       const auto& value_at) const {
  for (std::size_t i = 0; std::int32_t& value : rows(input, first, count))
    value = static_cast<std::int32_t>(value_at(i++));
}

std::array<std::int64_t, 3> BatchRunner::add_media_row(const Piece& piece, std::size_t place,
                                                       Counts& counts) const {
  if (piece.media == nullptr)
    throw InvalidArgument(
        "the session would have to compute a picture again, which it no longer has; give it the "
        "whole prompt");
  const auto [values, offsets] = piece.media->row_at(place);
  std::ranges::copy(
      values,
      rows<float>(Input::media, counts[static_cast<std::size_t>(RowPer::media_row)]++).begin());
  return offsets;
}

std::size_t BatchRunner::add_recording(const Piece& piece, Counts& counts) const {
  const auto& [row, wanted, media_row, sequence] = counts;
  const std::size_t start = piece.state->computed();
  const auto count = static_cast<std::size_t>(std::ranges::count_if(piece.tokens, is_media));
  fill(Input::media_places, media_row, count, [&](std::size_t i) { return start + i; });
  fill(Input::media_sequences, media_row, count,
       [own = sequence](std::size_t /*i*/) { return own; });
  for (std::size_t i = 0; i < count; ++i) add_media_row(piece, start + i, counts);
  fill(Input::last_seen, row, piece.tokens.size() - count,
       [&](std::size_t /*i*/) { return info_.tower.seen_rows - 1; });
  return count;
}

void BatchRunner::add_pictures(const Piece& piece, std::size_t start, Counts& counts) const {
  const auto& [row, wanted, media_row, sequence] = counts;
  const TokenSpan tokens = piece.tokens;
  for (std::size_t i = 0, last = 0; i < tokens.size(); ++i) {
    const auto set = [&, at = row + i](Input input, auto value) {
      fill(input, at, 1, [&](std::size_t /*i*/) { return value; });
    };
    const bool is_row = is_media(tokens[i]);
    for (last = std::max(last, i);
         is_row && last + 1 < tokens.size() && is_media(tokens[last + 1]);)
      ++last;
    set(Input::last_seen, start + last);
    set(Input::is_media, is_row);
    set(Input::media_rows, is_row ? media_row : 0);
    const auto offsets =
        is_row ? add_media_row(piece, start + i, counts) : std::array<std::int64_t, 3>{};
    const std::int32_t position = rows(Input::positions, row + i)[0];
    set(Input::positions, position + offsets[0]);
    set(Input::vertical_positions, position + offsets[1]);
    set(Input::horizontal_positions, position + offsets[2]);
  }
}

void BatchRunner::add(const Piece& piece, Counts& counts) {
  auto& [row, wanted, media_row, sequence] = counts;
  const TowerInfo& tower = info_.tower;
  const std::size_t heard = tower.is_for_speech() ? add_recording(piece, counts) : 0;
  const TokenSpan tokens = piece.tokens.subspan(heard);
  const std::size_t count = tokens.size();
  const std::size_t start = piece.state->computed() + heard - (borrows() ? 1 : 0);
  const auto adapter = [&](std::size_t /*i*/) { return piece.state->adapter(); };
  fill(Input::tokens, row, count, [&](std::size_t i) {
    return is_media(tokens[i]) ? std::min<std::int64_t>(tower.token, info_.vocab_size - 1)
                               : tokens[i];
  });
  fill(Input::places, row, count, [&](std::size_t i) { return start + i; });
  const auto first_position = static_cast<std::size_t>(pool_.info.first_position);
  std::size_t position = first_position + start - heard;
  if (tower.is_for_speech() || !tower.rope_sections.empty())
    position -= static_cast<std::size_t>(std::ranges::count_if(
        TokenSpan(piece.state->tokens()).first(start - heard), holds_position));
  // RoBERTa's positions begin after its token for padding, which is its own position wherever it
  // stands.
  fill(Input::positions, row, count, [&](std::size_t i) {
    if (is_media(tokens[i])) return holds_position(tokens[i]) ? position : position++;
    return std::cmp_equal(tokens[i] + 1, first_position) ? first_position - 1 : position++;
  });
  fill(Input::positions, row, piece.positions.size(),
       [&](std::size_t i) { return piece.positions[i]; });
  fill(Input::sequences, row, count, [own = sequence](std::size_t /*i*/) { return own; });
  fill(Input::adapters, row, count, adapter);
  fill(Input::segments, row, count, [&](std::size_t i) { return i >= piece.second; });
  if (tower.patch != 0) add_pictures(piece, start, counts);

  std::ranges::copy(piece.embeddings, rows<float>(Input::embeddings, row, count).begin());
  std::ranges::copy(piece.features, rows<float>(Input::features, row, count).begin());
  if (pool_.info.look_up && count > 0)
    pool_.info.look_up(TokenSpan(piece.state->tokens()).first(start), piece.tokens,
                       rows<float>(Input::looked_up, row, count));

  const std::size_t first_wanted = row + count - piece.after_wanted - piece.wanted;
  fill(Input::wanted_rows, wanted, piece.wanted, [&](std::size_t i) { return first_wanted + i; });
  fill(Input::wanted_adapters, wanted, piece.wanted, adapter);
  const SequenceState::Places places{
      rows(Input::page_table, sequence), rows(Input::window_table, sequence),
      rows(Input::from_cells, row, count), rows(Input::to_cells, row, count)};
  if (!borrows()) piece.state->begin(heard + count, piece.drafts, places);
  piece.state->list_pages(start + count, places);
  if (tower.is_for_speech()) {
    const auto recording = static_cast<std::size_t>(tower.recording_rows) / kPageTokens;
    std::ranges::copy(places.pages.subspan(recording), rows(Input::text_table, sequence).begin());
  }
  row += count;
  wanted += piece.wanted;
  ++sequence;
}

/// A recording serves one shape of batch, so small batches are made up to a few shapes.
void BatchRunner::pad(Counts& counts, SequenceState& padding) {
  static constexpr std::array<std::int32_t, 7> kTokens{};
  auto& [row, wanted, media_row, sequence] = counts;
  const TokenSpan tokens = std::span(kTokens).first(padded(row) - row);
  if (row > kMostPadded || std::ssize(tokens) > pool_.info.context_length) return;
  // Without room for one more sequence, the batch gets a recording of its own.
  const bool has_room = sequence < most_.back() && pool_.pages.has_room() &&
                        pool_.windows.has_room() && pool_.recurrent.has_room();
  try {
    if (!tokens.empty() && has_room) add({&padding, tokens}, counts);
  } catch (const OutOfMemory&) {
    return;
  }
  for (const Input input : {Input::wanted_rows, Input::wanted_adapters})
    std::ranges::fill(rows(input, wanted, padded(wanted) - wanted), 0);
  wanted = padded(wanted);
  sequence = std::min(padded(row), most_.back());
}

void BatchRunner::run(std::span<const Piece> pieces, std::span<const Tensor> results) {
  const auto release_padding = [&] {
    if (padding_) padding_->rewind(0);
  };
  try {
    Counts counts{};
    counts[static_cast<std::size_t>(RowPer::media_row)] = info_.tower.patch != 0 ? 1 : 0;
    for (const Piece& piece : pieces) add(piece, counts);
    const std::size_t& all_rows = counts[static_cast<std::size_t>(RowPer::token)];
    rows_ = static_cast<std::int64_t>(all_rows);
    wanted_ = static_cast<std::int64_t>(counts[static_cast<std::size_t>(RowPer::wanted_token)]);
    if (padding_) pad(counts, *padding_);
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      const auto& [tensor, place] = buffers_[i];
      const std::size_t count = counts.at(static_cast<std::size_t>(kInputs[i].rows));
      if (tensor.defined()) inputs_[place] = tensor.slice(0, static_cast<std::int64_t>(count));
    }
    for (const SlotPool* kind : {&pool_.pages, &pool_.windows, &pool_.recurrent})
      kind->bind(inputs_, info_.borrowed_state);
    // Of an output on a device, only the wanted rows come back.
    outputs_.resize(results.size() + (features_.defined() ? 1 : 0));
    if (features_.defined() && plan_.output_device(results.size()) == nullptr)
      outputs_.back() = features_.slice(0, static_cast<std::int64_t>(all_rows)).unowned();
    for (std::size_t i = 0; i < results.size(); ++i)
      outputs_[i] = plan_.output_device(i) != nullptr ? Tensor() : results[i].unowned();
    executor_.run(inputs_, outputs_);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (!outputs_[i].defined() && results[i].defined()) copy(device_result(i), results[i]);
    }
    release_padding();
    if (info_.check_files) info_.check_files();
    if (borrows()) return;
    for (const Piece& piece : pieces) piece.state->commit(piece.tokens);
  } catch (...) {
    if (borrows()) throw;
    release_padding();
    for (const Piece& piece : pieces) piece.state->rewind(SIZE_MAX);
    throw;
  }
}

Tensor BatchRunner::features() const {
  Tensor rows = features_.slice(0, rows_);
  if (!outputs_.back().defined())
    copy(executor_.device_output(outputs_.size() - 1).slice(0, rows_), rows);
  return rows;
}

void BatchRunner::feed(SequenceState& state, TokenSpan tokens, const Tensor& results,
                       const Progress& progress, std::size_t drafts) {
  const auto batch_at = [&](TokenSpan all, std::size_t first) {
    const auto most = static_cast<std::size_t>(pool_.info.batch_tokens);
    return all.subspan(first, std::min(most, all.size() - first));
  };
  state.reserve(state.tokens().size() + tokens.size());
  while (state.computed() < state.tokens().size()) {
    const Piece again{&state, batch_at(state.tokens(), state.computed())};
    run({&again, 1}, results.slice(0, 0));
    if (progress) progress(0, tokens.size());
  }
  const std::size_t first_wanted = tokens.size() - static_cast<std::size_t>(results.shape()[0]);
  for (std::size_t done = 0; done < tokens.size();) {
    const std::size_t from = std::max(done, first_wanted);
    const std::size_t most_wanted = most_[static_cast<std::size_t>(RowPer::wanted_token)];
    const TokenSpan batch =
        batch_at(tokens.first(from + std::min(most_wanted, tokens.size() - from)), done);
    done += batch.size();
    const Piece piece{&state, batch, done - std::min(done, from), drafts};
    run({&piece, 1}, results.slice(static_cast<std::int64_t>(from - first_wanted),
                                   static_cast<std::int64_t>(piece.wanted)));
    if (progress) progress(done, tokens.size());
  }
}

}  // namespace anybit::llm
