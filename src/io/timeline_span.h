// What the engine puts on the timeline. With none being kept, a span costs one load.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

namespace headrace {

// Starts the timeline that HEADRACE_TIMELINE asks for, once.
void follow_timeline_variable();

// Records its own lifetime, on its thread. `subject` must outlive it.
class TimelineSpan {
 public:
  explicit TimelineSpan(const char* kind, std::string_view subject = {}, std::uint64_t bytes = 0);
  TimelineSpan(const TimelineSpan&) = delete;
  ~TimelineSpan();  // NOLINT(bugprone-exception-escape): only if memory has run out

 private:
  const char* kind_ = nullptr;  // Null if nothing is being recorded.
  std::string_view subject_;
  std::uint64_t bytes_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace headrace
