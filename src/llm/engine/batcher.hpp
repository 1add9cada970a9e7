// Decides what each step computes. A job goes this way, and the oldest goes first:
//
//   waiting ──► running: reads its prompt in pieces, then generates ──► its last update
//      ▲           │
//      └───────────┘ preempted, when an older one needs its memory
//
// A job that was preempted reads its own text again, as a prompt. That gives the same bits.
// A job whose token filter is still at work keeps its logits, and sits out steps until it is done.
// One that has come to a picture sits out steps until the tower has encoded that.
#pragma once

#include <map>

#include "llm/batch.hpp"
#include "llm/engine/media_encoder.hpp"
#include "llm/engine/speculator.hpp"

namespace anybit::llm {

struct Job {
  Sequence sequence;
  std::shared_ptr<SequenceState> state;
  /// The state is a session's, which stores it and keeps it when the job has ended. Whatever goes
  /// wrong is then thrown to the caller of `step`, and the next step tries again.
  bool in_session = false;
  bool has_run = false;
  Stopwatch age = {};

  bool reads_prompt() const { return state->computed() + 1 < sequence.length(); }
};

/// For one thread at a time.
class Batcher {
 public:
  using Jobs = std::map<RequestId, Job>;

  /// The jobs' states are in the runner's pool, of which they hold at most `options.memory` bytes.
  /// A step gives logits for at most `logit_rows` tokens.
  Batcher(const Model& model, BatchRunner& runner, EngineOptions options, std::size_t logit_rows);

  std::vector<Update> step(Jobs arrived = {}, std::span<const RequestId> cancelled = {});
  /// Only the first part of a step: picks the tokens whose masks have come.
  std::vector<Update> resume_filtered();
  EngineStats stats() const;
  Job& running(RequestId id) { return running_.at(id); }

 private:
  struct Part {
    RequestId id;
    Piece piece;
  };

  bool reserve(Job& job, std::size_t end, std::size_t headroom = 0);
  void make_room_to_generate();
  void admit();
  bool follows_another(const Job& job);
  bool place(Job& job);
  static void release(Job& job);
  /// Gives the running jobs their media's next rows, or lets the tower begin on some.
  void find_media();
  void wait_for_tower(double seconds);
  std::vector<Part> choose_parts();
  void run(std::span<const Part> parts);
  /// `features` are undefined, or have a row for each of the job's tokens in the step.
  void take(RequestId id, std::int64_t first_row, std::int64_t rows, const Tensor& features);
  void report(RequestId id, bool had_answer);
  /// In a `catch` block.
  void fail(RequestId id);
  void end(RequestId id, StopReason reason, std::exception_ptr error = {});

  BatchRunner& runner_;
  StatePool& pool_;
  EngineOptions options_;
  LogitRows logits_;
  Speculator speculator_;
  Jobs waiting_;
  Jobs running_;
  MediaEncoder encoder_;
  /// The encoder's owner is cancelled. To wait for that would stall the others.
  bool ends_after_tower_ = false;
  /// The jobs take turns at the tower.
  RequestId last_encoded_ = 0;
  std::vector<Update> updates_;
  std::uint64_t steps_ = 0;
  std::uint64_t preempted_ = 0;
};

}  // namespace anybit::llm
