// What Python holds of a model and of a session.
#pragma once

#include <mutex>

#include "anybit/anybit.hpp"
#include "bindings.hpp"

namespace anybit::python {

/// Long jobs run without the GIL, so this is also where Ctrl-C gets its turn.
inline Progress progress_to(nb::handle callback) {
  return [callback](std::size_t done, std::size_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!callback.is_none()) callback(done, total);
  };
}

inline void warn(const std::string& note) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("warnings").attr("warn")(to_text(note));
}

struct ModelHandle {
  std::shared_ptr<const llm::Model> model;
  const llm::ModelInfo& info() const { return model->info(); }
};

/// Without the GIL, nothing else would keep two threads out of one session.
struct SessionHandle {
  SessionHandle(const ModelHandle& model, const std::string& adapter)
      : session(model.model, adapter) {}
  explicit SessionHandle(llm::Session resumed) : session(std::move(resumed)) {}

  template <class Work>
  auto with_lock(const Work& work) {
    const nb::gil_scoped_release released;
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock)
      throw InvalidArgument("the session is in use; give each thread a session of its own");
    return work(session);
  }

  /// For work that changes the tokens, and so ends any generation in this session.
  template <class Work>
  auto change(const Work& work) {
    return with_lock([&](llm::Session& locked) {
      ++changes;
      return work(locked);
    });
  }

  llm::Session session;
  std::mutex mutex;
  std::uint64_t changes = 0;
};

}  // namespace anybit::python
