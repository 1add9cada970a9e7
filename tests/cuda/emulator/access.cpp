// The instructions that read and write memory, and those that say when.
#include <algorithm>
#include <cmath>

#include "warp.hpp"

namespace emulator {
namespace {

using Use = SharedMemory::Use;

/// In a generic address, the top bits name the space. They are 0 for global memory.
constexpr int kSpaceShift = 60;

template <Space kSpace>
constexpr std::uint64_t kWindow = std::uint64_t{static_cast<std::uint8_t>(kSpace)} << kSpaceShift;

std::uint8_t* in_global(Warp& warp, unsigned lane, std::uint64_t address, std::size_t size,
                        Use use) {
  Grid& grid = warp.grid;
  GlobalMemory::Buffer& buffer = grid.memory.buffer_of(address);
  if ((warp.has_inputs >> lane & 1) == 0 &&
      (use != Use::read || buffer.written_by > grid.last_ended))
    throw Fault(
        "a dependent launch uses what earlier kernels may use, and has not waited for them");
  if (use != Use::read) buffer.written_by = grid.number;
  return grid.memory.at(address, size);
}

std::uint8_t* locate(Warp& warp, unsigned lane, Space space, std::uint64_t address,
                     std::size_t size, Use use) {
  if ((address & (size - 1)) != 0)
    throw Fault("the address of " + std::to_string(size) + " bytes is misaligned");
  if (space == Space::generic) {
    space = static_cast<Space>(address >> kSpaceShift);
    address &= (std::uint64_t{1} << kSpaceShift) - 1;
  }
  if (space == Space::shared) return warp.grid.shared.at(address, size, use, warp.thread(lane));
  if (space != Space::local && space != Space::param)
    return in_global(warp, lane, address, size, use);
  const Launch& launch = warp.grid.launch;
  const std::size_t all =
      space == Space::local ? launch.kernel->local_bytes : launch.parameters.size();
  if (address > all || size > all - address) GlobalMemory::refuse_range(address, size, all);
  if (space == Space::local) return warp.local.data() + lane * all + address;
  return const_cast<std::uint8_t*>(launch.parameters.data()) + address;
}

/// Of the instruction's first or second address, whose register is operand `index`.
std::uint64_t address_of(Warp& warp, const Instruction& instruction, unsigned lane,
                         std::size_t index, std::size_t which = 0) {
  const Operand& base = instruction.operands[index];
  const std::uint64_t sum =
      warp.bits(base, lane) + static_cast<std::uint64_t>(instruction.offsets[which]);
  return base.is_wide ? sum : static_cast<std::uint32_t>(sum);
}

template <class T>
void load(Warp& warp, const Instruction& instruction, Mask mask) {
  const std::size_t count = instruction.operands.size() - 1;
  for_each_lane(mask, [&](unsigned lane) {
    const std::uint8_t* from =
        locate(warp, lane, instruction.space, address_of(warp, instruction, lane, count),
               count * sizeof(T), Use::read);
    for (std::size_t i = 0; i < count; ++i) {
      T value;
      std::memcpy(&value, from + i * sizeof(T), sizeof(T));
      if constexpr (std::is_floating_point_v<T>)
        warp.set_bits(instruction.operands[i], lane, to_word(value));
      else
        warp.set_bits(instruction.operands[i], lane,
                      static_cast<std::uint64_t>(std::int64_t{0} + value));
    }
  });
}

template <class T>
void store(Warp& warp, const Instruction& instruction, Mask mask) {
  const std::size_t count = instruction.operands.size() - 1;
  for_each_lane(mask, [&](unsigned lane) {
    std::uint8_t* to = locate(warp, lane, instruction.space, address_of(warp, instruction, lane, 0),
                              count * sizeof(T), Use::write);
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t bits = warp.bits(instruction.operands[i + 1], lane);
      std::memcpy(to + i * sizeof(T), &bits, sizeof(T));
    }
  });
}

/// `Change` gives the new value from the old one and the instruction's last two operands.
template <class T, class Change>
Handler atomic(Change /*change*/) {
  return [](Warp& warp, const Instruction& instruction, Mask mask) {
    for_each_lane(mask, [&](unsigned lane) {
      std::uint8_t* place = locate(warp, lane, instruction.space,
                                   address_of(warp, instruction, lane, 1), sizeof(T), Use::atomic);
      const auto value_of = [&](const Operand& operand) {
        return from_word<T>(warp.words<T>(operand)[lane]);
      };
      T old;
      std::memcpy(&old, place, sizeof(T));
      const T changed =
          Change()(old, value_of(instruction.operands[2]), value_of(instruction.operands.back()));
      std::memcpy(place, &changed, sizeof(T));
      warp.words<T>(instruction.operands[0])[lane] = to_word(old);
    });
  };
}

template <class T>
Handler find_atomic(const Opcode& op) {
  if constexpr (std::is_same_v<T, float>) {
    const auto add = [](T old, T a, T /*b*/) {
      const auto flushed = [](T x) {
        return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
      };
      return flushed(flushed(old) + flushed(a));
    };
    return op.has("add") ? atomic<T>(add) : nullptr;
  } else if constexpr (sizeof(T) >= 4) {
    if (op.has("add")) return atomic<T>([](T old, T a, T /*b*/) { return old + a; });
    if constexpr (std::is_integral_v<T>) {
      if (op.has("exch")) return atomic<T>([](T /*old*/, T a, T /*b*/) { return a; });
      if (op.has("cas")) return atomic<T>([](T old, T a, T b) { return old == a ? b : old; });
      if (op.has("min")) return atomic<T>([](T old, T a, T /*b*/) { return std::min(old, a); });
      if (op.has("max")) return atomic<T>([](T old, T a, T /*b*/) { return std::max(old, a); });
      if (op.has("and")) return atomic<T>([](T old, T a, T /*b*/) { return old & a; });
      if (op.has("or")) return atomic<T>([](T old, T a, T /*b*/) { return old | a; });
      if (op.has("xor")) return atomic<T>([](T old, T a, T /*b*/) { return old ^ a; });
    }
  }
  return nullptr;
}

// A copy arrives as late as it may: when its own thread waits for it.
void start_copy(Warp& warp, const Instruction& instruction, Mask mask) {
  for_each_lane(mask, [&](unsigned lane) {
    Warp::LateCopy copy{lane, warp.batches[lane], address_of(warp, instruction, lane, 0)};
    const std::size_t size = copy.bytes.size();
    if (warp.bits(instruction.operands.back(), lane) != size)
      throw Fault("it copies 16 bytes or none");
    std::memcpy(copy.bytes.data(),
                locate(warp, lane, Space::global, address_of(warp, instruction, lane, 1, 1), size,
                       Use::read),
                size);
    locate(warp, lane, Space::shared, copy.to, size, Use::start_copy);
    warp.copies.push_back(copy);
  });
}

void end_batch(Warp& warp, const Instruction& /*instruction*/, Mask mask) {
  for_each_lane(mask, [&](unsigned lane) { ++warp.batches[lane]; });
}

void wait_for_copies(Warp& warp, const Instruction& instruction, Mask mask) {
  const std::uint64_t left = warp.bits(instruction.operands[0], 0);
  std::erase_if(warp.copies, [&](const Warp::LateCopy& copy) {
    if ((mask >> copy.lane & 1) == 0 || copy.batch + left >= warp.batches[copy.lane]) return false;
    std::ranges::copy(copy.bytes, locate(warp, copy.lane, Space::shared, copy.to, copy.bytes.size(),
                                         Use::end_copy));
    return true;
  });
}

template <Space kSpace>
Handler find_window(const Opcode& op) {
  if (op.has("to"))
    return each_lane([](std::uint64_t address) { return address - kWindow<kSpace>; });
  return each_lane([](std::uint64_t address) { return address + kWindow<kSpace>; });
}

void do_nothing(Warp& /*warp*/, const Instruction& /*instruction*/, Mask /*mask*/) {}

}  // namespace

Handler find_access(const Opcode& op, Instruction& instruction) {
  const std::string& name = op.name();
  const Space space = instruction.space = op.has("shared")   ? Space::shared
                                          : op.has("local")  ? Space::local
                                          : op.has("param")  ? Space::param
                                          : op.has("global") ? Space::global
                                                             : Space::generic;
  if (name == "ld") return with_type(op[-1], []<class T>(T /*any*/) -> Handler { return load<T>; });
  if (name == "st")
    return with_type(op[-1], []<class T>(T /*any*/) -> Handler { return store<T>; });
  if (name == "atom")
    return with_type(op[-1], [&]<class T>(T /*any*/) { return find_atomic<T>(op); });
  if (name == "cp" && op.has("commit_group")) return end_batch;
  if (name == "cp" && op.has("wait_group")) return wait_for_copies;
  if (name == "cp" && op.has("cg") && instruction.operands.size() == 3) return start_copy;
  if (name == "cvta") {
    return space == Space::shared  ? find_window<Space::shared>(op)
           : space == Space::local ? find_window<Space::local>(op)
           : space == Space::param ? find_window<Space::param>(op)
                                   : find_window<Space::generic>(op);
  }
  if (name == "griddepcontrol" && op.has("wait"))
    return
        [](Warp& warp, const Instruction& /*instruction*/, Mask mask) { warp.has_inputs |= mask; };
  // Blocks and kernels run one at a time, so there is nothing to order or to allow.
  return name == "griddepcontrol" || name == "fence" ? do_nothing : nullptr;
}

}  // namespace emulator
