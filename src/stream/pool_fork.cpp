// Keeps pools usable in a forked child, which has the parent's memory and none of its other threads.
#include <pthread.h>

#include <memory>

#include "stream/pool.h"

namespace headrace::detail {

class ForkWatch {
 public:
  // Never destroyed: stores may outlive static objects.
  static ForkWatch& instance() {
    static auto* const watch = new ForkWatch;
    return *watch;
  }

  void add(Pool* pool) {
    const std::lock_guard lock(mutex_);
    pools_.push_back(pool);
  }
  void remove(Pool* pool) {
    const std::lock_guard lock(mutex_);
    std::erase(pools_, pool);
  }

 private:
  ForkWatch() {
    pthread_atfork([] { instance().before(); }, [] { instance().after(false); }, [] { instance().after(true); });
  }

  void before() {
    mutex_.lock();
    for (Pool* pool : pools_) pool->mutex_.lock();
  }

  void after(bool in_child) {
    for (Pool* pool : pools_) {
      // Both processes go on reading the spill file, so neither may write to it again.
      pool->spill_ = nullptr;
      if (in_child) pool->recover_in_child();
      pool->mutex_.unlock();
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<Pool*> pools_;
};

void Pool::watch_forks() { ForkWatch::instance().add(this); }
void Pool::stop_watching_forks() { ForkWatch::instance().remove(this); }

void Pool::recover_in_child() {
  // These refer to threads that are gone. Destroying them would wait for those, or terminate.
  std::construct_at(&changed_);
  std::construct_at(&queued_);
  for (std::thread& reader : readers_) std::construct_at(&reader);
  readers_.clear();

  while (!queue_.empty()) drop(*queue_.front());
  for (Panel* panel : std::exchange(reading_, {})) drop(*panel);
  const std::thread::id self = std::this_thread::get_id();
  std::erase_if(walks_, [&](Walk* walk) {
    if (walk->thread != self) end_step(*walk);
    return walk->thread != self;
  });
  std::erase_if(scopes_, [&](std::thread::id thread) { return thread != self; });
  short_of_room_ = 0;
  for (const auto& [place, weight] : weights_) {
    for (Panel& panel : weight->panels) steps_ -= std::exchange(panel.spilling, false) ? 1 : 0;
  }
}

}  // namespace headrace::detail
