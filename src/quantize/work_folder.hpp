// What the quantizer has finished, in a folder beside its output. A run that was stopped goes on
// from there.
#pragma once

#include <chrono>

#include "quantize/stages.hpp"

namespace anybit::quantizer {

class WorkFolder {
 public:
  using Tensors = std::map<std::string, Tensor>;

  /// An output folder that exists has it inside, since its parent may be out of reach.
  static std::filesystem::path place_for(const std::filesystem::path& out);

  /// What was saved there under another key is removed. Throws FileError if it is in use.
  WorkFolder(const std::filesystem::path& out, const Digest& key);
  ~WorkFolder();
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  /// Whole, or not at all.
  void save(const std::string& name, const Tensors& tensors) const;
  /// Views of a mapped file; none if there is no such name.
  Tensors load(const std::string& name) const;
  /// One of those, which must be there. Throws FormatError.
  Tensor tensor(const std::string& name, const std::string& own) const;
  void discard() const;

  /// How far a sweep through the stages has come. `sweep` says all that it depends on.
  struct Checkpoint {
    std::string sweep;
    std::size_t stages_done = 0;
    std::map<std::string, Streams> streams = {};
  };
  /// It skips as many as keep saving to a twentieth of the time.
  void offer(const Checkpoint& checkpoint);
  /// The last that was saved if it is of this sweep, or else one at the start.
  Checkpoint resume(const std::string& sweep) const;

 private:
  std::filesystem::path file_of(const std::string& name) const;

  std::filesystem::path folder_;
  std::string key_;
  int lock_;
  std::chrono::steady_clock::time_point next_checkpoint_;
};

}  // namespace anybit::quantizer
