#include "llm/engine/logit_rows.hpp"

#include "runtime/run_once.hpp"

namespace anybit::llm {
namespace {

constexpr ops::Shortlist kOp;
constexpr std::int64_t kRowBytes = 4 * kOp.parts * (2 * kOp.kept + 1);

/// The op's outputs for so many rows, one after the other in `bytes`, so that one copy takes all.
std::array<Tensor, 3> lists_in(const Tensor& bytes, std::int64_t rows) {
  const Shape listed{rows, kOp.parts, kOp.kept};
  const auto size = static_cast<std::size_t>(4 * listed.size());
  return {bytes.part(0, {DType::f32, listed}), bytes.part(size, {DType::i32, listed}),
          bytes.part(2 * size, {DType::f32, {rows, kOp.parts}})};
}

}  // namespace

LogitRows::LogitRows(const Model& model, std::int64_t most_rows)
    : rows_(Tensor::empty(DType::f32, {most_rows, model.info().vocab_size})) {
  Device* device = model.plan()->output_device(0);
  const Backend& backend = *model.plan()->steps().back().backend;
  const ir::Node node(kOp);
  const std::array types{std::optional(rows_.type())};
  const bool is_shorter =
      4 * model.info().vocab_size > 2 * kRowBytes && model.info().vocab_size <= 1 << 24;
  if (device == nullptr || backend.device() != device || !is_shorter ||
      !backend.supports(node, types))
    return;
  kernel_ = backend.prepare({node, types});
  lists_ = Tensor::empty(DType::u8, {most_rows * kRowBytes});
  device_lists_ = Tensor::empty(lists_.type(), device);
  scratch_ = make_scratch(kernel_->scratch_bytes(), device);
}

void LogitRows::compute(BatchRunner& runner, std::span<const Piece> pieces, std::int64_t wanted) {
  runner.run(pieces, kernel_ ? Tensor() : rows_.slice(0, wanted));
  if (!kernel_ || wanted == 0) return;
  device_rows_ = runner.device_result(0);
  kernel_->run(kernel_args({&device_rows_, 1}, lists_in(device_lists_, wanted), scratch_));
  copy(device_lists_.slice(0, wanted * kRowBytes), lists_.slice(0, wanted * kRowBytes));
}

Tensor LogitRows::fetch(std::int64_t first, std::int64_t count) const {
  Tensor rows = rows_.slice(first, count);
  if (kernel_) copy(device_rows_.slice(first, count), rows);
  return rows;
}

std::optional<Shortlist> LogitRows::shortlist(std::int64_t row) const {
  if (!kernel_) return std::nullopt;
  const auto [values, columns, rest] = lists_in(lists_, device_rows_.shape()[0]);
  return Shortlist{values.slice(row, 1).span<float>(), columns.slice(row, 1).span<std::int32_t>(),
                   rest.slice(row, 1).span<float>(), static_cast<std::size_t>(rows_.shape()[1])};
}

}  // namespace anybit::llm
