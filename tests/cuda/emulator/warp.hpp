// A launch while it runs, and the means to write an instruction as a function of one lane.
#pragma once

#include <bit>
#include <cstring>
#include <type_traits>

#include "memory.hpp"

namespace emulator {

struct Launch {
  const Kernel* kernel;
  unsigned blocks, threads;
  std::size_t dynamic_shared_bytes;
  std::vector<std::uint8_t> parameters;
  /// It may start while earlier kernels still run.
  bool is_dependent;
};

/// What the blocks of a launch have in common.
struct Grid {
  const Launch& launch;
  GlobalMemory& memory;
  /// This launch's number, and that of the last one which the host knows to have ended.
  std::uint64_t number, last_ended;
  /// Of the block that is running.
  SharedMemory shared = {};
  std::uint64_t instructions = 0;
};

/// Runs the blocks one at a time, in an order that is neither ascending nor descending. Each warp
/// runs as far ahead of the others as it can. Throws Fault.
void run_grid(Grid& grid);

/// The words in which a register keeps values of type T.
template <class T>
using Word = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

template <class T>
T from_word(Word<T> word) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<T>(word);
  else
    return static_cast<T>(word);
}

template <class T>
Word<T> to_word(T value) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<Word<T>>(value);
  else
    return static_cast<Word<T>>(value);
}

template <class T>
using PerLane = std::array<T, kLanes>;

struct Warp {
  /// Lanes that are at the same instruction.
  struct Path {
    std::size_t next;
    Mask lanes;
    /// For the warp's other lanes, or for the block's other warps.
    bool waits = false;
  };
  struct LateCopy {
    unsigned lane, batch;
    std::uint64_t to;
    std::array<std::uint8_t, 16> bytes;
  };

  Grid& grid;
  unsigned index;
  std::vector<std::uint32_t> registers;
  std::vector<std::uint8_t> local = {};
  std::vector<Path> paths = {};
  std::vector<LateCopy> copies = {};
  /// The batches of copies that each lane has ended.
  PerLane<unsigned> batches = {};
  /// The lanes for which all earlier kernels have ended.
  Mask has_inputs = 0;

  unsigned thread(unsigned lane) const { return index * kLanes + lane; }

  template <class T>
  Word<T>* words(const Operand& operand) {
    return reinterpret_cast<Word<T>*>(registers.data() +
                                      (sizeof(T) == 8 ? operand.wide : operand.narrow));
  }
  /// For the instructions that take registers of either width.
  std::uint64_t bits(const Operand& operand, unsigned lane) {
    return operand.is_wide ? words<std::uint64_t>(operand)[lane]
                           : words<std::uint32_t>(operand)[lane];
  }
  void set_bits(const Operand& operand, unsigned lane, std::uint64_t bits) {
    if (operand.is_wide)
      words<std::uint64_t>(operand)[lane] = bits;
    else
      words<std::uint32_t>(operand)[lane] = static_cast<std::uint32_t>(bits);
  }

  template <class W>
  void write(const Operand& operand, const PerLane<W>& values, Mask mask) {
    W* to = words<W>(operand);
    if (mask == kAllLanes) return static_cast<void>(std::memcpy(to, values.data(), sizeof(values)));
    for (unsigned lane = 0; lane < kLanes; ++lane)
      to[lane] = (mask >> lane & 1) != 0 ? values[lane] : to[lane];
  }
};

template <class Visitor>
void for_each_lane(Mask mask, const Visitor& visit) {
  for (; mask != 0; mask &= mask - 1) visit(static_cast<unsigned>(std::countr_zero(mask)));
}

template <class Function, class Result, class... Sources, std::size_t... kIndex>
Handler lanewise(Result (Function::* /*signature*/)(Sources...) const,
                 std::index_sequence<kIndex...> /*sources*/) {
  return [](Warp& warp, const Instruction& instruction, Mask mask) {
    const std::tuple sources{warp.words<Sources>(instruction.operands[kIndex + 1])...};
    PerLane<Word<Result>> results;
    for (std::size_t lane = 0; lane < kLanes; ++lane)
      results[lane] = to_word(Function()(from_word<Sources>(std::get<kIndex>(sources)[lane])...));
    warp.write(instruction.operands[0], results, mask);
  };
}

template <class Function, class Result, class... Sources>
Handler lanewise(Result (Function::*signature)(Sources...) const) {
  return lanewise(signature, std::index_sequence_for<Sources...>());
}

/// The instruction whose first operand is this function of the others. The function also runs for
/// lanes that are not active, so it must take any values.
template <class Function>
Handler each_lane(Function /*function*/) {
  return lanewise(&Function::operator());
}

/// Gives `find(T{})` for the C++ type of a PTX type. Bits and predicates are unsigned integers.
template <class Find>
Handler with_type(std::string_view type, const Find& find) {
  if (type == "f32") return find(float{});
  if (type == "f64") return find(double{});
  if (type == "s8") return find(std::int8_t{});
  if (type == "s16") return find(std::int16_t{});
  if (type == "s32") return find(std::int32_t{});
  if (type == "s64") return find(std::int64_t{});
  if (type == "u8" || type == "b8") return find(std::uint8_t{});
  if (type == "u16" || type == "b16") return find(std::uint16_t{});
  if (type == "u32" || type == "b32" || type == "pred") return find(std::uint32_t{});
  if (type == "u64" || type == "b64") return find(std::uint64_t{});
  return nullptr;
}

}  // namespace emulator
