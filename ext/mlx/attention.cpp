#include <algorithm>
#include <cmath>
#include <optional>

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

// In a cache of bytes, each key and each value ends with a byte for its scale; see `KvBytes`.
constexpr int kFirstScale = (127 - 22) << 3;
constexpr int kScaleShift = 20;
constexpr int kNanScale = 255;

mx::array scale_of(const mx::array& byte) {
  const mx::array number = mx::view((byte + kFirstScale) << mx::array(kScaleShift), mx::float32);
  return mx::where(byte == kNanScale, mx::array(NAN), number);
}

/// f32[position, kv_head, d] → i8[position, kv_head, d + 1]
mx::array to_bytes(const mx::array& x) {
  const mx::array least = mx::max(mx::abs(x), 2, true) / 127.0F;
  const mx::array rounded_up = ((mx::view(least, mx::int32) - 1) >> mx::array(kScaleShift)) + 1;
  const mx::array byte =
      mx::where(mx::isnan(least), mx::array(kNanScale),
                mx::clip(rounded_up - kFirstScale, mx::array(0), mx::array(kNanScale)));
  const mx::array steps =
      mx::where(byte == kNanScale, mx::array(0.0F), mx::round(x / scale_of(byte)));
  return mx::concatenate(
      {mx::astype(steps, mx::int8), mx::view(mx::astype(byte, mx::uint8), mx::int8)}, 2);
}

mx::array from_bytes(const mx::array& bytes) {
  const int d = bytes.shape(2) - 1;
  const mx::array byte = mx::astype(range(bytes, 2, d, d + 1), mx::int32) & mx::array(255);
  return in_f32(range(bytes, 2, 0, d)) * scale_of(byte);
}

/// The keys or the values of one sequence, seen as [position, kv_head, element].
class Cache {
 public:
  Cache(const Tensor& pages, const int* table, bool keys)
      : pages_(pages), table_(table), keys_(keys) {}

  mx::array read(int first, int last) const {
    const mx::array stored =
        range(whole_pages(first, last), 0, first % kPage, first % kPage + last - first);
    return in_bytes() ? from_bytes(stored) : stored;
  }

  /// Rewrites only the pages that the new positions are in.
  void append(int start, const mx::array& source) const {
    const int count = source.shape(0);
    const mx::array old = whole_pages(start, start + count);
    const int heads = old.shape(1);
    const int size = old.shape(2);
    const mx::array by_heads = mx::reshape(source, {count, heads, -1});
    const mx::array fresh =
        in_bytes() ? to_bytes(in_f32(by_heads)) : mx::astype(by_heads, old.dtype());
    const mx::array updated = mx::slice_update(old, fresh, mx::Shape{start % kPage, 0, 0},
                                               mx::Shape{start % kPage + count, heads, size});
    const mx::array paged = mx::transpose(mx::reshape(updated, {-1, kPage, heads, size}),
                                          keys_ ? Axes{0, 2, 3, 1} : Axes{0, 2, 1, 3});
    for (std::int64_t done = 0; const Tensor& run : runs(start, start + count)) {
      write(run, range(paged, 0, done, done + run.shape[0]));
      done += run.shape[0];
    }
  }

 private:
  using Axes = std::vector<int>;

  bool in_bytes() const { return pages_.dtype == ANYBIT_PLUGIN_I8; }

  /// The pages of these positions, with those that are neighbours in memory as one tensor.
  std::vector<Tensor> runs(int first, int last) const {
    std::vector<Tensor> all;
    for (int page = first / kPage; page * kPage < last; ++page) {
      if (all.empty() || table_[page] != table_[page - 1] + 1)
        all.push_back(part(pages_, table_[page], table_[page]));
      ++all.back().shape[0];
    }
    return all;
  }

  mx::array whole_pages(int first, int last) const {
    std::vector<mx::array> parts;
    for (const Tensor& run : runs(first, last)) parts.push_back(view(run));
    const mx::array pages = mx::concatenate(parts, 0);
    return mx::flatten(mx::transpose(pages, keys_ ? Axes{0, 3, 1, 2} : Axes{0, 2, 1, 3}), 0, 1);
  }

  const Tensor& pages_;
  const int* table_;
  bool keys_;
};

/// [position, head, element] → [1, head, position, element], in float32.
mx::array by_head(const mx::array& x) { return mx::expand_dims(mx::swapaxes(in_f32(x), 0, 1), 0); }

/// For so many `tokens` of one sequence, from this `row` of the batch and this `start` on.
void attend(Node n, int row, int tokens, int start, const int* last_places, const int* table) {
  const auto own = [&](const char* name) { return range(view(n.in(name)), 0, row, row + tokens); };
  const Cache keys(n.in("key_cache"), table, true);
  const Cache values(n.in("value_cache"), table, false);
  const int head_size = narrow(columns(n.in("k")) / n.in("key_cache").shape[1]);
  const std::int64_t limit = n.integer("window");
  const int window = limit > 0 && limit < start + tokens ? narrow(limit) : start + tokens;
  const auto scale =
      static_cast<float>(n.has("scale") ? n.real("scale") : 1 / std::sqrt(head_size));
  std::optional<mx::array> sinks;
  if (given(n.in("sinks"))) sinks = view(n.in("sinks"));
  keys.append(start, own("k"));
  values.append(start, own("v"));

  const auto oldest = [&](int token) { return std::max(start + token + 1 - window, 0); };
  const mx::array last_seen(last_places, {tokens});
  const mx::array q = mx::reshape(own("q"), {tokens, -1, head_size});
  // A masked value still gets multiplied by zero, so a NaN would reach queries that do not see it.
  const bool maskable =
      tokens > 1 && mx::all(mx::isfinite(values.read(oldest(0), start + tokens))).item<bool>();
  const int step = maskable ? kQueries : 1;
  for (int first = 0; first < tokens; first += step) {
    const int last = std::min(first + step, tokens);
    const int end = last_places[last - 1] + 1;
    const mx::array places = mx::arange(oldest(first), end);
    const mx::array age = mx::expand_dims(mx::arange(start + first, start + last), 1) - places;
    const mx::array result = mx::fast::scaled_dot_product_attention(
        by_head(range(q, 0, first, last)), by_head(keys.read(oldest(first), end)),
        by_head(values.read(oldest(first), end)), scale, -1, "",
        places <= mx::expand_dims(range(last_seen, 0, first, last), 1) && age < window, sinks);
    write(n.out(), mx::swapaxes(result, 1, 2), (row + first) * columns(n.out()));
  }
}

void paged_attention(Node n) {
  const std::vector<int> sequences = integers(n.in("sequences"));
  const std::vector<int> positions = integers(n.in("positions"));
  const std::vector<int> last_seen =
      given(n.in("last_seen")) ? integers(n.in("last_seen")) : positions;
  const std::vector<int> table = integers(n.in("page_table"));
  for (auto first = sequences.begin(); first != sequences.end();) {
    const auto end = std::upper_bound(first, sequences.end(), *first);
    const std::ptrdiff_t row = first - sequences.begin();
    attend(n, narrow(row), narrow(end - first), positions.begin()[row], last_seen.data() + row,
           table.data() + *first * columns(n.in("page_table")));
    first = end;
  }
}

void self_attention(Node n) {
  const int heads = narrow(n.integer("heads"));
  const int head_size = narrow(columns(n.out())) / heads;
  const float scale = 1 / std::sqrt(static_cast<float>(head_size));
  const auto own = [&](const char* name, std::int64_t first, std::int64_t last) {
    return by_head(mx::unflatten(range(view(n.in(name)), 0, first, last), 1, {heads, head_size}));
  };
  const std::vector<int> sequences = integers(n.in("sequences"));
  for (std::int64_t start = 0, end = 0; start < std::ssize(sequences); start = end) {
    end = std::ranges::upper_bound(sequences, sequences.begin()[start]) - sequences.begin();
    const mx::array keys = own("k", start, end);
    const mx::array values = own("v", start, end);
    for (std::int64_t first = start; first < end; first += kQueries) {
      const mx::array result = mx::fast::scaled_dot_product_attention(
          own("q", first, std::min(first + kQueries, end)), keys, values, scale);
      write(n.out(), mx::swapaxes(result, 1, 2), first * columns(n.out()));
    }
  }
}

}  // namespace

void add_attention_ops(Kernels& table) {
  table.insert({{"rope_table", rope_table},
                {"rope", rope},
                {"paged_attention", paged_attention},
                {"self_attention", self_attention}});
}

}  // namespace anybit::ext::mlx
