// The one kernel for AMX, the matrix instructions of Intel's servers. Highway has no operations for them.
#include "headrace/internal/blas.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace headrace::internal {
namespace {

constexpr std::int64_t kTileRows = 16;
constexpr std::int64_t kTileRowBytes = 64;

// The operand of LDTILECFG.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> reserved{};
  std::array<std::uint16_t, 16> row_bytes{};
  std::array<std::uint8_t, 16> rows{};
};

// Tiles 0 to 3 are the sums, 4 and 5 the weight's upper and lower rows, and 6 and 7 the two halves of the tokens.
__attribute__((target("amx-tile,amx-bf16"))) void multiply_on_amx(const ConstBfloat16Matrix& weight,
                                                                  const std::uint32_t* x, float* sums) {
  // A tile cannot be empty, so without lower rows the first row is multiplied twice.
  const auto upper = static_cast<std::uint8_t>(std::min(weight.rows, kTileRows));
  const auto lower = static_cast<std::uint8_t>(std::max<std::int64_t>(weight.rows - kTileRows, 1));
  const std::uint16_t* const lower_rows = weight.data + (weight.rows > kTileRows ? kTileRows * weight.row_stride : 0);
  TileShapes shapes{.rows = {upper, upper, lower, lower, upper, lower, kTileRows, kTileRows}};
  std::fill_n(shapes.row_bytes.begin(), 8, kTileRowBytes);
  // GCC's intrinsics do not tell it all the memory that they read and write.
  asm volatile("" : : "r"(&shapes) : "memory");
  _tile_loadconfig(&shapes);  // This also zeroes the tiles.
  const std::int64_t stride_bytes = 2 * weight.row_stride;
  for (std::int64_t column = 0; column < weight.columns; column += kTileSide, x += kTileSide * kTileRows) {
    _tile_loadd(4, weight.data + column, stride_bytes);
    _tile_loadd(6, x, kTileRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, x + kTileRows * kTileRows, kTileRowBytes);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, lower_rows + column, stride_bytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums, 2 * kTileRowBytes);
  _tile_stored(1, sums + kTileRows, 2 * kTileRowBytes);
  _tile_stored(2, sums + kTileRows * kTileSide, 2 * kTileRowBytes);
  _tile_stored(3, sums + kTileRows * kTileSide + kTileRows, 2 * kTileRowBytes);
  _tile_release();
  asm volatile("" : : : "memory");
}

// Linux lets a process use the tiles only once it has asked to.
bool may_use_amx() {
  constexpr unsigned kBfloat16Tiles = 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & kBfloat16Tiles) != 0 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

TileKernel processors_tile_kernel() {
  static const TileKernel kernel = may_use_amx() ? multiply_on_amx : nullptr;
  return kernel;
}

}  // namespace headrace::internal
#else
headrace::internal::TileKernel headrace::internal::processors_tile_kernel() { return nullptr; }
#endif
