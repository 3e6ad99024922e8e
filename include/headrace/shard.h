// A parameter that is divided among ranks.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "headrace/offload.h"
#include "headrace/ranks.h"
#include "headrace/training_config.h"

namespace headrace {

struct ShardLayout {
  std::string name;
  Shape shape;
  DType dtype = DType::kF32;
  int stage = 3;             // The ZeRO stage. At 0, every rank's slice is the whole.
  bool stays_whole = false;  // Every rank keeps all the values in memory.
  bool is_trained = true;
  WeightUse use = WeightUse::kProduct;

  std::pair<std::int64_t, std::int64_t> range(int rank, int world_size) const;
  SliceSize slice(int rank, int world_size) const;
  // The name, shape and dtype as text, which the ranks compare to check that they agree.
  std::string description() const;
};

// Whether a configuration keeps a parameter of this shape whole on every rank.
bool stays_whole(const TrainingConfig& config, const Shape& shape);

// Collective. The disk that a configuration asks for, with the space for these parameters claimed, or nothing if it
// asks for none. A `shared` budget takes the place of the configuration's. Throws BudgetError and CheckpointError, on
// every rank.
std::optional<Offload> open_offload(Ranks& ranks, const TrainingConfig& config, std::span<const ShardLayout> layouts,
                                    const std::optional<Budget>& shared = {});

// Collective. As `open_offload`, after checking that the ranks agree on the configuration, and giving them its bucket
// sizes.
std::optional<Offload> begin_training(Ranks& ranks, const TrainingConfig& config, std::span<const ShardLayout> layouts,
                                      const std::optional<Budget>& shared = {});

// One parameter, as one rank has it. Not thread-safe. It may throw whatever Ranks and SliceState do.
class Shard final : public Unit {
 public:
  // Collective. Its values are unspecified until they are set and published.
  static std::shared_ptr<Shard> create(std::shared_ptr<Ranks> ranks, ShardLayout layout,
                                       const std::optional<Offload>& offload = {});

  const ShardLayout& layout() const { return layout_; }
  std::size_t unit() const { return unit_; }
  std::pair<std::int64_t, std::int64_t> range(int rank) const { return layout_.range(rank, ranks_->size()); }
  SliceState& state() { return *state_; }
  // All the values of a parameter that stays whole, of which the state's are a part. For any other it is empty.
  const Slice& whole() const { return whole_; }
  WeightStore& store() { return store_; }

  // All its values, as a weight of `store()` that is valid until the next step or edit. Over a network it may take
  // a round.
  Weight gathered();
  bool is_gathered() const { return is_gathered_; }

  // Collective. Every rank takes its slice of what rank `source` passes, which travels as `dtype`. Others pass null.
  // With `is_edit`, the values are set as by SliceState::edit. The other ranks see them only after `publish`.
  void scatter(const Weight* values, DType dtype, int source, bool is_edit, int threads);
  // Hands over the whole gradient, in the parameter's dtype. It is summed on its owners in rank order.
  void reduce(SharedValues gradient, int threads);
  // Drops this rank's slice of the sum, and a gradient that has not been sent yet.
  void discard_gradient();

  // Collective. Makes the slices that their owners have just written what every rank sees.
  static void publish(Ranks& ranks, std::span<Shard* const> shards);

  void serve_gather(std::span<const int> ranks, Transfers& transfers) override;
  void serve_reduction(std::span<const int> ranks, Transfers& transfers) override;
  void release() override;
  // On one machine a transfer is a copy, which needs the cores that compute does.
  bool overlaps() const override { return !ranks_->shares_memory(); }

  // Set by ShardedAdam while the values are partly old and partly new, and so must not be saved.
  bool is_torn = false;

 private:
  Shard(std::shared_ptr<Ranks> ranks, ShardLayout layout, WeightStore store);

  void place(const std::optional<Offload>& offload);
  void renew_weight();
  std::span<std::byte> part_of(const Slice& whole, int rank) const;

  std::shared_ptr<Ranks> ranks_;
  ShardLayout layout_;
  WeightStore store_;
  std::size_t unit_ = 0;
  Slice whole_;
  std::optional<SliceState> state_;
  std::vector<Extent> extents_;  // Every rank's slice, if this one can read them all where they are.
  bool is_at_hand_ = false;
  bool is_gathered_ = false;
  std::optional<Weight> weight_;
  std::optional<SharedValues> gradient_;  // It is kept until the round that sends it.
  int threads_ = 1;
};

}  // namespace headrace
