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

// A block for each row of x, which is in f32, and with routes one more.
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
#pragma unroll 8
  for (int i = threadIdx.x; i < width; i += kRowThreads)
    largest = max_of_finite(largest, normed_at(&row, i));
  largest = max_of_lanes(largest);
  if (lane_id() == 0) of_warps[warp_id()] = largest;
  __syncthreads();
  const Rescaling rescaling(max_of_lanes(of_warps[lane_id() % (kRowThreads / kWarp)]));

  if (threadIdx.x == 0) to.units[blockIdx.x] = rescaling.unit;
  u16* out = to.values + (i64)blockIdx.x * to.stride;
#pragma unroll 8
  for (int i = threadIdx.x; i < to.stride; i += kRowThreads) {
    const float value = i < width ? normed_at(&row, i) : 0;
    // What an infinity makes of a sum depends on which weights are zero, and those are rounded.
    out[i] = float_to_half(isinf(value) ? NAN : value * rescaling.factor);
  }
}
