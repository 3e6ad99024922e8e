// Activations that are rounded to 8 bits, for products with quantized weights.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>

#include "headrace/internal/codec.h"

namespace headrace {

inline constexpr int kGroupValues = 32;

// Consecutive values of one row, each of which is about `scale * code`. If one is not finite, the scale is NaN.
struct alignas(16) RoundedGroup {
  std::int8_t codes[kGroupValues];
  float scale;
  float sum;  // Of the codes.
  float half_sums[2];
};

// The columns are cut into strips. A strip's groups lie row after row, which is the order that a product reads them in.
class RoundedMatrix {
 public:
  static constexpr int kStripGroups = 8;
  static constexpr int kStripValues = kStripGroups * kGroupValues;

  // The columns are whole groups. It refers to `x`, whose values must outlive it. See IntegerInputs for the order.
  RoundedMatrix(const ConstMatrix& x, int threads, bool evens_first = false);

  const ConstMatrix& exact() const { return exact_; }
  bool evens_first() const { return evens_first_; }
  std::int64_t rows() const { return exact_.rows; }
  std::int64_t columns() const { return exact_.columns; }
  // The row's first group in the strip that begins at `column`.
  const RoundedGroup* groups(std::int64_t row, std::int64_t column) const { return &groups_[index_of(row, column)]; }

 private:
  std::int64_t index_of(std::int64_t row, std::int64_t column) const {
    return column / kGroupValues * rows() + row * kStripGroups;
  }

  ConstMatrix exact_;
  bool evens_first_;
  std::unique_ptr<RoundedGroup[]> groups_;
};

// Whether products with a weight in this format and orientation can take rounded activations on this processor.
bool takes_rounded(const Codec& codec, Orientation orientation = Orientation::kOutIn);

// As multiply_add for an [out, in] weight whose parts are whole rows. A part that does not take rounded activations
// in this order gets the exact ones. The bits of an output of any other part do not depend on the other rows of `x`
// either.
void multiply_add(const RoundedMatrix& x, std::span<const EncodedRows> parts, const Matrix& y, int threads);

// The same for an [in, out] weight whose parts are whole rows. Each part has inputs of its own, which this rounds.
void multiply_add_rounding(const ConstMatrix& x, std::span<const EncodedRows> parts, const Matrix& y, int threads);

}  // namespace headrace
