#include "headrace/steps.h"

#include <algorithm>
#include <cmath>

#include "headrace/error.h"
#include "train/snapshot_manifest.h"

namespace headrace {

Steps::Steps(std::shared_ptr<Ranks> ranks, TrainingConfig config, std::optional<Offload> offload)
    : ranks_(std::move(ranks)), config_(std::move(config)), offload_(std::move(offload)), scaler_(config_.loss_scaler) {
  if (!ranks_ || config_.accumulation_steps < 1) {
    throw ArgumentError("Steps need ranks, and at least one accumulation step. Use parse_training_config.");
  }
}

bool Steps::step(const Update& update) {
  if (!is_boundary()) {
    repeats_.clear();
    ++micro_steps;
    return false;
  }
  ranks_->meet("step");
  ranks_->together([&] {
    if (offload_) offload_->settle();
    check_whole();
    if (!has_partial_gradients) return;
    throw HeadraceError(
        "A backward pass failed after a part of its gradients had been added to the others. Discard them all with "
        "zero_grad on every rank, or resume with load_checkpoint.");
  });
  const double own_squares = update.own_squares();
  const double squares = config_.stage > 0 ? ranks_->sum(own_squares) : own_squares;
  const double scale = ranks_->size() * scaler_.scale;
  const bool overflowed = scaler_.skips_overflows && !std::isfinite(squares);
  std::exception_ptr late_failure;
  if (overflowed) {
    update.discard();
  } else {
    is_torn_ = true;
    late_failure = apply(update, static_cast<float>(gradient_factor(squares, scale, config_.gradient_clipping)));
    update.publish();
    is_torn_ = false;
  }
  gradient_norm_ = std::sqrt(squares) / scale;
  repeats_.clear();
  scaler_.update(overflowed);
  skipped_steps += overflowed;
  global_samples += config_.micro_batch * config_.accumulation_steps * ranks_->size();
  ++global_steps;
  // A program that chooses its boundaries need not step in between, and checkpoints count from the last update.
  micro_steps += config_.accumulation_steps - micro_steps % config_.accumulation_steps;
  if (late_failure) std::rethrow_exception(late_failure);
  return !overflowed;
}

// Returns a failure that came only after every rank had stepped all its slices.
std::exception_ptr Steps::apply(const Update& update, float factor) {
  bool has_returned = false;
  try {
    ranks_->together([&] {
      update.apply(factor);
      has_returned = true;
    });
    return nullptr;
  } catch (const std::exception&) {
    if (ranks_->is_broken()) throw;
    const Applied own = has_returned ? Applied::kAll : update.applied ? update.applied() : Applied::kPart;
    const std::string told(1, static_cast<char>(own));
    if (std::ranges::count(ranks_->share(told), told) < ranks_->size() || own == Applied::kPart) throw;
    if (own == Applied::kAll) return std::current_exception();
    is_torn_ = false;
    throw;
  }
}

void Steps::check_whole() const {
  if (is_torn_) refuse_torn();
}

void Steps::refuse_torn() {
  throw CheckpointError(
      "A step or a load has not finished, so the weights are partly old and partly new. Wait until it has returned, or "
      "if it failed, resume with load_checkpoint.");
}

bool Steps::is_repeat(double loss, bool is_begun_again) {
  const auto is_same = [&](double saved) { return saved == loss || (std::isnan(saved) && std::isnan(loss)); };
  const bool repeats = expects_repeats() && (is_begun_again || repeats_are_certain_ || is_same(repeats_.front()));
  repeats_.erase(repeats_.begin(), repeats ? repeats_.begin() + 1 : repeats_.end());
  return repeats;
}

void Steps::forget_gradients() {
  has_partial_gradients = false;
  repeats_.clear();
}

SnapshotManifest Steps::manifest(std::map<std::string, Shape> shapes) const {
  return {global_steps, global_samples, skipped_steps, scaler_, std::move(shapes)};
}

SnapshotManifest Steps::manifest_for_saving(std::map<std::string, Shape> shapes, const std::vector<bool>& has_gradient,
                                            std::vector<double> losses, bool is_interrupted) {
  ranks_->together([&] {
    if (offload_) offload_->settle();
    check_whole();
  });
  SnapshotManifest result = manifest(std::move(shapes));
  std::string present(has_partial_gradients ? "partial" : "");
  for (const bool each : has_gradient) present += each ? '1' : '0';
  // Ranks disagree when only some of them have discarded their gradients.
  if (std::ranges::count(ranks_->share(present), present) < ranks_->size() || has_partial_gradients) return result;

  losses.insert(losses.end(), repeats_.begin(), repeats_.end());
  const RankProgress own{micro_steps % config_.accumulation_steps, std::move(losses),
                         is_interrupted || (expects_repeats() && repeats_are_certain_)};
  bool has_accumulated = present.find('1') != std::string::npos;
  for (const std::string& text : ranks_->share(encode_progress(own))) {
    has_accumulated |= result.progress.emplace_back(decode_progress(text)).micro_batches > 0;
  }
  if (!has_accumulated) result.progress.clear();
  result.accumulation_steps = config_.accumulation_steps;
  return result;
}

std::optional<float> Steps::factor_for_gradients(const SnapshotManifest& manifest) const {
  if (manifest.progress.empty() || manifest.accumulation_steps != config_.accumulation_steps) return std::nullopt;
  const double scale = scaler_.is_dynamic ? manifest.scaler.scale : scaler_.scale;
  const auto saved_ranks = static_cast<double>(manifest.progress.size());
  return static_cast<float>(scale / manifest.scaler.scale * ranks_->size() / saved_ranks);
}

void Steps::end_load(const SnapshotManifest& manifest, bool with_gradients) {
  forget_gradients();
  micro_steps = global_steps * config_.accumulation_steps;
  if (with_gradients && !manifest.progress.empty()) {
    const RankProgress& own = manifest.progress[ranks_->rank() % manifest.progress.size()];
    micro_steps += own.micro_batches;
    repeats_ = own.losses;
    repeats_are_certain_ = own.is_interrupted;
  }
  is_torn_ = false;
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
