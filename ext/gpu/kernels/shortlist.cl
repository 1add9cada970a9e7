// The op `shortlist`, of anybit/ops/shortlist.hpp.

// A part's element, which is the `index`th of that part.
typedef struct {
  float value;
  int index;
} Entry;

DEVICE Entry entry_at(GLOBAL const float* part, i64 parts, int index) {
  const float value = part[index * parts];
  const Entry entry = {isnan(value) ? INFINITY : value, index};
  return entry;
}

DEVICE bool precedes(Entry a, Entry b) {
  return a.value > b.value || (a.value == b.value && a.index < b.index);
}

// A group per part of a row. In each round it finds the entry that follows the last one.
KERNEL(shortlist,
       (TENSOR(x), TENSOR(values), TENSOR(columns), TENSOR(rest), i64 width, i64 parts, i64 kept)) {
  OPEN(x);
  OPEN(values);
  OPEN(columns);
  OPEN(rest);
  SHARED(float, room, GROUP);
  const i64 first = group_id() % parts;
  GLOBAL const float* part = AS(float, x) + group_id() / parts * width + first;
  const int count = (int)ceil_div(width - first, parts);
  Entry last = {INFINITY, -1};
  for (i64 place = group_id() * kept; place < (group_id() + 1) * kept; ++place) {
    Entry best = {-INFINITY, count};
    _Pragma("unroll 8") for (int i = local_id(); i < count; i += GROUP) {
      const Entry entry = entry_at(part, parts, i);
      if (precedes(last, entry) && precedes(entry, best)) best = entry;
    }
    last.value = group_max(room, best.value);
    last.index = (int)-group_max(room, (float)-(best.value == last.value ? best.index : count));
    if (local_id() != 0) continue;
    AS(float, values)[place] = last.value;
    AS(i32, columns)[place] = (i32)(first + last.index * parts);
  }
  float sum = 0;
  for (int i = local_id(); i < count; i += GROUP) {
    const Entry entry = entry_at(part, parts, i);
    if (precedes(last, entry)) sum += entry.value == last.value ? 1 : exp(entry.value - last.value);
  }
  sum = group_sum(room, sum);
  if (local_id() == 0) AS(float, rest)[group_id()] = sum;
}
