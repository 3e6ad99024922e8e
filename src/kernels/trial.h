// Chooses between two ways of doing the same work, by timing both now and then. Not thread-safe.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace headrace {

class Trial {
 public:
  // The first kTimedCalls of every kPeriod are timed, half of them in each way.
  static constexpr std::uint32_t kPeriod = 1024;
  static constexpr std::uint32_t kTimedCalls = 32;

  // The parity of a number's bits has no period, so calls that come in a cycle of sizes meet both ways alike.
  bool takes_second_way() const { return call_ < kTimedCalls ? std::popcount(call_) % 2 == 1 : second_is_faster_; }

  // Reports the call that has just been made.
  void note(double bytes, double seconds) {
    if (call_ < kTimedCalls) speeds_[takes_second_way() ? 1 : 0] += bytes / seconds;
    call_ = (call_ + 1) % kPeriod;
    if (call_ != kTimedCalls) return;
    second_is_faster_ = speeds_[1] > speeds_[0];
    speeds_ = {};
  }

 private:
  std::uint32_t call_ = 0;
  std::array<double, 2> speeds_{};  // Sums of speeds, in which one interrupted call counts for little.
  bool second_is_faster_ = false;
};

}  // namespace headrace
