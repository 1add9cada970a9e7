#include "llm/state/slot_pool.hpp"

#include <algorithm>

#include "core/allocator.hpp"

namespace anybit::llm {
namespace {

Tensor bytes_of_slot(const Tensor& tensor, const Slot& slot) {
  const Tensor own = tensor.slice(slot.index(), 1);
  return own.part(0, {DType::u8, {static_cast<std::int64_t>(own.bytes())}});
}

}  // namespace

Slot::Slot(SlotPool* pool, Entries::iterator entry) noexcept : pool_(pool), entry_(entry) {
  if (pool != nullptr && entry->holders++ == 0)
    pool->held_.splice(pool->held_.end(), entry->name ? pool->idle_ : pool->free_, entry);
}

// A free slot goes to the front, so that memory which has been touched is used first.
Slot::~Slot() {
  if (pool_ == nullptr || --entry_->holders > 0) return;
  Entries& list = entry_->name ? pool_->idle_ : pool_->free_;
  list.splice(entry_->name ? list.end() : list.begin(), pool_->held_, entry_);
}

SlotPool::SlotPool(const Model& model, StateKind kind, const Growth& growth)
    : slot_bytes_(model.info().slot_bytes(kind)), growth_(growth) {
  for (const StateTensor& declared : model.info().state) {
    if (declared.kind != kind) continue;
    const TensorType none{declared.slot.dtype, declared.slot.shape.with(0, 0)};
    tensors_.push_back({declared, Tensor::empty(none, model.plan()->input_device(declared.input))});
  }
}

// Tensor by tensor, so that only one exists twice. The new slots are left as they are, since no op
// uses what it has not written, and so they take up no RAM until then.
void SlotPool::grow_to(std::size_t count) {
  if (count == size()) return;
  const auto kept = static_cast<std::int64_t>(size());
  for (auto& [declared, tensor] : tensors_) {
    Tensor larger =
        allocate_tensor({tensor.dtype(), tensor.shape().with(0, static_cast<std::int64_t>(count))},
                        WhenFreed::release, tensor.device());
    copy(tensor.slice(0, kept), larger.slice(0, kept));
    tensor = std::move(larger);
  }
  while (size() < count) free_.push_back({static_cast<std::int32_t>(size())});
}

void SlotPool::reserve(std::size_t count) {
  const std::size_t needed = std::max(held_.size() + count, size());
  if (count <= free_.size() || (needed == size() && needed >= growth_.for_idle)) return;
  const std::size_t most = needed < growth_.for_idle   ? growth_.for_idle
                           : needed <= growth_.ceiling ? growth_.ceiling
                                                       : std::size_t{kMostSlots};
  const std::size_t wanted = std::max(needed / growth_.divisor, growth_.least);
  for (std::size_t more = std::min(wanted, most - std::min(most, needed));; more /= 4) {
    try {
      return grow_to(needed + more);
    } catch (const OutOfMemory&) {
      if (more == 0) throw;
    }
  }
}

void SlotPool::forget_name(Entry& entry) {
  if (const auto name = std::exchange(entry.name, std::nullopt)) named_.erase(*name);
}

Slot SlotPool::take() {
  reserve(1);
  Slot slot(this, (free_.empty() ? idle_ : free_).begin());
  forget_name(*slot.entry_);
  return slot;
}

void SlotPool::make_writable(Slot& slot) {
  if (slot && !slot.has_other_holders()) return forget_name(*slot.entry_);
  Slot own = take();
  for (const auto& [declared, tensor] : tensors_) {
    if (slot) copy(tensor.slice(slot.index(), 1), tensor.slice(own.index(), 1));
  }
  slot = std::move(own);
}

void SlotPool::share(Slot& slot, const Digest& name) {
  if (!slot || slot.entry_->name) return;
  const Entries::iterator named = named_.try_emplace(name, slot.entry_).first->second;
  named->name = name;
  slot = Slot(this, named);
}

Slot SlotPool::find(const Digest& name) {
  const auto found = named_.find(name);
  return found == named_.end() ? Slot() : Slot(this, found->second);
}

void SlotPool::read(const Slot& slot, std::span<std::byte> to) const {
  for (const Part& part : tensors_) {
    const Tensor own = bytes_of_slot(part.tensor, slot);
    copy(own, Tensor::borrow(static_cast<void*>(to.data()), own.type()));
    to = to.subspan(own.bytes());
  }
}

void SlotPool::write(const Slot& slot, std::span<const std::byte> from) {
  for (const Part& part : tensors_) {
    const Tensor own = bytes_of_slot(part.tensor, slot);
    copy(Tensor::borrow(static_cast<const void*>(from.data()), own.type()), own);
    from = from.subspan(own.bytes());
  }
}

// Views that own nothing, or the old tensors would stay alive while they grow. After a growth that
// failed, some tensors are larger than the pool.
void SlotPool::bind(std::span<Tensor> inputs,
                    const std::map<std::size_t, std::size_t>& borrowed) const {
  for (const auto& [declared, tensor] : tensors_) {
    if (!borrowed.empty() && !borrowed.contains(declared.input)) continue;
    inputs[borrowed.empty() ? declared.input : borrowed.at(declared.input)] =
        tensor.slice(0, static_cast<std::int64_t>(size())).unowned();
  }
}

}  // namespace anybit::llm
