// `shortlist` saves a device's copies, and no model runs it here. So it is the same plain code on
// every instruction set.
#include <algorithm>
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "backends/cpu/kernel_table.hpp"
#include "core/portable_math.hpp"

namespace anybit::cpu {
namespace {

void shortlist(const ops::Shortlist& op, In<ops::Shortlist> in, Out<ops::Shortlist> out) {
  const std::int64_t width = in.x.shape()[1];
  parallel_for(out.rest.size(), grain_for(width / op.parts),
               [&](std::int64_t begin, std::int64_t end) {
                 for (std::int64_t part = begin; part < end; ++part) {
                   const float* row = in.x.data<float>() + part / op.parts * width;
                   const auto value_of = [&](std::int64_t c) {
                     return std::isnan(row[c]) ? HUGE_VALF : row[c];
                   };
                   float* values = out.values.data<float>() + part * op.kept;
                   std::int32_t* columns = out.columns.data<std::int32_t>() + part * op.kept;
                   // Few elements beat the last that is kept, so inserting is rare.
                   for (std::int64_t c = part % op.parts, count = 0; c < width; c += op.parts) {
                     if (count == op.kept && value_of(c) <= values[count - 1]) continue;
                     std::int64_t place = (count = std::min(count + 1, op.kept)) - 1;
                     for (; place > 0 && values[place - 1] < value_of(c); --place) {
                       values[place] = values[place - 1];
                       columns[place] = columns[place - 1];
                     }
                     values[place] = value_of(c);
                     columns[place] = static_cast<std::int32_t>(c);
                   }
                   const float last = values[op.kept - 1];
                   double rest = 0;
                   for (std::int64_t c = part % op.parts; c < width; c += op.parts) {
                     if (value_of(c) < last) rest += portable::exp(value_of(c) - last);
                     if (value_of(c) == last && c > columns[op.kept - 1]) rest += 1;
                   }
                   out.rest.data<float>()[part] = static_cast<float>(rest);
                 }
               });
}

}  // namespace

void add_shortlist(KernelTable& table) { table.add(shortlist); }

}  // namespace anybit::cpu
