// Reads as much of PTX as nvcc writes for kernels that call no functions.
#include <algorithm>
#include <cctype>
#include <ranges>

#include "program.hpp"

namespace emulator {
namespace {

using Words = std::vector<std::string>;

/// Names and numbers, and every other character by itself. Comments are left out.
Words split_into_words(std::string_view text) {
  const auto is_inner = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_$%.:").find(c) != std::string_view::npos;
  };
  Words words;
  for (std::size_t i = 0; i < text.size();) {
    if (text.substr(i, 2) == "//") {
      i = text.find('\n', i);
      continue;
    }
    std::size_t end = i + 1;
    while ((is_inner(text[i]) || text[i] == '-') && end < text.size() && is_inner(text[end])) ++end;
    if (std::isspace(static_cast<unsigned char>(text[i])) == 0)
      words.emplace_back(text.substr(i, end - i));
    i = end;
  }
  return words;
}

bool is_number(const std::string& word) {
  return word[0] == '-' || std::isdigit(static_cast<unsigned char>(word[0])) != 0;
}

/// Floats are written as their bits, behind 0f or 0d.
std::uint64_t bits_of_number(const std::string& word) {
  const bool is_float = word.size() > 2 && word[0] == '0' && (word[1] == 'f' || word[1] == 'd');
  return is_float ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
}

class Parser {
 public:
  Parser(std::string_view text, const std::map<std::string, std::uint64_t>& globals)
      : words_(split_into_words(text)), symbols_(globals) {}

  Kernel parse() && {
    read_header();
    while (next_ < words_.size() && !scopes_.empty()) read_statement();
    kernel_.static_shared_bytes = (kernel_.static_shared_bytes + 15) / 16 * 16;
    place_registers();
    for (std::size_t i = 0; i < statements_.size(); ++i)
      complete(statements_[i], kernel_.instructions[i]);
    return std::move(kernel_);
  }

 private:
  struct Register {
    bool is_wide;
    /// The statements that name it first and last.
    std::size_t first = SIZE_MAX, last = 0;
    /// It lives within one basic block, so others can have its place outside that.
    bool is_temporary = true;
    Operand place;
  };
  /// A register by its number, or else a name or a number.
  struct Argument {
    std::size_t number;
    std::string word;
  };
  struct Statement {
    Opcode opcode;
    std::vector<Argument> arguments;
    std::size_t guard = SIZE_MAX;
    /// Whether its first operand is a vector.
    bool splits = false;
  };

  const std::string& take() { return words_.at(next_++); }
  bool take_if(std::string_view word) {
    const bool is_next = words_.at(next_) == word;
    next_ += is_next ? 1 : 0;
    return is_next;
  }

  /// `.align 4 .b8 name[24]` or `.u64 name`, which goes behind the `end` of its space.
  Kernel::Parameter read_variable(std::size_t& end) {
    std::size_t alignment = take_if(".align") ? std::stoul(take()) : 0;
    std::size_t size = std::stoul(take().substr(2)) / 8;
    alignment = std::max(alignment, size);
    while (words_.at(next_)[0] == '.' || is_number(words_.at(next_)))
      ++next_;  // As in `.ptr .align 1`.
    const std::string& name = take();
    if (take_if("[")) {
      size *= std::stoul(take());
      take();
    }
    const std::size_t offset = symbols_[name] = (end + alignment - 1) / alignment * alignment;
    end = offset + size;
    return {offset, size};
  }

  void read_header() {
    while (take() != ".entry") continue;
    kernel_.name = take();
    for (std::string word = take(); word != "{"; word = take()) {
      if (word == ".param") kernel_.parameters.push_back(read_variable(kernel_.parameter_bytes));
      if (word == ".maxntid") kernel_.most_threads = static_cast<unsigned>(std::stoul(take()));
    }
    scopes_.emplace_back();
  }

  void read_registers() {
    const bool is_wide = take().ends_with("64");
    const auto declare = [&](const std::string& name) {
      scopes_.back()[name] = registers_.size();
      registers_.push_back({is_wide});
    };
    do {
      const std::string& name = take();
      if (!take_if("<")) {
        declare(name);
        continue;
      }
      for (int i = 0, count = std::stoi(take()); i < count; ++i) declare(name + std::to_string(i));
      take();
    } while (take_if(","));
  }

  /// SIZE_MAX if the word names no register.
  std::size_t use_register(const std::string& word, bool is_written) {
    for (const auto& scope : std::views::reverse(scopes_)) {
      const auto found = scope.find(word);
      if (found == scope.end()) continue;
      Register& used = registers_[found->second];
      const bool is_new = used.first == SIZE_MAX;
      used.is_temporary &=
          is_new ? is_written : used.first >= block_start_ && used.first != statements_.size();
      used.first = std::min(used.first, statements_.size());
      used.last = statements_.size();
      return found->second;
    }
    return SIZE_MAX;
  }

  void read_statement() {
    const std::string& word = words_[next_];
    if (word[0] != '.' && word != "{" && word != "}" && !word.ends_with(':'))
      return read_instruction();
    take();
    if (word == "{") return static_cast<void>(scopes_.emplace_back());
    if (word == "}") return scopes_.pop_back();
    if (word.ends_with(':')) {
      labels_[word.substr(0, word.size() - 1)] = block_start_ = statements_.size();
      return;
    }
    if (word == ".reg") read_registers();
    if (word == ".shared") read_variable(kernel_.static_shared_bytes);
    if (word == ".local") read_variable(kernel_.local_bytes);
    while (take() != ";") continue;
  }

  void read_instruction() {
    Instruction& instruction = kernel_.instructions.emplace_back();
    std::size_t guard = SIZE_MAX;
    instruction.is_guarded = take_if("@");
    if (instruction.is_guarded) {
      instruction.guard_is_negated = take_if("!");
      guard = use_register(take(), false);
    }
    instruction.text = take();
    Statement statement{Opcode(instruction.text), {}, guard, words_.at(next_) == "{"};
    bool in_first = true, in_address = false;
    int addresses = 0, depth = 0;
    for (std::string word = take(); word != ";"; word = take()) {
      instruction.text += (word == "," ? "" : " ") + word;
      if (word == "+") {
        instruction.offsets.at(static_cast<std::size_t>(addresses - 1)) = std::stoll(take());
      } else if (word == "[" || word == "]") {
        addresses += (in_address = word == "[") ? 1 : 0;
      } else if (word == "{" || word == "}") {
        depth += word == "{" ? 1 : -1;
      } else if (word == ",") {
        in_first &= depth > 0;
      } else if (word != "|") {
        const bool is_written = in_first && !in_address && !instruction.is_guarded;
        statement.arguments.push_back({use_register(word, is_written), word});
      }
    }
    statements_.push_back(std::move(statement));
    if (statements_.back().opcode.name() == "bra") block_start_ = statements_.size();
  }

  Operand new_place(bool is_wide) {
    const std::uint32_t first = kernel_.register_words;
    kernel_.register_words += is_wide ? 2 * kLanes : kLanes;
    return {first, first, is_wide};
  }

  /// nvcc writes thousands of registers, which would not fit the CPU's cache.
  void place_registers() {
    std::vector<std::vector<Register*>> born(statements_.size()), dying(statements_.size());
    for (Register& each : registers_) {
      if (each.first == SIZE_MAX) continue;
      if (each.is_temporary) {
        born[each.first].push_back(&each);
        dying[each.last].push_back(&each);
      } else {
        kernel_.lasting.push_back(each.place = new_place(each.is_wide));
      }
    }
    std::array<std::vector<Operand>, 2> unused;
    for (std::size_t i = 0; i < statements_.size(); ++i) {
      for (Register* each : born[i]) {
        std::vector<Operand>& places = unused[each->is_wide ? 1 : 0];
        if (places.empty()) places.push_back(new_place(each->is_wide));
        each->place = places.back();
        places.pop_back();
      }
      for (const Register* each : dying[i]) unused[each->is_wide ? 1 : 0].push_back(each->place);
    }
  }

  Operand operand_of(const Argument& argument) {
    const std::string& word = argument.word;
    if (argument.number != SIZE_MAX) return registers_[argument.number].place;
    if (word[0] == '%') {
      if (!kernel_.specials.contains(word)) kernel_.specials[word] = new_place(false);
      return kernel_.specials[word];
    }
    // Any other name is that of the dynamic shared memory.
    const std::uint64_t bits = is_number(word)           ? bits_of_number(word)
                               : symbols_.contains(word) ? symbols_[word]
                                                         : kernel_.static_shared_bytes;
    if (!constants_.contains(bits)) {
      constants_[bits] = {new_place(false).narrow, new_place(true).wide, true};
      kernel_.constants.push_back({constants_[bits], bits});
    }
    return constants_[bits];
  }

  void complete(const Statement& statement, Instruction& instruction) {
    const Opcode& opcode = statement.opcode;
    if (instruction.is_guarded) instruction.guard = registers_.at(statement.guard).place;
    if (opcode.name() == "ret" || opcode.name() == "bra") {
      instruction.flow =
          opcode.name() == "ret" ? Instruction::Flow::exit : Instruction::Flow::branch;
      if (opcode.name() == "bra") instruction.target = labels_.at(statement.arguments.at(0).word);
      return;
    }
    for (const Argument& argument : statement.arguments)
      instruction.operands.push_back(operand_of(argument));
    Handler& run = instruction.run;
    run = find_access(opcode, instruction);
    if (run == nullptr) run = find_collective(instruction);
    if (run == nullptr) run = find_conversion(opcode, instruction);
    if (run == nullptr) run = find_arithmetic(opcode, instruction, statement.splits);
    if (run == nullptr) throw Fault("the emulator does not know `" + instruction.text + "`");
    kernel_.uses_tensor_cores |= opcode.name() == "mma";
  }

  Words words_;
  std::size_t next_ = 0;
  Kernel kernel_;
  std::vector<Statement> statements_;
  std::size_t block_start_ = 0;
  std::vector<Register> registers_;
  std::vector<std::map<std::string, std::size_t>> scopes_;
  /// Each with its address in its own space.
  std::map<std::string, std::uint64_t> symbols_;
  std::map<std::string, std::size_t> labels_;
  std::map<std::uint64_t, Operand> constants_;
};

}  // namespace

Opcode::Opcode(std::string_view text) {
  for (const auto part : std::views::split(text, '.'))
    parts_.emplace_back(part.begin(), part.end());
}

bool Opcode::has(std::string_view part) const { return std::ranges::count(parts_, part) != 0; }

const std::string& Opcode::operator[](int index) const {
  return parts_.at(static_cast<std::size_t>(index < 0 ? index + std::ssize(parts_) : index));
}

Kernel parse_kernel(std::string_view text, const std::map<std::string, std::uint64_t>& globals) {
  return Parser(text, globals).parse();
}

}  // namespace emulator
