#include "quantize/vector_search.hpp"

#include <numeric>
#include <set>

#include "anybit/core/parallel.hpp"

namespace anybit::quantizer {

VectorSearch::VectorSearch(const Encoding& encoding)
    : codes_(encoding.format.bits),
      even_signs_(encoding.even_signs),
      indices_(encoding.grid.size()) {
  for (const float size : std::span(encoding.format.codebook).first(8)) {
    if (size > 0) levels_.push_back(size / encoding.format.unit);
  }
  std::iota(indices_.begin(), indices_.end(), 0);
  std::ranges::sort(indices_, {}, [&](std::uint16_t index) { return encoding.grid[index]; });
  std::set<std::uint8_t> lows;
  for (const std::uint16_t index : indices_) {
    const std::uint16_t entry = entries_.emplace_back(encoding.grid[index]);
    lows.insert(static_cast<std::uint8_t>(entry));
    if (high_bytes_.empty() || high_bytes_.back().first != entry >> 8)
      high_bytes_.emplace_back(entry >> 8, 0);
    high_bytes_.back().second = entries_.size();
  }
  low_bytes_.assign(lows.begin(), lows.end());
}

Tensor VectorSearch::pack(const Tensor& codes) const {
  const int count = codes_.count();
  const std::int64_t run_bytes = codes_.sign_bytes + count * codes_.index_bits / 8;
  const Tensor packed = Tensor::zeros(
      DType::u8, {codes.shape()[0], codes.shape()[1] / VectorCodes::kRun * run_bytes});
  parallel_for(codes.size() / VectorCodes::kRun, 256, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t run = begin; run < end; ++run) {
      const std::uint8_t* in = codes.data<std::uint8_t>() + run * VectorCodes::kRun;
      std::uint8_t* out = packed.data<std::uint8_t>() + run * run_bytes;
      const auto put = [&](int place, int bit) {
        out[place / 8] |= static_cast<std::uint8_t>((bit & 1) << place % 8);
      };
      for (int vector = 0; vector < count; ++vector) {
        int entry = 0;
        for (int j = 0, i = vector * codes_.length; j < codes_.length; ++j, ++i) {
          entry |= (in[i] & 7) << codes_.field_bit(j);
          put(codes_.sign_bit(i), in[i] >> 3);
        }
        const int index = indices_[static_cast<std::size_t>(
            std::ranges::lower_bound(entries_, entry) - entries_.begin())];
        out[codes_.sign_bytes + vector] = static_cast<std::uint8_t>(index);
        for (int bit = 8; bit < codes_.index_bits; ++bit)
          put(8 * codes_.sign_bytes + bit * count + vector, index >> bit);
      }
    }
  });
  return packed;
}

}  // namespace anybit::quantizer
