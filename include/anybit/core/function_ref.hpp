#pragma once

#include <memory>
#include <type_traits>
#include <utility>

namespace anybit {

template <class Signature>
class FunctionRef;

/// A reference to a callable. Unlike `std::function` it never allocates, and it does not keep the
/// callable alive: use it for parameters.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class Callable>
    requires std::is_object_v<Callable> && std::is_invocable_r_v<Result, const Callable&, Args...>
  FunctionRef(const Callable& callable)
      : callable_(static_cast<const void*>(std::addressof(callable))),
        call_([](const void* erased, Args... args) -> Result {
          return (*static_cast<const Callable*>(erased))(std::forward<Args>(args)...);
        }) {}

  FunctionRef(Result (&function)(Args...))
      : callable_(reinterpret_cast<const void*>(&function)),
        call_([](const void* erased, Args... args) -> Result {
          return reinterpret_cast<Result (*)(Args...)>(const_cast<void*>(erased))(
              std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace anybit
