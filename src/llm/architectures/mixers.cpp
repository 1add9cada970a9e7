// The parts of a `Decoder` through which a token sees others.
#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

Rotation Decoder::rotation(const RopeSettings& settings, std::int64_t head_size,
                           std::int64_t for_size) {
  if (head_size == 0 || head_size % 2 != 0)
    config["num_attention_heads"].reject("such that the head size is even");
  auto [frequencies, gain] = read_rope(settings, head_size);
  std::vector<float> gains(frequencies.size(), gain);
  const std::int64_t turned = 2 * std::ssize(frequencies);
  frequencies.resize(static_cast<std::size_t>((for_size != 0 ? for_size : head_size) / 2), 0);
  gains.resize(frequencies.size(), 1);
  std::vector positions{b.input(Input::positions)};
  const std::vector<std::int64_t>& sections = b.info().tower.rope_sections;
  if (!sections.empty())
    positions.insert(positions.end(),
                     {b.input(Input::vertical_positions), b.input(Input::horizontal_positions)});
  // The pairs take turns among the coordinates, until the last two have had their shares.
  const ValueId table = table_by_axes(positions, frequencies, [&](std::int64_t pair) {
    const auto axis = static_cast<std::size_t>(pair % 3);
    return pair < 3 * sections[axis] ? axis : 0;
  });
  if (gain == 1) return {table, turned};
  return {b.add(ops::ScaleColumns{}, {table, b.constant(Tensor::from(gains))}), turned};
}

ValueId Decoder::table_by_axes(std::span<const ValueId> positions,
                               const std::vector<float>& frequencies,
                               FunctionRef<std::size_t(std::int64_t)> axis_of) {
  const ValueId all = b.constant(Tensor::from(frequencies));
  ValueId table = b.add(ops::RopeTable{}, {positions[0], all});
  const std::size_t first = b.graph().nodes().size();
  for (std::size_t axis = 0; positions.size() > 1 && axis < positions.size(); ++axis) {
    std::vector<float> mask(frequencies.size());
    for (std::int64_t pair = 0; float& own : mask) own = axis_of(pair++) == axis ? 1 : 0;
    const ValueId whole = axis == 0 ? table : b.add(ops::RopeTable{}, {positions[axis], all});
    const ValueId own = b.add(ops::ScaleColumns{}, {whole, b.constant(Tensor::from(mask))});
    table = axis == 0 ? own : sum(table, own);
  }
  b.mark_as_exact(first);
  return table;
}

AttentionStyle Decoder::usual_attention() {
  const std::int64_t head_size = config.size("head_dim", width / heads);
  return {config.size("num_key_value_heads", heads), head_size, rotation(rope_, head_size)};
}

// `rope` turns element i of a head with element i + head_size / 2. So for a rope that turns fewer,
// the others are moved between its two halves, and get no angle. Queries and keys move alike.
ValueId Decoder::rotated(ValueId x, Rotation rotation, std::int64_t head_size) {
  if (!rotation.table) return x;
  const std::int64_t size = head_size;
  if (const std::int64_t turned = rotation.turned; turned < size) {
    x = b.gathered(x, b.width_of(x), [&](std::int64_t column) {
      const std::int64_t half = column % size / (size / 2);
      const std::int64_t pair = column % (size / 2);
      const std::int64_t within = pair < turned / 2
                                      ? half * turned / 2 + pair
                                      : turned + half * (size - turned) / 2 + pair - turned / 2;
      return column - column % size + within;
    });
  }
  if (rotation.by_halves) {  // The middle quarters change places.
    x = b.gathered(x, b.width_of(x), [&](std::int64_t column) {
      const std::int64_t quarter = column % size / (size / 4);
      return column + (quarter == 1 ? size / 4 : quarter == 2 ? -size / 4 : 0);
    });
  }
  return b.add(ops::Rope{}, {x, rotation.table});
}

ValueId Decoder::attend_both_ways(ValueId q, ValueId k, ValueId v, const AttentionStyle& style) {
  const std::int64_t size = style.head_size;
  const auto for_each_head = [&](ValueId x) {
    if (style.kv_heads == heads) return x;
    return b.gathered(x, heads * size, [&](std::int64_t column) {
      return column / size / (heads / style.kv_heads) * size + column % size;
    });
  };
  if (style.scale) q = b.scaled(q, *style.scale * std::sqrt(size));
  k = for_each_head(k);
  v = for_each_head(v);
  return b.add(ops::SelfAttention{heads, style.window}, {q, k, v, b.input(Input::sequences)});
}

ValueId Decoder::attention(ValueId h, std::int64_t layer, const AttentionStyle& style,
                           KeysAndValues& kv) {
  if (heads % style.kv_heads != 0)
    config["num_key_value_heads"].reject(concat("a divisor of the ", heads, " heads"));
  const std::string name = concat(name_of(layer), names.attention, ".");
  const std::int64_t q_width = heads * style.head_size;
  const std::int64_t kv_width = style.kv_heads * style.head_size;
  const ValueId qkv = names.qkv != nullptr
                          ? linear(h, {name + names.qkv, q_width + 2 * kv_width, style.qkv_bias})
                          : ValueId{};
  const auto project = [&](const char* part, std::int64_t first, std::int64_t count) {
    return qkv ? slice(qkv, first, count)
               : linear(h, {concat(name, part, "_proj"), count,
                            style.qkv_bias && !(style.keys_lack_bias && *part == 'k')});
  };
  const auto normalized = [&](ValueId x, std::string_view module) {
    return style.qk_norm
               ? norm_in_pieces(x, style.head_size, module.empty() ? "" : concat(name, module))
               : x;
  };

  const ValueId queries = project("q", 0, (style.output_gate ? 2 : 1) * q_width);
  const auto of_each_head = [&](std::int64_t first) {
    const ValueId both = b.add(ops::Reshape{{heads, 2 * style.head_size}}, {queries});
    return b.add(ops::Reshape{{q_width}}, {slice(both, first, style.head_size)});
  };
  ValueId q = normalized(style.output_gate ? of_each_head(0) : queries, names.q_norm);
  q = rotated(style.query_factors ? scaled_rows(q, style.query_factors) : q, style.rotation,
              style.head_size);
  if (kv.k) {
    for (const char* unused : {"k_proj", "v_proj", "k_norm"}) b.weights().ignore(name + unused);
  } else {
    const ValueId k = project("k", q_width, kv_width);
    kv.v = style.values_from_keys ? k : project("v", q_width + kv_width, kv_width);
    if (style.v_norm) kv.v = norm_in_pieces(kv.v, style.head_size, "");
    kv.k = rotated(normalized(k, names.k_norm), style.rotation, style.head_size);
    if (!b.info().is_encoder) kv = b.cached(kv.k, kv.v, style.head_size, style.window);
    if (style.follows_recording)
      std::tie(kv.table, kv.places) = std::pair(Input::text_table, Input::positions);
  }
  const TowerInfo::Sight sight =
      b.info().is_encoder ? TowerInfo::Sight::causal : b.info().tower.sight;
  const bool sees_ahead =
      sight == TowerInfo::Sight::all || (sight == TowerInfo::Sight::windows && style.window != 0);
  const ValueId last_seen = sees_ahead ? b.input(Input::last_seen) : style.last_seen;
  const ValueId sinks = style.sinks ? b.weights().vector(name + "sinks", heads) : ValueId{};
  ValueId seen = b.info().is_encoder
                     ? attend_both_ways(q, kv.k, kv.v, style)
                     : b.attention({.scale = style.scale, .window = style.window, .cap = style.cap},
                                   q, kv, sinks, style.chosen, last_seen);

  ValueId gates = style.output_gate ? of_each_head(style.head_size) : ValueId{};
  if (style.gate != nullptr)
    gates = b.linear(h, {name + style.gate, style.gates_whole_heads ? heads : q_width});
  if (gates) gates = b.add(ops::Sigmoid{}, {gates});
  if (gates && style.gates_whole_heads)
    gates =
        b.gathered(gates, q_width, [&](std::int64_t column) { return column / style.head_size; });
  if (gates) seen = product(seen, gates);
  return linear(narrowed_if_last(seen, layer), {name + names.output, width, style.output_bias});
}

ValueId Decoder::convolution(ValueId x, const std::string& name, std::int64_t taps, bool bias,
                             std::int64_t step) {
  const std::int64_t all = b.width_of(x);
  // MLX turns the filters.
  const bool turned = b.weights().columns_of(name + ".weight") == 1;
  ValueId filters =
      b.weights().floats(name + ".weight", turned ? Shape{all, taps, 1} : Shape{all, 1, taps});
  filters = b.add(ops::Reshape{{taps}}, {filters});
  const std::int64_t reach = (taps - 1) * step;
  if (step > 1)
    filters = b.gathered(filters, reach + 1,
                         [&](std::int64_t i) { return i % step == 0 ? i / step : -1; });
  x = b.recurrent(ops::CausalConv{}, {x, b.add(ops::Transpose{}, {filters})}, {1, reach, all});
  return bias ? b.shifted(x, b.weights().vector(name + ".bias", all)) : x;
}

}  // namespace anybit::llm
