// A request, and the two things that answer it with updates: a generation and an engine.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "arrays.hpp"
#include "llm.hpp"

namespace anybit::python {
namespace {

using namespace nb::literals;

/// A step drops a finished request while it does not have the GIL.
std::shared_ptr<PyObject> hold(nb::handle given) {
  return {given.inc_ref().ptr(), [](PyObject* object) {
            const nb::gil_scoped_acquire gil;
            nb::handle(object).dec_ref();
          }};
}

/// `given` is an `anybit.media.Medium`.
llm::Medium medium_from(nb::handle given) {
  const auto digest = nb::cast<nb::bytes>(given.attr("digest"));
  const auto read = [held = hold(given)] {
    const nb::gil_scoped_acquire gil;
    return ArrayArgument(nb::handle(held.get()).attr("read")(), false, "medium", "read")
        .tensor()
        .clone();
  };
  return {Shape(nb::cast<std::vector<std::int64_t>>(given.attr("shape"))),
          Digest::of(std::string_view(digest.c_str(), digest.size())), read};
}

/// `filter` is an `anybit.text.masks.Filter`.
void set_filter(llm::Request& request, nb::handle filter) {
  const std::shared_ptr<PyObject> held = hold(filter);
  const auto last = [](std::span<const std::int32_t> answer) {
    return answer.empty() ? std::nullopt : std::optional(answer.back());
  };
  request.filter = [=](std::span<const std::int32_t> answer, std::span<std::uint32_t> allowed) {
    const nb::gil_scoped_acquire gil;
    const auto mask = nb::cast<nb::bytes>(nb::handle(held.get())(last(answer)));
    std::ranges::fill(allowed, 0);
    std::memcpy(allowed.data(), mask.data(), std::min(mask.size(), allowed.size_bytes()));
  };
  request.filter_poll = [=](std::span<const std::int32_t> answer, double seconds) {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(nb::handle(held.get()).attr("poll")(last(answer), seconds));
  };
  request.instead_of_end = [=] {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::optional<std::int32_t>>(nb::handle(held.get()).attr("instead_of_end")());
  };
}

/// The option of this name, which keeps its value if it is None or not given.
template <class T>
void read_option(const nb::kwargs& options, const char* name, const char* needs, T& value) {
  if (options.contains(name) && !options[name].is_none())
    value = expect<T>(options[name], name, needs);
}

void make_request(llm::Request* self, nb::handle prompt, const nb::kwargs& options) {
  llm::Request request{expect<Tokens>(prompt, "prompt", "a list of token ids")};
  llm::SamplingOptions& sampling = request.sampling;
  read_option(options, "max_tokens", "a whole number", request.max_tokens);
  read_option(options, "temperature", "a number", sampling.temperature);
  read_option(options, "top_k", "a whole number", sampling.top_k);
  read_option(options, "top_p", "a number", sampling.top_p);
  read_option(options, "min_p", "a number", sampling.min_p);
  read_option(options, "seed", "a whole number", sampling.seed);
  read_option(options, "repetition_penalty", "a number", sampling.repetition_penalty);
  read_option(options, "presence_penalty", "a number", sampling.presence_penalty);
  read_option(options, "frequency_penalty", "a number", sampling.frequency_penalty);
  read_option(options, "logit_bias", "a dict from token ids to numbers", sampling.logit_bias);
  read_option(options, "end_tokens", "a list of token ids", request.end_tokens);
  read_option(options, "logprobs", "a whole number", request.logprobs);
  read_option(options, "score_prompt", "True or False", request.score_prompt);
  read_option(options, "adapter", "a name", request.adapter);
  read_option(options, "cache_scope", "a string", request.cache_scope);
  read_option(options, "first_timestamp", "a token id", request.first_timestamp);
  if (options.contains("media")) {
    for (const nb::handle given : options["media"]) request.media.push_back(medium_from(given));
  }
  if (options.contains("filter") && !options["filter"].is_none())
    set_filter(request, options["filter"]);
  new (self) llm::Request(std::move(request));
}

nb::list as_tuples(const std::vector<llm::ScoredToken>& tokens) {
  nb::list result;
  for (const auto& [token, logprob, alternatives] : tokens) {
    nb::list others;
    for (const llm::Alternative& other : alternatives)
      others.append(nb::make_tuple(other.token, other.logprob));
    result.append(nb::make_tuple(token, logprob, others));
  }
  return result;
}

void bind_update(nb::module_& module) {
  using Stats = llm::GenerationStats;
  nb::class_<Stats>(module, "GenerationStats")
      .def(nb::init<>())
      .def_ro("reused_prefix_len", &Stats::reused_prefix_len)
      .def_ro("prefill_seconds", &Stats::prefill_seconds)
      .def_ro("decode_steps", &Stats::decode_steps)
      .def_ro("decode_seconds", &Stats::decode_seconds)
      .def_ro("guessed", &Stats::guessed)
      .def_ro("end_token", &Stats::end_token)
      .def_ro("guessed_right", &Stats::guessed_right)
      .def_prop_ro("stop_reason", [](const Stats& self) { return to_string(self.stop_reason); });
  using Self = const llm::Update&;
  nb::class_<llm::Update>(module, "Update")
      .def_ro("id", &llm::Update::id)
      .def_prop_ro("stats", [](Self self) { return self.stats; })
      .def_prop_ro("prompt", [](Self self) { return as_tuples(self.prompt); })
      .def_prop_ro("tokens", [](Self self) { return as_tuples(self.tokens); })
      .def("raise_error", [](Self self) {
        if (self.error) std::rethrow_exception(self.error);
      });
}

llm::SpeculationOptions speculation_with(bool ngrams, const ModelHandle* draft) {
  return {.ngrams = ngrams, .draft = draft != nullptr ? draft->model : nullptr, .head = ngrams};
}

struct GenerationHandle {
  SessionHandle* session;
  std::uint64_t started_at;
  llm::Generation generation;
};

void start_generation(GenerationHandle* self, SessionHandle& session, const llm::Request& request,
                      nb::handle progress, const std::shared_ptr<PrefixCache>& cache, bool ngrams,
                      const ModelHandle* draft) {
  const llm::GenerateOptions options{request.max_tokens,
                                     request.sampling,
                                     request.end_tokens,
                                     progress_to(progress),
                                     cache,
                                     request.filter,
                                     request.logprobs,
                                     speculation_with(ngrams, draft),
                                     request.instead_of_end,
                                     request.media};
  session.change([&](llm::Session& s) {
    new (self) GenerationHandle{&session, session.changes, {s, request.prompt, options}};
  });
}

llm::Update next_update(GenerationHandle& self) {
  return self.session->with_lock([&](llm::Session&) {
    if (self.session->changes != self.started_at) {
      throw InvalidArgument(
          "this generation cannot go on: its session has since been used for something else");
    }
    llm::Update update{};
    if (auto token = self.generation.next_scored()) update.tokens.push_back(*std::move(token));
    update.stats = self.generation.stats();
    return update;
  });
}

void start_engine(llm::Engine* self, const ModelHandle& model, nb::handle parallel,
                  nb::handle memory, const std::shared_ptr<PrefixCache>& cache, bool ngrams,
                  const ModelHandle* draft, nb::handle watch) {
  llm::SpeculationOptions speculation = speculation_with(ngrams, draft);
  // For measuring drafters: only a model drafts, and in every step.
  if (!watch.is_none()) {
    speculation.ngrams = speculation.back_off = false;
    speculation.watch = [watch](std::span<const std::int32_t> text, std::size_t drafts,
                                std::span<const float> logits) {
      const nb::gil_scoped_acquire held;
      watch(Tokens(text.begin(), text.end()), drafts,
            nb::bytes(logits.data(), logits.size_bytes()));
    };
  }
  new (self) llm::Engine(model.model,
                         {.parallel = expect<std::int64_t>(parallel, "parallel", "a whole number"),
                          .memory = expect_count(memory, "memory"),
                          .cache = cache,
                          .speculation = speculation});
}

nb::dict engine_stats(const llm::Engine& engine) {
  const llm::EngineStats stats = engine.stats();
  nb::dict result;
  result["running"] = stats.running;
  result["waiting"] = stats.waiting;
  result["held_bytes"] = stats.held_bytes;
  result["idle_bytes"] = stats.idle_bytes;
  result["budget_bytes"] = stats.budget_bytes;
  result["steps"] = stats.steps;
  result["set_aside"] = stats.set_aside;
  return result;
}

}  // namespace

void bind_requests(nb::module_& module) {
  nb::class_<llm::Request>(module, "Request")
      .def("__init__", make_request, "prompt"_a, "options"_a);
  bind_update(module);
  nb::class_<GenerationHandle>(module, "Generation")
      .def("__init__", start_generation, "session"_a, "request"_a, "progress"_a = nb::none(),
           "cache"_a = nb::none(), "ngrams"_a = false, "draft"_a = nb::none(),
           nb::keep_alive<1, 2>())
      .def("next", next_update)
      .def_prop_ro("stats", [](const GenerationHandle& self) { return self.generation.stats(); });
  nb::class_<llm::Engine>(module, "Engine")
      .def("__init__", start_engine, "model"_a, "parallel"_a.none(), "memory"_a.none(),
           "cache"_a.none(), "ngrams"_a, "draft"_a.none(), "watch"_a = nb::none(),
           nb::keep_alive<1, 8>())
      .def("submit", [](llm::Engine& self, const llm::Request& one) { return self.submit(one); })
      .def("cancel", &llm::Engine::cancel)
      .def("step", &llm::Engine::step, ReleaseGil())
      .def_prop_ro("stats", engine_stats)
      .def_prop_ro("context_length", &llm::Engine::context_length);
}

}  // namespace anybit::python
