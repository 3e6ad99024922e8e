#pragma once

#include <chrono>
#include <functional>

namespace headrace::detail {

// Paces one operation's calls to Execution::check_interrupt.
class Interrupts {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};

  explicit Interrupts(const std::function<void()>& check) : check_(check) {}

  bool is_due() const { return check_ && Clock::now() - last_ >= kInterval; }
  // No lock may be held.
  void poll() {
    if (!is_due()) return;
    check_();
    last_ = Clock::now();
  }

 private:
  const std::function<void()>& check_;
  Clock::time_point last_ = Clock::now();
};

}  // namespace headrace::detail
