// Running a block that Python has exported, with `headrace.export_region`, over the weights of any number of layers.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <memory>
#include <vector>

namespace headrace::libtorch {

// Copies refer to the same code. It is thread-safe, and runs one call at a time.
class CompiledRegion {
 public:
  // The package holds machine code, so open only those that you trust. Throws CheckpointError.
  explicit CompiledRegion(const std::filesystem::path& package);

  // Runs the region on the parameters and buffers of `block` that have the exported block's names. Streamed ones are
  // leased together, so they must fit in the budget in the dtype that they show. It records no graph. Throws
  // ArgumentError for a tensor that is missing or is not as it was exported, and BudgetError.
  std::vector<at::Tensor> run(const torch::nn::Module& block, const std::vector<at::Tensor>& inputs) const;

 private:
  struct Package;
  std::shared_ptr<Package> package_;
};

}  // namespace headrace::libtorch
