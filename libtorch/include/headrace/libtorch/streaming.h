// Running a module with at most a budget of its weights in memory.
#pragma once

#include <memory>

#include "headrace/libtorch/checkpoints.h"
#include "headrace/weight_store.h"

namespace headrace::libtorch {

namespace detail {

std::shared_ptr<void> begin_empty_weights();

}  // namespace detail

// Returns what `build` does. The parameters that it makes on this thread have a shape and no values, and their
// initialisers are skipped, until `stream` or `load` fills them. Buffers and frozen parameters are real.
// Computing with such a parameter throws ArgumentError, so fill them after this has returned.
template <std::invocable Build>
auto init_empty_weights(Build&& build) {
  const std::shared_ptr<void> scope = detail::begin_empty_weights();
  return std::forward<Build>(build)();
}

struct StreamOptions {
  std::optional<Size> budget{};                   // For a budget of the model's own.
  std::optional<at::ScalarType> dtype{};          // What it computes in. By default each tensor keeps its own.
  std::optional<at::ScalarType> storage_dtype{};  // What its weights rest in. By default, the file's.
  IoMode io = IoMode::kAuto;
  std::filesystem::path offload_dir{};  // For weights that have no file. Empty means a temporary folder on a disk.
  std::string variant{};                // These three are as in LoadOptions.
  Rename rename{};
  bool allow_missing = false;
  std::optional<Budget> shared_budget{};  // In place of `budget`. With neither, it is Budget::by_default().
  // Otherwise, where no gradient is recorded, products with a GGUF file's blocks round their activations to 8 bits.
  bool exact = false;
};

// Turns each parameter, in place, into a handle: a CPU tensor with no data, whose values are fetched by each operation
// that needs them. The handles own the store and the open files. Several threads may then run the module at once.
// Throws BudgetError, CheckpointError and ArgumentError, and after that the module is unchanged.
LoadReport stream(torch::nn::Module& model, const std::filesystem::path& checkpoint, const StreamOptions& options = {});
// The same with the module's own values. Those that exceed the budget go to `offload_dir`.
void stream(torch::nn::Module& model, const StreamOptions& options = {});

// The figures of the store behind a module. For parts that were streamed apart, their sums. Thread-safe.
StoreStats stats(const torch::nn::Module& model);

}  // namespace headrace::libtorch
