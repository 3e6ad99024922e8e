// A front end's BLAS that multiplies in bfloat16 too, and is used only where it beats the engine's own kernels.
#pragma once

#include <cstdint>

#include "headrace/kernels.h"

namespace headrace::internal {

// Its elements hold the bits of bfloat16 values.
using Bfloat16Matrix = BasicMatrix<std::uint16_t>;
using ConstBfloat16Matrix = BasicMatrix<const std::uint16_t>;

inline constexpr std::int64_t kTileSide = 32;
// Multiplies up to kTileSide rows of an [outputs, inputs] weight with kTileSide tokens, and writes the float32 sums as
// [kTileSide rows, kTileSide tokens]. The inputs are a multiple of kTileSide. Each element of `x` is two neighbouring
// inputs of one token, in the order [inputs / 32, 2 halves of the tokens, 16 pairs, 16 tokens].
using TileKernel = void (*)(const ConstBfloat16Matrix& weight, const std::uint32_t* x, float* sums);
// Null unless this processor has such instructions, and the system lets the process use them.
TileKernel processors_tile_kernel();

class Blas : public Gemm {
 public:
  // Whether products with many rows should come here in that dtype, which is float32 or bfloat16.
  virtual bool is_faster_in(DType dtype) = 0;
  // If there is one, it takes those of the products for `multiply` that it can, and some shorter ones.
  virtual TileKernel tile_kernel() { return processors_tile_kernel(); }
  // Writes the product plus `bias` to `y`, summing in float32. `bias` is null, or has a value for each output.
  virtual void multiply(const ConstBfloat16Matrix& x, const ConstBfloat16Matrix& weight, Orientation orientation,
                        const std::uint16_t* bias, const Bfloat16Matrix& y) = 0;
};

// What `is_faster_in` is for PyTorch on this processor, as long as its oneDNN is turned on.
bool torch_blas_is_faster_in(DType dtype);

}  // namespace headrace::internal
