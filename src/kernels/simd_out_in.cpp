// y += x @ weight.T, as dot products of x's rows with the weight's.
//
// Each output is summed lane by lane along its row, in the same way wherever it lies in a tile.
#include <algorithm>

#include "kernels/simd.h"
#include "kernels/stored_matrix.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_out_in.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

constexpr int kStreams = 4;
constexpr int kMostDirectRows = kHas32Registers ? 4 : 2;

template <typename Format, int kRows>
HWY_INLINE void add_pair(const std::byte* const (&x)[kRows], const std::byte* const (&weights)[kStreams],
                         std::int64_t at, Floats (&sums)[kRows][kStreams]) {
  HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
    Floats first;
    Floats second;
    Format::widen(weights[j] + at * Format::kBytes, first, second);
    HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
      sums[i][j] = hn::MulAdd(first, load_bytes(kFloats, x[i] + at * sizeof(float)), sums[i][j]);
      sums[i][j] = hn::MulAdd(second, load_bytes(kFloats, x[i] + (at + kLanes) * sizeof(float)), sums[i][j]);
    }
  }
}

template <typename Format, int kRows>
void multiply_direct(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  const std::int64_t row_bytes = weight.row_stride * Format::kBytes;
  const std::int64_t whole = weight.columns / kPair * kPair;
  const std::byte* inputs[kRows];
  for (int i = 0; i < kRows; ++i) inputs[i] = reinterpret_cast<const std::byte*>(x.data + i * x.row_stride);
  for (std::int64_t row = 0; row < weight.rows; row += kStreams) {
    const std::byte* weights[kStreams];
    Floats sums[kRows][kStreams];
    HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
      weights[j] = static_cast<const std::byte*>(weight.data) + std::min(row + j, weight.rows - 1) * row_bytes;
      HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) sums[i][j] = hn::Zero(kFloats);
    }
    for (std::int64_t at = 0; at < whole; at += kPair) {
      HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
        for (std::int64_t line = 0; line < kPair * Format::kBytes; line += kCacheLine) {
          prefetch(weights[j], at * Format::kBytes + line + kStreams * row_bytes);
        }
      }
      add_pair<Format>(inputs, weights, at, sums);
    }
    if (whole < weight.columns) {
      std::byte padded[kRows + kStreams][kPair * sizeof(float)] = {};
      const std::byte* last[kRows];
      for (int i = 0; i < kRows; ++i) {
        std::memcpy(padded[i], inputs[i] + whole * sizeof(float), (weight.columns - whole) * sizeof(float));
        last[i] = padded[i];
      }
      HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
        std::memcpy(padded[kRows + j], weights[j] + whole * Format::kBytes, (weight.columns - whole) * Format::kBytes);
        weights[j] = padded[kRows + j];
      }
      add_pair<Format>(last, weights, 0, sums);
    }
    float totals[kRows][kStreams];
    HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
      HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) totals[i][j] = hn::GetLane(hn::SumOfLanes(kFloats, sums[i][j]));
    }
    for (std::int64_t j = 0; j < std::min<std::int64_t>(kStreams, weight.rows - row); ++j) {
      const float scale = row_scale(weight, row + j) * Format::kGain;
      for (int i = 0; i < kRows; ++i) y.data[i * y.row_stride + row + j] += totals[i][j] * scale;
    }
  }
}

}  // namespace

void add_dot_products(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  for (std::int64_t i = 0; i < x.rows; i += kMostDirectRows) {
    with_format(weight.dtype, [&]<typename Format>(Format) {
      with_constant<kMostDirectRows>(x.rows - i, [&](auto rows) {
        multiply_direct<Format, rows>({x.data + i * x.row_stride, rows, x.columns, x.row_stride}, weight,
                                      {y.data + i * y.row_stride, rows, y.columns, y.row_stride});
      });
    });
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(add_dot_products);

void add_dot_products(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_dot_products)(x, weight, y);
}

}  // namespace headrace::simd
#endif
