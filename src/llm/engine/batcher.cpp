#include "llm/engine/batcher.hpp"

#include <algorithm>
#include <thread>

namespace anybit::llm {
namespace {

/// A step gives the tower at least so many seconds.
constexpr double kTowerTurn = 0.01;

std::exception_ptr no_room() {
  return std::make_exception_ptr(
      OutOfMemory("out of memory: the memory limit leaves no room for this request's tokens"));
}

}  // namespace

Batcher::Batcher(const Model& model, BatchRunner& runner, EngineOptions options,
                 std::size_t logit_rows)
    : runner_(runner),
      pool_(runner.pool()),
      options_(std::move(options)),
      logits_(model, static_cast<std::int64_t>(logit_rows)),
      speculator_(options_, model, pool_),
      encoder_(pool_.info.tower, options_.cache) {}

EngineStats Batcher::stats() const {
  EngineStats stats{running_.size(), waiting_.size(), 0, 0, options_.memory, steps_, preempted_};
  for (const SlotPool* kind : {&pool_.pages, &pool_.windows, &pool_.recurrent}) {
    stats.held_bytes += kind->held_bytes();
    stats.idle_bytes += kind->idle_bytes();
  }
  return stats;
}

std::vector<Update> Batcher::step(Jobs arrived, std::span<const RequestId> cancelled) {
  waiting_.merge(arrived);
  for (const RequestId id : cancelled) {
    if (id == encoder_.owner()) {
      ends_after_tower_ = true;
    } else {
      end(id, StopReason::cancelled);
    }
  }
  updates_ = resume_filtered();
  make_room_to_generate();
  admit();
  find_media();
  bool has_run = false;
  double seconds = 0;
  encoder_.interrupt([&] {
    const Stopwatch watch;
    const std::vector<Part> parts = choose_parts();
    has_run = !parts.empty();
    if (has_run) run(parts);
    seconds = watch.seconds();
  });
  if (encoder_.owner()) {
    wait_for_tower(std::max(seconds, kTowerTurn));
  } else if (!has_run && updates_.empty() && !running_.empty()) {  // All wait for their filters.
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return std::exchange(updates_, {});
}

void Batcher::find_media() {
  if (encoder_.owner() && !running_.contains(*encoder_.owner())) encoder_.cancel();
  Jobs::value_type* next = nullptr;
  for (auto& entry : running_) {
    auto& [id, job] = entry;
    const std::size_t start = job.state->computed();
    PromptMedia::Item* missing = job.sequence.media().next_missing(start);
    // Only the rows that are about to be read take up memory.
    const bool is_due =
        missing != nullptr &&
        missing->places.front() <= start + static_cast<std::size_t>(pool_.info.batch_tokens);
    if (!is_due || id == encoder_.owner() || encoder_.look_up(*missing, job.state->key())) continue;
    if (next == nullptr || (next->first <= last_encoded_ && id > last_encoded_)) next = &entry;
  }
  if (next == nullptr || encoder_.owner()) return;
  auto& [id, job] = *next;
  last_encoded_ = id;
  encoder_.start(id, *job.sequence.media().next_missing(job.state->computed()), job.state->key());
}

void Batcher::wait_for_tower(double seconds) {
  const RequestId id = encoder_.owner().value_or(0);
  if (ends_after_tower_ || !running_.contains(id)) encoder_.cancel();
  try {
    encoder_.wait(seconds);
    // No work outlasts its request, even one that has failed.
    while (encoder_.owner() && !running_.contains(id) && !waiting_.contains(id))
      encoder_.wait(seconds);
  } catch (...) {  // Reading a medium may throw anything.
    fail(id);
  }
  if (!encoder_.owner() && std::exchange(ends_after_tower_, false)) end(id, StopReason::cancelled);
}

void Batcher::fail(RequestId id) {
  if (!running_.contains(id)) throw;  // It went wrong while the job was ending.
  Job& job = running_.at(id);
  if (!job.in_session) return end(id, StopReason::error, std::current_exception());
  job.sequence.drop_drafts();
  job.state->rewind(job.sequence.first_wanted());
  throw;
}

void Batcher::end(RequestId id, StopReason reason, std::exception_ptr error) {
  Jobs::node_type node = running_.contains(id) ? running_.extract(id) : waiting_.extract(id);
  if (!node) return;
  Job& job = node.mapped();
  if (!job.in_session) {
    try {
      if (options_.cache && reason != StopReason::error) job.state->store(*options_.cache);
    } catch (...) {
      reason = StopReason::error;
      error = std::current_exception();
    }
    release(job);
  }
  speculator_.forget(id);
  job.sequence.stats().stop_reason = reason;
  auto [prompt, tokens] = job.sequence.take_news();
  updates_.push_back(
      {id, std::move(prompt), std::move(tokens), job.sequence.stats(), std::move(error)});
}

void Batcher::release(Job& job) {
  job.state->share(/*ended=*/true);
  job.state->rewind(0);
  job.sequence.drop_waiting_logits();
}

/// Gives the job pages up to `end`, if that leaves `headroom` bytes of the budget. Its own windows
/// and recurrent state do not count, so that one job can always run.
bool Batcher::reserve(Job& job, std::size_t end, std::size_t headroom) {
  std::size_t bytes = pool_.pages.held_bytes() + job.state->bytes_to_reserve(end) + headroom;
  for (const auto& [id, other] : running_)
    bytes += &other == &job ? 0 : other.state->bytes_beside_pages(other.sequence.length());
  if (bytes > options_.memory) return false;
  try {
    job.state->reserve(end);
    return true;
  } catch (const OutOfMemory&) {
    if (job.in_session) throw;
    return false;
  }
}

/// Each running job gets a page for its last token, if need be from the youngest.
void Batcher::make_room_to_generate() {
  for (auto next = running_.begin(); next != running_.end();) {
    const RequestId id = next->first;
    if (reserve(next->second, next->second.sequence.length())) {
      ++next;
      continue;
    }
    if (running_.size() == 1) return end(id, StopReason::error, no_room());
    Jobs::node_type youngest = running_.extract(std::prev(running_.end()));
    release(youngest.mapped());
    speculator_.forget(youngest.key());
    waiting_.insert(std::move(youngest));
    ++preempted_;
    next = running_.find(id);
  }
}

void Batcher::admit() {
  for (auto next = waiting_.begin();
       next != waiting_.end() && std::ssize(running_) < options_.parallel;) {
    const auto job = next++;
    if (follows_another(job->second)) continue;
    if (place(job->second)) {
      running_.insert(waiting_.extract(job));
      continue;
    }
    job->second.state->rewind(0);
    if (!running_.empty()) return;  // Smaller ones do not overtake it, or it might wait for ever.
    end(job->first, StopReason::error, no_room());
  }
}

/// Whether a running job is about to compute a page that this one could then share. If so, that job
/// is told to keep a checkpoint where the two part.
bool Batcher::follows_another(const Job& job) {
  const TokenSpan own =
      job.sequence.tokens().first(job.sequence.media().sure_of(job.sequence.first_wanted()));
  for (auto& [id, other] : running_) {
    if (!other.reads_prompt() || other.state->key().digest != job.state->key().digest) continue;
    const TokenSpan theirs = other.sequence.tokens().first(other.sequence.length());
    const auto common =
        static_cast<std::size_t>(std::ranges::mismatch(own, theirs).in1 - own.begin());
    if (common / kPageTokens <= other.state->computed() / kPageTokens) continue;
    other.state->expect_fork(common);
    return true;
  }
  return false;
}

/// Gives the job pages for its whole text, and in them all that has been computed of it before.
bool Batcher::place(Job& job) {
  SequenceState& state = *job.state;
  const std::size_t length = job.sequence.length();
  // A page is left for each running job, or this one would soon be preempted.
  const std::size_t headroom =
      running_.size() * (pool_.pages.slot_bytes() + pool_.windows.slot_bytes()) +
      (running_.empty() ? 0 : state.bytes_beside_pages(length));
  const auto place_from = [&](PrefixCache* cache) {
    const PromptMedia& media = job.sequence.media();
    state.restore(job.sequence.tokens().first(media.sure_of(job.sequence.first_wanted())), cache);
    state.rewind(media.sure_of(state.tokens().size()));
    state.expect_prompt(length);
    state.rewind(state.computed());
    return reserve(job, length, headroom);
  };
  // The cache comes second, or a job that has to wait would read it in every step.
  if (!place_from(nullptr) || (options_.cache && !place_from(options_.cache.get()))) return false;
  if (!std::exchange(job.has_run, true))
    job.sequence.stats().reused_prefix_len = static_cast<std::int64_t>(state.computed());
  return true;
}

std::vector<Batcher::Part> Batcher::choose_parts() {
  std::vector<Stream> generating;
  std::vector<Jobs::value_type*> reading;
  for (auto& entry : running_) {
    Job& job = entry.second;
    const std::size_t start = job.state->computed();
    if (job.sequence.awaits_filter() || job.sequence.media().lacks_row_at(start)) continue;
    if (job.reads_prompt()) {
      reading.push_back(&entry);
    } else {
      generating.push_back({entry.first, &job.sequence, job.state.get()});
    }
  }

  std::vector<Part> parts;
  auto rows = static_cast<std::size_t>(pool_.info.batch_tokens);
  auto logit_rows = static_cast<std::size_t>(logits_.most_rows());
  const auto add = [&](RequestId id, const Job& job) {
    const std::size_t start = job.state->computed();
    const std::size_t first_wanted = job.sequence.first_wanted();
    const std::size_t end = job.sequence.media().end_of_pass(
        start, std::min({job.sequence.tokens().size(), start + rows, first_wanted + logit_rows}));
    if (end == start) return;
    parts.push_back(
        {id,
         {job.state.get(), job.sequence.tokens().subspan(start, end - start),
          end - std::min(end, first_wanted), end - std::min(end, job.sequence.length())}});
    parts.back().piece.media = &job.sequence.media();
    rows -= end - start;
    logit_rows -= parts.back().piece.wanted;
  };

  // A picture whose rows see each other may fill a batch, and so gets a pass of its own.
  for (const auto* entry : reading) {
    const Job& job = entry->second;
    const std::size_t together = job.sequence.media().rows_together(job.state->computed());
    if (together == 0) continue;
    rows = together;
    add(entry->first, job);
    return parts;
  }

  // Beside a prompt, no row is free for a draft token.
  if (reading.empty() || !options_.speculation.back_off) speculator_.draft(generating);
  for (const Stream& stream : generating) {
    Job& job = running_.at(stream.id);
    const std::size_t end = job.sequence.tokens().size();
    if (end > job.sequence.length() && !reserve(job, end)) job.sequence.drop_drafts();
    add(stream.id, job);
  }
  if (!generating.empty()) rows = std::min(rows, static_cast<std::size_t>(options_.prompt_piece));
  // The oldest prompt and the shortest take turns, so that neither waits for the other to end.
  if (steps_ % 2 == 1) {
    std::ranges::sort(reading, {}, [](const auto* entry) {
      const Job& job = entry->second;
      return std::pair(job.sequence.length() - job.state->computed(), entry->first);
    });
  }
  for (const auto* entry : reading) add(entry->first, entry->second);
  // An adapter's matrices are read once for neighbouring rows.
  std::ranges::sort(
      parts, {}, [](const Part& part) { return std::pair(part.piece.state->adapter(), part.id); });
  return parts;
}

void Batcher::run(std::span<const Part> parts) {
  std::vector<Piece> pieces;
  std::size_t rows = 0;
  std::size_t wanted = 0;
  std::size_t drafts = 0;
  for (const Part& part : parts) {
    pieces.push_back(part.piece);
    rows += part.piece.tokens.size();
    wanted += part.piece.wanted;
    drafts += part.piece.drafts;
  }
  ++steps_;
  const Stopwatch watch;
  Tensor features;
  try {
    logits_.compute(runner_, pieces, static_cast<std::int64_t>(wanted));
    if (speculator_.reads_features()) features = runner_.features();
  } catch (...) {
    for (const Part& part : parts) fail(part.id);
    return;
  }
  if (rows == parts.size() + drafts) speculator_.learn(parts.size(), drafts, watch.seconds());

  for (std::int64_t first = 0, row = 0; const auto& [id, piece] : parts) {
    const auto count = static_cast<std::int64_t>(piece.wanted);
    try {
      take(id, first, count,
           features.defined() ? features.slice(row, std::ssize(piece.tokens)) : features);
    } catch (...) {  // A filter may throw anything.
      fail(id);
    }
    first += count;
    row += std::ssize(piece.tokens);
  }
}

void Batcher::take(RequestId id, std::int64_t first_row, std::int64_t rows,
                   const Tensor& features) {
  Job& job = running_.at(id);
  const bool had_answer = job.sequence.has_answer();
  const std::size_t end = job.state->computed();
  const std::size_t right = job.sequence.take(logits_, first_row, rows, end);
  if (right < end) job.state->rewind(right);
  // A recurrent state may have gone further back, and then those features come again.
  if (features.defined() && job.state->computed() == right) {
    const std::size_t first = end - static_cast<std::size_t>(features.shape()[0]);
    speculator_.read({id, &job.sequence, job.state.get()}, first,
                     features.slice(0, static_cast<std::int64_t>(right - first)));
  }
  job.state->share();
  report(id, had_answer);
}

std::vector<Update> Batcher::resume_filtered() {
  for (auto next = running_.begin(); next != running_.end();) {
    const RequestId id = next->first;
    Sequence& sequence = (next++)->second.sequence;
    const bool had_answer = sequence.has_answer();
    try {
      if (sequence.awaits_filter() && sequence.resume()) report(id, had_answer);
    } catch (...) {  // A filter may throw anything.
      fail(id);
    }
  }
  return std::exchange(updates_, {});
}

/// After the job's sequence has taken logits. That may end the job.
void Batcher::report(RequestId id, bool had_answer) {
  Job& job = running_.at(id);
  GenerationStats& stats = job.sequence.stats();
  if (!had_answer) stats.prefill_seconds = job.age.seconds();
  if (had_answer) stats.decode_seconds = job.age.seconds() - stats.prefill_seconds;
  if (job.sequence.stopped()) return end(id, stats.stop_reason);
  job.sequence.start_filter();
  auto [prompt, tokens] = job.sequence.take_news();
  if (!prompt.empty() || !tokens.empty())
    updates_.push_back({id, std::move(prompt), std::move(tokens), stats, {}});
}

}  // namespace anybit::llm
