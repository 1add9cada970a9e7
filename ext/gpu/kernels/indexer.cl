// The op `choose_keys`. `scores` has those of the rows from `first_row` on.

#define PLACES TENSOR(cache), TENSOR(positions), TENSOR(sequences), TENSOR(table), i64 pages, i64 d
#define OPEN_PLACES(row) \
  OPEN(cache);           \
  OPEN(positions);       \
  OPEN(sequences);       \
  OPEN(table);           \
  GLOBAL const i32* own_pages = AS(i32, table) + AS(i32, sequences)[row] * pages

DEVICE i64 place_in(GLOBAL const i32* pages, i64 position) {
  return (i64)pages[position / PAGE] * PAGE + position % PAGE;
}

// A group per row.
KERNEL(store_keys, (TENSOR(k), PLACES)) {
  OPEN(k);
  OPEN_PLACES(group_id());
  const i64 key = place_in(own_pages, AS(i32, positions)[group_id()]) * d;
  for (i64 i = local_id(); i < d; i += GROUP) store(cache, key + i, load(k, group_id() * d + i));
}

// SPLITS groups per row, and a thread per run.
KERNEL(score_runs, (TENSOR(q), PLACES, TENSOR(scores), i64 first_row, i64 width, i64 run)) {
  const i64 row = first_row + group_id() / SPLITS;
  OPEN(q);
  OPEN(scores);
  OPEN_PLACES(row);
  for (i64 i = global_id() % (SPLITS * GROUP); i < (AS(i32, positions)[row] + 1) / run;
       i += SPLITS * GROUP) {
    const i64 key = place_in(own_pages, (i + 1) * run - 1) * d;
    float score = 0;
    for (i64 head = row * width; head < (row + 1) * width; head += d) {
      float dot = 0;
      for (i64 j = 0; j < d; ++j) dot = fma(AS(float, q)[head + j], load(cache, key + j), dot);
      score += isnan(dot) ? INFINITY : dot > 0 ? dot : 0.0f;
    }
    AS(float, scores)[(row - first_row) * (pages * PAGE / run) + i] = score;
  }
}

// No two runs have the same, and the better has the larger. A score is never negative.
DEVICE i64 merit_of(GLOBAL const float* scores, i64 run) {
  return (i64)bits_from_float(scores[run]) << 31 | (0x7FFFFFFF - run);
}

// A group per row. It finds the merit of the last run that is taken, bit by bit.
KERNEL(choose_runs, (TENSOR(scores), TENSOR(positions), TENSOR(out), i64 pages, i64 first_row,
                     i64 run, i64 most)) {
  OPEN(scores);
  OPEN(positions);
  OPEN(out);
  SHARED(float, room, GROUP);
  const i64 row = first_row + group_id();
  const i64 places = AS(i32, positions)[row] + 1;
  const i64 runs = places / run;
  GLOBAL const float* own = AS(float, scores) + group_id() * (pages * PAGE / run);
  i64 last = 0;
  for (i64 bit = runs > most ? (i64)1 << 61 : 0; bit != 0; bit >>= 1) {
    float count = 0;
    for (i64 i = local_id(); i < runs; i += GROUP)
      count += merit_of(own, i) >= (last | bit) ? 1.0f : 0.0f;
    if (group_sum(room, count) >= (float)most) last |= bit;
  }
  for (i64 page = local_id(); page < pages; page += GROUP) {
    u32 word = 0;
    for (i64 place = page * PAGE; place < least(page * PAGE + PAGE, places); ++place) {
      if (place / run >= runs || merit_of(own, place / run) >= last) word |= 1u << place % PAGE;
    }
    AS(u32, out)[row * pages + page] = word;
  }
}
