#include "cuda/tuner.hpp"

#include <cmath>
#include <cstdlib>

namespace anybit::ext::cuda {
namespace {

struct Named {
  std::string_view name;
  Tiling tiling;
};

#define ANYBIT_NAMED(name, splits_depth, tiles, eights, unused) \
  Named{#name, {splits_depth, tiles, eights}},
/// From the fewest rows to the most.
constexpr std::array kTilings{ANYBIT_TILINGS(ANYBIT_NAMED, 0)};

/// With fewer weights, a product takes as long as its launch, whatever the tiling.
constexpr std::int64_t kLeastTimedWeights = 1 << 20;

std::int64_t rows_in_group(const Product& product) {
  return ceil_div(product.routes.slot_count, product.routes.group_count);
}

void launch_with(Card& card, const std::string& decoder, Product product, const Named& named) {
  const Tiling& tiling = named.tiling;
  product.ways = narrow(ceil_div(rows_in_group(product), tiling.rows()));
  const std::int64_t across = ceil_div(product.weights.tiles, tiling.block_tiles(product.slices));
  card.launch(
      decoder + "_" + std::string(named.name),
      {product.routes.group_count * across * product.ways, std::int64_t{kProductWarps} * kWarp,
       static_cast<std::size_t>(tiling.shared_bytes(product.weights.bits))},
      product);
}

const Named* find_asked_tiling() {
  const char* name = std::getenv("ANYBIT_CUDA_TILING");
  if (name == nullptr || *name == '\0') return nullptr;
  const auto* found = std::ranges::find(kTilings, name, &Named::name);
  if (found != kTilings.end()) return found;
  std::string message = std::string("ANYBIT_CUDA_TILING is '") + name + "', but must be one of";
  for (const Named& each : kTilings)
    message.append(&each == kTilings.begin() ? ": " : ", ").append(each.name);
  throw std::runtime_error(message);
}

/// All that its speed depends on, with the rows rounded up to a power of two.
std::string key_of(const std::string& decoder, const Product& product) {
  std::string key = "tiling of " + decoder;
  const auto rows =
      std::bit_ceil(static_cast<std::uint32_t>(std::max(product.routes.slot_count, 8)));
  for (const std::int64_t number : std::initializer_list<std::int64_t>{
           product.weights.scales.bytes, product.weights.tiles, product.weights.bricks_in_tile,
           product.routes.count, rows})
    key.append(" ").append(std::to_string(number));
  return key;
}

std::size_t fastest_tiling(Card& card, const std::string& decoder, const Product& product) {
  const std::int64_t rows = rows_in_group(product);
  std::pair<double, std::size_t> best{HUGE_VAL, 0};
  for (std::size_t i = 0; i < kTilings.size(); ++i) {
    const Tiling& tiling = kTilings[i].tiling;
    if (tiling.rows() > std::max<std::int64_t>(4 * rows, 32) ||
        (tiling.splits_depth && rows > std::int64_t{8} * tiling.rows()))
      continue;
    best = std::min(
        best, {card.seconds_of([&] { launch_with(card, decoder, product, kTilings[i]); }), i});
  }
  return best.second;
}

/// The least that holds a group's rows.
std::size_t usual_tiling(const Product& product) {
  std::size_t i = 0;
  while (i + 1 < kTilings.size() && kTilings[i].tiling.rows() < rows_in_group(product)) ++i;
  return i;
}

const Named& choose_tiling(Card& card, const std::string& decoder, const Product& product) {
  if (const Named* asked = find_asked_tiling()) return *asked;
  const PackedMatrix& weights = product.weights;
  const std::int64_t bricks = std::int64_t{weights.tiles} * weights.bricks_in_tile;
  if (card.notes == nullptr ||
      bricks * product.routes.count * kTileLines * kBrickInputs < kLeastTimedWeights)
    return kTilings[usual_tiling(product)];

  const std::string key = key_of(decoder, product);
  auto choice = static_cast<std::size_t>(card.notes->recall(card.notes->host, key.c_str()));
  if (choice < kTilings.size()) return kTilings[choice];
  // Without the memory to time them, or while a graph is recorded, there is a later time.
  choice = usual_tiling(product);
  if (card.can_time()) {
    choice = fastest_tiling(card, decoder, product);
    card.notes->remember(card.notes->host, key.c_str(), static_cast<std::int64_t>(choice));
  }
  return kTilings[choice];
}

}  // namespace

void check_asked_tiling() { find_asked_tiling(); }

void launch_product(Card& card, const std::string& decoder, const Product& product) {
  launch_with(card, decoder, product, choose_tiling(card, decoder, product));
}

}  // namespace anybit::ext::cuda
