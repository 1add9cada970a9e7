// What the drafters that compute logits have in common. They sample with each stream's own options
// and random numbers, so that their tokens are also right at a temperature.
#pragma once

#include <map>

#include "llm/engine/drafter.hpp"

namespace anybit::llm {

class LogitDrafter : public Drafter {
 public:
  explicit LogitDrafter(const SpeculationOptions& options) : watch_(options.watch) {}

  void follow(const Stream& stream) override;
  double chance(RequestId id) const final { return records_.at(id).usual; }
  double seconds() const final { return seconds_; }
  void propose(std::span<Stream> streams) final;
  void forget(RequestId id) override { records_.erase(id); }

 protected:
  using Streams = std::vector<Stream*>;

  /// Before the first token of a step. Gives whether it can draft for the stream.
  virtual bool prepare(const Stream& stream) = 0;
  /// One batch, with an `offer` for each stream that it serves. Gives those that want more.
  virtual Streams draft_one(const Streams& streams, bool is_first) = 0;
  /// For each stream, after `prepare` or `draft_one` has thrown.
  virtual void drop_state(RequestId id) = 0;

  /// Gives whether the stream wants another.
  bool offer(Stream& stream, std::span<const float> logits);

 private:
  /// How often draft tokens are right, by the probability that the drafter gave them.
  class Calibration {
   public:
    double& chance_at(double probability);

   private:
    static constexpr std::array kBounds{0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97};
    std::array<double, kBounds.size() + 1> chances_{0.3, 0.45, 0.55, 0.7, 0.8, 0.9, 0.96, 0.99};
  };

  struct Drafted {
    std::int32_t token;
    double probability;
  };

  struct Record {
    Calibration calibration;
    /// The chance of a draft token that is still to be made.
    double usual = 0.8;
    /// Its last draft tokens, also one that was not taken, and the position of the first.
    std::vector<Drafted> drafted = {};
    std::size_t drafted_at = 0;
  };

  decltype(SpeculationOptions::watch) watch_;
  std::map<RequestId, Record> records_;
  /// What a new stream starts from.
  Calibration latest_;
  double seconds_ = 0;
};

}  // namespace anybit::llm
