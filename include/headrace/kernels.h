// Arithmetic on stored bytes, with the best SIMD instructions that the processor has.
//
// Every function is thread-safe, keeps no pointer, and needs no alignment of stored (const void*) data. `threads` is
// the most it may use; with 1 it runs on the calling thread alone. Bad dtypes and shapes throw ArgumentError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "headrace/dtype.h"
#include "headrace/storage.h"

namespace headrace {

// Whether the kernels compute on this type: float32, float16, bfloat16, float8_e4m3fn or float8_e5m2.
bool is_kernel_dtype(DType dtype);
// Whether `cast` takes this pair: equal types of whole bytes, or any two of the kernel types and float64.
bool can_cast(DType from, DType to);

// What becomes of a finite value that is too large for the new type.
enum class Overflow : std::uint8_t {
  kAsPyTorch,  // Whatever Tensor.to gives.
  kClamp,      // The largest finite value of that sign.
};

// Converts `count` elements, rounding to nearest even. Returns how many were clamped.
std::uint64_t cast(const void* source, DType from, void* destination, DType to, std::size_t count, int threads,
                   Overflow overflow = Overflow::kAsPyTorch);

// Rows of a weight as they are stored. The value at (r, c) is data[r * row_stride + c], times row r's scale.
struct StoredMatrix {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;  // In elements.
  // Null, or for fp8 the first row's float32 scale, unaligned. Each further one lies `row_stride` bytes on.
  const void* scale = nullptr;
};

// Describes rows that lie one after another in `format`.
inline StoredMatrix stored_rows(const void* data, StorageFormat format, std::int64_t rows, std::int64_t columns) {
  if (!format.scaled) return {data, format.dtype, rows, columns, columns, nullptr};
  return {data, format.dtype, rows, columns, columns + kScaleBytes, static_cast<const std::byte*>(data) + columns};
}

// A float32 matrix whose rows are contiguous.
template <typename Float>
struct BasicMatrix {
  Float* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;  // In elements.
};
using Matrix = BasicMatrix<float>;
using ConstMatrix = BasicMatrix<const float>;

// Writes the values of `source` as rows that lie one after another in `format`. It takes the pairs of types that `cast`
// takes. New scales are chosen so that no finite value overflows and small rows keep their precision. Returns how many
// values were clamped.
std::uint64_t convert_rows(const StoredMatrix& source, void* destination, StorageFormat format, int threads,
                           Overflow overflow = Overflow::kAsPyTorch);

struct NonFinite {
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
};
// Takes every dtype. Those that have no such values give zeros.
NonFinite count_non_finite(const void* data, DType dtype, std::size_t count, int threads);

// Which way a weight matrix is stored.
enum class Orientation : std::uint8_t {
  kOutIn,  // [outputs, inputs], as in nn.Linear: y += x @ weight.T
  kInOut,  // [inputs, outputs], as in GPT-2's Conv1D and in backward passes: y += x @ weight
};

// Adds the product to `y`, widening the weight in registers. Any number of rows of `x` is right. The bits of the result
// depend neither on `threads` nor on how the caller splits the weight's rows over calls made in order.
void multiply_add(const ConstMatrix& x, const StoredMatrix& weight, Orientation orientation, const Matrix& y,
                  int threads);

// One large float32 matrix product, supplied by the front end's BLAS.
class Gemm {
 public:
  virtual ~Gemm() = default;
  // Adds the product to `y`. Called on the thread that asked for the product. It may throw.
  virtual void multiply_add(const ConstMatrix& x, const ConstMatrix& weight, Orientation orientation,
                            const Matrix& y) = 0;
};

// Whether widening this weight into scratch memory and calling a BLAS beats `multiply_add`. Only its dtype and shape
// are looked at.
bool prefers_gemm(std::int64_t x_rows, const StoredMatrix& weight);

// Writes row `indices[i]` of `table`, scales applied, as row i of a contiguous matrix of type `to`.
// Throws RangeError, before writing anything, if an index is not a row.
void gather_rows(const StoredMatrix& table, std::span<const std::int64_t> indices, void* destination, DType to,
                 int threads);

// The instruction set in use, such as "AVX3".
std::string_view simd_target();

}  // namespace headrace
