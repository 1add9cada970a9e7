// A kernel's PTX, made ready to be interpreted. An instruction runs for all lanes of a warp at
// once.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace emulator {

inline constexpr int kLanes = 32;
/// Bit i stands for lane i.
using Mask = std::uint32_t;
inline constexpr Mask kAllLanes = ~Mask{0};

/// What a GPU would refuse, or would get wrong at least sometimes.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Where a value is among a warp's registers, in words. A register has a word for each lane, or two
/// if it is wide. A constant has both forms, since only the instruction knows which it takes.
struct Operand {
  std::uint32_t narrow = 0, wide = 0;
  bool is_wide = false;
};

enum class Space : std::uint8_t { generic, global, shared, local, param };

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);

struct Instruction {
  /// A `collective` needs all lanes of its warp, and a `barrier` all threads of its block.
  enum class Flow : std::uint8_t { next, branch, exit, collective, barrier };

  Handler run = nullptr;
  Flow flow = Flow::next;
  Space space = Space::generic;
  bool is_guarded = false, guard_is_negated = false;
  Operand guard;
  /// In the order of the text, with the members of a vector one by one.
  std::vector<Operand> operands;
  /// For each address, what is added to its operand.
  std::array<std::int64_t, 2> offsets{};
  std::size_t target = 0;
  std::string text;
};

/// An instruction's name, such as `ld.global.v4.u32`.
class Opcode {
 public:
  explicit Opcode(std::string_view text);

  const std::string& name() const { return parts_.front(); }
  bool has(std::string_view part) const;
  /// Part `index`, which counts from the end if it is negative.
  const std::string& operator[](int index) const;

 private:
  std::vector<std::string> parts_;
};

/// Each gives null for an instruction that is not of its kind. They may set its flow and space.
Handler find_arithmetic(const Opcode& opcode, const Instruction& instruction, bool splits);
Handler find_conversion(const Opcode& opcode, const Instruction& instruction);
Handler find_access(const Opcode& opcode, Instruction& instruction);
Handler find_collective(Instruction& instruction);

struct Kernel {
  struct Parameter {
    std::size_t offset, size;
  };
  struct Constant {
    Operand place;
    std::uint64_t bits;
  };

  std::string name;
  std::vector<Instruction> instructions;
  std::vector<Parameter> parameters;
  std::size_t parameter_bytes = 0, local_bytes = 0;
  /// Dynamic shared memory follows it.
  std::size_t static_shared_bytes = 0;
  unsigned most_threads = 1024;
  std::uint32_t register_words = 0;
  std::vector<Constant> constants;
  /// The registers that live from one basic block to another.
  std::vector<Operand> lasting;
  /// Such as `%tid.x`.
  std::map<std::string, Operand> specials;
  bool uses_tensor_cores = false;
};

/// `text` is one `.entry`, and `globals` has the addresses of its module's variables. Throws Fault.
Kernel parse_kernel(std::string_view text, const std::map<std::string, std::uint64_t>& globals);

}  // namespace emulator
