// How a matrix product x · Wᵀ is cut up, and the two concepts that its loop is written in. Start
// here; loop-inl.hpp has the loop.
//
// W is cut into *panels* of kPanel columns of the output, and a panel into *bricks* that are 64
// deep. A row of x is cut into *chunks* of 64 to match.
//
//           x                       Wᵀ                       out
//   ┌─────┬─────┬─────┐    ┌───────┬───────┬──      ┌───────┬───────┬──
//   │chunk│chunk│chunk│    │brick 0│brick 3│        │ totals│       │
//   ├─────┼─────┼─────┤  · ├───────┼───────┼──   =  │ of one│       │
//   │     │     │     │    │brick 1│brick 4│        │ task  │       │
//   └─────┴─────┴─────┘    ├───────┼───────┼──      └───────┴───────┴──
//                          │brick 2│brick 5│
//                          └───────┴───────┴──
//                           panel 0 panel 1
//
// Packed bricks lie in memory in the order of their numbers, so a thread reads one stream. A brick
// is rows of 32-bit *words*, with one column in each lane, and then rows of scales:
//
//                 column 0   column 1   ...   column kPanel - 1
//   word 0      │ depth 0-7│ depth 0-7│                           with 4-bit codes
//   ...
//   word 7      │   56-63  │   56-63  │
//   scales 0    │  of 0-31 │  of 0-31 │                           with groups of 32
//   scales 1    │ of 32-63 │ of 32-63 │
//
// Since a lane is a column, no sum crosses lanes, and each output is summed in one order whatever
// the number of rows or threads.
#if defined(ANYBIT_CPU_PRODUCTS_LAYOUT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_LAYOUT_INL
#undef ANYBIT_CPU_PRODUCTS_LAYOUT_INL
#else
#define ANYBIT_CPU_PRODUCTS_LAYOUT_INL
#endif

#include <concepts>

#include "backends/cpu/simd/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kBrickDepth = 64;
inline constexpr int kPanelVectors = 4;
inline constexpr std::int64_t kPanel = kPanelVectors * kLanes;

/// Words are only ever moved as vectors or through memcpy, whatever they hold.
using Word = float;

/// The arithmetic: what x is turned into, and which instruction multiplies it with the weights.
template <class R>
concept Route = requires(typename R::Operand weights, typename R::Sum sum,
                         const typename R::Chunk x, Floats floats) {
  /// `Chunk` is 64 elements of x, in the form that `R::prepare(elements, chunk)` gives them.
  requires std::is_trivially_copyable_v<typename R::Chunk>;
  /// How many multiply-add instructions cover a chunk.
  { R::kSteps } -> std::convertible_to<int>;
  /// How many rows' sums fit in the registers.
  { R::kTileRows } -> std::convertible_to<int>;
  /// Reads a word that already holds weights as `step` takes them.
  { R::operand(floats) } -> std::same_as<typename R::Operand>;
  { R::zero() } -> std::same_as<typename R::Sum>;
  /// sum + weights · the elements of x that belong to this step, here step 0.
  { R::step(weights, x, 0, sum) } -> std::same_as<typename R::Sum>;
  /// finish(sum, the weights' scale, x, total): the total with one group's sum added.
  { R::finish(sum, floats, x, floats) } -> std::same_as<Floats>;
};

/// What a brick's words hold, and how they become a route's operands. It is the packed side of a
/// `Family`. `FormatBase` has the usual answers.
template <class F>
concept Format = Route<typename F::Arithmetic> && requires(const F format, Floats words) {
  /// A column's words in a brick.
  { F::kWords } -> std::convertible_to<int>;
  /// 0 if its bricks have no scales. Otherwise they have 1, 2 or 4 rows of them, up to this.
  { F::kMostScaleRows } -> std::convertible_to<int>;
  /// A word may be decoded in parts, so that no long chain of dependent steps holds up the others.
  { F::kParts } -> std::convertible_to<int>;
  /// Up to this many rows, decoding a brick again for each tile is cheaper than expanding it.
  { F::kRowsInPlace } -> std::convertible_to<int>;
  /// Applied to the words once, when they are packed.
  { F::arrange(words) } -> std::same_as<Floats>;
  /// The operands of the steps that one part of a word covers, here part 0, as an array.
  { format.decode(words, 0)[0] } -> std::convertible_to<typename F::Arithmetic::Operand>;
};

template <Format F>
using ChunkOf = typename F::Arithmetic::Chunk;

template <Format F>
constexpr std::int64_t brick_words(int scale_rows) {
  return (F::kWords + scale_rows) * kPanel;
}

/// How many bricks are packed together. A row's part of a 4-bit brick is shorter than a cache line,
/// and rows tend to be a power of two apart and to evict each other, so the line would be gone by
/// the next brick.
template <Format F>
inline constexpr std::int64_t kPackedTogether = F::kWords == 8 ? 4 : 1;

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
