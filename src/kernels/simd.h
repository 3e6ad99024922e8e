// The vectorised loops. They run on the calling thread, take kernel dtypes only, and trust their arguments.
#pragma once

#include <cstddef>
#include <cstdint>

#include "headrace/internal/block_types.h"
#include "headrace/kernels.h"
#include "headrace/optimizer.h"

namespace headrace {
class RoundedMatrix;
struct EncodedRows;
struct GroupedLayout;
struct RoundedGroup;
struct TransposedLayout;
}  // namespace headrace

namespace headrace::simd {

// Writes `count` floats, each multiplied by `scale`.
void widen(const void* source, DType from, float scale, void* destination, std::int64_t count);
// Reads `count` floats, each divided by `scale`. `to` is not float32. Returns how many were clamped.
std::uint64_t narrow(const void* source, float scale, void* destination, DType to, std::int64_t count,
                     Overflow overflow);

// Writes the exact values of `count` blocks.
void decode_blocks(BlockType type, const std::byte* blocks, std::int64_t count, float* values);

// These two read floats.
float largest_finite_magnitude(const void* source, std::int64_t count);
NonFinite count_non_finite(const void* source, std::int64_t count);

// multiply_add for kOutIn and for kInOut. No dimension is zero.
void add_dot_products(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y);
void add_weighted_rows(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y);

// As add_weighted_rows, for one row of `x` and a weight without scales that is in this core's cache. Meanwhile it
// prefetches from `upcoming` on, about one byte for each kBytesPerPrefetchedByte that it reads. They need not exist.
void add_cached_rows(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y, const std::byte* upcoming);
inline constexpr int kBytesPerPrefetchedByte = 4;
// Whether add_cached_rows takes this dtype at least twice as fast as memory delivers it to one core.
bool outruns_memory(DType dtype);

// Whole rows of a weight's codes.
struct CodeRows {
  const std::byte* data;
  std::int64_t rows;
  std::int64_t stride;          // In bytes.
  const std::int64_t* outputs;  // Each row's column of y. Null if that is the row's own number.
};
struct BlockMatrix {
  BlockType type;
  CodeRows codes;
};
// Reads `count` groups of floats.
void round_groups(const float* values, std::int64_t count, bool evens_first, RoundedGroup* groups);
// Whether add_rounded_products may be called. It is add_dot_products in integers.
bool has_integer_kernels();
void add_rounded_products(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y);
// The same for the layouts whose codecs have an integer product.
void add_grouped_products(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight,
                          const Matrix& y);
void add_transposed_products(const RoundedMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
                             const Matrix& y);
// add_weighted_rows for GPTQ of 2, 4 or 8 bits, whose groups may be scattered. The rows are whole words, and the
// columns begin one.
void add_scattered_products(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
                            const Matrix& y);

struct AdamFactors {
  float gradient, coupled_decay, kept, first_rate, second_rate, beta2, root_correction, epsilon, step_size;
};
void adam(const AdamSlice& slice, const AdamFactors& factors, std::size_t begin, std::size_t end);
float sum_of_squares(const float* values, std::size_t count);

const char* target_name();

}  // namespace headrace::simd
