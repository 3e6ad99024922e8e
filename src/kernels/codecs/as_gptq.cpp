// compressed-tensors' act-order is GPTQ's with each plane transposed, so it borrows that kernel.
#include <vector>

#include "kernels/codecs/grouped.h"
#include "kernels/simd.h"
#include "kernels/strided_copy.h"

namespace headrace {
namespace {

// So many outputs are transposed at a time, which is the widest block of the kernel.
constexpr std::int64_t kOutputs = 128;

// Writes the zeros of the block's rows as GPTQ's second version has them. Outputs beyond those get the symmetric zero.
void transpose_zeros(const GroupedLayout& layout, const EncodedRows& block, std::vector<std::uint32_t>& words) {
  const std::uint32_t mask = (1U << layout.bits) - 1;
  const std::uint32_t middle = 1U << (layout.bits - 1);
  std::ranges::fill(words, 0xFFFFFFFFU / mask * middle);
  for (std::int64_t row = 0; layout.zeros == Zeros::kPacked && row < block.rows; ++row) {
    const std::byte* const stored = block.grid_row(kZerosPlane, row);
    const std::int64_t shift = (block.first_row + row) * layout.bits % 32;
    for (std::int64_t group = 0; group < layout.scattered_groups; ++group) {
      const std::int64_t bit = (group * kOutputs + row) * layout.bits;
      words[bit / 32] ^= ((value_at<std::uint32_t>(stored, group) >> shift & mask) ^ middle) << bit % 32;
    }
  }
}

}  // namespace

bool can_add_as_gptq(const GroupedLayout& layout, const EncodedRows& weight) {
  return layout.scattered_groups > 0 && layout.scattered_groups <= weight.row_length &&
         layout.codes == Codes::kPacked && 32 % layout.bits == 0 && layout.group_rows == 1 &&
         layout.factor == Factor::kNone && element_bits(layout.scale) > 8 && weight.columns == weight.row_length &&
         weight.columns % 32 == 0;
}

void add_as_gptq(const ConstMatrix& x, const GroupedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  const std::int64_t groups = layout.scattered_groups;
  const std::int64_t lines = weight.columns * layout.bits / 32;
  const int scale_bytes = element_bytes(layout.scale);
  std::vector<std::byte> codes(lines * kOutputs * sizeof(std::uint32_t));
  std::vector<std::byte> scales(groups * kOutputs * scale_bytes);
  std::vector<std::uint32_t> zeros(groups * kOutputs * layout.bits / 32);
  const TransposedLayout gptq{Packing::kGptqV2, layout.bits, layout.scale, kWholeDimension, groups};
  const EncodedRows transposed{transposed_format(gptq).codec,
                               {codes.data(), scales.data(), reinterpret_cast<const std::byte*>(zeros.data()),
                                weight.planes[weight.codec->encoding().planes.size() - 1]},
                               kOutputs,
                               0,
                               weight.columns,
                               0,
                               kOutputs};
  for (std::int64_t first = 0; first < weight.rows; first += kOutputs) {
    const EncodedRows block = weight.with_rows(first, std::min(kOutputs, weight.rows - first));
    strided_copy({block.rows, lines}, block.planes[kCodesPlane], {lines, 1}, codes.data(), {1, kOutputs}, 4);
    strided_copy({block.rows, groups}, block.planes[kScalesPlane], {groups, 1}, scales.data(), {1, kOutputs},
                 scale_bytes);
    transpose_zeros(layout, block, zeros);
    simd::add_scattered_products(x, gptq, transposed.with_columns(0, block.rows),
                                 {y.data + first, y.rows, block.rows, y.row_stride});
  }
}

}  // namespace headrace
