// A product in bfloat16 on a processor's matrix instructions. A BLAS would reorder each panel of the weight, and keep
// many cores waiting for so small a call. Here only `x` is reordered, once, and the weight is multiplied as it lies.
#pragma once

#include <memory>
#include <span>

#include "headrace/internal/blas.h"

namespace headrace {

class TileProduct {
 public:
  // The columns of `x` are a multiple of kTileSide.
  TileProduct(internal::TileKernel kernel, const internal::ConstBfloat16Matrix& x, int threads);

  // Writes the outputs of these parts of an [outputs, inputs] weight, which follow each other. `bias` is null, or
  // begins at the first of those outputs, as `y` does.
  void write(std::span<const internal::ConstBfloat16Matrix> parts, const std::uint16_t* bias,
             const internal::Bfloat16Matrix& y, int threads) const;

 private:
  struct alignas(64) Pairs {
    std::uint32_t values[internal::kTileSide * internal::kTileSide / 2];
  };

  void write_block(const internal::ConstBfloat16Matrix& strip, std::int64_t block, const std::uint16_t* bias,
                   const internal::Bfloat16Matrix& y) const;

  internal::TileKernel kernel_;
  std::int64_t blocks_;  // Of kTileSide tokens.
  std::int64_t steps_;   // Of kTileSide inputs.
  std::unique_ptr<Pairs[]> x_;
};

}  // namespace headrace
