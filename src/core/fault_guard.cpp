#include "core/fault_guard.hpp"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <cstdint>

namespace anybit {

/// A signal handler can take no lock, so slots are a list that only grows, and are used again.
struct FaultGuard::Slot {
  std::atomic<bool> taken{true};
  std::atomic<std::byte*> data{nullptr};
  std::atomic<std::size_t> size{0};
  std::atomic<bool> faulted{false};
  Slot* next = nullptr;
};

namespace {

std::atomic<FaultGuard::Slot*> guard_slots{nullptr};
struct sigaction earlier_handler{};

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<std::uintptr_t>(info->si_addr);
  for (FaultGuard::Slot* slot = guard_slots; slot != nullptr; slot = slot->next) {
    std::byte* data = slot->data;
    const std::size_t size = slot->size;
    if (data == nullptr || address - reinterpret_cast<std::uintptr_t>(data) >= size) continue;
    slot->faulted = true;
    if (mmap(data, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data) return;
  }
  if ((earlier_handler.sa_flags & SA_SIGINFO) != 0)
    return earlier_handler.sa_sigaction(signal, info, context);
  sigaction(signal, &earlier_handler, nullptr);
  static_cast<void>(raise(signal));
}

FaultGuard::Slot* take_slot() {
  [[maybe_unused]] static const int installed = [] {
    struct sigaction handler{};
    handler.sa_sigaction = on_bus_error;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    return sigaction(SIGBUS, &handler, &earlier_handler);
  }();
  for (FaultGuard::Slot* slot = guard_slots; slot != nullptr; slot = slot->next) {
    if (!slot->taken.exchange(true)) return slot;
  }
  auto* slot = new FaultGuard::Slot{.next = guard_slots};
  while (!guard_slots.compare_exchange_weak(slot->next, slot)) {
  }
  return slot;
}

}  // namespace

FaultGuard::FaultGuard(std::span<std::byte> mapping) : slot_(take_slot()) {
  slot_->faulted = false;
  slot_->size = mapping.size();
  slot_->data = mapping.data();
}

FaultGuard::~FaultGuard() {
  slot_->data = nullptr;
  slot_->taken = false;
}

bool FaultGuard::faulted() const { return slot_->faulted; }

}  // namespace anybit
