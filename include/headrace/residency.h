// How a budget is spent: what stays resident and what streams. Pure functions, which the WeightStore follows.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/storage.h"

namespace headrace {

// How a weight is expected to be used. A wrong guess costs time, never correctness.
enum class WeightUse : std::uint8_t {
  kProduct,  // In a fused product, a panel at a time.
  kWhole,    // By an operation that needs all of it at once, in the compute dtype. A convolution needs only a part.
  kLookup,   // A few rows at a time, like an embedding table.
  kRouted,   // Only when the data calls for it, like an expert.
};

// The use that a tensor's name and shape suggest.
WeightUse guess_use(std::string_view name, const Shape& shape);

struct WeightLayout {
  std::string name;
  Shape shape;
  StorageFormat format;
  WeightUse use = WeightUse::kProduct;
  DType compute_dtype = DType::kF32;
};

// How a checkpoint's tensors would rest and be used, as far as headers tell.
std::vector<WeightLayout> guess_layouts(std::span<const TensorInfo> tensors, std::optional<DType> storage_dtype,
                                        DType compute_dtype);

struct ResidencyPlan {
  // The budget's three parts. They add up to no more than it.
  std::uint64_t resident_bytes = 0;  // Weights that stay, with their padding.
  std::uint64_t staging_bytes = 0;   // The ring that the others pass through.
  std::uint64_t scratch_bytes = 0;   // Widened panels, and weights that are needed whole.

  std::vector<std::uint64_t> resident_bytes_of;  // Of each weight, as stored.
  // Read by a pass that uses every weight once, and looks up next to nothing. More budget never makes it larger.
  std::uint64_t bytes_read_per_pass = 0;
};

struct SmallestBudget {
  std::uint64_t bytes = 0;
  std::string weight;  // The weight that sets it. Empty if none needs more than the store itself.
};

SmallestBudget smallest_budget(std::span<const WeightLayout> weights);

// Throws BudgetError, naming the weight and the smallest budget, if `budget_bytes` is less than that.
void check_budget(std::span<const WeightLayout> weights, std::uint64_t budget_bytes);

// The plan that a store starts with. Checks the budget first.
ResidencyPlan plan_residency(std::span<const WeightLayout> weights, std::uint64_t budget_bytes);

}  // namespace headrace
