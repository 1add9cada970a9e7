#include "llm/model_builder.hpp"

#include <bit>

#include "core/allocator.hpp"
#include "core/text.hpp"
#include "llm/state/slot_pool.hpp"

namespace anybit::llm {
namespace {

void expect_of_graph(bool holds, std::string_view rule) {
  if (!holds) throw InvalidArgument(concat("the architecture ", rule));
}

/// A GPU needs many rows to be busy. Each may take 2 MB of its free memory, of which work gets an
/// eighth.
std::int64_t usual_batch_tokens(const Backend& backend) {
  if (!backend.capabilities().gpu) return Model::kBatchTokens;
  const auto fitting = static_cast<std::int64_t>(std::bit_floor(room_on(backend.device()) >> 21));
  return std::clamp(fitting, Model::kBatchTokens, Model::kGpuBatchTokens);
}

std::int64_t most_rows(const ModelInfo& info, RowPer rows) {
  return info.batch_tokens + (rows == RowPer::media_row ? 1 : 0);
}

}  // namespace

ModelBuilder::ModelBuilder(const Weights::Sources& sources, const Registry& registry,
                           const ModelOptions& options)
    : whole_config_(sources.checkpoint.config()),
      config_(whole_config_),
      options_(options),
      registry_(registry),
      weights_(sources, graph_, registry),
      matrices_(weights_, graph_, options,
                sources.survey != nullptr ? io::Method::none
                                          : io::quantization_method(sources.checkpoint),
                info_) {
  if (options.kv_bits != 0 && options.kv_bits != 8)
    throw InvalidArgument(concat("kv_bits is ", options.kv_bits, ", but must be 8, or left out"));
  if (options.batch_tokens != 0 && (options.batch_tokens < 128 || options.batch_tokens > 16384)) {
    throw InvalidArgument(
        concat("batch_tokens is ", options.batch_tokens, ", but must be from 128 to 16384"));
  }
  const DType floats = info_.precision == Precision::exact ? DType::f32 : DType::f16;
  state_dtype_ = options.kv_bits == 8 ? DType::i8 : floats;
}

void ModelBuilder::take_config(const char* key) {
  const io::Json text = whole_config_[key];
  if (!text.is_object()) text.reject("the config of the text model");
  config_ = Config(text);
}

void ModelBuilder::take_text_model() {
  take_config("text_config");
  prefix_ = "model.language_model.";
  weights_.ignore_all_but_text();
}

ModelBuilder& ModelBuilder::add_plan(const std::string& name) {
  auto other = std::make_unique<ModelBuilder>(weights_.sources(), registry_, options_);
  other->weights_.follow(weights_);
  other->info_.quantization = info_.quantization;  // Its layers may have shown that.
  return *others.emplace_back(name, std::move(other)).second;
}

void ModelBuilder::set_task(Task task) {
  info_.task = task;
  matrices_.round_floats_in_products();
  weights_.ignore(kHead);
}

void ModelBuilder::set_context_length(std::int64_t tokens, std::int64_t planned) {
  info_.context_length = tokens;
  info_.planned_positions = std::max(tokens, planned);
  const std::int64_t rows =
      options_.batch_tokens != 0 ? options_.batch_tokens : usual_batch_tokens(registry_.first());
  info_.batch_tokens = std::max({rows, info_.is_encoder ? tokens : 0, info_.tower.usual_rows});
  if (training) info_.planned_positions = info_.batch_tokens;
}

ValueId ModelBuilder::input(Input which) {
  expect_of_graph(info_.planned_positions != 0, "must call set_context_length first");
  const auto& [name, rows] = kInputs.at(static_cast<std::size_t>(which));
  const Shape table{Model::kBatchSequences, ops::KvLayout::pages_for(info_.planned_positions)};
  // Logits are so wide that a large batch would take gigabytes for them.
  const bool are_few = rows == RowPer::wanted_token && info_.task == Task::generation && !training;
  const Shape tokens{are_few ? std::min(info_.batch_tokens, Model::kBatchTokens)
                             : most_rows(info_, rows)};
  const Shape shape = rows == RowPer::sequence ? table : tokens;
  ValueId& value = inputs_.at(static_cast<std::size_t>(which));
  if (!value) value = input(std::string(name), {DType::i32, shape});
  return value;
}

ValueId ModelBuilder::input(Input which, std::int64_t width) {
  const auto index = static_cast<std::size_t>(which);
  const auto& [name, rows] = kInputs.at(index);
  return inputs_.at(index) =
             input(std::string(name), {DType::f32, {most_rows(info_, rows), width}});
}

ValueId ModelBuilder::state(StateKind kind, const TensorType& slot, std::int64_t run) {
  expect_of_graph(!only_wanted_rows_,
                  "must call wanted_rows after the last layer that keeps a state");
  expect_of_graph(slot.shape.rank() > 1 && slot.shape[0] == 1,
                  "must give a state's shape a leading 1");
  expect_of_graph(kind == StateKind::recurrent ||
                      (run > 0 && slot.shape.size() % (ops::kPageTokens * run) == 0),
                  "must give a page the shape [1, any, kPageTokens, run]");
  for (const StateTensor& other : info_.state) {
    if (training && other.kind == kind && other.slot == slot && other.run == run)
      return graph_.inputs()[other.input];
  }
  info_.state.push_back({kind, slot, graph_.inputs().size(), run});
  return input(kind == StateKind::recurrent ? "cells" : "pages",
               {slot.dtype, slot.shape.with(0, kMostSlots)});
}

ValueId ModelBuilder::embedding(const Embedding& table, ValueId ids) {
  const Matrix matrix = matrices_.of_table(table, table.name);
  const ValueId rows = matrices_.rows_of(matrix, ids);
  const std::optional<io::Lora> lora = weights_.lora(table.name, {table.shape[1], table.shape[0]});
  if (!lora) return rows;
  const ValueId a = weights_.convert(ops::Transpose{}, constant(lora->a))[0];
  // The tokens' rows of a are their product with it already, so the identity takes its place.
  const std::int64_t rank = lora->a.shape()[0];
  io::Lora rest = *lora;
  rest.a = Tensor::zeros(DType::f32, {rank, rank});
  for (std::int64_t i = 0; i < rank; ++i) rest.a.data<float>()[i * rank + i] = 1;
  const ValueId y = add_lora(graph_, rows, add(ops::Embedding{}, {a, ids}), rest);
  if (!lora->magnitude.defined()) return y;
  const Tensor floats = matrices_.expand(matrix);
  const Tensor weight = registry_.run(ops::Transpose{}, {&floats, 1})[0];
  return add(ops::ScaleColumns{}, {y, constant(dora_factors(registry_, weight, *lora))});
}

ValueId ModelBuilder::token_rows(const Embedding& table, double factor) {
  ValueId x = target != nullptr ? input(Input::embeddings, table.shape[1])
                                : embedding(table, input(Input::tokens));
  if (factor != 1) x = scaled(x, factor);
  if (info_.tower.patch == 0) return x;
  const std::size_t first = graph_.nodes().size();
  const std::int64_t width = width_of(x);
  const Tensor ones_and_zeros = Tensor::zeros(DType::f32, {2, width});
  std::ranges::fill(ones_and_zeros.slice(0, 1).span<float>(), 1.0F);
  const ValueId kept = add(ops::Embedding{}, {constant(ones_and_zeros), input(Input::is_media)});
  const ValueId media = input(Input::media, info_.tower.width);
  picture_rows_ = add(ops::Embedding{}, {media, input(Input::media_rows)});
  const ValueId given = add(ops::Slice{0, width}, {picture_rows_});
  x = add(ops::Add{}, {add(ops::Mul{}, {x, kept}), given});
  mark_as_exact(first);
  return x;
}

void ModelBuilder::mark_as_exact(std::size_t first_node) {
  for (std::size_t i = first_node; i < graph_.nodes().size(); ++i)
    graph_.node_at(i).is_exact = true;
}

ValueId ModelBuilder::product(ValueId x, Matrix matrix, ValueId bias, const std::string& module,
                              const Shape& shape, const Embedding* head_of) {
  const std::optional<io::Lora> lora = weights_.lora(module, shape);
  ValueId factors;
  if (lora && lora->magnitude.defined())
    factors = constant(dora_factors(registry_, matrices_.expand(matrix), *lora));
  std::optional<LoraStack> stack;
  if (const auto loras = weights_.loras(module, shape); !loras.empty())
    stack = stack_loras(registry_, loras, shape, [&] { return matrices_.expand(matrix); });
  if (head_of != nullptr) matrix = matrices_.narrowed(matrix, *head_of);
  if (stack) return product_by_request(x, matrix, bias, *stack);

  // DoRA scales everything but the layer's own bias.
  ValueId y = matrices_.multiply(x, matrix, factors ? ValueId{} : bias);
  if (lora) y = add_lora(graph_, y, x, *lora);
  return factors ? add(ops::ScaleColumns{}, {y, factors, bias}) : y;
}

ValueId ModelBuilder::product_by_request(ValueId x, const Matrix& matrix, ValueId bias,
                                         const LoraStack& stack) {
  const ValueId adapters = input(only_wanted_rows_ ? Input::wanted_adapters : Input::adapters);
  const bool has_dora = stack.factors.defined();
  ValueId y = matrices_.multiply(x, matrix, has_dora ? ValueId{} : bias);
  y = add(ops::AddLora{}, {y, x, adapters, constant(stack.a), constant(stack.b)});
  if (!has_dora) return y;
  y = add(ops::Mul{}, {y, add(ops::Embedding{}, {constant(stack.factors), adapters})});
  const Tensor ones = stack.factors.slice(0, 1).reshape({width_of(y)});
  return bias ? add(ops::ScaleColumns{}, {y, constant(ones), bias}) : y;
}

ValueId ModelBuilder::linear(ValueId x, const LinearLayer& layer) {
  const Shape shape{layer.outputs, width_of(x)};
  const ValueId bias = layer.bias ? weights_.vector(layer.name + ".bias", shape[0]) : ValueId{};
  if (!only_wanted_rows_) info_.weights_per_token += shape.size();
  const ValueId y = product(x, matrices_.of_layer(layer, shape[1]), bias, layer.name, shape);
  return training ? training->adapt(y, x, layer) : y;
}

ValueId ModelBuilder::experts(ValueId x, ValueId chosen, const io::ExpertLayer& layer) {
  info_.has_experts = true;
  if (!only_wanted_rows_) info_.weights_per_token += width_of(chosen) * layer.shape.size();
  const ValueId y = matrices_.multiply_experts(x, chosen, layer);
  io::Adapter* adapter = weights_.sources().adapter;
  const std::optional<io::Lora> lora = adapter != nullptr ? adapter->lora(layer) : std::nullopt;
  if (!lora) return y;
  const auto routed = [&](ValueId input, const Tensor& stack) {
    return add(ops::RoutedMatmul{.shape = stack.shape(), .count = layer.count},
               {input, chosen, {}, constant(stack)});
  };
  return add(ops::Add{}, {y, routed(scaled(routed(x, lora->a), lora->scale), lora->b)});
}

// The heads are experts that every row chooses.
ValueId ModelBuilder::linear_by_head(ValueId x, const HeadMatrices& layer) {
  const Matrix stack = matrices_.of_heads(layer);
  if (!only_wanted_rows_) info_.weights_per_token += stack.product.shape.size();
  const ValueId zeros =
      add(ops::Reshape{{layer.heads}}, {gathered(x, 1, [](std::int64_t) { return -1; })});
  const ValueId numbers = constant(indices({layer.heads}, [](std::int64_t head) { return head; }));
  const ValueId each =
      add(ops::Cast{DType::i32}, {shifted(zeros, add(ops::Cast{DType::f32}, {numbers}))});
  return matrices_.multiply_stack(x, each, stack, 0, layer.heads);
}

ValueId ModelBuilder::filled(std::int64_t size, double value) {
  return constant(
      Tensor::from(std::vector(static_cast<std::size_t>(size), static_cast<float>(value))));
}

ValueId ModelBuilder::scaled(ValueId x, double factor) {
  return add(ops::ScaleColumns{}, {x, filled(width_of(x), factor)});
}

ValueId ModelBuilder::gathered(ValueId x, std::int64_t count,
                               FunctionRef<std::int64_t(std::int64_t)> source) {
  return add(ops::GatherColumns{}, {x, constant(indices({count}, source))});
}

ValueId ModelBuilder::joined(ValueId x, ValueId y) {
  const std::int64_t first = width_of(x);
  const std::int64_t all = first + width_of(y);
  const ValueId left = gathered(x, all, [](std::int64_t i) { return i; });
  return add(ops::Add{}, {left, gathered(y, all, [&](std::int64_t i) { return i - first; })});
}

ValueId ModelBuilder::rms_norm(ValueId x, const std::string& name, float eps, float added) {
  const std::int64_t width = width_of(x);
  if (name.empty()) return add(ops::RmsNorm{eps}, {x, filled(width, 1)});
  const ValueId stored = weights_.vector(name + ".weight", width);
  return add(ops::RmsNorm{eps},
             {x, added == 0 ? stored : add(ops::Add{}, {stored, filled(width, added)})});
}

ValueId ModelBuilder::layer_norm(ValueId x, const std::string& name, float eps, bool bias) {
  const bool is_old = weights_.has(name + ".gamma");  // As the first BERTs have them.
  return add(ops::LayerNorm{eps},
             {x, weights_.vector(name + (is_old ? ".gamma" : ".weight"), width_of(x)),
              bias ? weights_.vector(name + (is_old ? ".beta" : ".bias"), width_of(x))
                   : filled(width_of(x), 0)});
}

ValueId ModelBuilder::activation(ValueId x, const io::Json& name, const std::string& fallback) {
  const std::string text = name.string(fallback);
  const auto is = [&](std::string_view known) { return equal_ignoring_case(text, known); };
  if (is("silu") || is("swish")) return add(ops::Silu{}, {x});
  if (is("relu")) return add(ops::Relu{}, {x});
  if (is("relu2")) {
    const ValueId rectified = add(ops::Relu{}, {x});
    return add(ops::Mul{}, {rectified, rectified});
  }
  if (is("gelu")) return add(ops::Gelu{}, {x});
  if (is("gelu_new") || is("gelu_pytorch_tanh") || is("gelu_fast")) {
    return add(ops::Gelu{.tanh_approximation = true}, {x});
  }
  throw Unsupported(concat(name.describe(),
                           ", but the supported activations are: silu, swish, relu, relu2, "
                           "gelu, gelu_new, gelu_pytorch_tanh, gelu_fast"));
}

ModelBuilder::KeysAndValues ModelBuilder::cached(ValueId k, ValueId v, std::int64_t head_size,
                                                 std::int64_t window) {
  expect_of_graph(head_size > 0 && width_of(k) % head_size == 0,
                  "must give keys that are whole heads");
  // A window's checkpoints take up to three windows, so forgetting pays only in a longer context.
  const bool forgets = !training && window != 0 && 4 * window <= info_.context_length;
  const StateKind kind = forgets ? StateKind::window : StateKind::pages;
  if (forgets) info_.window = std::max(info_.window, window);
  const std::int64_t heads = width_of(k) / head_size;
  const std::int64_t extra = ops::KvBytes::extra_in(state_dtype_);
  KeysAndValues kv{.k = k, .v = v, .window = window};
  kv.key_cache = state(kind, {state_dtype_, ops::KvLayout{heads, head_size + extra}.keys(1)});
  if (forgets) kv.table = Input::window_table;
  if (!v) return kv;
  const std::int64_t size = width_of(v) / heads;
  kv.value_cache =
      state(kind, {state_dtype_, ops::KvLayout{heads, size + extra}.values(1)}, size + extra);
  kv.value_size = size == head_size ? 0 : size;
  return kv;
}

ModelBuilder::KeysAndValues ModelBuilder::borrowed(const KeysAndValues& theirs) {
  const ir::Graph& lender = target->graph_;
  const auto own_input = [&](ValueId cache) {
    const auto place = std::ranges::find(lender.inputs(), cache) - lender.inputs().begin();
    info_.borrowed_state[static_cast<std::size_t>(place)] = graph_.inputs().size();
    return input("pages", lender.type(cache));
  };
  KeysAndValues own = theirs;
  own.key_cache = own_input(theirs.key_cache);
  own.value_cache = own_input(theirs.value_cache);
  return own;
}

// A layer that shares keys and values writes them again, which changes nothing and costs little.
ValueId ModelBuilder::attention(ops::PagedAttention op, ValueId q, const KeysAndValues& kv,
                                ValueId sinks, ValueId chosen, ValueId last_seen) {
  expect_of_graph(kv.window == 0 || (op.window != 0 && op.window <= kv.window),
                  "must not attend beyond the window that it gave to cached");
  if (kv.value_size != 0) op.value_size = kv.value_size;
  op.precision = info_.precision;
  return add(op,
             {q,
              kv.k,
              kv.v,
              kv.key_cache,
              kv.value_cache,
              input(kv.places),
              input(kv.places == Input::media_places ? Input::media_sequences : Input::sequences),
              input(kv.table),
              sinks,
              {},
              chosen,
              last_seen});
}

ValueId ModelBuilder::choose_keys(const ops::ChooseKeys& op, ValueId q, ValueId k) {
  const DType dtype = info_.precision == Precision::exact ? DType::f32 : DType::f16;
  const ValueId cache =
      state(StateKind::pages, {dtype, {1, 1, ops::kPageTokens, width_of(k)}}, width_of(k));
  return add(
      op, {q, k, cache, input(Input::places), input(Input::sequences), input(Input::page_table)});
}

ValueId ModelBuilder::recurrent(const ops::Op& op, std::vector<ValueId> inputs,
                                const Shape& one_cell) {
  inputs.insert(inputs.end(), {state(StateKind::recurrent, {DType::f32, one_cell}),
                               input(Input::from_cells), input(Input::to_cells)});
  return add(op, std::move(inputs));
}

ValueId ModelBuilder::wanted_rows(ValueId x) {
  return keeps_all_rows_ && info_.task == Task::generation ? x : only_wanted(x);
}

ValueId ModelBuilder::only_wanted(ValueId x) {
  only_wanted_rows_ = true;
  return add(ops::Embedding{}, {x, input(Input::wanted_rows)});
}

void ModelBuilder::head(ValueId x, const Embedding& table, float cap) {
  info_.vocab_size = table.shape[0];
  if (info_.task != Task::generation) {
    info_.output_size = width_of(x);
    return output("states", x);
  }
  exposed.table = table;
  if (!exposed.last) exposed.last = x;
  if (keeps_all_rows_) x = only_wanted(x);
  expect_of_graph(only_wanted_rows_, "must call wanted_rows before head");
  const auto capped = [&](ValueId y) { return cap == 0 ? y : add(ops::SoftCap{.cap = cap}, {y}); };
  const Matrix matrix = matrices_.of_table(table, kHead);
  if (!training)
    return output("logits", capped(product(x, matrix, {}, kHead, table.shape, &table)));
  const Matrix narrow = matrices_.narrowed(matrix, table);
  training->finish(x, [&](ValueId rows) { return capped(matrices_.multiply(rows, narrow, {})); });
}

ValueId ModelBuilder::draft_logits(ValueId x, const Embedding& table, std::int64_t tokens) {
  const Matrix whole = matrices_.of_table(table, kHead);
  return matrices_.multiply(
      x,
      matrices_.narrowed(tokens < table.shape[0] ? matrices_.first_rows(whole, tokens) : whole,
                         table),
      {});
}

void ModelBuilder::after_pooling(FunctionRef<ValueId(ModelBuilder&, ValueId)> layers) {
  ModelBuilder& own = add_plan(kPooledPlan);
  const ValueId vectors =
      layers(own, own.input("vectors", {DType::f32, {Model::kBatchSequences, info_.output_size}}));
  own.output("vectors", vectors);
  info_.output_size = own.width_of(vectors);
}

}  // namespace anybit::llm
