// The course of a training step, whatever the optimizer: accumulation, clipping, loss scaling and the counters.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "headrace/ranks.h"
#include "headrace/snapshot.h"
#include "headrace/training_config.h"

namespace headrace {

// What an optimizer does in an update, once every rank's gradients have arrived.
struct Update {
  std::function<double()> own_squares;  // The sum of the squares of this rank's slices' gradients.
  std::function<void(float)> apply;     // Steps the slices, with their gradients multiplied by this.
  std::function<void()> publish;        // Collective.
  std::function<void()> discard;        // In place of the last two, after an overflow.
};

// Not thread-safe.
class Steps {
 public:
  Steps(std::shared_ptr<Ranks> ranks, TrainingConfig config, std::optional<Offload> offload);

  // Whether the coming `step` updates.
  bool is_boundary() const { return (micro_steps + 1) % config_.accumulation_steps == 0; }
  // For after each micro-batch. On a boundary it is collective, and may throw whatever Ranks does. Returns whether the
  // weights changed.
  bool step(const Update& update);

  double loss_scale() const { return scaler_.scale; }
  // Of the last update's mean gradient, before clipping.
  std::optional<double> gradient_norm() const { return gradient_norm_; }
  // For Schedule::rate.
  std::int64_t iteration() const { return global_steps - skipped_steps - 1; }

  SnapshotManifest manifest(std::map<std::string, Shape> shapes) const;
  void restore_counters(const SnapshotManifest& manifest);
  void restore_loss_scale(const SnapshotManifest& manifest);

  std::int64_t micro_steps = 0;
  std::int64_t global_steps = 0;
  std::int64_t global_samples = 0;
  std::int64_t skipped_steps = 0;

 private:
  std::shared_ptr<Ranks> ranks_;
  TrainingConfig config_;
  std::optional<Offload> offload_;
  LossScaler scaler_;
  std::optional<double> gradient_norm_;
};

}  // namespace headrace
