#include "io/read_queue.h"

#include <algorithm>
#include <memory>
#include <system_error>

#include "base/parallel.h"

namespace headrace {
namespace {

// Enough requests in flight to keep a fast disk busy. They sleep in the kernel, so they need no cores of their own.
constexpr std::size_t kMostReaders = 8;

}  // namespace

ReadQueue::ReadQueue(std::mutex& mutex, Read read, Finish finish)
    : mutex_(mutex), read_(std::move(read)), finish_(std::move(finish)) {}

ReadQueue::~ReadQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  for (std::thread& reader : readers_) reader.join();
}

void ReadQueue::push(Request& request) {
  try {
    if (readers_.size() < std::min(kMostReaders, size() + 1)) {
      readers_.emplace_back([this] { serve(); });
    }
  } catch (const std::system_error&) {  // Fewer threads will do, if there are any.
    if (readers_.empty()) throw;
  }
  queue_.push_back(&request);
  request.state_ = Request::State::kQueued;
  request.is_awaited_ = false;
  queued_.notify_one();
}

void ReadQueue::hurry(Request& request) {
  request.is_awaited_ = true;
  if (!request.is_queued()) return;
  const auto place = std::ranges::find(queue_, &request);
  std::rotate(queue_.begin(), place, std::next(place));
}

void ReadQueue::cancel(Request& request) {
  if (!request.is_queued()) return;
  queue_.erase(std::ranges::find(queue_, &request));
  request.state_ = Request::State::kIdle;
}

std::vector<ReadQueue::Request*> ReadQueue::pending() const {
  std::vector<Request*> requests = reading_;
  requests.insert(requests.end(), queue_.begin(), queue_.end());
  return requests;
}

std::vector<ReadQueue::Request*> ReadQueue::restart_in_child() {
  // These refer to threads that are gone. Destroying them would wait for those, or terminate.
  std::construct_at(&queued_);
  for (std::thread& reader : readers_) std::construct_at(&reader);
  readers_.clear();
  std::vector<Request*> requests = pending();
  for (Request* request : requests) request->state_ = Request::State::kIdle;
  queue_.clear();
  reading_.clear();
  return requests;
}

void ReadQueue::serve() {
  leave_signals_to_other_threads();
  std::unique_lock lock(mutex_);
  for (;;) {
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    Request& request = *reading_.emplace_back(queue_.front());
    queue_.pop_front();
    request.state_ = Request::State::kReading;
    const bool was_awaited = request.is_awaited_;
    lock.unlock();
    std::exception_ptr failure;
    try {
      read_(request);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    std::erase(reading_, &request);
    if (failure && request.is_awaited_ && !was_awaited) {
      request.state_ = Request::State::kQueued;
      queue_.push_front(&request);
    } else {
      request.state_ = Request::State::kIdle;
      finish_(request, std::move(failure));
    }
  }
}

}  // namespace headrace
