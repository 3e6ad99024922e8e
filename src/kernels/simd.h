// The vectorised loops. They run on the calling thread, take kernel dtypes only, and trust their arguments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/kernels.h"

namespace headrace::simd {

// Writes `count` floats, each multiplied by `scale`.
void widen(const void* source, DType from, float scale, void* destination, std::int64_t count);
// Reads `count` floats, each divided by `scale`. `to` is not float32. Returns how many were clamped.
std::uint64_t narrow(const void* source, float scale, void* destination, DType to, std::int64_t count,
                     Overflow overflow);

// These two read floats.
float largest_finite_magnitude(const void* source, std::int64_t count);
NonFinite count_non_finite(const void* source, std::int64_t count);

// multiply_add for kOutIn and for kInOut. No dimension is zero.
void add_dot_products(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y);
void add_weighted_rows(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y);

const char* target_name();

}  // namespace headrace::simd
