// Whether to compute on one thread while the disk sets the pace. Not thread-safe.
#pragma once

#include "base/parallel.h"

namespace headrace::detail {

// OpenMP's threads spin while they wait. On two cores they leave none for the readers and the disk's interrupts, and
// the disk delivers 40% less. So one core is left free there, for as long as operations wait for reads anyway.
class CoreSharing {
 public:
  bool wants_a_free_core() const { return sparing_; }

  void note_stall(double seconds) { stalled_ += seconds; }
  void note_work(double seconds) {
    worked_ += seconds;
    if (worked_ + stalled_ < kJudgedSeconds) return;
    sparing_ = two_cores_ && stalled_ > (sparing_ ? 0.02 : 0.2) * worked_;
    worked_ = stalled_ = 0;
  }

 private:
  static constexpr double kJudgedSeconds = 0.1;

  const bool two_cores_ = usable_cores() == 2;
  bool sparing_ = false;
  double worked_ = 0;
  double stalled_ = 0;
};

}  // namespace headrace::detail
