// Threads that serve reads in the order in which they were asked for.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

// The owner's mutex guards the queue: hold it for every call but the destructor.
class ReadQueue {
 public:
  // The owner derives from this, and keeps it alive until it is idle again.
  class Request {
   public:
    bool is_queued() const { return state_ == State::kQueued; }
    bool is_being_read() const { return state_ == State::kReading; }

   private:
    friend class ReadQueue;
    enum class State : std::uint8_t { kIdle, kQueued, kReading };
    State state_ = State::kIdle;
    bool is_awaited_ = false;
  };

  // `read` runs on a reader without the mutex, and may throw. `finish` then runs with it, and gets what was thrown.
  using Read = std::function<void(Request&)>;
  using Finish = std::function<void(Request&, std::exception_ptr failure)>;
  ReadQueue(std::mutex& mutex, Read read, Finish finish);
  ReadQueue(const ReadQueue&) = delete;
  ~ReadQueue();

  // Throws std::system_error if there is no reader and none can be started.
  void push(Request& request);
  // Says that someone now waits for the request, which goes to the front. If it is being read already and that fails,
  // it is read once more: the fault may have ended before the one who waits began.
  void hurry(Request& request);
  // Does nothing unless the request is queued.
  void cancel(Request& request);

  bool is_reading() const { return !reading_.empty(); }
  // Those that are being read, and those that are queued.
  std::vector<Request*> pending() const;
  std::size_t size() const { return queue_.size() + reading_.size(); }

  // For a forked child, which has none of the readers. Returns the requests that were pending, which are now idle.
  std::vector<Request*> restart_in_child();

 private:
  void serve();

  std::mutex& mutex_;
  const Read read_;
  const Finish finish_;
  std::condition_variable queued_;
  std::deque<Request*> queue_;
  std::vector<Request*> reading_;
  std::vector<std::thread> readers_;
  bool stopping_ = false;
};

}  // namespace headrace
