// The fused product: its checks, its threads, and when a BLAS is better.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "headrace/error.h"
#include "headrace/internal/codec.h"
#include "kernels/codecs/floats.h"
#include "kernels/relay.h"
#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"
#include "kernels/split.h"
#include "kernels/stored_matrix.h"
#include "kernels/trial.h"

namespace headrace {
namespace {

// Threads' shares of the outputs are whole register tiles on every target.
constexpr std::int64_t kOutInStep = 12;
constexpr std::int64_t kInOutStep = 64;
constexpr std::int64_t kIntegerStep = 32;
constexpr std::int64_t kIntegerInOutStep = 128;
// Each call of an integer kernel reads all of x. More rows than this would come from memory each time.
constexpr std::int64_t kMostCachedRows = 256;

void check_product(const ConstMatrix& x, const StoredMatrix& weight, Orientation orientation, const Matrix& y) {
  check_layout(weight);
  if (!is_kernel_dtype(weight.dtype)) {
    throw ArgumentError(fmt::format(
        "Cannot multiply by a weight of {}. Store it as float32, bfloat16, float16, float8_e4m3fn or float8_e5m2.",
        dtype_name(weight.dtype)));
  }
  const bool out_in = orientation == Orientation::kOutIn;
  const std::int64_t inputs = out_in ? weight.columns : weight.rows;
  const std::int64_t outputs = out_in ? weight.rows : weight.columns;
  if (x.rows >= 0 && x.columns == inputs && y.rows == x.rows && y.columns == outputs) return;
  throw ArgumentError(
      fmt::format("A weight with {0} inputs and {1} outputs cannot take [{2}, {3}] to [{4}, {5}]. Pass an input of "
                  "[n, {0}] and an output of [n, {1}].",
                  inputs, outputs, x.rows, x.columns, y.rows, y.columns));
}

void add_part(const ConstMatrix& x, const EncodedRows& part, const Matrix& y) {
  part.codec->multiply_add(x, part, Orientation::kOutIn, y);
}

void add_part(const RoundedMatrix& x, const EncodedRows& part, const Matrix& y) {
  const bool is_in_order = part.codec->integer_inputs().evens_first == x.evens_first();
  if (!takes_rounded(*part.codec) || !is_in_order) return add_part(x.exact(), part, y);
  part.codec->add_integer_product(x, part, y);
}

// These two compute the outputs [begin, end), for a weight whose outputs are its rows and for one whose are its
// columns.
template <typename Inputs>
void add_outputs_of_rows(const Inputs& x, std::span<const EncodedRows> parts, std::int64_t begin, std::int64_t end,
                         const Matrix& y) {
  std::int64_t row = 0;
  for (const EncodedRows& part : parts) {
    const std::int64_t first = std::max(begin, row);
    if (const std::int64_t count = std::min(end, row + part.rows) - first; count > 0) {
      add_part(x, part.with_rows(first - row, count), {y.data + first, y.rows, count, y.row_stride});
    }
    row += part.rows;
  }
}

void add_outputs_of_columns(const ConstMatrix& x, std::span<const EncodedRows> parts, std::int64_t begin,
                            std::int64_t end, const Matrix& y) {
  std::int64_t row = 0;
  for (const EncodedRows& part : parts) {
    part.codec->multiply_add({x.data + row, x.rows, part.rows, x.row_stride}, part.with_columns(begin, end - begin),
                             Orientation::kInOut, {y.data + begin, y.rows, end - begin, y.row_stride});
    row += part.rows;
  }
}

// Each output belongs to one thread, so no sum's order depends on their number.
void divide_outputs(const ConstMatrix& x, const StoredMatrix& weight, Orientation orientation, const Matrix& y,
                    int threads) {
  const bool out_in = orientation == Orientation::kOutIn;
  const std::int64_t cost = x.rows * weight.rows * weight.columns;
  split_over_threads(y.columns, out_in ? kOutInStep : kInOutStep, cost, threads,
                     [&](std::int64_t begin, std::int64_t end) {
                       const Matrix outputs{y.data + begin, y.rows, end - begin, y.row_stride};
                       if (out_in) {
                         simd::add_dot_products(x, block_of(weight, begin, end - begin, 0, weight.columns), outputs);
                       } else {
                         simd::add_weighted_rows(x, block_of(weight, 0, weight.rows, begin, end - begin), outputs);
                       }
                     });
}

// A relay passes its sums from core to core, at a cost that depends on the processor and on where its threads run at
// the moment. Both ways give the same bits.
void relay_if_faster(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y, int threads) {
  thread_local Trial trial;
  const auto start = std::chrono::steady_clock::now();
  if (trial.takes_second_way()) {
    multiply_in_relay(x, weight, y, threads);
  } else {
    divide_outputs(x, weight, Orientation::kInOut, y, threads);
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  trial.note(static_cast<double>(weight.rows * weight.columns * element_bytes(weight.dtype)), time.count());
}

bool is_for_relay(std::int64_t x_rows, const EncodedRows& part, int threads) {
  const std::optional<StoredMatrix> matrix = float_matrix(part);
  return matrix && suits_relay(x_rows, *matrix, threads);
}

// For a weight whose outputs are its columns. Each part has a parallel region of its own, as a relay needs.
void add_part_by_part(const ConstMatrix& x, std::span<const EncodedRows> parts, const Matrix& y, int threads) {
  std::int64_t row = 0;
  for (const EncodedRows& part : parts) {
    const ConstMatrix inputs{x.data + row, x.rows, part.rows, x.row_stride};
    if (const std::optional<StoredMatrix> matrix = float_matrix(part)) {
      multiply_add(inputs, *matrix, Orientation::kInOut, y, threads);
    } else {
      multiply_add(inputs, std::span(&part, 1), Orientation::kInOut, y, threads);
    }
    row += part.rows;
  }
}

}  // namespace

void multiply_add(const ConstMatrix& x, const StoredMatrix& weight, Orientation orientation, const Matrix& y,
                  int threads) {
  check_product(x, weight, orientation, y);
  if (x.rows * weight.rows * weight.columns == 0) return;
  if (orientation == Orientation::kInOut && suits_relay(x.rows, weight, threads)) {
    return relay_if_faster(x, weight, y, threads);
  }
  divide_outputs(x, weight, orientation, y, threads);
}

void multiply_add(const ConstMatrix& x, std::span<const EncodedRows> parts, Orientation orientation, const Matrix& y,
                  int threads) {
  const std::int64_t cost = x.rows * x.columns * y.columns;
  if (cost == 0) return;
  const bool out_in = orientation == Orientation::kOutIn;
  const auto takes_relay = [&](const EncodedRows& part) { return is_for_relay(x.rows, part, threads); };
  if (!out_in && std::ranges::any_of(parts, takes_relay)) return add_part_by_part(x, parts, y, threads);
  split_over_threads(y.columns, out_in ? kOutInStep : kInOutStep, cost, threads,
                     [&](std::int64_t begin, std::int64_t end) {
                       (out_in ? add_outputs_of_rows<ConstMatrix> : add_outputs_of_columns)(x, parts, begin, end, y);
                     });
}

void multiply_add(const RoundedMatrix& x, std::span<const EncodedRows> parts, const Matrix& y, int threads) {
  // A product of two bytes takes about a quarter of the time of one of floats.
  const std::int64_t cost = x.rows() * x.columns() * y.columns / 4;
  if (cost == 0) return;
  const std::int64_t step = std::lcm(kIntegerStep, parts.front().codec->encoding().row_step());
  const auto add_outputs = [&](std::int64_t begin, std::int64_t end) { add_outputs_of_rows(x, parts, begin, end, y); };
  if (x.rows() > kMostCachedRows) return split_over_threads(y.columns, step, cost, threads, add_outputs);
  share_between_threads(y.columns, step, cost, threads, add_outputs);
}

void multiply_add_rounding(const ConstMatrix& x, std::span<const EncodedRows> parts, const Matrix& y, int threads) {
  std::vector<ConstMatrix> inputs;
  std::vector<std::optional<RoundedMatrix>> rounded(parts.size());
  for (std::int64_t row = 0; const EncodedRows& part : parts) {
    const ConstMatrix& own = inputs.emplace_back(ConstMatrix{x.data + row, x.rows, part.rows, x.row_stride});
    if (takes_rounded(*part.codec, Orientation::kInOut) && (part.first_row | part.rows) % kGroupValues == 0) {
      rounded[inputs.size() - 1].emplace(own, threads, part.codec->integer_inputs().evens_first);
    }
    row += part.rows;
  }
  const auto add_outputs = [&](std::int64_t begin, std::int64_t end) {
    const Matrix outputs{y.data + begin, y.rows, end - begin, y.row_stride};
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const EncodedRows share = parts[i].with_columns(begin, end - begin);
      if (const std::optional<RoundedMatrix>& own = rounded[i]) {
        share.codec->add_integer_product(*own, share, outputs);
      } else {
        share.codec->multiply_add(inputs[i], share, Orientation::kInOut, outputs);
      }
    }
  };
  split_over_threads(y.columns, kIntegerInOutStep, x.rows * x.columns * y.columns / 4, threads, add_outputs);
}

bool prefers_gemm(std::int64_t x_rows, const StoredMatrix& weight) {
  // Below these, widening costs more than a BLAS gains, and so does calling it.
  constexpr std::int64_t kFewestRows = 256;
  constexpr std::int64_t kFewestWeights = 1 << 17;
  return x_rows >= kFewestRows && weight.rows * weight.columns >= kFewestWeights;
}

}  // namespace headrace
