#include "anybit/runtime/plugin_backend.hpp"

#include <utility>

#include "core/allocator.hpp"
#include "core/text.hpp"
#include "runtime/plugin/connection.hpp"
#include "runtime/plugin/node_view.hpp"
#include "runtime/weight_store.hpp"

namespace anybit::plugin {
namespace {

using Table = anybit_plugin;

std::string tag_of(const Table& table) {
  return table.tensor_type ? table.tensor_type : table.name;
}

class PluginDevice final : public Device {
 public:
  explicit PluginDevice(std::shared_ptr<Connection> plugin)
      : plugin_(std::move(plugin)), tag_(tag_of(plugin_->table())) {}

  std::string_view tag() const override { return tag_; }
  std::size_t capacity() const override {
    return plugin_->table().capacity != 0 ? plugin_->table().capacity : SIZE_MAX;
  }
  std::size_t largest_buffer() const override {
    return plugin_->table().largest_buffer != 0 ? plugin_->table().largest_buffer : SIZE_MAX;
  }

  void* allocate(std::size_t bytes) override {
    if (plugin_->forked()) plugin_->throw_forked("allocate");
    return plugin_->call_plain(&Table::allocate, bytes);
  }
  void free(void* buffer) noexcept override { plugin_->notify(&Table::free_buffer, buffer); }
  void upload(std::span<const std::byte> from, DeviceAddress to) override {
    plugin_->call("upload", &Table::upload, from.data(), to.buffer, to.offset, from.size());
  }
  void download(DeviceAddress from, std::span<std::byte> to) override {
    plugin_->call("download", &Table::download, from.buffer, from.offset, to.data(), to.size());
  }
  void copy(DeviceAddress from, DeviceAddress to, std::size_t bytes) override {
    plugin_->call("copy", &Table::copy, from.buffer, from.offset, to.buffer, to.offset, bytes);
  }

  MemoryFigures own_memory() override {
    anybit_plugin_memory memory{.size = sizeof(anybit_plugin_memory)};
    plugin_->notify(&Table::get_memory, &memory);
    return {memory.active, memory.cached, memory.peak};
  }
  void control_memory(MemoryRequest request, std::size_t limit) override {
    static_assert(ANYBIT_PLUGIN_SET_WIRED_LIMIT == static_cast<int>(MemoryRequest::wired_limit));
    plugin_->notify(&Table::control_memory, static_cast<std::int32_t>(request), limit);
  }

 private:
  std::shared_ptr<Connection> plugin_;
  std::string tag_;
};

class PluginKernel final : public Kernel {
 public:
  PluginKernel(std::shared_ptr<Connection> plugin, const Backend& backend,
               const KernelRequest& request)
      : plugin_(std::move(plugin)),
        op_(request.node.op),
        attributes_(attributes_of(op_)),
        types_(request.inputs.begin(), request.inputs.end()) {
    NodeView node(op_, attributes_, types_, request.constants);
    pack(backend, request, node);
    if (plugin_->table().prepare != nullptr)
      plugin_->call(node.get()->op, &Table::prepare, node.get(), &kernel_);
  }
  ~PluginKernel() override {
    if (kernel_.data != nullptr) plugin_->notify(&Table::release_kernel, kernel_.data);
  }

  void run(const KernelArgs& args) const override {
    std::optional<NodeView> view;
    const anybit_plugin_node* node = show(args, view);
    plugin_->call(node->op, &Table::run, kernel_.data, node);
  }

  bool joins_series() const override {
    return plugin_->table().run_series != nullptr && plugin_->table().allocate != nullptr;
  }

  void run_series(const Series& series) const override {
    struct Host {
      const Series& series;
      std::optional<NodeView> view;
    } host{series};
    const auto node_at = [](void* opaque, std::size_t index,
                            void** data) noexcept -> const anybit_plugin_node* {
      Host& asked = *static_cast<Host*>(opaque);
      if (index >= asked.series.count) return nullptr;
      try {
        const Series::Call call = asked.series.call_at(index);
        const auto& kernel = static_cast<const PluginKernel&>(call.kernel);
        *data = kernel.kernel_.data;
        return kernel.show(call.args, asked.view);
      } catch (const std::exception&) {
        return nullptr;
      }
    };
    const anybit_plugin_series shown{.size = sizeof(anybit_plugin_series),
                                     .key = {series.key.words[0], series.key.words[1]},
                                     .count = series.count,
                                     .node_at = node_at,
                                     .host = &host};
    plugin_->call("run_series", &Table::run_series, &shown);
  }

  std::size_t scratch_bytes() const override { return kernel_.scratch_bytes; }
  bool absorbed(std::size_t input) const override { return (kernel_.absorbed >> input & 1) != 0; }

 private:
  /// An op's weights are the inputs that do not go by rows.
  void pack(const Backend& backend, const KernelRequest& request, NodeView& node) {
    const std::span<const std::size_t> by_rows = ops::inputs_by_rows(op_, types_);
    std::vector<std::size_t> weights;
    for (std::size_t i = 0; i < types_.size(); ++i) {
      if (!types_[i] || std::ranges::count(by_rows, i) != 0) continue;
      if (request.constant(i) == nullptr) return;
      weights.push_back(i);
    }
    const auto bytes = static_cast<std::int64_t>(backend.packed_bytes(request.node, types_));
    if (bytes == 0) return;
    const Digest form = Digest::of(concat(backend.device(), " ", bytes)).then(fingerprint_of(op_));
    packed_ = request.shared_form(form, weights, [&] {
      Tensor packed = allocate_tensor({DType::u8, {bytes}}, WhenFreed::release, backend.device());
      node.bind_packed(packed);
      plugin_->call(node.get()->op, &Table::pack, node.get());
      return packed;
    });
    node.bind_packed(*packed_);
  }

  const anybit_plugin_node* show(const KernelArgs& args, std::optional<NodeView>& view) const {
    const TensorType scratch{DType::u8, {static_cast<std::int64_t>(scratch_bytes())}};
    view.emplace(op_, attributes_, types_);
    view->bind(args.inputs, args.outputs,
               args.device_scratch != nullptr ? *args.device_scratch
                                              : Tensor::borrow(args.scratch, scratch));
    if (packed_) view->bind_packed(*packed_);
    return view->get();
  }

  std::shared_ptr<Connection> plugin_;
  ops::Op op_;
  std::vector<anybit_plugin_attribute> attributes_;
  std::vector<std::optional<TensorType>> types_;
  std::shared_ptr<const Tensor> packed_;
  anybit_plugin_kernel kernel_{.size = sizeof(anybit_plugin_kernel)};
};

class PluginBackend final : public Backend {
 public:
  PluginBackend(const Table& table, std::shared_ptr<const Backend> reference)
      : plugin_(std::make_shared<Connection>(table)),
        table_(plugin_->table()),
        reference_(std::move(reference)) {
    if (table_.allocate == nullptr && table_.get_memory == nullptr) return;
    Device& added = add_device(std::make_unique<PluginDevice>(plugin_));
    if (table_.allocate != nullptr) device_ = &added;
  }

  std::string name() const override { return table_.name; }
  std::string runtime() const override { return table_.runtime; }
  std::string arithmetic() const override {
    const bool of_kernels = table_.state_key != nullptr && !capabilities().token;
    return of_kernels ? concat(runtime(), " ", table_.state_key) : runtime();
  }
  Device* device() const override { return device_; }
  std::string tensor_backend_type() const override {
    return table_.tensor_type != nullptr ? table_.tensor_type : Backend::tensor_backend_type();
  }

  BackendCapabilities capabilities() const override {
    const auto has = [&](std::uint32_t bit) { return (table_.capabilities & bit) != 0; };
    return {has(ANYBIT_PLUGIN_TENSOR),          has(ANYBIT_PLUGIN_TOKEN),
            has(ANYBIT_PLUGIN_CACHE),           has(ANYBIT_PLUGIN_PORTABLE_STATE),
            has(ANYBIT_PLUGIN_BATCH_DEPENDENT), has(ANYBIT_PLUGIN_GPU),
            has(ANYBIT_PLUGIN_REPLAYS)};
  }

  bool supports(const ir::Node& node, InputTypes inputs) const override {
    return ask(node, inputs) != ANYBIT_PLUGIN_DECLINED;
  }
  bool delegates(const ir::Node& node, InputTypes inputs) const override {
    return ask(node, inputs) == ANYBIT_PLUGIN_ON_REFERENCE;
  }
  std::string why_not(const ir::Node& node, InputTypes inputs) const override {
    std::string reason;
    ask(node, inputs, &reason);
    return reason.empty() ? Backend::why_not(node, inputs) : reason;
  }

  std::size_t packed_bytes(const ir::Node& node, InputTypes inputs) const override {
    if (table_.packed_bytes == nullptr) return 0;
    const std::vector<anybit_plugin_attribute> attributes = attributes_of(node.op);
    return plugin_->call_plain(&Table::packed_bytes, NodeView(node.op, attributes, inputs).get());
  }

  std::unique_ptr<Kernel> prepare(const KernelRequest& request) const override {
    if (delegates(request.node, request.inputs)) return reference_->prepare(request);
    return std::make_unique<PluginKernel>(plugin_, *this, request);
  }

  BackendRunResult run_with_cache(const ir::Node& node, const std::vector<Value>& inputs,
                                  const std::optional<BackendState>& prefix_state,
                                  std::int32_t remaining_tokens) override {
    if (!is_token_node(node) || !capabilities().token)
      return Backend::run_with_cache(node, inputs, prefix_state, remaining_tokens);
    const std::string own_key = key();
    const Tokens& prompt = check_token_run(inputs, prefix_state, remaining_tokens, own_key);
    anybit_plugin_tokens run{
        .size = sizeof(anybit_plugin_tokens),
        .tokens = prompt.data(),
        .count = prompt.size(),
        .prefix_state = prefix_state ? prefix_state->data.get() : nullptr,
        .remaining_tokens = prefix_state ? remaining_tokens : static_cast<int>(prompt.size())};
    const std::lock_guard lock(logits_mutex_);
    plugin_->call("next_token", &Table::run_tokens, &run);

    const auto length = static_cast<std::int32_t>(prompt.size());
    BackendRunResult result{.state = own(run.state, length),
                            .reused_prefix_len = run.reused_prefix_len,
                            .compute_steps = length - run.reused_prefix_len,
                            .used_cached_state = run.reused_prefix_len > 0};
    const TensorType logits{DType::f32, {static_cast<std::int64_t>(run.vocab_size)}};
    result.outputs.emplace_back(Tensor::borrow(run.logits, logits).clone());
    return result;
  }

  std::vector<std::uint8_t> export_state(const BackendState& state) const override {
    if (!capabilities().portable_state) return Backend::export_state(state);
    if (state.key != key() || !state.data)
      throw InvalidArgument("export_state: the state is of another model");
    std::vector<std::uint8_t> bytes;
    for (int pass = 0; pass < 2; ++pass) {
      std::size_t size = 0;
      plugin_->call("export_state", &Table::export_state, state.data.get(), bytes.data(),
                    bytes.size(), &size);
      bytes.resize(size);
    }
    return bytes;
  }

  std::optional<BackendState> import_state(const std::vector<std::uint8_t>& bytes) override {
    if (!capabilities().portable_state) return std::nullopt;
    void* state = nullptr;
    std::int32_t length = 0;
    plugin_->call("import_state", &Table::import_state, bytes.data(), bytes.size(), &state,
                  &length);
    return own(state, length);
  }

 private:
  static bool is_token_node(const ir::Node& node) {
    return std::holds_alternative<ops::NextToken>(node.op);
  }

  int ask(const ir::Node& node, InputTypes inputs, std::string* reason = nullptr) const {
    if (is_token_node(node))
      return capabilities().token ? ANYBIT_PLUGIN_SUPPORTED : ANYBIT_PLUGIN_DECLINED;
    if (!capabilities().tensor) return ANYBIT_PLUGIN_DECLINED;
    if (plugin_->forked()) plugin_->throw_forked(node.name());
    for (const std::string& addition : ops::additions_in_use(node.op, inputs)) {
      const char* const* known = table_.additions;
      while (known != nullptr && *known != nullptr && *known != addition) ++known;
      if (known != nullptr && *known != nullptr) continue;
      if (reason != nullptr) *reason = concat("it does not know ", addition);
      return ANYBIT_PLUGIN_DECLINED;
    }
    const std::vector<anybit_plugin_attribute> attributes = attributes_of(node.op);
    anybit_plugin_message message;
    message.text[0] = '\0';
    const int answer = plugin_->call_plain(&Table::supports,
                                           NodeView(node.op, attributes, inputs).get(), &message);
    if (reason != nullptr && message.text[0] != '\0') *reason = text_of(message);
    const bool valid = answer == ANYBIT_PLUGIN_SUPPORTED ||
                       (answer == ANYBIT_PLUGIN_ON_REFERENCE && device_ == nullptr);
    return valid ? answer : ANYBIT_PLUGIN_DECLINED;
  }

  std::string key() const {
    return concat(table_.name, "/", table_.state_key != nullptr ? table_.state_key : "");
  }

  std::optional<BackendState> own(void* state, std::int32_t length) const {
    if (state == nullptr) return std::nullopt;
    const auto release = [plugin = plugin_](void* data) {
      plugin->notify(&Table::release_state, data);
    };
    return BackendState{std::shared_ptr<void>(state, release), length, key()};
  }

  std::shared_ptr<Connection> plugin_;
  const Table& table_;
  std::shared_ptr<const Backend> reference_;
  Device* device_ = nullptr;
  /// The plug-in's logits are valid only until its next run.
  ChildSafeMutex logits_mutex_;
};

}  // namespace
}  // namespace anybit::plugin

std::shared_ptr<anybit::Backend> anybit::make_plugin_backend(
    const anybit_plugin& table, std::shared_ptr<const Backend> reference) {
  return std::make_shared<plugin::PluginBackend>(table, std::move(reference));
}
