// Prints where NVIDIA's CuTe library says that the operands of our two matrix instructions lie.
#include <cstdio>
#include <cute/tensor.hpp>

namespace {

/// A line with the name, and for each lane the indices of its values.
template <class Layout>
void print_layout(const char* name, Layout layout, int values, int unit) {
  std::printf("%s", name);
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < values; ++value)
      std::printf(" %d", static_cast<int>(layout(lane, value * unit)) / unit);
  }
  std::printf("\n");
}

}  // namespace

int main() {
  using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  print_layout("a", Mma::ALayout(), 8, 1);
  print_layout("b", Mma::BLayout(), 4, 1);
  print_layout("c", Mma::CLayout(), 4, 1);
  // These count bits.
  using Copy = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;
  print_layout("from", Copy::SrcLayout(), 8, 16);
  print_layout("to", Copy::DstLayout(), 8, 16);
}
