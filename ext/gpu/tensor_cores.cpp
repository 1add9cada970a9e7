// Launches the kernels of cuda/tensor_cores.cuh.
#include <cmath>

#include "gpu/route.hpp"
#include "gpu/tiles.hpp"

namespace anybit::ext::gpu {
namespace {

/// Places within a tile have 32 bits.
constexpr std::int64_t kMostColumns = 1 << 26;

struct Kernel {
  const char* name;
  Family family;
  int bits;
  /// It also takes longer groups, and repeats their scales.
  int group;
};

#define ANYBIT_ROW(name, family, bits, group) Kernel{#name, Family::family, bits, group},
constexpr std::array kKernels{ANYBIT_TENSOR_CORE_FORMATS(ANYBIT_ROW)};

const Kernel* find_kernel(const Format& format) {
  const auto* found = std::ranges::find_if(kKernels, [&](const Kernel& kernel) {
    return kernel.family == format.family && kernel.bits == format.bits() &&
           kernel.group <= std::int64_t{1} << format.group_shift;
  });
  return found != kKernels.end() ? found : nullptr;
}

/// The kernel rounds a codebook to f16. Small whole numbers survive that. Any other codebook is
/// divided by its largest entry, so that no entry moves by more than 2⁻¹² of that.
Matrix with_codebook_for_f16(Matrix matrix) {
  const auto survives = [](float x) { return x == std::trunc(x) && std::fabs(x) <= 2048; };
  if (std::ranges::all_of(matrix.codebook, survives)) return matrix;
  const auto size = [](float x) { return std::fabs(x); };
  const float largest = size(std::ranges::max(matrix.codebook, {}, size));
  for (float& entry : matrix.codebook) entry /= largest;
  matrix.format.per_unit *= largest;
  return matrix;
}

void multiply(Driver& gpu, const Tensor& spread, std::int64_t rows, const Matrix& stored,
              const Ending& ending) {
  const Matrix matrix = with_codebook_for_f16(stored);
  const Kernel& kernel = *find_kernel(matrix.format);
  const auto launch = [&](const char* suffix, tiles::Shape shape) {
    const tiles::Room room(shape, kernel.bits, kernel.group, kernel.family == Family::lookup,
                           kernel.family == Family::affine);
    const Grid grid{.groups = ceil_div(rows, shape.rows()) *
                              ceil_div(matrix.format.rows, shape.lines_of_group()),
                    .threads = tiles::kThreads,
                    .local_bytes = room.bytes(),
                    .starts_early = true};
    gpu.launch(kernel.name + std::string(suffix), grid, spread, rows, matrix.parameters(),
               ending.parameters(), matrix.precision == Precision::fast);
  };
  if (rows <= tiles::kFew.rows()) return launch("_few", tiles::kFew);
  // The tall tile does more with what it loads, but only if there are enough to fill the GPU.
  const std::int64_t tall_groups = ceil_div(rows, tiles::kMany.rows()) *
                                   ceil_div(matrix.format.rows, tiles::kMany.lines_of_group());
  if (tall_groups < 100) return launch("_some", tiles::kSome);
  launch("_many", tiles::kMany);
}

constexpr Route kRoute{"spread_halves", multiply};

}  // namespace

const Route* tensor_core_route(Features features, const Matrix& matrix) {
  const bool allowed = features.tensor_cores && matrix.precision != Precision::exact &&
                       matrix.is_aligned(tiles::kChunk) && matrix.format.columns < kMostColumns &&
                       find_kernel(matrix.format) != nullptr;
  return allowed ? &kRoute : nullptr;
}

}  // namespace anybit::ext::gpu
