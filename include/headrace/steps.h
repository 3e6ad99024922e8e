// The course of a training step, whatever the optimizer: accumulation, clipping, loss scaling and the counters.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/ranks.h"
#include "headrace/snapshot.h"
#include "headrace/training_config.h"

namespace headrace {

// How much of its work an optimizer had done when it threw.
enum class Applied : std::uint8_t { kNothing, kPart, kAll };

// What an optimizer does in an update, once every rank's gradients have arrived.
struct Update {
  std::function<double()> own_squares;  // The sum of the squares of this rank's slices' gradients.
  std::function<void(float)> apply;     // Steps the slices, with their gradients multiplied by this.
  std::function<void()> publish;        // Makes the new values what every rank sees. It is collective.
  std::function<void()> discard;        // Runs in place of `apply` and `publish` after an overflow.
  std::function<Applied()> applied{};   // It is asked if `apply` throws. Without it, kPart is assumed.
};

// Counts a run's steps, and decides when and how its optimizer updates. Not thread-safe.
class Steps {
 public:
  Steps(std::shared_ptr<Ranks> ranks, TrainingConfig config, std::optional<Offload> offload);

  // Whether the coming `step` updates.
  bool is_boundary() const { return chosen_boundary.value_or((micro_steps + 1) % config_.accumulation_steps == 0); }
  // Call it after each micro-batch. On a boundary it is collective, and may throw whatever Ranks does. Returns whether
  // the weights changed. If the optimizer throws, every rank throws, and the step is whole, undone or torn on all
  // alike.
  bool step(const Update& update);

  // Whether a step or a load has stopped halfway. Steps and saves are then refused until a load succeeds.
  bool is_torn() const { return is_torn_; }
  // Throws CheckpointError if it is torn.
  void check_whole() const;
  [[noreturn]] static void refuse_torn();

  // A run that resumes from between `backward` and `step` may begin that micro-batch again. These tell the backward
  // passes that are in the restored gradients already, and must be left out. Ask once for each pass, with its loss.
  bool expects_repeats() const { return !repeats_.empty(); }
  // `is_begun_again` says that the micro-batch is known to be the saved one, even if its loss differs.
  bool is_repeat(double loss, bool is_begun_again = false);
  // Call it when the gradients have been discarded.
  void forget_gradients();

  double loss_scale() const { return scaler_.scale; }
  // The norm of the last update's mean gradient, before clipping.
  std::optional<double> gradient_norm() const { return gradient_norm_; }
  // The iteration that Schedule::rate takes for the coming update.
  std::int64_t iteration() const { return global_steps - skipped_steps - 1; }

  SnapshotManifest manifest(std::map<std::string, Shape> shapes) const;
  void restore_counters(const SnapshotManifest& manifest);
  void restore_loss_scale(const SnapshotManifest& manifest);

  // Collective, after the ranks have met. As `manifest`, with every rank's progress. `has_gradient` says for each
  // parameter whether this rank's slice has one, and `losses` are those of its backward passes since the last step.
  // Unless the result has `progress`, the gradients are not to be saved: there are none, or they are incomplete.
  SnapshotManifest manifest_for_saving(std::map<std::string, Shape> shapes, const std::vector<bool>& has_gradient,
                                       std::vector<double> losses, bool is_interrupted);
  // What to multiply a snapshot's gradients by, for this run's ranks and loss scale. Nothing if it has none, or if it
  // accumulated over another number of steps.
  std::optional<float> factor_for_gradients(const SnapshotManifest& manifest) const;
  // Call these before and after the changes of a load. With `with_gradients`, the counters have been restored and the
  // gradients set.
  void begin_load() { is_torn_ = true; }
  void end_load(const SnapshotManifest& manifest, bool with_gradients);

  std::int64_t micro_steps = 0;
  std::int64_t global_steps = 0;
  std::int64_t global_samples = 0;
  std::int64_t skipped_steps = 0;
  // The front end sets it while the gradients hold a part of a backward pass. An update is then refused.
  bool has_partial_gradients = false;
  // If it is set, it says whether a step updates, however many micro-batches there have been.
  std::optional<bool> chosen_boundary{};

 private:
  std::exception_ptr apply(const Update& update, float factor);

  std::shared_ptr<Ranks> ranks_;
  TrainingConfig config_;
  std::optional<Offload> offload_;
  LossScaler scaler_;
  std::optional<double> gradient_norm_;
  bool is_torn_ = false;
  std::vector<double> repeats_;
  bool repeats_are_certain_ = false;
};

}  // namespace headrace
