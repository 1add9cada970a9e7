#include "llm/media/tower.hpp"

#include "anybit/core/memory.hpp"
#include "core/mapped_file.hpp"
#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"

namespace anybit::llm {

/// It only points into the mapped files.
struct Tower::Graph {
  explicit Graph(const Tower& tower)
      : adapter(tower.adapter_),
        builder({tower.checkpoint_, adapter ? &*adapter : nullptr}, tower.registry_,
                tower.options_) {
    builder.set_task(Task::embedding);
    builder.info().is_encoder = true;
    find_architecture(tower.checkpoint_.config()).build_tower(builder);
    builder.weights().note_unused({});
    if (adapter) adapter->check_all_used("the adapter is for another model", /*of_tower=*/true);
  }

  std::optional<io::Adapter> adapter;
  ModelBuilder builder;
};

Digest TowerInfo::digest() const { return tower ? tower->digest() : Digest(); }

TowerInfo Tower::find(const io::Checkpoint& checkpoint, const std::optional<io::Adapter>& adapter,
                      const ModelOptions& options, const Registry& registry) {
  const bool is_for_speech = checkpoint.config()["model_type"].text() == R"("whisper")";
  TowerInfo info;
  try {
    std::optional<io::Checkpoint> own = checkpoint.tower(options.mmproj);
    if (!is_for_speech && (!own || find_architecture(own->config()).build_tower == nullptr))
      return info;
    if (!own) throw FormatError(concat(checkpoint.path().string(), " has no encoder"));
    // A picture is many rows, for which fewer bits than 8 are no faster.
    ModelOptions narrowed{
        options.quantization == Quantization::int5 ? Quantization::int8 : options.quantization,
        options.precision};
    narrowed.double_quant = options.double_quant;
    const bool is_changed = adapter && adapter->changes_tower();
    const auto tower = std::make_shared<const Tower>(
        *std::move(own), is_changed ? adapter : std::nullopt, narrowed, registry);
    Graph graph(*tower);
    info = graph.builder.info().tower;
    info.weight_bytes = graph.builder.info().weight_bytes;
    info.tower = tower;
  } catch (const Error& error) {
    if (is_for_speech) throw;
    info = {.fault = error.what()};
  }
  return info;
}

Tower::Tower(io::Checkpoint checkpoint, std::optional<io::Adapter> adapter, ModelOptions options,
             Registry registry)
    : checkpoint_(std::move(checkpoint)),
      adapter_(std::move(adapter)),
      options_(std::move(options)),
      registry_(std::move(registry)) {}

Digest Tower::digest() const {
  const std::lock_guard lock(hashing_);
  if (!digest_) {
    Digest weights = checkpoint_.digest().then(Digest::of(checkpoint_.config().text()));
    if (adapter_)
      weights = weights.then(adapter_->digest()).then(Digest::of(adapter_->config().text()));
    check_unchanged(checkpoint_.files());
    digest_ = weights;
  }
  return *digest_;
}

const Tower::Loaded& Tower::loaded() const {
  const std::lock_guard lock(loading_);
  if (loaded_.plan) return loaded_;
  Graph graph(*this);
  graph.builder.weights().set_fingerprints(digest());
  auto plan = std::make_shared<const Plan>(std::move(graph.builder.graph()), registry_, Progress(),
                                           Plan::Overflow::to_host);
  check_unchanged(checkpoint_.files());
  if (adapter_) check_unchanged(std::vector{adapter_->file()});
  clear_cache();
  return loaded_ = {std::move(plan), std::move(graph.builder.makers)};
}

Tensor Tower::encode(const Tensor& medium) const {
  const auto& [plan, makers] = loaded();
  std::vector<Tensor> inputs;
  inputs.reserve(makers.size());
  for (const auto& make : makers) inputs.push_back(make(medium));
  Tensor rows = Executor(plan).run(inputs).front();
  check_unchanged(checkpoint_.files());
  return rows;
}

}  // namespace anybit::llm
