#include "llm/engine/batcher.hpp"

#include <algorithm>
#include <thread>

#include "anybit/core/memory.hpp"
#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// The most rows of a step that get logits: two for each sequence.
constexpr std::int64_t kLogitRows = 2 * Model::kBatchSequences;
/// Without a stated budget, the pool grows no further than this for pages that nobody holds.
constexpr std::size_t kSpareBytes = std::size_t{256} << 20;

EngineOptions checked(const EngineOptions& options) {
  const auto check = [](const char* name, std::int64_t value, std::int64_t most) {
    if (value < 1 || value > most)
      throw InvalidArgument(concat(name, " is ", value, ", but must be from 1 to ", most));
  };
  check("parallel", options.parallel, Model::kBatchSequences);
  check("prompt_piece", options.prompt_piece, Model::kBatchTokens);
  return options;
}

PagePool make_pool(const Model& model, std::size_t budget, std::size_t page_bytes) {
  expect_generator(model);
  const std::size_t limit = get_memory_limit();
  const std::size_t left = limit - std::min(limit, get_memory_by_device().front().figures.active);
  const std::size_t bytes = budget != 0 ? budget : std::max(left / 2, page_bytes);
  if (bytes < page_bytes) {
    throw InvalidArgument(concat("the memory budget is ", bytes, " bytes, but ", kPageTokens,
                                 " tokens take ", page_bytes));
  }
  const std::size_t most = std::min<std::size_t>(bytes / page_bytes, kMostPages);
  return {model, most, std::min(most, (budget != 0 ? budget : kSpareBytes) / page_bytes)};
}

std::exception_ptr no_room() {
  return std::make_exception_ptr(
      OutOfMemory("out of memory: the memory limit leaves no room for this request's tokens"));
}

}  // namespace

Digest Job::next_name() const {
  const auto page = sequence.tokens().subspan(names.size() * kPageTokens, kPageTokens);
  return (names.empty() ? key.digest : names.back()).then(Digest::of(std::as_bytes(page)));
}

Batcher::Batcher(std::shared_ptr<const Model> model, const EngineOptions& options)
    : model_(std::move(model)),
      options_(checked(options)),
      page_bytes_(std::max<std::size_t>(kPageTokens * model_->info().state_bytes_per_token(), 1)),
      runner_(*model_, options.parallel),
      logits_(Tensor::empty(DType::f32, {kLogitRows, model_->info().vocab_size})),
      speculator_(options.speculation, *model_),
      pool_(make_pool(*model_, options.memory, page_bytes_)),
      context_(std::min(model_->info().context_length,
                        static_cast<std::int64_t>(pool_.limit() * kPageTokens))),
      shares_pages_(model_->info().cells.empty()) {}

Job Batcher::make_job(Request request) const {
  const ModelInfo& info = model_->info();
  CacheKey key = info.cache_key;
  std::int32_t adapter = 0;
  if (!request.adapter.empty()) {
    const auto found = info.adapters.find(request.adapter);
    if (found == info.adapters.end())
      throw InvalidArgument(concat("the model was loaded with no adapter named ", request.adapter));
    adapter = static_cast<std::int32_t>(std::distance(info.adapters.begin(), found)) + 1;
    key = found->second;
  }
  if (request.cache_scope) {
    key = {key.digest.then(Digest::of("scope " + *request.cache_scope)), key.bytes_per_token,
           key.label + ", in a scope", kPageTokens};
  }
  return {{std::move(request), info, context_}, adapter, std::move(key)};
}

EngineStats Batcher::stats() {
  return {running_.size(),
          waiting_.size(),
          pool_.held() * page_bytes_ + runner_.cells().held_bytes(),
          pool_.idle() * page_bytes_,
          pool_.limit() * page_bytes_,
          steps_,
          set_aside_};
}

std::vector<Update> Batcher::step(Jobs arrived, std::span<const RequestId> cancelled) {
  waiting_.merge(arrived);
  for (const RequestId id : cancelled) end(id, StopReason::cancelled);
  resume_filtered();
  make_room_to_generate();
  admit();
  std::size_t guesses = 0;
  const std::vector<Part> parts = choose_parts(guesses);
  if (!parts.empty()) run(parts, guesses);
  if (parts.empty() && updates_.empty() && !running_.empty())  // All wait for their filters.
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  return std::exchange(updates_, {});
}

void Batcher::end(RequestId id, StopReason reason, std::exception_ptr error) {
  Jobs::node_type node = running_.contains(id) ? running_.extract(id) : waiting_.extract(id);
  if (!node) return;
  Job& job = node.mapped();
  if (options_.cache && reason != StopReason::error) {
    if (job.trail) job.trail->store(*options_.cache, job.key, job.sequence.tokens());
    pool_.cache().store(*options_.cache, job.key, job.sequence.tokens().first(job.computed),
                        job.pages);
  }
  drop_pages(job);
  job.sequence.stats().stop_reason = reason;
  auto [prompt, tokens] = job.sequence.take_news();
  updates_.push_back(
      {id, std::move(prompt), std::move(tokens), job.sequence.stats(), std::move(error)});
}

void Batcher::drop_pages(Job& job) {
  pool_.release(job.pages);
  job.computed = 0;
  job.names.clear();
  job.trail.reset();
  job.sequence.drop_waiting_logits();
}

/// Each running job gets a page for its last token, if need be from the youngest.
void Batcher::make_room_to_generate() {
  for (auto next = running_.begin(); next != running_.end();) {
    const RequestId id = next->first;
    if (pool_.extend(next->second.pages, next->second.sequence.length())) {
      ++next;
      continue;
    }
    Jobs::node_type youngest = running_.extract(std::prev(running_.end()));
    drop_pages(youngest.mapped());
    waiting_.insert(std::move(youngest));
    ++set_aside_;
    next = running_.find(id);
  }
}

void Batcher::admit() {
  for (auto next = waiting_.begin();
       next != waiting_.end() && std::ssize(running_) < options_.parallel;) {
    const auto job = next++;
    if (shares_pages_ && follows_another(job->second)) continue;
    if (place(job->second)) {
      running_.insert(waiting_.extract(job));
    } else if (running_.empty()) {
      end(job->first, StopReason::error, no_room());
    } else {
      return;  // Smaller ones do not overtake it, or it might wait for ever.
    }
  }
}

/// Whether a running job is about to compute a page that this one could then share.
bool Batcher::follows_another(const Job& job) const {
  const auto own = job.sequence.tokens().first(job.sequence.first_wanted());
  return std::ranges::any_of(running_, [&](const auto& entry) {
    const Job& other = entry.second;
    const std::size_t end = (other.names.size() + 1) * kPageTokens;
    return other.reads_prompt() && other.key.digest == job.key.digest &&
           end <= std::min(own.size(), other.sequence.length()) &&
           std::ranges::equal(own.first(end), other.sequence.tokens().first(end));
  });
}

/// Gives the job pages for its whole text, and in them all that has been computed of it before.
bool Batcher::place(Job& job) {
  const std::size_t reusable = job.sequence.first_wanted();
  while (job.computed + kPageTokens <= reusable && pool_.share(job.next_name(), job.pages)) {
    job.names.push_back(job.next_name());
    job.computed += kPageTokens;
  }
  // A page is left for each running job, or this one would soon be set aside. Their cells count
  // too.
  const std::size_t needed = (job.sequence.length() - job.computed + kPageTokens - 1) / kPageTokens;
  const std::size_t each = 1 + model_->info().fixed_state_bytes() / page_bytes_;
  if (pool_.held() + needed + running_.size() * each > pool_.limit() ||
      !pool_.extend(job.pages, job.sequence.length())) {
    drop_pages(job);
    return false;
  }
  if (options_.cache) {
    const std::size_t shared = job.computed;
    const auto take = [&](const PrefixCache::Segment& segment, std::size_t end) {
      pool_.cache().write(segment, std::max(shared, segment.first), end, job.pages);
    };
    job.computed =
        options_.cache->restore(job.key, job.sequence.tokens().first(reusable), shared, take);
    name_full_pages(job);
  }
  if (!shares_pages_) place_trail(job);
  if (!std::exchange(job.has_run, true))
    job.sequence.stats().reused_prefix_len = static_cast<std::int64_t>(job.computed);
  return true;
}

/// Of what the job's pages hold, only the part up to a checkpoint counts as computed.
void Batcher::place_trail(Job& job) {
  job.trail = Trail::make(model_->info(), runner_.cells(), job.key.step);
  if (options_.cache) {
    try {
      job.trail->restore(*options_.cache, job.key, job.sequence.tokens().first(job.computed));
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): its first step will say so.
    }
    job.trail->expect_prompt(job.computed, job.sequence.length());
  }
  job.computed = job.trail->reach();
}

void Batcher::name_full_pages(Job& job) {
  while (shares_pages_ && (job.names.size() + 1) * kPageTokens <= job.computed) {
    job.names.push_back(job.next_name());
    pool_.name(job.pages[job.names.size() - 1], job.names.back());
  }
}

std::vector<Batcher::Part> Batcher::choose_parts(std::size_t& guesses) {
  std::vector<Jobs::value_type*> generating;
  std::vector<Jobs::value_type*> reading;
  for (auto& entry : running_) {
    if (!entry.second.sequence.awaits_filter())
      (entry.second.reads_prompt() ? reading : generating).push_back(&entry);
  }
  if (!generating.empty() && drafted_for_ != generating.front()->first) {
    drafted_for_ = generating.front()->first;
    speculator_.turn_to(generating.front()->second.key,
                        generating.front()->second.sequence.tokens());
  }

  std::vector<Part> parts;
  auto rows = static_cast<std::size_t>(Model::kBatchTokens);
  auto logit_rows = static_cast<std::size_t>(kLogitRows);
  const auto add = [&](const Jobs::value_type& entry, std::size_t most) {
    const Job& job = entry.second;
    const std::size_t first_wanted = job.sequence.first_wanted();
    const std::size_t end =
        std::min({job.sequence.tokens().size(), job.computed + most, first_wanted + logit_rows});
    if (end == job.computed) return;
    const auto tokens = job.sequence.tokens().subspan(job.computed, end - job.computed);
    const std::size_t wanted = end - std::min(end, first_wanted);
    const std::size_t guessed = end - std::min(end, job.sequence.length());
    parts.push_back(
        {entry.first,
         {tokens, job.computed, wanted, job.pages, job.adapter, job.trail.get(), guessed}});
    rows -= tokens.size();
    logit_rows -= wanted;
  };

  for (auto* entry : generating) {
    Job& job = entry->second;
    // Beside a prompt, no row is free.
    if (reading.empty() || !options_.speculation.back_off) {
      speculator_.guess(job.sequence, generating.size(), entry == generating.front());
      if (!pool_.extend(job.pages, job.sequence.tokens().size())) job.sequence.drop_guesses();
      guesses += job.sequence.tokens().size() - job.sequence.length();
    }
    add(*entry, rows);
  }
  if (!generating.empty()) rows = std::min(rows, static_cast<std::size_t>(options_.prompt_piece));
  // The oldest prompt and the shortest take turns, so that neither waits for the other to end.
  if (steps_ % 2 == 1) {
    std::ranges::sort(reading, {}, [](const auto* entry) {
      return std::pair(entry->second.sequence.length() - entry->second.computed, entry->first);
    });
  }
  for (const auto* entry : reading) add(*entry, rows);
  // An adapter's matrices are read once for neighbouring rows.
  std::ranges::sort(parts, {},
                    [](const Part& part) { return std::pair(part.piece.adapter, part.id); });
  return parts;
}

void Batcher::run(std::span<const Part> parts, std::size_t guesses) {
  std::vector<Piece> pieces;
  std::size_t rows = 0;
  std::size_t wanted = 0;
  for (const Part& part : parts) {
    pieces.push_back(part.piece);
    rows += part.piece.tokens.size();
    wanted += part.piece.wanted;
  }
  ++steps_;
  const Stopwatch watch;
  try {
    runner_.run(pieces, pool_.cache(), logits_.slice(0, static_cast<std::int64_t>(wanted)));
  } catch (const Error&) {
    for (const Part& part : parts) end(part.id, StopReason::error, std::current_exception());
    return;
  }
  if (rows == parts.size() + guesses) speculator_.learn(parts.size(), guesses, watch.seconds());

  std::int64_t first = 0;
  for (const Part& part : parts) {
    const auto count = static_cast<std::int64_t>(part.piece.wanted);
    try {
      take(part, logits_.slice(first, count));
    } catch (...) {  // A filter may throw anything.
      end(part.id, StopReason::error, std::current_exception());
    }
    first += count;
  }
}

void Batcher::take(const Part& part, const Tensor& logits) {
  Job& job = running_.at(part.id);
  const bool had_answer = job.sequence.has_answer();
  job.computed = job.sequence.take(logits, part.piece.start + part.piece.tokens.size());
  if (job.trail) {
    job.trail->back_to(job.computed);
    job.computed = job.trail->reach();
  }
  name_full_pages(job);
  report(part.id, had_answer);
}

void Batcher::resume_filtered() {
  for (auto next = running_.begin(); next != running_.end();) {
    const RequestId id = next->first;
    Sequence& sequence = (next++)->second.sequence;
    const bool had_answer = sequence.has_answer();
    try {
      if (sequence.awaits_filter() && sequence.resume()) report(id, had_answer);
    } catch (...) {  // A filter may throw anything.
      end(id, StopReason::error, std::current_exception());
    }
  }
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
