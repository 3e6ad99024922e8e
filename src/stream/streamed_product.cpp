// A product with a weight that passes through in panels.
#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "headrace/error.h"
#include "headrace/internal/blas.h"
#include "headrace/text.h"
#include "kernels/rounded_matrix.h"
#include "kernels/stored_matrix.h"
#include "kernels/zeroing.h"
#include "stream/as_matrices.h"
#include "stream/bfloat16_product.h"
#include "stream/region.h"
#include "stream/walk.h"

namespace headrace {
namespace {

using detail::Region;
using detail::Rows;
using detail::WeightState;

// With more rows of x, computing takes so much longer than copying that the processor's cache makes no difference.
constexpr std::int64_t kMostRowsInChunks = 16;
// One row of x is multiplied with this much in about the time between two checks for an interrupt.
constexpr std::uint64_t kMostRunBytes = 512 * kMiB;

std::optional<Region> region_of(const WeightState& weight, const View& view) {
  if (view.sizes.size() != 2 || view.strides.size() != 2 || view.offset < 0 || weight.rows == 0) return std::nullopt;
  if (!is_kernel_dtype(weight.layout.format.dtype)) return std::nullopt;
  for (const int across : {0, 1}) {
    const int down = 1 - across;
    const Region region{view.offset / weight.columns, view.sizes[down], view.offset % weight.columns,
                        view.sizes[across], across == 0 ? Orientation::kOutIn : Orientation::kInOut};
    const bool in_step = (region.columns == 1 || view.strides[across] == 1) &&
                         (region.rows == 1 || view.strides[down] == weight.columns);
    const bool inside = region.rows > 0 && region.rows <= weight.rows - region.first_row && region.columns > 0 &&
                        region.columns <= weight.columns - region.first_column;
    if (in_step && inside) return region;
  }
  return std::nullopt;
}

void check_shapes(const WeightState& weight, const ConstActivations& x, const View& view, const ConstActivations& bias,
                  const Activations& y) {
  const bool bias_fits = bias.data == nullptr || (bias.rows == 1 && bias.columns == y.columns);
  if (x.rows >= 0 && x.rows == y.rows && x.columns == view.sizes[0] && y.columns == view.sizes[1] && bias_fits) return;
  throw ArgumentError(fmt::format("{} as {} cannot take [{}, {}] to [{}, {}]{}. Check the shapes.",
                                  in_quotes(weight.layout.name), format_shape(view.sizes), x.rows, x.columns, y.rows,
                                  y.columns, bias_fits ? "" : fmt::format(" with a bias of {}", bias.columns)));
}

// Adds the share of the product that rows [offset, offset + rows) of the region make.
template <typename Multiply>
void add_share(const ConstMatrix& x, std::int64_t offset, std::int64_t rows, Orientation orientation, const Matrix& y,
               const Multiply& multiply) {
  if (orientation == Orientation::kOutIn) {
    multiply(x, Matrix{y.data + offset, y.rows, rows, y.row_stride});
  } else {
    multiply(ConstMatrix{x.data + offset, x.rows, rows, x.row_stride}, y);
  }
}

// False if the rows need widening and the scratch cannot hold one. Without a BLAS, the engine multiplies them widened.
bool add_by_gemm(const ConstMatrix& x, const EncodedRows& part, const Rows& rows, Orientation orientation,
                 const Matrix& y, Gemm* gemm) {
  const auto add = [&](const ConstMatrix& inputs, const ConstMatrix& wide, const Matrix& outputs) {
    if (gemm != nullptr) return gemm->multiply_add(inputs, wide, orientation, outputs);
    multiply_add(inputs, {wide.data, DType::kF32, wide.rows, wide.columns, wide.row_stride}, orientation, outputs,
                 rows.threads);
  };
  return detail::as_matrices<float>(
      part, DType::kF32, rows.scratch, rows.threads, [&](const ConstMatrix& wide, std::int64_t row) {
        add_share(x, row, wide.rows, orientation, y,
                  [&](const ConstMatrix& inputs, const Matrix& outputs) { add(inputs, wide, outputs); });
      });
}

// What the first of the region's panels that has an integer product takes. None if the product is to be exact.
std::optional<IntegerInputs> rounding_for(WeightState& weight, const Region& region, const Execution& execution) {
  if (!execution.may_round || weight.store->options().exact || region.columns < weight.columns) return std::nullopt;
  const bool out_in = region.orientation == Orientation::kOutIn;
  if ((out_in ? region.columns : region.first_row | region.rows) % kGroupValues != 0) return std::nullopt;
  for (const auto& panel : weight.panels_of(region.first_row, region.first_row + region.rows)) {
    const Codec* const codec = panel->format.codec;
    if (codec != nullptr && takes_rounded(*codec, region.orientation)) return codec->integer_inputs();
  }
  return std::nullopt;
}

bool is_faster_in_float32(Gemm& gemm) {
  auto* const blas = dynamic_cast<internal::Blas*>(&gemm);
  return blas == nullptr || blas->is_faster_in(DType::kF32);
}

void add_product(WeightState& weight, const ConstMatrix& x, const Region& region, const Matrix& y,
                 const Execution& execution, bool is_counted = true) {
  const std::int64_t end_row = region.first_row + region.rows;
  const std::int64_t panel_rows =
      std::min(region.rows, weight.store->budget().memory.split().panel_rows(weight.row_bytes));
  const std::optional<IntegerInputs> rounding = rounding_for(weight, region, execution);
  const bool is_long = !rounding && execution.gemm != nullptr &&
                       prefers_gemm(x.rows, {nullptr, weight.layout.format.dtype, panel_rows, region.columns});
  Gemm* const gemm = is_long && is_faster_in_float32(*execution.gemm) ? execution.gemm : nullptr;
  // Quantized rows are decoded once for all of a long x, whoever multiplies them.
  const bool by_gemm = gemm != nullptr || (is_long && weight.layout.format.codec != nullptr);
  const auto needs_widening = [](const auto& panel) { return panel->format != StorageFormat{DType::kF32}; };
  const detail::WalkOptions options{
      .kind = UseKind::kProduct,
      .in_chunks = !by_gemm && region.orientation == Orientation::kOutIn && x.rows <= kMostRowsInChunks,
      .wants_scratch = by_gemm && std::ranges::any_of(weight.panels_of(region.first_row, end_row), needs_widening),
      .cores = execution.threads > 1 ? weight.store->cores.of(x.rows) : nullptr,
      .is_counted = is_counted,
      .most_run_bytes = by_gemm ? 0 : kMostRunBytes / x.rows};
  std::optional<RoundedMatrix> rounded;
  if (rounding && region.orientation == Orientation::kOutIn)
    rounded.emplace(x, execution.threads, rounding->evens_first);
  const auto visit = [&](const Rows& rows) {
    std::span<const EncodedRows> parts = rows.parts;
    std::vector<EncodedRows> narrowed;
    if (region.columns < weight.columns) {
      for (const EncodedRows& part : parts) narrowed.push_back(part.with_columns(region.first_column, region.columns));
      parts = narrowed;
    }
    std::int64_t count = 0;
    for (const EncodedRows& part : parts) count += part.rows;
    add_share(x, rows.first_row - region.first_row, count, region.orientation, y,
              [&](const ConstMatrix& inputs, const Matrix& outputs) {
                if (rounded) return multiply_add(*rounded, parts, outputs, rows.threads);
                if (rounding) return multiply_add_rounding(inputs, parts, outputs, rows.threads);
                if (by_gemm && add_by_gemm(inputs, parts.front(), rows, region.orientation, outputs, gemm)) {
                  return;
                }
                multiply_add(inputs, parts, region.orientation, outputs, rows.threads);
              });
  };
  detail::walk(weight, region.first_row, end_row, options, execution, std::cref(visit));
}

bool is_followed_router(WeightState& weight) {
  const detail::Lock lock = weight.store->budget().monitor.lock();
  return weight.store->prefetcher.router_after(weight).has_value();
}

// If the product was a router's, this runs the next layer's router on the same input, and has both layers' likely
// experts read.
void follow_router(WeightState& weight, const ConstMatrix& x, std::span<const float> scores,
                   const Execution& execution) {
  detail::StoreState& store = *weight.store;
  std::shared_ptr<WeightState> next;  // It must outlive the lock.
  detail::Lock lock = store.budget().monitor.lock();
  const std::optional<CatalogEntry*> after = store.prefetcher.router_after(weight);
  if (!after) return;
  if (*after != nullptr) next = static_cast<WeightState*>(*after)->weak_from_this().lock();
  std::vector<float> next_scores;
  if (next && is_kernel_dtype(next->layout.format.dtype)) {
    lock.unlock();
    next_scores.resize(x.rows * next->rows);
    add_product(*next, x, {0, next->rows, 0, next->columns, Orientation::kOutIn},
                {next_scores.data(), x.rows, next->rows, next->rows}, execution, false);
    lock.lock();
  }
  store.prefetcher.guess_experts(lock, weight, scores, next_scores, x.rows);
}

}  // namespace

Region detail::checked_region(const WeightState& weight, const View& view) {
  if (const std::optional<Region> region = region_of(weight, view)) return *region;
  throw ArgumentError(fmt::format("This view of {} cannot be multiplied in panels. Lease the weight instead.",
                                  in_quotes(weight.layout.name)));
}

bool Weight::can_multiply(const View& view) const { return region_of(*state_, view).has_value(); }

void Weight::multiply(const ConstActivations& x, const View& view, const ConstActivations& bias, const Activations& y,
                      const Execution& execution) const {
  const Region region = detail::checked_region(*state_, view);
  check_shapes(*state_, x, view, bias, y);
  if (x.rows == 0) return;
  if (detail::is_faster_in_bfloat16(*state_, x, region, bias, y, execution) &&
      !rounding_for(*state_, region, execution) && !is_followed_router(*state_)) {
    return detail::multiply_in_bfloat16(*state_, x, region, bias, y, execution);
  }

  const auto x_count = static_cast<std::size_t>(x.rows * x.columns);
  const auto y_count = static_cast<std::size_t>(y.rows * y.columns);
  const auto wide_x = x.dtype == DType::kF32 ? nullptr : std::make_unique_for_overwrite<float[]>(x_count);
  const auto wide_y = y.dtype == DType::kF32 ? nullptr : std::make_unique_for_overwrite<float[]>(y_count);
  if (wide_x) cast(x.data, x.dtype, wide_x.get(), DType::kF32, x_count, execution.threads);
  float* const sums = wide_y ? wide_y.get() : static_cast<float*>(y.data);
  if (bias.data == nullptr) {
    zero_new_memory({sums, y_count}, execution.threads);
  } else {
    convert_rows({bias.data, bias.dtype, y.rows, y.columns, 0}, sums, {DType::kF32}, execution.threads);
  }
  const float* const inputs = wide_x ? wide_x.get() : static_cast<const float*>(x.data);
  add_product(*state_, {inputs, x.rows, x.columns, x.columns}, region, {sums, y.rows, y.columns, y.columns}, execution);
  if (region.orientation == Orientation::kOutIn && region.rows * region.columns == state_->rows * state_->columns) {
    follow_router(*state_, {inputs, x.rows, x.columns, x.columns}, {sums, y_count}, execution);
  }
  if (wide_y) cast(sums, DType::kF32, y.data, y.dtype, y_count, execution.threads);
}

}  // namespace headrace
