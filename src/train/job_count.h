// How many jobs a process has started on its disk, in a page that its forked children see too. Thread-safe.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <new>

#include "headrace/error.h"

namespace headrace::detail {

class JobCount {
 public:
  JobCount() {
    void* const page = ::mmap(nullptr, sizeof(Count), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    shared_ = new (page) Count(0);
  }
  JobCount(const JobCount&) = delete;
  ~JobCount() { ::munmap(shared_, sizeof(Count)); }

  // In a child it does nothing.
  void add() {
    if (::getpid() == process_) *shared_ = ++known_;
  }

  // Throws in a child whose parent has started a job since the fork.
  void check() const {
    if (const std::uint64_t started = *shared_; started <= known_) return;
    throw HeadraceError(
        "This process was forked from one that has gone on training on its disk, so the values that it had are gone. "
        "Give it a copy.deepcopy of the model, made before the fork, or spawn it.");
  }

 private:
  using Count = std::atomic<std::uint64_t>;

  const pid_t process_ = ::getpid();
  Count known_ = 0;  // A child's stays as it was at the fork.
  Count* shared_;
};

}  // namespace headrace::detail
