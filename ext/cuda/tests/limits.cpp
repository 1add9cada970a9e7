// cuda_limits FILE [--quick]: measures what no model can pass on this card, and writes it as JSON.
#include <fstream>
#include <iostream>

#include "cuda/driver.hpp"
#include "embedded.hpp"

int main(int argc, char** argv) try {
  using namespace anybit::ext;
  if (argc < 2) throw std::runtime_error("usage: cuda_limits FILE [--quick]");
  const bool quick = argc > 2;
  cuda::Card card(embedded());
  const std::int64_t bytes = quick ? 1 << 20 : 1 << 30;
  const Tensor buffer{.buffer = card.allocate(static_cast<std::size_t>(bytes))};
  const double reading =
      card.seconds_of([&] { card.launch("read_only", bytes / 128 / gpu::kWorkGroup, buffer); });
  std::ofstream file(argv[1]);
  file << "{\"read_gb_per_s\": " << static_cast<double>(bytes) / reading / 1e9;
  if (card.has_own_kernels()) {
    const std::int64_t blocks = 8 * std::int64_t{card.multiprocessors()},
                       rounds = quick ? 4 : 1 << 14;
    const double seconds =
        card.seconds_of([&] { card.launch("multiply_only", blocks, buffer, rounds); });
    const std::int64_t operations = blocks * gpu::kTeams * rounds * 8 * 2 * 16 * 8 * 16;
    file << ", \"mma_tflops\": " << static_cast<double>(operations) / seconds / 1e12;
  }
  return file << "}\n" << std::flush ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "cuda_limits: " << error.what() << '\n';
  return 1;
}
