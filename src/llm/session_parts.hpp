// A session is a sequence that stays, with a pool and working memory of its own.
#pragma once

#include "anybit/llm/session.hpp"
#include "llm/batch.hpp"

namespace anybit::llm {

struct Session::Parts {
  Parts(std::shared_ptr<const Model> own, const std::string& name)
      : model(std::move(own)),
        adapter(name),
        pool(expect_generator(model)),
        runner(*model, pool, 1),
        state(pool, name),
        logits(Tensor::empty(DType::f32, {model->info().vocab_size})) {
    state.pin_tokens();  // A caller may feed a part of `tokens()` itself.
  }

  std::shared_ptr<const Model> model;
  std::string adapter;
  StatePool pool;
  BatchRunner runner;
  SequenceState state;
  Tensor logits;
};

}  // namespace anybit::llm
