#include "stream/bfloat16_product.h"

#include <algorithm>
#include <bit>
#include <memory>

#include "headrace/internal/blas.h"
#include "kernels/split.h"
#include "kernels/tile_product.h"
#include "stream/as_matrices.h"
#include "stream/walk.h"

namespace headrace::detail {
namespace {

using internal::Bfloat16Matrix;
using internal::ConstBfloat16Matrix;

// The BLAS first reorders the weight, which takes as long as the engine does to multiply so many rows.
constexpr std::int64_t kFewestRowsOutIn = 16;
constexpr std::int64_t kFewestRowsInOut = 64;
// Fewer multiplications do not pay for a call.
constexpr std::int64_t kLeastCost = 1 << 24;
// A panel of fewer inputs does not pay for adding its result to the others'.
constexpr std::int64_t kFewestInputs = 128;

// Matrix instructions reorder nothing and cost no call, so they pay sooner.
constexpr std::int64_t kFewestRowsInTiles = 8;
// About as many multiplications as fit between two checks for an interrupt.
constexpr std::uint64_t kMostCostOfRun = std::uint64_t{1} << 36;

bool suits_tiles(std::int64_t x_rows, const Region& region) {
  return region.orientation == Orientation::kOutIn && region.columns % internal::kTileSide == 0 &&
         x_rows >= kFewestRowsInTiles;
}

bool is_worthwhile(WeightState& weight, std::int64_t x_rows, const Region& region) {
  const BudgetSplit& split = weight.store->budget().memory.split();
  const std::int64_t rows = std::min(region.rows, split.panel_rows(weight.row_bytes));
  if (x_rows * rows * region.columns < kLeastCost) return false;
  if (region.orientation == Orientation::kOutIn) return x_rows >= kFewestRowsOutIn;
  return x_rows >= kFewestRowsInOut && rows >= std::min(region.rows, kFewestInputs);
}

bool needs_converting(const WeightState& weight, const Region& region) {
  const auto differs = [](const auto& panel) { return panel->format != StorageFormat{DType::kBF16}; };
  return std::ranges::any_of(weight.panels_of(region.first_row, region.first_row + region.rows), differs);
}

// Passes the region to `use` in parts, each with the number of its first row there. Other formats are converted.
void for_each_part(WeightState& weight, const Region& region, const Execution& execution,
                   const std::function<void(const ConstBfloat16Matrix&, std::int64_t)>& use) {
  const std::int64_t end_row = region.first_row + region.rows;
  const WalkOptions options{.kind = UseKind::kProduct, .wants_scratch = needs_converting(weight, region)};
  walk(weight, region.first_row, end_row, options, execution, [&](const Rows& rows) {
    const EncodedRows part = rows.parts.front().with_columns(region.first_column, region.columns);
    const auto use_at = [&](const ConstBfloat16Matrix& matrix, std::int64_t row) {
      use(matrix, rows.first_row - region.first_row + row);
    };
    if (as_matrices<std::uint16_t>(part, DType::kBF16, rows.scratch, rows.threads, use_at)) return;
    // While other threads' leases fill the budget, the rows go one at a time.
    std::vector<std::byte> one_row(part.columns * sizeof(std::uint16_t));
    as_matrices<std::uint16_t>(part, DType::kBF16, one_row, rows.threads, use_at);
  });
}

void multiply_in_tiles(WeightState& weight, const TileProduct& product, const Region& region, const std::uint16_t* bias,
                       const Bfloat16Matrix& y, const Execution& execution) {
  const auto write = [&](std::span<const ConstBfloat16Matrix> parts, std::int64_t first) {
    product.write(parts, bias != nullptr ? bias + first : nullptr,
                  {y.data + first, y.rows, y.columns - first, y.row_stride}, execution.threads);
  };
  if (needs_converting(weight, region)) {
    return for_each_part(weight, region, execution,
                         [&](const ConstBfloat16Matrix& part, std::int64_t first) { write({&part, 1}, first); });
  }
  const WalkOptions options{.kind = UseKind::kProduct, .most_run_bytes = 2 * kMostCostOfRun / y.rows};
  walk(weight, region.first_row, region.first_row + region.rows, options, execution, [&](const Rows& rows) {
    std::vector<ConstBfloat16Matrix> parts;
    for (const EncodedRows& part : rows.parts) {
      as_matrices<std::uint16_t>(part.with_columns(region.first_column, region.columns), DType::kBF16, {}, 1,
                                 [&](const ConstBfloat16Matrix& matrix, std::int64_t) { parts.push_back(matrix); });
    }
    write(parts, rows.first_row - region.first_row);
  });
}

void add_widened(const std::uint16_t* values, float* sums, std::int64_t count, int threads) {
  split_over_threads(count, 64, 8 * count, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t at = begin; at < end; ++at) sums[at] += std::bit_cast<float>(std::uint32_t{values[at]} << 16);
  });
}

}  // namespace

bool is_faster_in_bfloat16(WeightState& weight, const ConstActivations& x, const Region& region,
                           const ConstActivations& bias, const Activations& y, const Execution& execution) {
  if (x.dtype != DType::kBF16 || y.dtype != DType::kBF16 || (bias.data != nullptr && bias.dtype != DType::kBF16))
    return false;
  const bool is_for_blas = is_worthwhile(weight, x.rows, region);
  if (!is_for_blas && !suits_tiles(x.rows, region)) return false;
  auto* const blas = dynamic_cast<internal::Blas*>(execution.gemm);
  return blas != nullptr && (is_for_blas || blas->tile_kernel() != nullptr) && blas->is_faster_in(DType::kBF16);
}

void multiply_in_bfloat16(WeightState& weight, const ConstActivations& x, const Region& region,
                          const ConstActivations& bias, const Activations& y, const Execution& execution) {
  auto& blas = dynamic_cast<internal::Blas&>(*execution.gemm);
  const auto* const inputs = static_cast<const std::uint16_t*>(x.data);
  const auto* const addends = static_cast<const std::uint16_t*>(bias.data);
  auto* const outputs = static_cast<std::uint16_t*>(y.data);
  if (const internal::TileKernel kernel = suits_tiles(x.rows, region) ? blas.tile_kernel() : nullptr) {
    const TileProduct product(kernel, {inputs, x.rows, x.columns, x.columns}, execution.threads);
    return multiply_in_tiles(weight, product, region, addends, {outputs, y.rows, y.columns, y.columns}, execution);
  }
  if (region.orientation == Orientation::kOutIn) {
    for_each_part(weight, region, execution, [&](const ConstBfloat16Matrix& part, std::int64_t first) {
      blas.multiply({inputs, x.rows, x.columns, x.columns}, part, region.orientation,
                    addends != nullptr ? addends + first : nullptr, {outputs + first, y.rows, part.rows, y.columns});
    });
    return;
  }
  // Each part gives a share of every output. Shares are added in float32, so their errors come to about one rounding.
  const std::int64_t count = y.rows * y.columns;
  std::unique_ptr<float[]> sums;
  for_each_part(weight, region, execution, [&](const ConstBfloat16Matrix& part, std::int64_t first) {
    blas.multiply({inputs + first, x.rows, part.rows, x.columns}, part, region.orientation,
                  first == 0 ? addends : nullptr, {outputs, y.rows, y.columns, y.columns});
    if (sums) return add_widened(outputs, sums.get(), count, execution.threads);
    if (part.rows == region.rows) return;
    sums = std::make_unique_for_overwrite<float[]>(count);
    cast(outputs, DType::kBF16, sums.get(), DType::kF32, count, execution.threads);
  });
  if (sums) cast(sums.get(), DType::kF32, outputs, DType::kBF16, count, execution.threads);
}

}  // namespace headrace::detail
