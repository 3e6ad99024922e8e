#include "headrace/residency.h"

#include <algorithm>
#include <initializer_list>
#include <map>

#include "base/ascii.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/quantizing.h"
#include "plan/budget.h"

namespace headrace {
namespace {

bool mentions(std::string_view name, std::initializer_list<std::string_view> words) {
  return std::any_of(words.begin(), words.end(), [&](auto word) { return name.find(word) != std::string_view::npos; });
}

std::string_view module_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? std::string_view() : name.substr(0, dot);
}

std::uint64_t least_panel_bytes(const WeightLayout& weight) {
  const std::int64_t columns = row_length(weight.format, weight.shape);
  const std::int64_t rows =
      std::min(encoding_of(weight.format).row_step(), element_count(weight.shape) / std::max<std::int64_t>(columns, 1));
  const std::vector<Plane>& planes = encoding_of(weight.format).planes;
  if (planes.size() == 1) return std::max<std::int64_t>(rows, 1) * stored_row_bytes(weight.format, columns);
  std::uint64_t bytes = 0;
  for (const Plane& plane : planes) {
    // A panel that begins inside one of the plane's blocks may need one more of them.
    const bool is_in_step = plane.block_rows % std::max<std::int64_t>(rows, 1) == 0 || rows % plane.block_rows == 0;
    bytes += slot_bytes(plane.bytes_of(is_in_step ? 0 : plane.block_rows - 1, rows, columns).bytes);
  }
  return bytes;
}

}  // namespace

WeightUse guess_use(std::string_view name, const Shape& shape) {
  const std::string path = "." + lower_case(name);
  if (shape.size() >= 2 && mentions(path, {".experts.", "_exps."})) return WeightUse::kRouted;
  // A convolution's kernel is called "weight". Other tensors of three dimensions are taken for stacks of matrices.
  if (shape.size() == 3 && !name.ends_with("weight")) return shape[0] > 1 ? WeightUse::kRouted : WeightUse::kProduct;
  if (shape.size() != 2) return WeightUse::kWhole;
  const bool table = mentions(path, {".embed_tokens.", ".embed_in.", ".embed_positions.", "_embeddings.weight", ".wpe.",
                                     ".wte.", ".shared.weight", ".token_embd."});
  return table ? WeightUse::kLookup : WeightUse::kProduct;
}

std::vector<WeightLayout> guess_layouts(std::span<const TensorInfo> tensors, std::optional<DType> storage_dtype,
                                        DType compute_dtype) {
  std::vector<WeightLayout> layouts;
  std::map<Shape, int> matrices;
  for (const TensorInfo& tensor : tensors) {
    WeightLayout layout{
        tensor.name, tensor.shape, choose_storage_by_name(tensor.name, tensor.format, tensor.shape, storage_dtype),
        guess_use(tensor.name, tensor.shape), is_floating(tensor.format.dtype) ? compute_dtype : tensor.format.dtype};
    // Causal masks that old checkpoints hold, and that no model reads.
    if (tensor.shape.size() == 4 && tensor.name.ends_with("bias")) layout.use = WeightUse::kLookup;
    if (layout.use == WeightUse::kProduct) ++matrices[tensor.shape];
    layouts.push_back(std::move(layout));
  }
  // Where no output layer of its shape is stored, the largest table is that layer too.
  const auto table_size = [](const WeightLayout& layout) {
    return layout.use == WeightUse::kLookup && layout.shape.size() == 2 ? element_count(layout.shape) : 0;
  };
  const auto largest = std::ranges::max_element(layouts, {}, table_size);
  if (largest != layouts.end() && table_size(*largest) > 0 && !matrices.contains(largest->shape)) {
    largest->use = WeightUse::kProduct;
    largest->format = choose_storage_by_name(largest->name, tensors[largest - layouts.begin()].format, largest->shape,
                                             storage_dtype, Sensitivity::kOutputTable);
  }
  return layouts;
}

SmallestBudget smallest_budget(std::span<const WeightLayout> weights) {
  // One operation may take a module's weight and its bias together.
  std::map<std::string_view, std::uint64_t> bias_bytes;
  for (const WeightLayout& weight : weights) {
    if (weight.name.ends_with("bias")) bias_bytes[module_of(weight.name)] += whole_bytes(weight);
  }
  SmallestBudget smallest{kLeastBudget, ""};
  for (const WeightLayout& weight : weights) {
    const bool with_bias = weight.use == WeightUse::kWhole && !weight.name.ends_with("bias");
    const std::uint64_t needed = budget_needed(
        whole_bytes(weight) + (with_bias ? bias_bytes[module_of(weight.name)] : 0), least_panel_bytes(weight));
    if (needed > smallest.bytes) smallest = {needed, weight.name};
  }
  return smallest;
}

void check_budget(std::span<const WeightLayout> weights, std::uint64_t budget_bytes) {
  const SmallestBudget smallest = smallest_budget(weights);
  if (budget_bytes < smallest.bytes) throw_budget_error(budget_bytes, smallest.weight, smallest.bytes);
}

ResidencyPlan plan_residency(std::span<const WeightLayout> weights, std::uint64_t budget_bytes) {
  check_budget(weights, budget_bytes);
  const BudgetSplit split(budget_bytes);
  std::vector<Candidate> panels;
  std::vector<std::size_t> owners;
  std::vector<std::uint64_t> stored;  // Each panel's bytes in the file.
  std::uint64_t largest_whole_bytes = 0;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const WeightLayout& weight = weights[index];
    largest_whole_bytes = std::max(largest_whole_bytes, whole_bytes(weight, budget_bytes));
    const StorageFormat format = format_in_memory(weight);
    const std::int64_t columns = row_length(weight.format, weight.shape);
    const std::int64_t rows = columns == 0 ? 0 : element_count(weight.shape) / columns;
    // Scales that several panels share count once.
    const auto bytes_before = [&](std::int64_t row) {
      std::uint64_t bytes = 0;
      for (const Plane& plane : encoding_of(weight.format).planes) bytes += plane.bytes_of(0, row, columns).bytes;
      return row == 0 ? 0 : bytes;
    };
    for (std::int64_t row = 0, end = 0; row < rows; row = end) {
      end = end_of_panel(split, weight, format, row, rows);
      panels.push_back({(end - row) * stored_row_bytes(format, columns), panels.size(), expected_coldness(weight.use)});
      owners.push_back(index);
      stored.push_back(bytes_before(end) - bytes_before(row));
    }
  }
  ResidencyPlan plan;
  plan.resident_bytes_of.resize(weights.size());
  const std::vector<bool> resident = choose_residents(panels, split, largest_whole_bytes);
  for (std::size_t index = 0; index < panels.size(); ++index) {
    if (resident[index]) {
      plan.resident_bytes += slot_bytes(panels[index].bytes);
      plan.resident_bytes_of[owners[index]] += stored[index];
    } else if (panels[index].coldness != kOnlyLookedUp) {
      plan.bytes_read_per_pass += stored[index];
    }
  }
  const std::uint64_t spare = budget_bytes - plan.resident_bytes;
  plan.scratch_bytes = std::min(spare, split.scratch_bytes + largest_whole_bytes);
  plan.staging_bytes = plan.bytes_read_per_pass == 0 ? 0 : std::min(split.ring_bytes, spare - plan.scratch_bytes);
  return plan;
}

}  // namespace headrace
