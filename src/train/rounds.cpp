// Partitions, and the ranks' protocol.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "headrace/error.h"
#include "headrace/sharding.h"
#include "headrace/text.h"
#include "plan/use_order.h"

namespace headrace {
namespace {

constexpr std::byte kGather{1};
constexpr std::byte kReduce{2};
constexpr std::byte kDeleted{4};

// A use of no rows, which is also where a UseOrder starts.
constexpr Use kPause;

// A message is this header, followed by one byte for each unit.
struct Head {
  std::uint64_t call_hash;
  char call[96];
  Waiting waiting;
  Urgency urgency;
};

std::string describe(const Head& head) {
  return head.waiting == Waiting::kExit ? "has ended"
                                        : "is in " + printable({head.call, strnlen(head.call, sizeof head.call)});
}

[[noreturn]] void refuse_disagreement(const std::vector<Head>& heads) {
  std::vector<std::string> parts;
  for (std::size_t rank = 0; rank < heads.size(); ++rank) {
    const auto same = [&](const Head& other) {
      return other.waiting == heads[rank].waiting && other.call_hash == heads[rank].call_hash;
    };
    if (std::none_of(heads.data(), &heads[rank], same))
      parts.push_back(fmt::format("rank {} {}", rank, describe(heads[rank])));
  }
  throw HeadraceError(fmt::format("The ranks have diverged: {}. Make this call on every rank, with the same arguments.",
                                  fmt::join(parts, ", but ")));
}

}  // namespace

std::pair<std::int64_t, std::int64_t> owned_range(const Shape& shape, int rank, int world_size) {
  if (rank < 0 || rank >= world_size)
    throw ArgumentError(fmt::format("There is no rank {} among {}. Number them from 0.", rank, world_size));
  const std::int64_t count = element_count(shape);
  if (count == 0) return {0, 0};
  const std::int64_t columns = row_length(shape);
  const std::int64_t rows = count / columns;
  const auto start = [&](std::int64_t of) {
    return (rows / world_size * of + rows % world_size * of / world_size) * columns;
  };
  return {start(rank), start(rank + 1)};
}

struct RoundProtocol::Order : UseOrder {};

RoundProtocol::RoundProtocol(int rank, int world_size)
    : rank_(rank), world_size_(world_size), order_(std::make_unique<Order>()) {
  owned_range({}, rank, world_size);
}

RoundProtocol::~RoundProtocol() = default;

std::size_t RoundProtocol::add_unit(std::int64_t values) {
  values_.push_back(values);
  return values_.size() - 1;
}

std::size_t RoundProtocol::message_bytes() const { return sizeof(Head) + values_.size(); }

void RoundProtocol::note_use(std::size_t unit) {
  // The rows tell the two passes apart.
  const std::int64_t row = is_in_backward_ ? 1 : 0;
  if (const Use use{unit, row, row + 1}; use != order_->recent().last) order_->observe(use);
}

void RoundProtocol::note_pause() {
  is_in_backward_ = false;
  if (order_->recent().last != kPause) order_->observe(kPause);
}

std::vector<std::size_t> RoundProtocol::expected_units(std::int64_t most_values) const {
  std::vector<std::size_t> units;
  for (const std::size_t unit : upcoming_units(most_values)) {
    most_values -= values_[unit];
    if (most_values < 0 && !units.empty()) break;
    units.push_back(unit);
  }
  return units;
}

std::vector<std::size_t> RoundProtocol::upcoming_units(std::int64_t enough_values) const {
  std::vector<std::size_t> units;
  std::vector<bool> is_listed(values_.size());
  RecentUses recent = order_->recent();
  // The guesses may go round in a circle. A step that recomputes its activations uses each unit three times.
  for (std::size_t steps = 0; steps < 3 * values_.size() && recent.last != kPause; ++steps) {
    if (const std::size_t unit = recent.last.weight; !is_listed.at(unit)) {
      is_listed[unit] = true;
      if (!units.empty()) enough_values -= values_[unit];
      units.push_back(unit);
      if (enough_values <= 0) break;
    }
    recent = recent.then(order_->predict(recent).value_or(kPause));
  }
  return units;
}

std::vector<std::byte> RoundProtocol::post(Waiting waiting, const std::string& call,
                                           std::span<const std::size_t> gathers,
                                           std::span<const std::size_t> reductions,
                                           std::span<const std::size_t> deleted, Urgency urgency) const {
  Head head;
  std::memset(&head, 0, sizeof head);
  head.call_hash = std::hash<std::string>()(call);
  call.copy(head.call, sizeof head.call);
  head.waiting = waiting;
  head.urgency = urgency;
  std::vector<std::byte> message(message_bytes());
  std::memcpy(message.data(), &head, sizeof head);
  for (const std::size_t unit : gathers) message.at(sizeof head + unit) |= kGather;
  for (const std::size_t unit : reductions) message.at(sizeof head + unit) |= kReduce;
  for (const std::size_t unit : deleted) message.at(sizeof head + unit) |= kDeleted;
  return message;
}

Round RoundProtocol::decide(std::span<const std::byte> messages) const {
  if (messages.size() != world_size_ * message_bytes())
    throw ArgumentError("A round needs one message from each rank.");
  std::vector<Head> heads(world_size_);
  for (int rank = 0; rank < world_size_; ++rank)
    std::memcpy(&heads[rank], &messages[rank * message_bytes()], sizeof(Head));
  const Head& earliest = *std::ranges::min_element(heads, {}, &Head::waiting);
  const auto differs = [&](const Head& head) {
    return head.waiting != earliest.waiting || head.call_hash != earliest.call_hash;
  };
  const auto any_is = [&](Urgency urgency) { return std::ranges::count(heads, urgency, &Head::urgency) > 0; };
  const bool all_have_come = earliest.waiting == Waiting::kCollective;
  const bool some_give_way = all_have_come && any_is(Urgency::kUrgent) && any_is(Urgency::kGivingWay);
  if (all_have_come && !some_give_way && std::ranges::any_of(heads, differs)) refuse_disagreement(heads);

  Round round{{}, {}, heads[rank_].waiting == earliest.waiting && !some_give_way};
  round.is_urged = some_give_way && heads[rank_].urgency == Urgency::kGivingWay;
  for (std::size_t unit = 0; unit < values_.size(); ++unit) {
    const auto ranks_with = [&](std::byte flag) {
      std::vector<int> ranks;
      for (int rank = 0; rank < world_size_; ++rank) {
        if ((messages[rank * message_bytes() + sizeof(Head) + unit] & flag) == flag) ranks.push_back(rank);
      }
      return ranks;
    };
    if (auto ranks = ranks_with(kGather); !ranks.empty() && ranks_with(kDeleted).empty())
      round.gathers.push_back({unit, std::move(ranks)});
    if (auto ranks = ranks_with(kReduce); !ranks.empty()) round.reductions.push_back({unit, std::move(ranks)});
  }
  return round;
}

}  // namespace headrace
