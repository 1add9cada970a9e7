// A node of `paged_attention`, in the form that kernels/attention.cl takes.
#pragma once

#include "gpu/launchers.hpp"

namespace anybit::ext::gpu {

/// As in the kernels.
inline constexpr std::int64_t kSplits = 32;
struct Heads {
  std::int64_t heads, kv_heads, head_size;
  std::int64_t table_width;
  std::int64_t window;
  float scale, cap;
};

Heads heads_of(Node n);
/// The scratch memory for the splits of so many rows' contexts.
std::int64_t bytes_of_partials(Node n, std::int64_t most_rows);

/// The parameters of CONTEXT.
inline auto context_of(Node n, const Heads& size) {
  const Tensor& last_seen =
      n.in(n.in("last_seen").dtype == ANYBIT_PLUGIN_ABSENT ? "positions" : "last_seen");
  return std::tie(n.in("key_cache"), n.in("value_cache"), n.in("positions"), last_seen,
                  n.in("sequences"), n.in("page_table"), size);
}

/// Writes the node's keys and values to their pages.
void fill_cache(Driver& gpu, Node n, const Heads& size);
/// The whole op, in float32.
void paged_attention(Driver& gpu, Node n);

}  // namespace anybit::ext::gpu
