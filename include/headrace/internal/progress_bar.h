// The progress bar of the program and of the front ends.
#pragma once

#include <chrono>
#include <string>

#include "headrace/progress.h"

namespace headrace {

// Drawn on standard error if that is a terminal, and wiped at the end.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ProgressBar(const ProgressBar&) = delete;
  ~ProgressBar();

  // Empty if there is no terminal. It must not outlive the bar.
  Progress callback();
  void wipe();

 private:
  std::string label_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double drawn_at_seconds_ = -1;
};

// Such as "████░░░░", for a share from 0 to 1.
std::string bar(double share, int width);

}  // namespace headrace
