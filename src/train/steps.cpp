#include "headrace/steps.h"

#include <cmath>

#include "headrace/error.h"

namespace headrace {

Steps::Steps(std::shared_ptr<Ranks> ranks, TrainingConfig config, std::optional<Offload> offload)
    : ranks_(std::move(ranks)), config_(std::move(config)), offload_(std::move(offload)), scaler_(config_.loss_scaler) {
  if (!ranks_ || config_.accumulation_steps < 1) {
    throw ArgumentError("Steps need ranks, and at least one accumulation step. Use parse_training_config.");
  }
}

bool Steps::step(const Update& update) {
  if (!is_boundary()) {
    ++micro_steps;
    return false;
  }
  ranks_->meet("step");
  if (offload_) ranks_->together([&] { offload_->settle(); });
  const double own_squares = update.own_squares();
  const double squares = config_.stage > 0 ? ranks_->sum(own_squares) : own_squares;
  const double scale = ranks_->size() * scaler_.scale;
  gradient_norm_ = std::sqrt(squares) / scale;
  const bool overflowed = scaler_.skips_overflows && !std::isfinite(squares);
  if (overflowed) {
    update.discard();
  } else {
    const auto factor = static_cast<float>(gradient_factor(squares, scale, config_.gradient_clipping));
    ranks_->together([&] { update.apply(factor); });
    update.publish();
  }
  scaler_.update(overflowed);
  skipped_steps += overflowed;
  global_samples += config_.micro_batch * config_.accumulation_steps * ranks_->size();
  ++global_steps;
  ++micro_steps;
  return !overflowed;
}

SnapshotManifest Steps::manifest(std::map<std::string, Shape> shapes) const {
  return {global_steps, global_samples, skipped_steps, scaler_, std::move(shapes)};
}

void Steps::restore_counters(const SnapshotManifest& manifest) {
  global_steps = manifest.global_steps;
  global_samples = manifest.global_samples;
  skipped_steps = manifest.skipped_steps;
  micro_steps = global_steps * config_.accumulation_steps;
}

void Steps::restore_loss_scale(const SnapshotManifest& manifest) {
  if (!scaler_.is_dynamic) return;
  scaler_.scale = manifest.scaler.scale;
  scaler_.good_steps = manifest.scaler.good_steps;
  scaler_.overflows = manifest.scaler.overflows;
}

}  // namespace headrace
