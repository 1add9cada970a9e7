// How a matrix product x · Wᵀ is cut up, and the two concepts that its loop is written in. Start
// here; tasks-inl.hpp shares the work out, and loop-inl.hpp has the loop.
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
// A brick is rows of 32-bit *words*, with one column in each lane. Four bricks make a *span*, whose
// scales come before them, as narrow as they were stored. Packed spans lie in memory in the order
// of their bricks' numbers, so a thread reads one stream:
//
//                 column 0   column 1   ...   column kPanel - 1
//   scales 0    │  of 0-31 │  of 0-31 │                           with groups of 32
//   ...
//   scales 7    │  224-255 │  224-255 │                           offsets, if any, follow
//   word 0      │ depth 0-7│ depth 0-7│                           with 4-bit codes
//   ...
//   word 7      │   56-63  │   56-63  │                           and three more bricks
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
inline constexpr std::int64_t kSpanBricks = 4;
inline constexpr std::int64_t kSpanDepth = kSpanBricks * kBrickDepth;
inline constexpr int kPanelVectors = 4;
inline constexpr std::int64_t kPanel = kPanelVectors * kLanes;

/// Words are only ever moved as vectors or through memcpy, whatever they hold.
using Word = float;

/// What a route may need to know of the weights when it prepares x for them.
struct Grouping {
  /// A chunk is 2^cuts groups, each of which meets one row of scales.
  int cuts = 0;
  /// A decoded weight is so much larger than the number that it stands for.
  int bias = 0;
  /// Half the range of the decoded weights.
  int centre = 0;
  /// For `fastest`: each group of x is rounded to a byte's range, with a scale of its own.
  bool in_bytes = false;

  bool operator==(const Grouping& other) const = default;
  std::int64_t depth() const { return kBrickDepth >> cuts; }
};
inline constexpr int kMostGroups = 4;

/// The arithmetic: what x is turned into, and which instruction multiplies it with the weights.
template <class R>
concept Route = requires(typename R::Operand weights, typename R::Sum sum,
                         const typename R::Chunk x, Floats floats) {
  /// `Chunk` is 64 elements of x, as `R::prepare(elements, grouping, chunk)` gives them.
  requires std::is_trivially_copyable_v<typename R::Chunk>;
  /// How many multiply-add instructions cover a chunk.
  { R::kSteps } -> std::convertible_to<int>;
  /// How many rows' sums fit in the registers.
  { R::kTileRows } -> std::convertible_to<int>;
  /// Reads a word that already holds weights as `step` takes them.
  { R::operand(floats) } -> std::same_as<typename R::Operand>;
  /// What the sum of one of the chunk's groups begins with, here group 0.
  { R::start(x, 0) } -> std::same_as<typename R::Sum>;
  /// sum + weights · the elements of x that belong to this step, here step 0.
  { R::step(weights, x, 0, sum) } -> std::same_as<typename R::Sum>;
  /// finish(sum, the weights' scale, x, group, total): the total with the group's sum added.
  { R::finish(sum, floats, x, 0, floats) } -> std::same_as<Floats>;
};

/// A route for weights that may have offsets: a second `finish` takes one after the scale.
template <class R>
concept WithOffsets = requires(typename R::Sum sum, const typename R::Chunk x, Floats floats) {
  R::finish(sum, floats, floats, x, 0, floats);
};

/// A route whose chunks always depend on the `Grouping`. Unless x is `in_bytes`, others can share
/// theirs with any weights.
template <class R>
concept WithGroups = requires(const typename R::Chunk x) { x.groups; };

template <Route R>
inline constexpr bool kMultipliesBytes = R::kSteps == kBrickDepth / 4;

/// The loop over a brick is unrolled by so many steps, which are called a round. No group is
/// shorter.
template <Route R>
inline constexpr int kRoundSteps = std::min(8, R::kSteps / kMostGroups);

/// A format whose codes are spread over several words. From the words of a vector of columns, it
/// gives the operands of one part of a round, here part 0 of round 0.
template <class F>
concept DecodesRounds = requires(const F format, const Word* words) {
  { format.decode(words, 0, 0)[0] } -> std::convertible_to<typename F::Arithmetic::Operand>;
};

/// Any other gives those of the steps that one part of one word covers, here part 0.
template <class F>
concept DecodesWords = requires(const F format, Floats words) {
  { format.decode(words, 0)[0] } -> std::convertible_to<typename F::Arithmetic::Operand>;
};

/// What a brick's words hold, and how they become a route's operands. It is the packed side of a
/// `Family`. `FormatBase` has the usual answers.
template <class F>
concept Format = Route<typename F::Arithmetic> && (DecodesWords<F> || DecodesRounds<F>) &&
                 requires(Floats words) {
                   /// A column's words in a brick.
                   { F::kWords } -> std::convertible_to<int>;
                   { F::kHasScales } -> std::convertible_to<bool>;
                   /// A word or a round may be decoded in parts, so that no long chain of dependent
                   /// steps holds up the others.
                   { F::kParts } -> std::convertible_to<int>;
                   /// Up to this many rows, decoding a brick again for each tile is cheaper than
                   /// expanding it.
                   { F::kRowsInPlace } -> std::convertible_to<int>;
                   /// Applied to the words once, when they are packed.
                   { F::arrange(words) } -> std::same_as<Floats>;
                 };

template <Format F>
using ChunkOf = typename F::Arithmetic::Chunk;

template <Format F>
inline constexpr std::int64_t kBrickWords = F::kWords * kPanel;

/// How many bricks are packed together: a span, or one if there are no scales. A row's part of a
/// 4-bit brick is shorter than a cache line, and rows tend to be a power of two apart and to evict
/// each other, so the line would be gone by the next brick.
template <Format F>
inline constexpr std::int64_t kPackedTogether = F::kHasScales ? kSpanBricks : 1;

alignas(64) inline constexpr std::array<float, kPanel> kOnes = [] {
  std::array<float, kPanel> ones{};
  ones.fill(1);
  return ones;
}();

/// The scales of a span, and its offsets if it has any, as rows of kPanel floats.
struct Scales {
  const float* scales = kOnes.data();
  const float* offsets = nullptr;
  /// A row serves 2^shift weights of each column.
  int shift = std::countr_zero(std::uint64_t{kSpanDepth});

  /// From the first row of one of the span's bricks on.
  Scales of_brick(std::int64_t brick) const {
    const std::int64_t skipped = ((brick & (kSpanBricks - 1)) * kBrickDepth >> shift) * kPanel;
    return {scales + skipped, offsets == nullptr ? nullptr : offsets + skipped, shift};
  }
  /// A brick has 2^cuts rows.
  int cuts() const { return std::max(0, std::countr_zero(std::uint64_t{kBrickDepth}) - shift); }
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
