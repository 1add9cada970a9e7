#include "llm/media/prompt_media.hpp"

#include <numeric>

#include "core/text.hpp"

namespace anybit::llm {
namespace {

/// They have 120 bits of their medium's digest.
constexpr std::size_t kSureRows = 4;

/// The rows and columns of what the tower gives for a medium.
std::pair<std::int64_t, std::int64_t> grid_of(const Shape& shape, const ModelInfo& info) {
  const TowerInfo& tower = info.tower;
  if (tower.is_for_speech()) {
    if (shape.rank() != 1 || shape[0] > tower.most_samples)
      throw InvalidArgument(concat("a medium has the shape ", shape, ", but must be up to ",
                                   tower.most_samples, " samples"));
    return {1, tower.recording_rows};
  }
  const std::int64_t step = tower.patch * tower.merge;
  const auto fits = [&](std::int64_t side) {
    return side > 0 && side % step == 0 && (tower.side == 0 || side == tower.side);
  };
  if (shape.rank() != 3 || shape[2] != 3 || !fits(shape[0]) || !fits(shape[1]) ||
      shape.size() > 3 * tower.most_patches * tower.patch * tower.patch) {
    throw InvalidArgument(
        concat("a medium has the shape ", shape, ", but must be [height, width, 3], with ",
               tower.side != 0 ? concat("sides of ", tower.side)
                               : concat("sides that are multiples of ", step, ", and up to ",
                                        tower.most_patches, " patches")));
  }
  const std::pair grid(shape[0] / step, shape[1] / step);
  if (const std::int64_t rows = grid.first * grid.second;
      tower.sight != TowerInfo::Sight::causal && rows > info.batch_tokens) {
    throw InvalidArgument(
        concat("a picture's ", rows,
               " tokens must go through the model at once; load it with batch_tokens of ", rows,
               " or more"));
  }
  return grid;
}

}  // namespace

PromptMedia::PromptMedia(Request& request, const ModelInfo& info) : tower_(&info.tower) {
  Tokens& prompt = request.prompt;
  if (request.media.empty()) return;
  if (!tower_->tower)
    throw Unsupported(
        concat("the model takes only text", tower_->fault.empty() ? "" : ": ", tower_->fault));
  if (tower_->refused_adapters.contains(request.adapter))
    throw Unsupported(concat("the adapter ", request.adapter,
                             " changes the tower; load it as the model's only adapter"));
  if (request.score_prompt)
    throw Unsupported("a prompt with a picture or a recording cannot be scored");

  auto next = prompt.begin();
  for (Medium& medium : request.media) {
    const auto [rows, columns] = grid_of(medium.shape, info);
    const Digest digest =
        tower_->digest().then(medium.digest).then(Digest::of(concat(medium.shape)));
    Item& item = items_.emplace_back(Item{std::move(medium), digest, {}, columns});
    const std::int64_t positions = tower_->is_for_speech()         ? 0
                                   : tower_->rope_sections.empty() ? rows * columns
                                                                   : std::max(rows, columns);
    for (std::int64_t row = 0; row < rows * columns; ++row, ++next) {
      next = std::find(next, prompt.end(), kMediaToken);
      if (next == prompt.end())
        throw InvalidArgument("the prompt has fewer places for media than they have rows");
      const std::uint64_t bits = digest.then({{static_cast<std::uint64_t>(row), 0}}).words[0];
      *next = INT32_MIN + static_cast<std::int32_t>(bits >> 34 << 1) + (row < positions ? 0 : 1);
      item.places.push_back(static_cast<std::size_t>(next - prompt.begin()));
    }
    // A pass takes a run of media tokens for the rows that see each other.
    const bool is_one_run = item.places.back() - item.places.front() + 1 == item.places.size() &&
                            (next == prompt.end() || !is_media(*next));
    if (tower_->is_for_speech() ? !is_one_run || item.places.front() != 0
                                : tower_->sight != TowerInfo::Sight::causal && !is_one_run)
      throw InvalidArgument(
          "a medium's rows must follow each other, with text after them; and a recording's come "
          "first");
  }
  if (is_media(prompt.back())) throw InvalidArgument("a prompt must end with text");
  if (std::ranges::count_if(prompt, is_media) !=
      std::transform_reduce(items_.begin(), items_.end(), std::ptrdiff_t{0}, std::plus(),
                            [](const Item& item) { return std::ssize(item.places); }))
    throw InvalidArgument("the prompt has more places for media than they have rows");
}

std::vector<PromptMedia::Item>::const_iterator PromptMedia::item_from(std::size_t place) const {
  return std::ranges::lower_bound(items_, place, {},
                                  [](const Item& item) { return item.places.back(); });
}

std::size_t PromptMedia::sure_of(std::size_t length) const {
  for (const Item& item : items_) {
    if (item.places.size() < kSureRows || item.places[kSureRows - 1] >= length)
      return std::min(length, item.places.front());
  }
  return length;
}

PromptMedia::Item* PromptMedia::next_missing(std::size_t start) {
  for (Item& item : items_) {
    if (item.places.back() < start) {
      item.rows = {};
    } else if (!item.rows.defined()) {
      return &item;
    }
  }
  return nullptr;
}

bool PromptMedia::lacks_row_at(std::size_t place) const {
  const auto item = item_from(place);
  return item != items_.end() && item->places.front() <= place && !item->rows.defined();
}

std::size_t PromptMedia::end_of_pass(std::size_t start, std::size_t end) const {
  for (auto item = item_from(start); item != items_.end() && item->places.front() < end; ++item) {
    if (!item->rows.defined() ||
        (tower_->sight != TowerInfo::Sight::causal && item->places.back() >= end))
      return std::max(start, item->places.front());
  }
  return end;
}

std::size_t PromptMedia::rows_together(std::size_t start) const {
  const auto item = item_from(start);
  const bool is_due = item != items_.end() && item->places.front() <= start && item->rows.defined();
  return is_due && tower_->sight != TowerInfo::Sight::causal ? item->places.back() + 1 - start : 0;
}

PromptMedia::Row PromptMedia::row_at(std::size_t place) const {
  const Item& item = *item_from(place);
  const std::int64_t row = std::ranges::lower_bound(item.places, place) - item.places.begin();
  const std::int64_t counted =
      std::min(row, std::max(std::ssize(item.places) / item.columns, item.columns));
  Row found{item.rows.slice(row, 1).span<float>(), {}};
  if (!tower_->rope_sections.empty())
    found.offsets = {-counted, row / item.columns - counted, row % item.columns - counted};
  return found;
}

}  // namespace anybit::llm
