// The tensors of one kind of state, and who holds each part of them.
//
// A *slot* is one index along the first dimension of every tensor: a page of keys and values for
// all layers, or one whole recurrent state. Any number of sequences may hold a slot, and none
// writes to it while another holds it. A slot may get a name that stands for its contents, so that
// others can find it. A named slot that nobody holds is *idle*: it stays until its memory is
// needed.
#pragma once

#include <list>
#include <map>
#include <utility>

#include "anybit/llm/model.hpp"

namespace anybit::llm {

/// The most slots that a plan takes in a tensor of state.
inline constexpr std::int64_t kMostSlots = std::int64_t{1} << 22;

/// For one thread at a time. It must outlive its slots.
class SlotPool {
  struct Entry {
    std::int32_t index;
    int holders = 0;
    std::optional<Digest> name = {};
  };
  using Entries = std::list<Entry>;

 public:
  /// Holds a slot, or none. A copy holds the same one.
  class Slot {
   public:
    Slot() = default;
    Slot(const Slot& other) noexcept : Slot(other.pool_, other.entry_) {}
    Slot(Slot&& other) noexcept
        : pool_(std::exchange(other.pool_, nullptr)), entry_(other.entry_) {}
    Slot& operator=(Slot other) noexcept {
      std::swap(pool_, other.pool_);
      std::swap(entry_, other.entry_);
      return *this;
    }
    ~Slot();

    explicit operator bool() const { return pool_ != nullptr; }
    std::int32_t index() const { return entry_->index; }
    bool has_other_holders() const { return entry_->holders > 1; }

   private:
    friend class SlotPool;
    Slot(SlotPool* pool, Entries::iterator entry) noexcept;

    SlotPool* pool_ = nullptr;
    Entries::iterator entry_;
  };

  /// When a pool must grow, it takes some slots more, so that the copying stays linear in all.
  struct Growth {
    /// It takes its size divided by this, and at least `least`,
    std::size_t divisor, least;
    /// but stops at this size, which it is not expected to outgrow.
    std::size_t ceiling;
    /// Up to this size, it would rather grow than reuse an idle slot.
    std::size_t for_idle = 0;
  };

  /// It has no slots yet. Each tensor is on the device of the op that changes it.
  SlotPool(const Model& model, StateKind kind, const Growth& growth);
  SlotPool(const SlotPool&) = delete;
  SlotPool& operator=(const SlotPool&) = delete;

  /// Whether the model has any state of this kind.
  bool is_used() const { return !tensors_.empty(); }
  /// Whether one more slot can be taken without growing past the ceiling.
  bool has_room() const { return !is_used() || held_.size() < std::max(size(), growth_.ceiling); }
  std::size_t slot_bytes() const { return slot_bytes_; }
  std::size_t held() const { return held_.size(); }
  std::size_t held_bytes() const { return held_.size() * slot_bytes_; }
  std::size_t idle_bytes() const { return idle_.size() * slot_bytes_; }

  /// Makes sure that so many slots can be taken. This and the next two throw OutOfMemory.
  void reserve(std::size_t count);
  Slot take();
  /// Makes `slot` one that nobody else holds or can find. It keeps its contents, if it had any.
  void make_writable(Slot& slot);
  /// Gives `slot` this name. If another has it already, `slot` becomes that one.
  void share(Slot& slot, const Digest& name);
  Slot find(const Digest& name);

  /// A slot's bytes, tensor by tensor.
  void read(const Slot& slot, std::span<std::byte> to) const;
  void write(const Slot& slot, std::span<const std::byte> from);

  struct Part {
    StateTensor declared;
    Tensor tensor;
  };
  std::span<const Part> parts() const { return tensors_; }
  /// Puts the tensors among the inputs of the model's plan, or of one that has `borrowed` some, as
  /// in `ModelInfo`.
  void bind(std::span<Tensor> inputs, const std::map<std::size_t, std::size_t>& borrowed) const;

 private:
  std::size_t size() const { return free_.size() + idle_.size() + held_.size(); }
  void grow_to(std::size_t count);
  void forget_name(Entry& entry);

  std::vector<Part> tensors_;
  std::size_t slot_bytes_;
  Growth growth_;
  /// Each slot is in one of these. The first of `idle_` has been so for longest.
  Entries free_, idle_, held_;
  std::map<Digest, Entries::iterator> named_;
};

using Slot = SlotPool::Slot;

}  // namespace anybit::llm
