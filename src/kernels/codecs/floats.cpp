// The codecs of dense and of row-scaled weights. Both run on the kernels that widen a dtype in registers.
#include "kernels/codecs/floats.h"

#include <fmt/format.h>

#include "formats/families.h"
#include "headrace/error.h"
#include "kernels/simd.h"
#include "kernels/stored_matrix.h"

namespace headrace {
namespace {

StoredMatrix matrix_of(const EncodedRows& block) {
  const StoredMatrix rows = stored_rows(block.planes[0], block.codec->format(), block.rows, block.row_length);
  return block_of(rows, 0, block.rows, block.first_column, block.columns);
}

class FloatCodec final : public Codec {
 public:
  explicit FloatCodec(StorageFormat format) : Codec(format) {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      convert_rows(matrix_of(tile.with_rows(row, 1)), values.data + row * values.row_stride, {DType::kF32}, 1);
    }
  }

  // It serves the codecs that reorder rows, which take no scaled ones.
  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    if (format().scaled) return false;
    program.add(DeviceOperation::kCopy, values, {rows.plane(0).as(format().dtype)});
    return true;
  }

  void multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                    const Matrix& y) const override {
    (orientation == Orientation::kOutIn ? simd::add_dot_products : simd::add_weighted_rows)(x, matrix_of(weight), y);
  }

  std::uint64_t convert(const EncodedRows& source, void* destination, StorageFormat format, int threads,
                        Overflow overflow) const override {
    if (format.codec != nullptr) return Codec::convert(source, destination, format, threads, overflow);
    return convert_rows(matrix_of(source), destination, format, threads, overflow);
  }

  std::uint64_t encode(std::span<const float> row, void* destination, Overflow overflow) const override {
    const auto columns = static_cast<std::int64_t>(row.size());
    return convert_rows({row.data(), DType::kF32, 1, columns, columns}, destination, format(), 1, overflow);
  }
};

}  // namespace

std::optional<StoredMatrix> float_matrix(const EncodedRows& block) {
  return block.codec->format().codec == nullptr ? std::optional(matrix_of(block)) : std::nullopt;
}

const Codec& float_codec(StorageFormat format) {
  static const auto& dense =
      table_by_dtype([](DType dtype) { return element_bits(dtype) % 8 == 0 ? new FloatCodec({dtype}) : nullptr; });
  static const auto& row_scaled =
      table_by_dtype([](DType dtype) { return is_kernel_fp8(dtype) ? new FloatCodec({dtype, true}) : nullptr; });
  if (const Codec* const codec = (format.scaled ? row_scaled : dense)[static_cast<int>(format.dtype)]) return *codec;
  throw ArgumentError(fmt::format("Weights cannot be streamed as {}. Use a type of whole bytes, or scaled fp8.",
                                  encoding_of(format).name));
}

}  // namespace headrace
