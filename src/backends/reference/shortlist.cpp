#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/reference/kernels.hpp"

namespace anybit::reference {

void run(const ops::Shortlist& op, In<ops::Shortlist> in, Out<ops::Shortlist> out) {
  const std::int64_t width = in.x.shape()[1];
  for (std::int64_t part = 0; part < out.rest.size(); ++part) {
    const auto value_of = [&](std::int64_t column) {
      const double value = load(in.x, part / op.parts * width + column);
      return std::isnan(value) ? HUGE_VAL : value;
    };
    std::vector<std::int64_t> columns;
    for (std::int64_t c = part % op.parts; c < width; c += op.parts) columns.push_back(c);
    std::ranges::sort(columns, {}, [&](std::int64_t c) { return std::pair(-value_of(c), c); });

    const double last = value_of(columns.begin()[op.kept - 1]);
    double rest = 0;
    for (std::int64_t rank = 0; const std::int64_t column : columns) {
      if (rank < op.kept) {
        store(out.values, part * op.kept + rank, value_of(column));
        store(out.columns, part * op.kept + rank++, static_cast<double>(column));
      } else {
        rest += value_of(column) == last ? 1 : std::exp(value_of(column) - last);
      }
    }
    store(out.rest, part, rest);
  }
}

}  // namespace anybit::reference
