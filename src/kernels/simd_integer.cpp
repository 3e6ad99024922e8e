// y += x @ weight.T, for rounded activations and a weight in a block type.
#include <algorithm>
#include <stdexcept>

#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_integer.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#include "kernels/integer_tiles-inl.h"
#include "kernels/unpack_large-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

// The bytes of one group of a tile's rows.
template <BlockType kType>
constexpr int kShareBytes = kLanes * layout_of(kType).bytes * kGroupValues / layout_of(kType).values;

// One row of x meets each group in registers.
template <BlockType kType, typename Dot>
HWY_FLATTEN HWY_NOINLINE void multiply_one_row(const RoundedMatrix& x, const CodeRows& weight, float* y) {
  constexpr BlockLayout kLayout = layout_of(kType);
  const std::int64_t row_bytes = x.columns() / kLayout.values * kLayout.bytes;
  const bool is_short = two_tiles_fit(weight.stride);
  const std::byte* rows[kLanes];
  for (std::int64_t first = 0; first < weight.rows; first += kLanes) {
    find_rows(weight, first, kLanes, rows);
    std::int64_t ahead = (first + kLanes) * weight.stride;
    const RoundedGroup* groups = x.groups(0, 0);
    Floats sums[1][1] = {{hn::Zero(kFloats)}};
    for (std::int64_t offset = 0; offset < row_bytes; offset += kLayout.bytes) {
      Unpacker<kType>::unpack({rows, offset}, [&](int index, const WeightGroup& group) {
        if (is_short) {
          prefetch_share<kShareBytes<kType>, Cache::kFirstLevel>(weight.data, ahead);
        } else {
          prefetch_share<kShareBytes<kType>>(weight.data, ahead);
        }
        add_group<typename Unpacker<kType>::Codes, Dot>(groups + index, &group, sums);
        // Otherwise GCC puts a whole block's prefetches first, and memory idles during the arithmetic.
        asm volatile("" : "+r"(ahead), "+" HEADRACE_VECTOR(sums[0][0].raw));
      });
      groups += kLayout.values / kGroupValues;
    }
    add_outputs(sums[0][0], weight, first, y);
  }
}

// Unpacks `groups` groups from `column` on, and prefetches as many from `ahead` on.
template <BlockType kType>
HWY_FLATTEN HWY_NOINLINE void unpack_strip(void* /*source*/, std::int64_t /*first_row*/, const std::byte* const* rows,
                                           std::int64_t column, std::int64_t groups, std::int64_t& ahead,
                                           Strip& strip) {
  using Codes = typename Unpacker<kType>::Codes;
  constexpr BlockLayout kLayout = layout_of(kType);
  std::int64_t next = ahead;
  for (int tile = 0; tile < kTiles; ++tile) {
    TileBlock block{rows + tile * kLanes, column / kLayout.values * kLayout.bytes};
    for (int first = 0; first < groups; first += kLayout.values / kGroupValues, block.offset += kLayout.bytes) {
      Unpacker<kType>::unpack(block, [&](int index, const WeightGroup& group) {
        prefetch_share<kShareBytes<kType>>(rows[0], next);
        WeightGroup& kept = strip[first + index][tile];
        keep<Codes>(group, kept);
        asm volatile("" : "+r"(next), "+m"(kept));  // As in multiply_one_row.
      });
    }
  }
  ahead = next;
}

template <template <typename> class Dot>
void multiply(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y) {
  with_block_type(weight.type, [&](auto type) {
    using Codes = typename Unpacker<type>::Codes;
    if (x.rows() == 1) return multiply_one_row<type, Dot<Codes>>(x, weight.codes, y.data);
    multiply_in_strips(x, weight.codes, y, nullptr, unpack_strip<type>, multiply_strip<Codes, Dot<Codes>>);
  });
}

}  // namespace

bool has_integer_kernels() { return true; }

void add_rounded_products(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y) {
  if constexpr (kMayHaveDotInstruction) {
    if (has_dot_instruction()) return multiply<InstructionDot>(x, weight, y);
  }
  multiply<PairwiseDot>(x, weight, y);
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#else
// Without vectors, integers are no faster than the exact product.
namespace headrace::simd::HWY_NAMESPACE {

bool has_integer_kernels() { return false; }

void add_rounded_products(const RoundedMatrix& /*x*/, const BlockMatrix& /*weight*/, const Matrix& /*y*/) {
  throw std::logic_error("This processor has no integer kernels.");
}

}  // namespace headrace::simd::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(has_integer_kernels);
HWY_EXPORT(add_rounded_products);

bool has_integer_kernels() { return HWY_DYNAMIC_DISPATCH(has_integer_kernels)(); }

void add_rounded_products(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_rounded_products)(x, weight, y);
}

}  // namespace headrace::simd
#endif
