// What precedes a product on tensor cores: x goes to f16, and slots are grouped by their experts.

// The order of the groups, and that of the slots in one, is left to chance. It changes no result.
DEVICE void group_slots(const Routes& routes) {
  __shared__ int places[kMostExperts + 1], slots_placed, groups_made;
  // The slots of experts that are not in the stack come together under number 0.
  const auto number_of = [&](int slot) {
    const i64 expert = (i64)routes.experts[slot] - routes.first;
    return expert >= 0 && expert < routes.count ? (int)expert + 1 : 0;
  };
  if (threadIdx.x == 0) slots_placed = groups_made = 0;
  for (int i = threadIdx.x; i <= routes.count; i += kRowThreads) places[i] = 0;
  __syncthreads();
  for (int slot = threadIdx.x; slot < routes.slot_count; slot += kRowThreads)
    atomicAdd(&places[number_of(slot)], 1);
  __syncthreads();
  for (int i = threadIdx.x; i <= routes.count; i += kRowThreads) {
    const int count = places[i];
    if (count == 0) continue;
    places[i] = atomicAdd(&slots_placed, count);
    routes.groups[atomicAdd(&groups_made, 1)] = {i - 1, places[i], count};
  }
  __syncthreads();
  for (int i = groups_made + threadIdx.x; i < routes.group_count; i += kRowThreads)
    routes.groups[i] = {};
  for (int slot = threadIdx.x; slot < routes.slot_count; slot += kRowThreads)
    routes.slots[atomicAdd(&places[number_of(slot)], 1)] = slot;
}

// Calls `visit(column, value)` for a thread's share of a row, whose tensors are in f32, and for
// zeros up to `end`. Its loads come in batches, so that they overlap.
template <class Visitor>
DEVICE void for_each_normed(const NormedRow& row, int width, int end, const Visitor& visit) {
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < end; first += kBatch * kRowThreads) {
    float x[kBatch], weight[kBatch], bias[kBatch];
    UNROLLED
    for (int j = 0; j < kBatch; ++j) {
      const int i = min(first + j * kRowThreads, width - 1);
      x[j] = AS(float, row.x)[row.first + i];
      weight[j] = row.weight.dtype == kAbsent ? 0 : AS(float, row.weight)[i];
      bias[j] = row.bias.dtype == kAbsent ? 0 : AS(float, row.bias)[i];
    }
    UNROLLED
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + j * kRowThreads;
      if (row.weight.dtype != kAbsent) x[j] = normed(&row, x[j], weight[j], bias[j]);
      if (i < end) visit(i, i < width ? x[j] : 0);
    }
  }
}

// A block for each row of x, and with routes one more.
OWN_KERNEL(round_rows, kRowThreads, 1, NORMED, HalfRows to, Routes routes) {
  x_dtype = kF32;
  OPEN(x);
  OPEN(weight);
  OPEN(bias);
  if (routes.slots != nullptr && blockIdx.x == gridDim.x - 1) return group_slots(routes);

  // Each GROUP of threads measures the whole row, so that its norm has the portable kernel's bits.
  __shared__ float room[kRowThreads], of_warps[kRowThreads / kWarp];
  const NormedRow row = measure_row(x, weight, bias, blockIdx.x * width, width, centre, eps,
                                    room + threadIdx.x / GROUP * GROUP);
  float largest = 0;
  for_each_normed(row, (int)width, to.stride,
                  [&](int /*column*/, float value) { largest = max_of_finite(largest, value); });
  largest = max_of_lanes(largest);
  if (lane_id() == 0) of_warps[warp_id()] = largest;
  __syncthreads();
  const Rescaling rescaling(max_of_lanes(of_warps[lane_id() % (kRowThreads / kWarp)]));

  if (threadIdx.x == 0) to.units[blockIdx.x] = rescaling.unit;
  u16* out = to.values + (i64)blockIdx.x * to.stride;
  for_each_normed(row, (int)width, to.stride, [&](int column, float value) {
    // What an infinity makes of a sum depends on which weights are zero, and those are rounded.
    out[column] = float_to_half(isinf(value) ? NAN : value * rescaling.factor);
  });
}
