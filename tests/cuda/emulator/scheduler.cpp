// Runs a launch: which lanes go next, and where they meet.
#include <algorithm>
#include <numeric>

#include "warp.hpp"

namespace emulator {
namespace {

using Flow = Instruction::Flow;
using Path = Warp::Path;

Mask lanes_that_run(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!instruction.is_guarded) return lanes;
  const std::uint32_t* guard = warp.words<std::uint32_t>(instruction.guard);
  Mask set = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) set |= (guard[lane] & 1) << lane;
  return lanes & (instruction.guard_is_negated ? ~set : set);
}

/// Keeps the paths in the order of the code. Lanes that come to the same instruction go on
/// together.
void join(Warp& warp, Path path) {
  if (path.lanes == 0) return;
  const auto place = std::ranges::lower_bound(warp.paths, path.next, {}, &Path::next);
  if (place == warp.paths.end() || place->next != path.next) {
    warp.paths.insert(place, path);
  } else {
    *place = {path.next, place->lanes | path.lanes};
  }
}

/// Until the lanes part, have to wait, or come to `end`, where others are.
void follow(Warp& warp, Path path, std::size_t end) {
  const std::vector<Instruction>& code = warp.grid.launch.kernel->instructions;
  try {
    do {
      const Instruction& instruction = code.at(path.next);
      const Mask lanes = lanes_that_run(warp, instruction, path.lanes);
      ++warp.grid.instructions;
      if (instruction.flow == Flow::next ||
          (instruction.flow == Flow::collective && lanes == kAllLanes)) {
        if (lanes != 0) instruction.run(warp, instruction, lanes);
        ++path.next;
      } else if (lanes == 0) {
        ++path.next;
      } else if (instruction.flow == Flow::branch && lanes == path.lanes && warp.paths.empty()) {
        path.next = instruction.target;
      } else if (instruction.flow == Flow::branch || instruction.flow == Flow::exit) {
        if (instruction.flow == Flow::branch) join(warp, {instruction.target, lanes});
        return join(warp, {path.next + 1, path.lanes & ~lanes});
      } else {
        path.waits = true;
      }
    } while (path.next != end && !path.waits);
  } catch (const Fault& fault) {
    throw Fault("warp " + std::to_string(warp.index) + ", `" + code[path.next].text +
                "`: " + fault.what());
  }
  join(warp, path);
}

/// Until all its lanes have ended or wait. Those that are furthest behind in the code go first.
void run_warp(Warp& warp) {
  for (;;) {
    const auto first = std::ranges::find(warp.paths, false, &Path::waits);
    if (first == warp.paths.end()) return;
    const Path path = *first;
    const auto later = warp.paths.erase(first);
    follow(warp, path, later == warp.paths.end() ? SIZE_MAX : later->next);
  }
}

void start_warp(Warp& warp, unsigned block) {
  const Launch& launch = warp.grid.launch;
  for (const Operand& place : launch.kernel->lasting)
    std::fill_n(warp.words<std::uint32_t>(place), place.is_wide ? 2 * kLanes : kLanes, ~0U);
  for (const auto& [name, place] : launch.kernel->specials) {
    std::uint32_t* values = warp.words<std::uint32_t>(place);
    if (name == "%tid.x") {
      std::iota(values, values + kLanes, warp.thread(0));
    } else if (name == "%ctaid.x" || name == "%nctaid.x") {
      std::fill_n(values, kLanes, name == "%ctaid.x" ? block : launch.blocks);
    } else {
      throw Fault("the emulator does not know " + name);
    }
  }
  warp.local.assign(kLanes * launch.kernel->local_bytes, kPoison);
  warp.paths = {{0, kAllLanes}};
  warp.copies.clear();
  warp.batches.fill(0);
  warp.has_inputs = launch.is_dependent ? 0 : kAllLanes;
}

void run_block(Grid& grid, std::vector<Warp>& warps, unsigned block) {
  const Kernel& kernel = *grid.launch.kernel;
  grid.shared.reset(kernel.static_shared_bytes + grid.launch.dynamic_shared_bytes);
  for (Warp& warp : warps) start_warp(warp, block);
  for (;;) {
    std::ranges::for_each(warps, run_warp);
    const auto waiting =
        std::ranges::find_if(warps, [](const Warp& warp) { return !warp.paths.empty(); });
    if (waiting == warps.end()) break;
    const std::size_t place = waiting->paths.front().next;
    for (Warp& warp : warps) {
      if (kernel.instructions[place].flow != Flow::barrier || warp.paths.size() != 1 ||
          warp.paths.front().next != place || warp.paths.front().lanes != kAllLanes)
        throw Fault("not all threads reach `" + kernel.instructions[place].text + "`");
      warp.paths.front() = {place + 1, kAllLanes};
    }
    grid.shared.pass_barrier();
  }
  // The next kernel waits only for this one, and relies on that for all before it.
  if (std::ranges::all_of(warps, [](const Warp& warp) { return warp.has_inputs == 0; }))
    throw Fault("a dependent launch ends without having waited for earlier kernels");
}

}  // namespace

void run_grid(Grid& grid) {
  const Launch& launch = grid.launch;
  std::vector<Warp> warps;
  for (unsigned index = 0; index < launch.threads / kLanes; ++index) {
    Warp& warp = warps.emplace_back(
        Warp{grid, index, std::vector<std::uint32_t>(launch.kernel->register_words)});
    for (const auto& [place, bits] : launch.kernel->constants) {
      std::fill_n(warp.words<std::uint32_t>(place), kLanes, static_cast<std::uint32_t>(bits));
      std::fill_n(warp.words<std::uint64_t>(place), kLanes, bits);
    }
  }
  std::uint64_t stride = launch.blocks * 5ULL / 8 + 1;
  while (std::gcd(stride, launch.blocks) != 1) ++stride;
  for (std::uint64_t i = 1; i <= launch.blocks; ++i) {
    const auto block = static_cast<unsigned>(i * stride % launch.blocks);
    try {
      run_block(grid, warps, block);
    } catch (const Fault& fault) {
      throw Fault(launch.kernel->name + ", block " + std::to_string(block) + ": " + fault.what());
    }
  }
}

}  // namespace emulator
