#include "anybit/llm/model.hpp"

#include <algorithm>
#include <set>

#include "anybit/backends/platform.hpp"
#include "anybit/core/memory.hpp"
#include "core/allocator.hpp"
#include "core/mapped_file.hpp"
#include "core/text.hpp"
#include "llm/architectures/architectures.hpp"
#include "llm/architectures/heads.hpp"
#include "llm/expert_paging.hpp"
#include "llm/lora.hpp"
#include "llm/media/tower.hpp"
#include "llm/quantization.hpp"

namespace anybit::llm {
namespace {

/// Raise it with any change to a graph that gives a model's keys, values or logits other bits, so
/// that what was cached before is not mixed with what is computed after. A change to a kernel shows
/// in its backend's `arithmetic`.
constexpr int kArithmeticRevision = 1;

/// The last part of a path; for a hub cache, the model's id.
std::string short_name(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::string name;
  for (const std::filesystem::path& part : std::filesystem::weakly_canonical(folder, ignored)) {
    if (!part.empty()) name = part.string();
    if (!name.starts_with("models--")) continue;
    name.erase(0, 8);
    if (const std::size_t dashes = name.find("--"); dashes != std::string::npos)
      name.replace(dashes, 2, "/");
    break;
  }
  return name;
}

/// Sets the keys and the identity of a model whose `weights` are known.
void set_keys(ModelInfo& info, const Plan& plan, const io::Checkpoint& checkpoint,
              const ModelOptions& options, std::span<const io::Adapter> by_request) {
  const std::filesystem::path& adapter = options.adapter;
  const bool rounds_scales = options.double_quant && !info.already_quantized;
  const std::string settings =
      concat(info.quantization, rounds_scales ? " double" : "", ", ", to_string(info.precision),
             options.kv_bits == 8 ? ", 8-bit KV" : "",
             info.context_length == info.long_context_length ? ", long context" : "");
  const std::string what = concat(settings, "\n", checkpoint.config().text());
  const std::string how = concat(kArithmeticRevision, "\n", what, plan.arithmetic());
  info.cache_key = {
      info.weights.then(Digest::of(how)), info.state_bytes_per_token(),
      concat(short_name(checkpoint.path()), adapter.empty() ? "" : " + " + short_name(adapter),
             " (", settings, ")")};
  info.identity = info.weights.then(
      Digest::of(concat(what, join(info.end_tokens), "\n", join(info.suppressed_tokens))));
  for (const auto& [name, unused] : options.adapters) {
    const Digest own = by_request[info.adapters.size()].digest();
    info.adapters[name] = {info.cache_key.digest.then(own), info.cache_key.bytes_per_token,
                           concat(info.cache_key.label, " + ", name)};
    info.adapter_weights[name] = info.weights.then(own);
    info.identity = info.identity.then(Digest::of(name)).then(own);
  }
}

/// The token ids that any of the checkpoint's configs has under this key.
Tokens read_tokens(const io::Checkpoint& checkpoint, std::string_view key) {
  Tokens tokens;
  std::set<std::int32_t> seen;
  for (const io::Json& config :
       {checkpoint.config(), checkpoint.config()["text_config"], checkpoint.generation_config()}) {
    for (const io::Json& id : config[key].items()) {
      const auto token = static_cast<std::int32_t>(id.integer(INT32_MIN, INT32_MAX));
      if (seen.insert(token).second) tokens.push_back(token);
    }
  }
  return tokens;
}

/// What the config alone says of a model, with its weights in f32.
ModelInfo survey_config(const io::Checkpoint& checkpoint, Build build) {
  Survey survey;
  ModelBuilder builder({checkpoint, nullptr, &survey}, host_registry(), {Quantization::none});
  build(builder);
  // Last, since its advice, to use the original, holds only if that would load.
  io::quantization_method(checkpoint);
  return builder.info();
}

/// Decides `auto`, and opens the checkpoint's tensors once its config has been accepted.
ModelOptions settled(io::Checkpoint& checkpoint, ModelOptions options, Build build) {
  if (options.double_quant && options.quantization != Quantization::automatic)
    layer_format(options.quantization, true);
  if (!options.adapters.empty() && !options.adapter.empty())
    throw InvalidArgument("a model has either one adapter of its own, or adapters by name");
  if (options.adapters.contains("")) throw InvalidArgument("an adapter's name is empty");
  refuse_if_head(checkpoint);
  options.quantization = choose_quantization(options, survey_config(checkpoint, build));
  checkpoint.open_tensors();
  return options;
}

/// A head that nobody has named is no reason to refuse its model. In a `catch` block.
void leave_head_out(const ModelOptions& options, const Error& error) {
  if (!options.draft_head.empty()) throw;
  if (options.note) options.note(concat("its drafting head is not used: ", error.what()));
}

const std::filesystem::path& file_of_head(const ModelOptions& options) {
  return options.draft_head.empty() && options.own_draft_head ? options.head_beside
                                                              : options.draft_head;
}

/// The checkpoint that has the model's drafting head, if any has.
std::optional<io::Checkpoint> find_head(const io::Checkpoint& model, const ModelOptions& options) {
  try {
    if (!file_of_head(options).empty()) {
      const io::Checkpoint named(file_of_head(options));
      return is_whole_head(named.config()) ? named : named.with_mtp_layers();
    }
  } catch (const Error& error) {
    leave_head_out(options, error);
  }
  if (!options.own_draft_head) return std::nullopt;
  io::Checkpoint own = model.with_mtp_layers();
  return has_mtp_layer(own) ? std::optional(std::move(own)) : std::nullopt;
}

/// A model as a graph. That only points into the mapped files, so every shape is checked before any
/// weight is read.
struct Unplanned {
  io::Checkpoint checkpoint;
  ModelOptions options;
  std::optional<io::Adapter> adapter;
  std::vector<io::Adapter> by_request;
  ModelBuilder builder;
  std::optional<io::Checkpoint> head_checkpoint;
  std::optional<ModelBuilder> head;

  Unplanned(const std::filesystem::path& path, const ModelOptions& asked, const Registry& registry,
            Build build)
      : checkpoint(path, io::Checkpoint::Parts::config_only),
        options(settled(checkpoint, asked, build)),
        adapter(options.adapter.empty()
                    ? std::nullopt
                    : std::optional(io::Adapter(options.adapter, checkpoint.config()))),
        by_request(open_all(options.adapters, checkpoint.config())),
        builder({checkpoint, adapter ? &*adapter : nullptr, nullptr, by_request}, registry,
                options),
        head_checkpoint(find_head(checkpoint, options)) {
    if (head_checkpoint) builder.keep_all_rows();
    find_tower(registry);
    build(builder);
    if (adapter)
      adapter->check_all_used("the adapter is for another model, or is more than plain LoRA");
    for (const io::Adapter& each : by_request) each.check_all_used(kOnlyLinearLayers);
    builder.weights().note_unused(options.note);
    ModelInfo& info = builder.info();
    if (head_checkpoint && (info.task == Task::generation || !options.draft_head.empty()))
      add_head(*head_checkpoint, registry);
    info.weight_bytes = bytes_of_all_plans(builder) + (head ? bytes_of_all_plans(*head) : 0);
    info.end_tokens = read_tokens(checkpoint, "eos_token_id");
    info.suppressed_tokens = read_tokens(checkpoint, "suppress_tokens");
    std::erase_if(info.suppressed_tokens,
                  [&](std::int32_t token) { return token < 0 || token >= info.vocab_size; });
  }

  void find_tower(const Registry& registry) {
    TowerInfo& tower = builder.info().tower = Tower::find(checkpoint, adapter, options, registry);
    for (std::size_t i = 0; const auto& [name, unused] : options.adapters) {
      if (by_request[i++].changes_tower()) tower.refused_adapters.insert(name);
    }
    if (tower.is_for_speech() && !options.adapters.empty())
      throw Unsupported("a model for speech takes one adapter, and none by name");
  }

  void add_head(const io::Checkpoint& source, const Registry& registry) {
    ModelOptions own = options;
    own.precision =
        builder.info().precision == Precision::exact ? Precision::exact : Precision::fastest;
    ModelBuilder& built = head.emplace(Weights::Sources{source}, registry, own);
    built.target = &builder;
    const std::size_t plans = builder.others.size();
    try {
      build_head(built);
      const Device* device = registry.first().device();
      const std::size_t room =
          room_on(nullptr) / 4 * 3 + (device != nullptr ? room_on(device) / 2 : 0);
      if (options.draft_head.empty() &&
          bytes_of_all_plans(builder) + bytes_of_all_plans(built) > room)
        throw OutOfMemory("it would leave too little memory");
      if (is_whole_head(source.config())) built.weights().note_unused(options.note);
      builder.info().draft_head = built.info().draft_head;
    } catch (const Error& error) {
      leave_head_out(options, error);
      head.reset();
      builder.others.resize(plans);
    }
  }

  static std::size_t bytes_of_all_plans(ModelBuilder& built) {
    std::size_t bytes = built.info().weight_bytes;
    for (const auto& [name, other] : built.others) bytes += other->info().weight_bytes;
    return bytes;
  }

  static std::vector<io::Adapter> open_all(const decltype(ModelOptions::adapters)& folders,
                                           const io::Json& config) {
    std::vector<io::Adapter> opened;
    opened.reserve(folders.size());
    for (const auto& [name, folder] : folders) opened.emplace_back(folder, config);
    return opened;
  }
};

/// The same bytes are other weights under other settings, such as GPTQ's second convention.
Digest digest_of_weights(const io::Checkpoint& checkpoint) {
  const Digest files = checkpoint.digest();
  const bool depends =
      checkpoint.quantization() && io::runs_as_stored(io::quantization_method(checkpoint));
  return depends ? files.then(Digest::of(checkpoint.quantization().text())) : files;
}

/// Of one long conversation, which a device keeps room for before it takes experts.
std::size_t usual_state_bytes(const ModelInfo& info) {
  const std::int64_t tokens = std::min<std::int64_t>(info.context_length, 16384);
  return static_cast<std::size_t>(ops::KvLayout::pages_for(tokens)) *
         info.slot_bytes(StateKind::pages);
}

}  // namespace

std::string_view to_string(Task task) {
  constexpr std::array kNames{"generation", "embedding", "classification"};
  return kNames.at(static_cast<std::size_t>(task));
}

void check_config(const std::filesystem::path& folder) {
  survey_config(io::Checkpoint(folder, io::Checkpoint::Parts::config_only), build_architecture);
}

void check_adapter_config(const std::filesystem::path& folder) { io::read_adapter_config(folder); }

bool is_draft_head(const std::filesystem::path& path) {
  return is_only_head(io::Checkpoint(path, io::Checkpoint::Parts::config_only));
}

ModelInfo describe_model(const std::filesystem::path& path, const ModelOptions& options) {
  return Unplanned(path, options, host_registry(), build_architecture).builder.info();
}

const std::shared_ptr<const Plan>& Model::plan(std::string_view name) const {
  const auto found = plans_.find(name);
  if (found == plans_.end()) throw InvalidArgument(concat("the model has no plan named ", name));
  return found->second;
}

std::shared_ptr<const Model> Model::load(const std::filesystem::path& folder,
                                         const ModelOptions& options) {
  return load_with(build_architecture, folder, options);
}

std::shared_ptr<const Model> load_with(Build build, const std::filesystem::path& folder,
                                       const ModelOptions& options) {
  const Registry& registry = options.registry != nullptr ? *options.registry : default_registry();
  Unplanned model(folder, options, registry, build);
  auto& [checkpoint, unused, adapter, by_request, builder, head_checkpoint, head] = model;
  ModelInfo& info = builder.info();
  const Digest base = digest_of_weights(checkpoint);
  std::vector graphs{&builder.graph()};
  if (head) graphs.push_back(&head->graph());
  page_experts(graphs, info.weight_bytes, registry.first().device(), options.note);
  std::size_t overflow = 0;
  const auto plans_of = [&](ModelBuilder& first, const std::optional<Digest>& weights) {
    const auto plan_of = [&](ModelBuilder& built) {
      if (weights) built.weights().set_fingerprints(*weights);
      auto plan = std::make_shared<const Plan>(
          std::move(built.graph()), registry, &built == &builder ? options.progress : Progress(),
          Plan::Overflow::to_host, usual_state_bytes(built.info()));
      overflow += plan->overflow_bytes();
      return plan;
    };
    Model::Plans plans{{"text", plan_of(first)}};
    for (const auto& [name, other] : first.others) plans[name] = plan_of(*other);
    return plans;
  };
  Model::Plans plans = plans_of(builder, base);
  // `base` may leave a head's tensors out, so the weight store hashes those itself.
  Model::Plans head_plans = head ? plans_of(*head, std::nullopt) : Model::Plans();
  if (overflow != 0 && options.note) {
    options.note(concat("the model does not fit the device, so ", overflow / 1'000'000 + 1,
                        " MB of its weights run on the CPU"));
  }
  info.weights = adapter ? base.then(adapter->digest()) : base;
  set_keys(info, *plans.at("text"), checkpoint, options, by_request);
  // If a file has changed, the plan must go: the weight store would give its weights to a copy of
  // the old file. From then on, only the files that the plan keeps mapped matter.
  std::vector<std::weak_ptr<const MappedFile>> files = checkpoint.files();
  if (adapter) files.push_back(adapter->file());
  for (const io::Adapter& each : by_request) files.push_back(each.file());
  std::shared_ptr<const Model> drafting;
  if (head && head_checkpoint) {
    ModelInfo& own = head->info();
    const Digest named =
        head_checkpoint->path() == checkpoint.path() ? base : head_checkpoint->digest();
    const std::string how = head_checkpoint->config().text() + head_plans.at("text")->arithmetic();
    own.cache_key = {named.then(Digest::of(how)), own.state_bytes_per_token(),
                     info.cache_key.label + ", its drafting head"};
    own.check_files = [own_files = head_checkpoint->files()] { check_unchanged(own_files); };
    drafting = std::make_shared<const Model>(std::move(own), std::move(head_plans));
  }
  info.check_files = [files] { check_unchanged(files); };
  info.check_files();
  clear_cache();  // Nothing after loading asks for buffers of these sizes.
  return std::make_shared<const Model>(std::move(info), std::move(plans), std::move(drafting));
}

}  // namespace anybit::llm
