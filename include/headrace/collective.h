// The interface through which the engine reaches the other ranks of a job.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

namespace headrace {

// A connection to the other ranks that only the engine uses. The front end supplies it, and it is called on the thread
// that called the engine.
class Collective {
 public:
  struct Send {
    int rank = 0;
    std::span<const std::byte> bytes;
  };
  struct Receive {
    int rank = 0;
    std::span<std::byte> bytes;
  };
  // A rank that did not answer.
  struct Silence {
    int rank = 0;
    bool timed_out = false;  // If it is false, the rank is gone.
  };

  virtual ~Collective() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Makes all the transfers at once, none of which is empty. Between two ranks they pair up in order. It waits for each
  // no longer than rank_timeout_seconds().
  virtual std::optional<Silence> exchange(std::span<const Send> sends, std::span<const Receive> receives) = 0;
  // Optional. It begins transfers that go on while the caller computes, and returns a function that waits for them as
  // `exchange` does. There may be no transfers. They pair up in order with those of the other ranks' `start_exchange`,
  // and must not hold up an `exchange`. The functions are called at most once each, in order, and the memory lasts
  // until they are destroyed. A connection that cannot do this returns no function, and then every round blocks.
  virtual std::function<std::optional<Silence>()> start_exchange(std::span<const Send> /*sends*/,
                                                                 std::span<const Receive> /*receives*/) {
    return {};
  }
};

// How long a rank waits for another: HEADRACE_TIMEOUT, or half an hour. Throws ArgumentError.
double rank_timeout_seconds();

}  // namespace headrace
