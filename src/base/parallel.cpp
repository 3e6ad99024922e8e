#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

namespace headrace {
namespace {

// OpenMP's threads do not exist in a forked child, and a parallel region there waits for them for ever.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kForkWatch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_in_parallel(int parts, const std::function<void(int part)>& work) {
  if (parts <= 1 || forked) {
    for (int part = 0; part < parts; ++part) work(part);
    return;
  }
  std::exception_ptr failure;
  std::atomic_flag failed;
#ifdef _OPENMP
#pragma omp parallel for num_threads(parts) schedule(static, 1)
#endif
  for (int part = 0; part < parts; ++part) {
    try {
      work(part);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace headrace
