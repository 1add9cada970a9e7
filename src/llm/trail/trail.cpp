#include "llm/trail/trail.hpp"

#include <algorithm>
#include <cstring>

#include "core/file.hpp"
#include "llm/batch.hpp"

namespace anybit::llm {
namespace {

/// To compute so many tokens again takes too little time to keep a checkpoint for it.
constexpr std::size_t kShortWay = 64;
/// More than a chat template writes to open an answer, which the next turn may leave out.
constexpr std::size_t kOpeningTokens = 8;
/// The cells for checkpoints and guesses, of all sequences together.
constexpr std::size_t kSpareCells = 32;

CacheKey key_of_checkpoints(const CacheKey& key, std::size_t bytes) {
  return {key.digest.then(Digest::of("checkpoints")), bytes, key.label + ", checkpoints"};
}

}  // namespace

CellPool::CellPool(const Model& model, std::int64_t sequences)
    : cell_bytes_(model.info().cell_bytes()),
      most_(static_cast<std::size_t>(sequences) + kSpareCells) {
  for (const auto& [type, input] : model.info().cells)
    tensors_.push_back(
        Tensor::empty({type.dtype, type.shape.with(0, 0)}, model.plan()->input_device(input)));
}

std::int32_t CellPool::take() {
  if (free_.empty()) {
    const std::size_t count = count_ + std::max<std::size_t>(count_ / 2, 1);
    free_.reserve(count);
    for (Tensor& tensor : tensors_) tensor = resized(tensor, static_cast<std::int64_t>(count));
    while (count_ < count) free_.push_back(static_cast<std::int32_t>(count_++));
  }
  const std::int32_t cell = free_.back();
  free_.pop_back();
  return cell;
}

std::optional<std::int32_t> CellPool::take_spare() {
  try {
    if (count_ - free_.size() < most_) return take();
  } catch (const OutOfMemory&) {
    most_ = count_;
  }
  return std::nullopt;
}

void CellPool::read(std::int32_t cell, std::span<std::byte> to) const {
  for (const Tensor& tensor : tensors_) {
    const Tensor own = tensor.slice(cell, 1);
    const TensorType bytes{DType::u8, {static_cast<std::int64_t>(own.bytes())}};
    copy(own.part(0, bytes), Tensor::borrow(static_cast<void*>(to.data()), bytes));
    to = to.subspan(own.bytes());
  }
}

void CellPool::write(std::int32_t cell, std::span<const std::byte> from) {
  for (const Tensor& tensor : tensors_) {
    const Tensor own = tensor.slice(cell, 1);
    const TensorType bytes{DType::u8, {static_cast<std::int64_t>(own.bytes())}};
    copy(Tensor::borrow(static_cast<const void*>(from.data()), bytes), own.part(0, bytes));
    from = from.subspan(own.bytes());
  }
}

std::unique_ptr<Trail> Trail::make(const ModelInfo& info, CellPool& pool, std::size_t step) {
  if (info.cells.empty()) return nullptr;
  auto trail = info.window != 0 ? make_window_trail(pool, info) : make_recurrent_trail(pool);
  trail->step_ = step;
  return trail;
}

Trail::~Trail() {
  for (const Mark& mark : marks_) pool_.release(mark.cell);
}

void Trail::drop(std::size_t index) noexcept {
  pool_.release(marks_[index].cell);
  marks_.erase(marks_.begin() + static_cast<std::ptrdiff_t>(index));
}

void Trail::expect_prompt(std::size_t shared, std::size_t end) {
  near_end_ = std::max((end - std::min(end, kOpeningTokens)) / step_ * step_, reach());
  shared_ = shared > reach() + kShortWay ? shared : 0;
}

void Trail::restore(PrefixCache& prefixes, const CacheKey& key, TokenSpan tokens) {
  const CacheKey own = key_of_checkpoints(key, pool_.cell_bytes());
  take_from([&](std::size_t end) { return prefixes.find_whole(own, tokens.first(end)); },
            tokens.size());
}

void Trail::store(PrefixCache& prefixes, const CacheKey& key, TokenSpan tokens) const {
  const CacheKey own = key_of_checkpoints(key, pool_.cell_bytes());
  for (const Mark& mark : kept(false)) {
    prefixes.store_whole(own, tokens.first(mark.position),
                         [&](std::span<std::byte> state) { pool_.read(mark.cell, state); });
  }
}

std::vector<std::byte> Trail::save() const {
  std::vector<std::byte> saved;
  for (const Mark& mark : kept(true)) {
    const std::uint64_t position = mark.position;
    saved.insert(saved.end(), bytes_of(position).begin(), bytes_of(position).end());
    saved.resize(saved.size() + pool_.cell_bytes());
    pool_.read(mark.cell, std::span(saved).last(pool_.cell_bytes()));
  }
  return saved;
}

bool Trail::load(std::span<const std::byte> saved, std::size_t length) {
  std::uint64_t position = 0;
  const std::size_t each = sizeof(position) + pool_.cell_bytes();
  if (saved.size() % each != 0) return false;
  for (; !saved.empty(); saved = saved.subspan(each)) {
    const std::uint64_t before = position;
    std::memcpy(&position, saved.data(), sizeof(position));
    if (position <= before || position > length ||
        !append(position, saved.subspan(sizeof(position), pool_.cell_bytes())))
      return false;
  }
  return true;
}

}  // namespace anybit::llm
