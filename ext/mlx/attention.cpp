#include <algorithm>
#include <cmath>

#include "arrays.hpp"

namespace anybit::ext::mlx {
namespace {

constexpr int kPage = 32;
/// Queries at a time, so that the scores of a long prompt are never whole.
constexpr int kQueries = 64;

void rope_table(Node n) {
  const mx::array angles = mx::outer(floats(n.in("positions")), floats(n.in("frequencies")));
  write(n.out(), mx::stack({mx::cos(angles), mx::sin(angles)}, 1));
}

void rope(Node n) {
  const mx::array table = mx::expand_dims(view(n.in("table")), 1);
  const mx::array x = mx::reshape(floats(n.in("x")), {table.shape(0), -1, 2, table.shape(3)});
  const mx::array a = range(x, 2, 0, 1);
  const mx::array b = range(x, 2, 1, 2);
  const mx::array cosine = range(table, 2, 0, 1);
  const mx::array sine = range(table, 2, 1, 2);
  write(n.out(), mx::concatenate({a * cosine - b * sine, b * cosine + a * sine}, 2));
}

/// The keys or the values of the paged cache, seen as [position, kv_head, element].
class Cache {
 public:
  Cache(const Tensor& pages, bool keys) : pages_(pages), keys_(keys) {}

  mx::array read(int first, int last) const {
    return range(whole_pages(first, last), 0, first % kPage, first % kPage + last - first);
  }

  /// Rewrites only the pages that the new positions are in.
  void append(int start, const Tensor& source) const {
    const int count = narrow(rows(source));
    const mx::array old = whole_pages(start, start + count);
    const int heads = old.shape(1);
    const int size = old.shape(2);
    const mx::array fresh =
        mx::reshape(mx::astype(floats(source), old.dtype()), {count, heads, size});
    const mx::array updated = mx::slice_update(old, fresh, mx::Shape{start % kPage, 0, 0},
                                               mx::Shape{start % kPage + count, heads, size});
    const mx::array paged = mx::reshape(updated, {-1, kPage, heads, size});
    write(pages_, mx::transpose(paged, keys_ ? Axes{0, 2, 3, 1} : Axes{0, 2, 1, 3}),
          start / kPage * product(pages_, 1, 4));
  }

 private:
  using Axes = std::vector<int>;

  mx::array whole_pages(int first, int last) const {
    const mx::array pages = range(view(pages_), 0, first / kPage, ceil_div(last, kPage));
    return mx::flatten(mx::transpose(pages, keys_ ? Axes{0, 3, 1, 2} : Axes{0, 2, 1, 3}), 0, 1);
  }

  const Tensor& pages_;
  bool keys_;
};

/// [position, head, element] → [1, head, position, element], in float32.
mx::array by_head(const mx::array& x) {
  return mx::expand_dims(mx::swapaxes(mx::astype(x, mx::float32), 0, 1), 0);
}

void attention(Node n) {
  const int start = view(n.in("start")).item<int>();
  const int tokens = narrow(rows(n.in("q")));
  const int head_size = narrow(n.in("key_cache").shape[2]);
  const std::int64_t limit = n.integer("window");
  const int window = limit > 0 && limit < start + tokens ? narrow(limit) : start + tokens;
  const auto scale =
      static_cast<float>(n.has("scale") ? n.real("scale") : 1 / std::sqrt(head_size));
  const Cache keys(n.in("key_cache"), true);
  const Cache values(n.in("value_cache"), false);
  keys.append(start, n.in("k"));
  values.append(start, n.in("v"));

  const auto oldest = [&](int token) { return std::max(start + token + 1 - window, 0); };
  const mx::array q = mx::reshape(view(n.in("q")), {tokens, -1, head_size});
  // A masked value still gets multiplied by zero, so a NaN would reach queries that do not see it.
  const bool maskable =
      tokens > 1 && mx::all(mx::isfinite(values.read(oldest(0), start + tokens))).item<bool>();
  const int step = maskable ? kQueries : 1;
  for (int first = 0; first < tokens; first += step) {
    const int last = std::min(first + step, tokens);
    const mx::array age = mx::expand_dims(mx::arange(start + first, start + last), 1) -
                          mx::arange(oldest(first), start + last);
    const mx::array result = mx::fast::scaled_dot_product_attention(
        by_head(range(q, 0, first, last)), by_head(keys.read(oldest(first), start + last)),
        by_head(values.read(oldest(first), start + last)), scale, -1, "", age >= 0 && age < window);
    write(n.out(), mx::swapaxes(result, 1, 2), first * columns(n.out()));
  }
}

}  // namespace

void add_attention_ops(Kernels& table) {
  table.insert({{"rope_table", rope_table}, {"rope", rope}, {"attention", attention}});
}

}  // namespace anybit::ext::mlx
