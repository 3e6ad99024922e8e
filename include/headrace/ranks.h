// This process's part in a job of several: the rounds in which ranks serve each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/collective.h"
#include "headrace/internal/rounds.h"
#include "headrace/internal/transfers.h"
#include "headrace/offload.h"
#include "headrace/sharding.h"

namespace headrace {

namespace detail {
class ExchangeQueue;
class UnitTable;
}  // namespace detail

// All of a process's sharded models share one Ranks, so that they cannot block each other. Not thread-safe. A
// *collective* call must be made by every rank. Any call may throw HeadraceError, naming a rank that has diverged or is
// silent.
//
// If the Collective can `start_exchange`, a round only begins its transfers. They end when their result is needed, and
// at the latest in the next wait.
class Ranks {
 public:
  // Collective. Null stands for a job of one. Ranks on one machine share memory, unless HEADRACE_SHARED_MEMORY is 0.
  explicit Ranks(std::shared_ptr<Collective> collective = nullptr);
  ~Ranks();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool shares_memory() const { return shares_memory_; }
  bool is_broken() const { return is_broken_; }
  // The store for gathered weights that have no budget of their own.
  WeightStore& store() { return store_; }

  // The next five are collective, and answer no other rank's requests meanwhile, so all ranks must have met first.
  void exchange(const Transfers& transfers);
  // Returns the text of every rank, in rank order.
  std::vector<std::string> share(std::string_view text);
  // Adds in rank order, so that every rank gets the same bits.
  double sum(double value);
  void broadcast(std::span<std::byte> bytes, int source);
  // Allocates a slice for each rank, in memory that all of them map. Only its owner may write to a slice.
  std::vector<Slice> shared_slices(std::span<const std::int64_t> sizes, DType dtype);

  // Collective. Serves the others until all have come to this call.
  void meet(const std::string& call) { wait(Waiting::kCollective, call); }
  // Collective. As `meet`, for a call that a signal's handler makes: it waits for those in `meet_or_give_way`.
  void meet_urgently(const std::string& call);
  // Collective. As `meet`, but if another rank is in an urgent call, `give_way` is run so that this rank can make that
  // call too. It returns false if it has nothing to run.
  void meet_or_give_way(const std::string& call, const std::function<bool()>& give_way);
  // Releases what was gathered, serves the others until they have come as far, and ends every transfer.
  void wait(Waiting waiting, const std::string& call = "");
  // Collective. Runs `action`, and throws on every rank if it does on one: on the others, a CheckpointError. With a
  // `call` to meet in afterwards, the action may gather weights.
  void together(const std::function<void()>& action, const std::string& call = "");

  // The other public members are how shards take part in rounds. A program needs none of them.

  // Collective. Registers a unit of so many values, and returns its number.
  std::size_t add(const std::shared_ptr<Unit>& unit, std::int64_t values, const std::string& description);
  void note_use(std::size_t unit) { protocol_.note_use(unit); }
  void note_backward() { protocol_.note_backward(); }
  // Whether the unit that was last used is here, and enough of those expected after it are here or on their way.
  bool is_ready(std::size_t unit) const;
  // Fetches the unit and those expected after it, and releases the units that were fetched before. Where transfers
  // overlap, it waits for this unit alone. It then holds two buckets ahead, and the unit that is needed again soonest.
  void gather(std::size_t unit);
  // As a wait for kForward, but it keeps what is here or on its way for the backward pass.
  void wait_before_backward();
  // Marks a unit to be released by the next gather or wait.
  void note_gathered(std::size_t unit);
  void release();
  std::uint64_t gathered_count() const { return gathered_count_; }
  // Queues the unit's gradient. The queue is sent when it fills `reduce_bucket`, or in the next round.
  void reduce(std::size_t unit);
  std::uint64_t reduced_count() const { return reduced_count_; }
  // Takes the unit's gradient out of the queue, and ends the transfers of those that have left it.
  void cancel_reduction(std::size_t unit);
  // Sends the gradients that are in the queue, and ends every transfer.
  void flush();

  // How many values one round should gather, and how many it should reduce.
  std::int64_t gather_bucket = 0;
  std::int64_t reduce_bucket = 0;

 private:
  bool can_share_memory();
  std::vector<std::byte> all_gather(std::span<const std::byte> own);
  Round round(Waiting waiting, const std::string& call, std::span<const std::size_t> gathers,
              Urgency urgency = Urgency::kFirm);
  void pause();
  bool lacks_upcoming() const;
  void fetch_ahead(std::size_t unit);
  void begin_exchange(std::span<const Round::Exchange> gathers, std::span<const Round::Exchange> reductions);
  void end_oldest_exchange();
  void end_exchanges();
  void breaking_on_failure(const std::function<void()>& action);
  [[noreturn]] void refuse_silence(const Collective::Silence& silence);

  std::shared_ptr<Collective> collective_;
  int rank_;
  int size_;
  RoundProtocol protocol_;
  WeightStore store_;
  bool is_broken_ = false;
  bool shares_memory_ = false;
  bool overlaps_ = false;
  std::unique_ptr<detail::UnitTable> units_;
  std::unique_ptr<detail::ExchangeQueue> open_;
  std::string failure_;  // Why it is broken.
  std::uint64_t gathered_count_ = 0;
  std::vector<std::size_t> reductions_;
  std::int64_t reduced_values_ = 0;
  std::uint64_t reduced_count_ = 0;
};

}  // namespace headrace
