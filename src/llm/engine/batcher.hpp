// Decides what each step computes. A job goes this way, and the oldest goes first:
//
//   waiting ──► running: reads its prompt in pieces, then generates ──► its last update
//      ▲           │
//      └───────────┘ set aside, when an older one needs its pages
//
// A job that was set aside reads its own text again, as a prompt. That gives the same bits.
// A job whose token filter is still at work keeps its logits, and sits out steps until it is done.
#pragma once

#include <map>

#include "anybit/llm/engine.hpp"
#include "llm/batch.hpp"
#include "llm/engine/page_pool.hpp"
#include "llm/engine/speculator.hpp"

namespace anybit::llm {

struct Job {
  Sequence sequence;
  /// As in `Piece`, and the key of its state.
  std::int32_t adapter;
  CacheKey key;

  PagePool::Pages pages = {};
  /// The positions whose keys and values are in those.
  std::size_t computed = 0;
  /// The names of its full pages.
  std::vector<Digest> names = {};
  /// While it runs, on a model that has cells.
  std::unique_ptr<Trail> trail = {};
  bool has_run = false;
  Stopwatch age = {};

  bool reads_prompt() const { return computed + 1 < sequence.length(); }
  /// The name of its next page, which its text must fill.
  Digest next_name() const;
};

/// For one thread at a time, but for its const members.
class Batcher {
 public:
  using Jobs = std::map<RequestId, Job>;

  Batcher(std::shared_ptr<const Model> model, const EngineOptions& options);

  /// Throws InvalidArgument.
  Job make_job(Request request) const;
  std::int64_t context_length() const { return context_; }

  std::vector<Update> step(Jobs arrived, std::span<const RequestId> cancelled);
  EngineStats stats();

 private:
  struct Part {
    RequestId id;
    Piece piece;
  };

  void admit();
  bool follows_another(const Job& job) const;
  bool place(Job& job);
  void place_trail(Job& job);
  void make_room_to_generate();
  void drop_pages(Job& job);
  std::vector<Part> choose_parts(std::size_t& guesses);
  void run(std::span<const Part> parts, std::size_t guesses);
  void take(const Part& part, const Tensor& logits);
  void resume_filtered();
  void report(RequestId id, bool had_answer);
  void name_full_pages(Job& job);
  void end(RequestId id, StopReason reason, std::exception_ptr error = {});

  std::shared_ptr<const Model> model_;
  EngineOptions options_;
  std::size_t page_bytes_;
  BatchRunner runner_;
  Tensor logits_;
  Speculator speculator_;
  PagePool pool_;
  std::int64_t context_;
  /// Not with cells: from its checkpoint on, a job writes its pages again.
  bool shares_pages_;
  Jobs waiting_;
  Jobs running_;
  std::vector<Update> updates_;
  /// The job that the draft model has last guessed for.
  RequestId drafted_for_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t set_aside_ = 0;
};

}  // namespace anybit::llm
