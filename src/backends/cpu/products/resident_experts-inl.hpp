// The experts of a stack that are in memory, when not all fit. An expert that had to be read takes
// the place of the least used one, if it has been used more. Old uses count less and less.
#if defined(ANYBIT_CPU_PRODUCTS_RESIDENT_EXPERTS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ANYBIT_CPU_PRODUCTS_RESIDENT_EXPERTS_INL
#undef ANYBIT_CPU_PRODUCTS_RESIDENT_EXPERTS_INL
#else
#define ANYBIT_CPU_PRODUCTS_RESIDENT_EXPERTS_INL
#endif

#include "backends/cpu/products/placed_matrix-inl.hpp"
#include "core/process_wide.hpp"

HWY_BEFORE_NAMESPACE();
namespace anybit::cpu::HWY_NAMESPACE {

/// Any threads may share one. It is locked only for moments, by a lock that a fork leaves open.
class ResidentExperts {
 public:
  /// Its weights are packed, unless that would widen them.
  struct Expert {
    MatrixInputs<Tensor> stored;
    Tensor packed;
  };
  using Held = std::shared_ptr<const Expert>;

  /// It begins with the first ones, so that the memory in use does not grow later.
  ResidentExperts(const ops::RoutedMatmul& op, Extensions extensions)
      : read_(op.read_expert),
        matrix_(matrix_for({op.format, op.shape.with(0, op.width()), op.precision},
                           read_(0).codes.dtype(), extensions)),
        entries_(static_cast<std::size_t>(op.count)) {
    parallel_for(op.resident, 1, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) entries_.data()[i].expert = read(i);
    });
  }

  const Matrix& matrix() const { return *matrix_; }

  /// Counts so many rows as uses of the expert. Gives null if it is not in memory.
  Held use(std::int64_t number, std::int64_t rows) {
    const ProcessWide<Lock> lock;
    entries_.data()[number].uses += rows;
    if (all_uses_ += rows; all_uses_ >= kUsesRemembered * std::ssize(entries_)) {
      all_uses_ /= 2;
      for (Entry& entry : entries_) entry.uses /= 2;
    }
    return entries_.data()[number].expert;
  }

  Held read(std::int64_t number) const {
    Expert expert{read_(number)};
    if (matrix_->packs_in_advance())
      expert = {{.nested_code = expert.stored.nested_code},
                as_weights(matrix_->pack(referring_to(expert.stored)))};
    return std::make_shared<const Expert>(std::move(expert));
  }

  void multiply(const Expert& expert, const Task& task, const std::byte* prepared,
                Word* totals) const {
    if (!expert.packed.defined())
      return matrix_->multiply(referring_to(expert.stored), task, prepared, totals);
    matrix_->multiply(expert.packed, expert.stored.nested_code, task, prepared, totals);
  }

  /// One that has been read.
  void offer(std::int64_t number, const Held& expert) {
    Held evicted;  // It is freed after the lock is opened.
    const ProcessWide<Lock> lock;
    Entry& own = entries_.data()[number];
    Entry& least = *std::ranges::min_element(
        entries_, {}, [](const Entry& entry) { return entry.expert ? entry.uses : INT64_MAX; });
    if (own.expert || own.uses <= least.uses) return;
    evicted = std::move(least.expert);
    own.expert = expert;
  }

 private:
  /// For each expert, on average. With 8 of 128 chosen, that is the last 500 to 1,000 tokens.
  static constexpr std::int64_t kUsesRemembered = 64;

  struct Lock {};
  struct Entry {
    Held expert;
    std::int64_t uses = 0;
  };

  decltype(ops::RoutedMatmul::read_expert) read_;
  std::unique_ptr<Matrix> matrix_;
  std::vector<Entry> entries_;
  std::int64_t all_uses_ = 0;
};

}  // namespace anybit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
