// Training with parameters, gradients and Adam's state divided among ranks, in memory or on a disk.
#pragma once

#include <memory>
#include <string_view>

#include "headrace/libtorch/checkpoints.h"
#include "headrace/weight_store.h"

namespace headrace::libtorch {

// With a budget, parameters, gradients and Adam's state rest in `offload_dir`, and each rank holds no more of them. If
// it is the configuration that sends them to the disk, the budget is by default that of a streamed model.
struct TrainOptions {
  std::optional<Size> budget{};
  std::filesystem::path offload_dir{};
};

// It shares the model's tensors, which stay usable after it is gone. Use a process's trainers from one thread. A
// *collective* call must be made by every rank. Any call may throw HeadraceError, naming a rank that has diverged or is
// silent, or CheckpointError if the disk fails.
class Trainer {
 public:
  Trainer(Trainer&&) noexcept;
  // Serves the other ranks until they have come as far, unless an exception is on its way.
  ~Trainer();

  int rank() const;
  int world_size() const;

  // Each gradient leaves for its owners as soon as it is made. Returns the loss over the accumulation steps.
  at::Tensor backward(const at::Tensor& loss);
  // Call it after every micro-batch. On a boundary it is collective, and clips, updates, zeroes and schedules.
  void step();
  // Discards what has been accumulated. `step` does this by itself. The model's own `zero_grad` has no effect.
  void zero_grad();

  // Collective. The mean of every rank's value, such as a loss.
  double mean(double value);
  std::int64_t global_steps() const;
  // Of the last update, before clipping.
  std::optional<double> gradient_norm() const;
  // That of the coming update. A schedule starts from the one that is set.
  double learning_rate() const;
  void set_learning_rate(double rate);
  StoreStats stats() const;

  // Both collective. A checkpoint appears only when every rank has finished, and resumes on any number of ranks, in
  // C++ or Python. Without a tag, it is named for the step, and the latest is loaded: nothing is returned if there is
  // none.
  void save_checkpoint(const std::filesystem::path& folder, const std::optional<std::string>& tag = {});
  std::optional<std::filesystem::path> load_checkpoint(const std::filesystem::path& folder,
                                                       const std::optional<std::string>& tag = {});

 private:
  friend Trainer initialize(torch::nn::Module& model, std::string_view config, const TrainOptions& options);
  struct State;
  explicit Trainer(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

// Collective. Shards a model in place, from rank 0's values, and joins the ranks that a launcher has started. `config`
// is the JSON text of DeepSpeed's configuration, with Adam or AdamW. Throws ArgumentError and BudgetError too.
Trainer initialize(torch::nn::Module& model, std::string_view config, const TrainOptions& options = {});

}  // namespace headrace::libtorch
