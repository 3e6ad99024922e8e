#include "headrace/internal/progress_bar.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>

#include "headrace/text.h"

namespace headrace {

std::string bar(double share, int width) {
  std::string text;
  for (int i = 0; i < width; ++i) text += i < std::lround(share * width) ? "█" : "░";
  return text;
}

ProgressBar::ProgressBar(std::string label) : label_(std::move(label)) {}

ProgressBar::~ProgressBar() { wipe(); }

void ProgressBar::wipe() {
  if (std::exchange(drawn_at_seconds_, -1) >= 0) std::fputs("\r\x1b[K", stderr);
}

Progress ProgressBar::callback() {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [this](std::uint64_t done_bytes, std::uint64_t total_bytes) {
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    if (total_bytes == 0 || seconds < drawn_at_seconds_ + 0.1) return;
    drawn_at_seconds_ = seconds;
    const auto done = static_cast<double>(done_bytes);
    const std::string line =
        fmt::format("\r{} {} {} of {}, {}/s\x1b[K", label_, bar(done / static_cast<double>(total_bytes), 24),
                    format_size(done_bytes), format_size(total_bytes),
                    format_size(static_cast<std::uint64_t>(done / std::max(seconds, 1e-3))));
    std::fputs(line.c_str(), stderr);
  };
}

}  // namespace headrace
