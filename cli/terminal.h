// What the commands share in writing their output.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "headrace/progress.h"

namespace headrace::cli {

// Throws if standard output cannot take it.
void print(std::string_view text);

// In ASCII, with quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(const std::string& text);

// Drawn on standard error if that is a terminal, and wiped at the end.
class ProgressBar {
 public:
  explicit ProgressBar(std::string label);
  ProgressBar(const ProgressBar&) = delete;
  ~ProgressBar();

  Progress callback();

 private:
  std::string label_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  double drawn_at_seconds_ = -1;
};

// Such as "████░░░░", for a share from 0 to 1.
std::string bar(double share, int width);

}  // namespace headrace::cli
