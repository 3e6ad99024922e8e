// How ranks agree on what to exchange next. A round is one exchange of messages, in which every rank says what it
// needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace headrace {

// What a rank is waiting for. Ranks at a later stage go on serving those at an earlier one.
enum class Waiting : std::uint8_t {
  kNothing,     // It is in the middle of a pass.
  kForward,     // It waits for the other ranks' forward passes to end.
  kBackward,    // It waits for their backward passes to end.
  kCollective,  // It waits for them to make the same call.
  kExit,
};

// A signal reaches the ranks at different points of a program. The calls that its handlers make therefore go first.
enum class Urgency : std::uint8_t {
  kFirm,       // It is an error if another rank is in a different call.
  kGivingWay,  // It waits for its turn while another rank is in an urgent call.
  kUrgent,     // A signal's handler has made the call.
};

// What the ranks have agreed to exchange, as one of them sees it.
struct Round {
  struct Exchange {
    std::size_t unit = 0;
    std::vector<int> ranks;  // They are in ascending order.
  };
  std::vector<Exchange> gathers;     // Owners send their slices to these ranks.
  std::vector<Exchange> reductions;  // These ranks send their gradients to the owners.
  bool may_go_on = false;            // If it is false, this rank posts the same wait again.
  bool is_urged = false;             // Another rank is in an urgent call, which this one should make before its own.
};

// In each round every rank posts one message and reads all the others'. They then make the same exchanges in the same
// order, whatever each was doing. A unit is one parameter. Not thread-safe.
class RoundProtocol {
 public:
  RoundProtocol(int rank, int world_size);
  ~RoundProtocol();

  // All ranks add the same units, between the same rounds. Returns the unit's number.
  std::size_t add_unit(std::int64_t values);
  // The size of every message until the next unit is added.
  std::size_t message_bytes() const;

  // Learns the order in which this rank uses units.
  void note_use(std::size_t unit);
  // The uses until the next pause are a backward pass's, whose order is learned apart from a forward pass's.
  void note_backward() { is_in_backward_ = true; }
  // Nothing is expected beyond a pause, because the weights may change in it.
  void note_pause();
  // The unit last used, and those expected after it, up to about `most_values` in all.
  std::vector<std::size_t> expected_units(std::int64_t most_values) const;
  // The same, but up to the unit with which those after the first have `enough_values`, however large it is.
  std::vector<std::size_t> upcoming_units(std::int64_t enough_values) const;

  // `call` describes a collective wait. Only its first 96 bytes are shown in errors, but all are compared. A unit
  // that any rank has `deleted` is not gathered: ranks collect their garbage at different times.
  std::vector<std::byte> post(Waiting waiting, const std::string& call, std::span<const std::size_t> gathers,
                              std::span<const std::size_t> reductions, std::span<const std::size_t> deleted = {},
                              Urgency urgency = Urgency::kFirm) const;
  // Takes all the messages, one after another in rank order. Throws HeadraceError, on every rank alike, if ranks are
  // waiting in different calls.
  Round decide(std::span<const std::byte> messages) const;

 private:
  struct Order;

  int rank_;
  int world_size_;
  std::vector<std::int64_t> values_;
  std::unique_ptr<Order> order_;
  bool is_in_backward_ = false;
};

}  // namespace headrace
