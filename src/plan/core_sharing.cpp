#include "plan/core_sharing.h"

namespace headrace {
namespace {

constexpr double kPeriodSeconds = 0.1;
// The slower way is tried again once in this many periods.
constexpr int kPeriodsPerTrial = 32;

}  // namespace

void CoreSharing::note_step(std::uint64_t bytes, bool was_read, double stall_seconds, double work_seconds) {
  has_read_ = has_read_ || was_read;
  bytes_ += static_cast<double>(bytes);
  stall_seconds_ += stall_seconds;
  work_seconds_ += work_seconds;
  if (stall_seconds_ + work_seconds_ < kPeriodSeconds) return;
  judge();
  has_read_ = false;
  bytes_ = stall_seconds_ = work_seconds_ = 0;
}

void CoreSharing::judge() {
  // One thread may never wait, and still be faster than all of them, which slow the disk.
  const bool disk_matters = is_alone_ ? has_read_ : stall_seconds_ > 0.2 * work_seconds_;
  if (!disk_matters) {
    is_alone_ = false;
    return;
  }
  const double measured = bytes_ / (stall_seconds_ + work_seconds_);
  double& rate = rates_[is_alone_ ? 1 : 0];
  rate = rate == 0 ? measured : (rate + measured) / 2;
  is_alone_ = rates_[1] == 0 || rates_[1] > rates_[0];
  if (++periods_since_trial_ < kPeriodsPerTrial) return;
  periods_since_trial_ = 0;
  is_alone_ = !is_alone_;
}

CoreSharing* CoreSharingByRows::of(std::int64_t rows) {
  std::int64_t most_rows = 4;
  for (CoreSharing& each : classes_) {
    if (rows <= most_rows) return &each;
    most_rows *= 2;
  }
  return nullptr;
}

}  // namespace headrace
