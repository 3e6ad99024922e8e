#include "kernels/tile_product.h"

#include <array>
#include <bit>
#include <cstring>

#include "kernels/split.h"

namespace headrace {
namespace {

using internal::Bfloat16Matrix;
using internal::ConstBfloat16Matrix;
using internal::kTileSide;

constexpr std::int64_t kHalfSide = kTileSide / 2;
// So much of x stays in a core's second-level cache while the weight passes through.
constexpr std::int64_t kBytesOfXAtOnce = 1 << 20;

// Up to kTileSide rows of the weight, and the number of the first.
struct Strip {
  ConstBfloat16Matrix rows;
  std::int64_t first = 0;
};

}  // namespace

TileProduct::TileProduct(internal::TileKernel kernel, const ConstBfloat16Matrix& x, int threads)
    : kernel_(kernel),
      blocks_(static_cast<std::int64_t>(divide_up(x.rows, kTileSide))),
      steps_(x.columns / kTileSide),
      x_(std::make_unique_for_overwrite<Pairs[]>(blocks_ * steps_)) {
  split_over_threads(blocks_ * steps_, 1, x.rows * x.columns, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t at = begin; at < end; ++at) {
      const std::int64_t first = at / steps_ * kTileSide;
      const std::int64_t tokens = std::min(kTileSide, x.rows - first);
      if (tokens < kTileSide) x_[at] = {};
      for (std::int64_t token = 0; token < tokens; ++token) {
        const std::uint16_t* const inputs = x.data + (first + token) * x.row_stride + at % steps_ * kTileSide;
        std::uint32_t* const pairs = x_[at].values + token / kHalfSide * kHalfSide * kHalfSide + token % kHalfSide;
        for (std::int64_t pair = 0; pair < kHalfSide; ++pair)
          std::memcpy(pairs + pair * kHalfSide, inputs + 2 * pair, 4);
      }
    }
  });
}

void TileProduct::write_block(const ConstBfloat16Matrix& strip, std::int64_t block, const std::uint16_t* bias,
                              const Bfloat16Matrix& y) const {
  alignas(64) std::array<float, kTileSide * kTileSide> sums;
  alignas(64) std::array<std::uint16_t, kTileSide * kTileSide> rounded;
  kernel_(strip, x_[block * steps_].values, sums.data());
  for (std::int64_t row = 0; bias != nullptr && row < strip.rows; ++row) {
    const auto addend = std::bit_cast<float>(std::uint32_t{bias[row]} << 16);
    for (std::int64_t token = 0; token < kTileSide; ++token) sums[row * kTileSide + token] += addend;
  }
  cast(sums.data(), DType::kF32, rounded.data(), DType::kBF16, strip.rows * kTileSide, 1);
  for (std::int64_t token = 0; token < std::min(kTileSide, y.rows - block * kTileSide); ++token) {
    std::uint16_t* const outputs = y.data + (block * kTileSide + token) * y.row_stride;
    for (std::int64_t row = 0; row < strip.rows; ++row) outputs[row] = rounded[row * kTileSide + token];
  }
}

void TileProduct::write(std::span<const ConstBfloat16Matrix> parts, const std::uint16_t* bias, const Bfloat16Matrix& y,
                        int threads) const {
  std::vector<Strip> strips;
  std::int64_t outputs = 0;
  for (const ConstBfloat16Matrix& part : parts) {
    for (std::int64_t row = 0; row < part.rows; row += kTileSide) {
      const std::int64_t rows = std::min(kTileSide, part.rows - row);
      strips.push_back({{part.data + row * part.row_stride, rows, part.columns, part.row_stride}, outputs + row});
    }
    outputs += part.rows;
  }
  // A task is one strip with one group of blocks. A thread's tasks follow each other, so they share their group.
  const std::int64_t most_blocks = std::max<std::int64_t>(kBytesOfXAtOnce / (steps_ * sizeof(Pairs)), 1);
  const auto groups = static_cast<std::int64_t>(divide_up(blocks_, most_blocks));
  const std::int64_t cost = outputs * blocks_ * steps_ * kTileSide;
  share_between_threads(groups * std::ssize(strips), 1, cost, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t task = begin; task < end; ++task) {
      const std::int64_t group = task / std::ssize(strips);
      const auto& [rows, first] = strips[task % strips.size()];
      for (std::int64_t block = blocks_ * group / groups; block < blocks_ * (group + 1) / groups; ++block) {
        write_block(rows, block, bias == nullptr ? nullptr : bias + first,
                    {y.data + first, y.rows, rows.rows, y.row_stride});
      }
    }
  });
}

}  // namespace headrace
