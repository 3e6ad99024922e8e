// The codecs of GGUF's block types.
#include "kernels/codecs/blocks.h"

#include <map>

#include "headrace/internal/codec.h"
#include "headrace/internal/formats.h"
#include "kernels/block_tables.h"
#include "kernels/codecs/block_encoding.h"
#include "kernels/on_device/decoding.h"
#include "kernels/simd.h"

namespace headrace {
namespace {

class BlockCodec final : public Codec {
 public:
  explicit BlockCodec(const BlockLayout& layout)
      : Codec({std::string(layout.name),
               {{.block_columns = layout.values, .block_bytes = static_cast<std::uint64_t>(layout.bytes)}}}),
        layout_(layout) {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    const std::byte* const first = tile.planes[0] + bytes_of(tile.first_column);
    const std::int64_t stride = bytes_of(tile.row_length);
    const std::int64_t blocks = tile.columns / layout_.values;
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      simd::decode_blocks(layout_.type, first + row * stride, blocks, values.data + row * values.row_stride);
    }
  }

  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    on_device::decode_blocks(program, layout_, rows, values);
    return true;
  }

  bool has_integer_product() const override { return true; }

  void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const override {
    add_block_product(x, weight, nullptr, y);
  }

  std::uint64_t encode(std::span<const float> row, void* destination, Overflow overflow) const override {
    if (encode_blocks(layout_, row, static_cast<std::byte*>(destination))) return 0;
    return Codec::encode(row, destination, overflow);
  }

  simd::BlockMatrix matrix_of(const EncodedRows& block, const std::int64_t* outputs) const {
    return {layout_.type, {block.planes[0], block.rows, bytes_of(block.row_length), outputs}};
  }

 private:
  std::int64_t bytes_of(std::int64_t columns) const { return columns / layout_.values * layout_.bytes; }

  BlockLayout layout_;
};

}  // namespace

void add_block_product(const RoundedMatrix& x, const EncodedRows& weight, const std::int64_t* outputs,
                       const Matrix& y) {
  simd::add_rounded_products(x, dynamic_cast<const BlockCodec&>(*weight.codec).matrix_of(weight, outputs), y);
}

StorageFormat block_format(BlockType type) {
  // Never destroyed, since weights may outlive static objects.
  static const auto* const codecs = [] {
    auto* const all = new std::map<BlockType, BlockCodec>;
    for (const BlockLayout& layout : kBlockLayouts) all->emplace(layout.type, layout);
    return all;
  }();
  return codecs->at(type).format();
}

}  // namespace headrace
