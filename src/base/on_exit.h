#pragma once

#include <utility>

namespace headrace {

// Runs `action`, which must not throw, when the scope ends.
template <typename Action>
class OnExit {
 public:
  explicit OnExit(Action action) : action_(std::move(action)) {}
  OnExit(const OnExit&) = delete;
  ~OnExit() { action_(); }

 private:
  Action action_;
};

}  // namespace headrace
