#include "headrace/timeline.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "headrace/error.h"
#include "headrace/internal/paths.h"
#include "headrace/text.h"
#include "io/descriptor.h"
#include "io/system_error.h"
#include "io/timeline_span.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

// Events go out as they gather, so a long run takes no more memory. The viewers open a file that was cut short.
constexpr std::size_t kBufferBytes = 256 * kKiB;

struct Recorder {
  std::mutex mutex;
  fs::path path;
  Descriptor file;
  std::string buffer;
  int error = 0;

  void flush() {
    for (std::string_view left = buffer; !left.empty() && error == 0;) {
      const ssize_t count = retry_interrupted([&] { return ::write(file.get(), left.data(), left.size()); });
      count > 0 ? left.remove_prefix(count) : void(error = count == 0 ? ENOSPC : errno);
    }
    buffer.clear();
  }
};

// Readers may still be at work while static objects are destroyed.
Recorder& recorder() {
  static auto& one = *new Recorder;
  return one;
}

// It is read before the mutex is touched, which a forked child may have inherited locked.
std::atomic<pid_t> recording_process{0};

bool is_recording() {
  const pid_t process = recording_process.load(std::memory_order_relaxed);
  return process != 0 && process == ::getpid();
}

fs::path marked(fs::path path, std::string_view word, int number) {
  return path.replace_extension(fmt::format(".{}-{}{}", word, number, path.extension().string()));
}

Descriptor open_for_writing(const fs::path& path) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
  if (!file) throw_file_error("create", path, errno);
  return file;
}

fs::path own_path(const fs::path& path) {
  const char* const size = std::getenv("WORLD_SIZE");
  const char* const rank = std::getenv("RANK");
  if (size == nullptr || rank == nullptr || std::atoi(size) < 2) return path;
  return marked(path, "rank", std::atoi(rank));
}

double microseconds(Clock::duration duration) { return std::chrono::duration<double, std::micro>(duration).count(); }

}  // namespace

void start_timeline(const fs::path& path) {
  if (const pid_t process = recording_process; process != 0 && process != ::getpid()) return;
  Recorder& own = recorder();
  const std::lock_guard lock(own.mutex);
  if (own.file) {
    throw ArgumentError(
        fmt::format("A timeline is being written to {} already. End that one first.", printable(own.path.string())));
  }
  own.path = own_path(expand_home(path));
  own.file = open_for_writing(own.path);
  // A child process inherits the variable, and must not write over its parent's file.
  if (::flock(own.file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    own.file = Descriptor();
    own.path = marked(own.path, "process", ::getpid());
    own.file = open_for_writing(own.path);
  }
  [[maybe_unused]] const int fails_on_a_pipe = ::ftruncate(own.file.get(), 0);
  own.error = 0;
  own.buffer = fmt::format(R"([{{"ph":"M","pid":{},"name":"process_name","args":{{"name":"headrace"}}}})", ::getpid());
  recording_process = ::getpid();
}

void stop_timeline() {
  if (!is_recording()) return;
  Recorder& own = recorder();
  const std::lock_guard lock(own.mutex);
  if (recording_process.exchange(0) == 0) return;
  own.buffer += "]\n";
  own.flush();
  ::flock(own.file.get(), LOCK_UN);  // A forked child may share it.
  own.file = Descriptor();
  if (own.error != 0) throw_file_error("write", own.path, own.error);
}

void follow_timeline_variable() {
  static std::atomic<bool> is_followed{false};
  const char* const path = is_followed.exchange(true) ? nullptr : std::getenv("HEADRACE_TIMELINE");
  if (path == nullptr || *path == '\0' || is_recording()) return;
  start_timeline(path);
  std::atexit([] {
    try {
      stop_timeline();
    } catch (const CheckpointError& error) {
      fmt::print(stderr, "headrace: {}\n", error.what());
    }
  });
}

TimelineSpan::TimelineSpan(const char* kind, std::string_view subject, std::uint64_t bytes)
    : subject_(subject), bytes_(bytes) {
  if (!is_recording()) return;
  kind_ = kind;
  start_ = Clock::now();
}

TimelineSpan::~TimelineSpan() {  // NOLINT(bugprone-exception-escape): only if memory has run out
  if (kind_ == nullptr || !is_recording()) return;
  const Clock::duration duration = Clock::now() - start_;
  const std::string subject = nlohmann::json(subject_).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  Recorder& own = recorder();
  const std::lock_guard lock(own.mutex);
  if (!own.file) return;
  own.buffer += fmt::format(
      ",\n"
      R"({{"ph":"X","name":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"of":{},"bytes":{}}}}})",
      kind_, recording_process.load(), ::syscall(SYS_gettid), microseconds(start_.time_since_epoch()),
      microseconds(duration), subject, bytes_);
  if (own.buffer.size() >= kBufferBytes) own.flush();
}

}  // namespace headrace
