// What every codec gets from its `decode`.
#include "headrace/internal/codec.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "base/arithmetic.h"
#include "headrace/error.h"
#include "kernels/codecs/floats.h"
#include "kernels/rounded_matrix.h"
#include "kernels/split.h"

namespace headrace {
namespace {

// A decoded tile of this size stays in the second-level cache.
constexpr std::int64_t kTileColumns = 1024;
constexpr std::int64_t kTileRows = 24;

// Decodes any block of a weight, a tile at a time.
class TileDecoder {
 public:
  explicit TileDecoder(const EncodedRows& block)
      : step_(block.codec->encoding().column_step()),
        width_(static_cast<std::int64_t>(round_up(kTileColumns, step_))),
        values_(std::make_unique_for_overwrite<float[]>(std::min(kTileRows, block.rows) * width_)) {}

  // Calls `use(row, column, values)`, row after row of tiles. The tiles' edges lie at fixed columns of the weight.
  template <typename Use>
  void decode(const EncodedRows& block, const Use& use) {
    const std::int64_t end = block.first_column + block.columns;
    for (std::int64_t row = 0; row < block.rows; row += kTileRows) {
      EncodedRows tile = block.with_rows(row, std::min(kTileRows, block.rows - row));
      for (std::int64_t column = block.first_column, stop = 0; column < end; column = stop) {
        stop = std::min(end, (column / width_ + 1) * width_);
        tile.first_column = column / step_ * step_;
        tile.columns = std::min<std::int64_t>(round_up(stop, step_), block.row_length) - tile.first_column;
        block.codec->decode(tile, {values_.get(), tile.rows, tile.columns, width_});
        const float* const first = values_.get() + (column - tile.first_column);
        use(row, column - block.first_column, ConstMatrix{first, tile.rows, stop - column, width_});
      }
    }
  }

 private:
  std::int64_t step_;
  std::int64_t width_;
  std::unique_ptr<float[]> values_;
};

// Whether the block is a tile that `decode` takes, and the destination can be written as floats.
bool can_decode_into(const EncodedRows& block, const void* destination) {
  const std::int64_t step = block.codec->encoding().column_step();
  const std::int64_t end = block.first_column + block.columns;
  return block.first_column % step == 0 && (end % step == 0 || end == block.row_length) &&
         reinterpret_cast<std::uintptr_t>(destination) % alignof(float) == 0;
}

}  // namespace

const std::byte* EncodedRows::grid_row(std::size_t plane, std::int64_t row) const {
  const Plane& grid = codec->encoding().planes[plane];
  if (grid.block_rows > 1) row = (first_row + row) / grid.block_rows - first_row / grid.block_rows;
  return planes[plane] + row * grid.stride(row_length);
}

EncodedRows EncodedRows::with_rows(std::int64_t first, std::int64_t count) const {
  EncodedRows part = *this;
  for (std::size_t plane = 0; plane < codec->encoding().planes.size(); ++plane) {
    part.planes[plane] = grid_row(plane, first);
  }
  part.first_row += first;
  part.rows = count;
  return part;
}

EncodedRows EncodedRows::with_columns(std::int64_t first, std::int64_t count) const {
  EncodedRows part = *this;
  part.first_column += first;
  part.columns = count;
  return part;
}

void Codec::multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                         const Matrix& y) const {
  const bool out_in = orientation == Orientation::kOutIn;
  TileDecoder(weight).decode(weight, [&](std::int64_t row, std::int64_t column, const ConstMatrix& tile) {
    headrace::multiply_add({x.data + (out_in ? column : row), x.rows, out_in ? tile.columns : tile.rows, x.row_stride},
                           {tile.data, DType::kF32, tile.rows, tile.columns, tile.row_stride}, orientation,
                           {y.data + (out_in ? row : column), y.rows, out_in ? tile.rows : tile.columns, y.row_stride},
                           1);
  });
}

void Codec::add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const {
  multiply_add(x.exact(), weight, integer_inputs().orientation, y);
}

std::uint64_t Codec::convert(const EncodedRows& source, void* destination, StorageFormat format, int threads,
                             Overflow overflow) const {
  const Codec& target = codec_of(format);
  const std::uint64_t row_bytes = stored_row_bytes(format, source.columns);
  if (&target == this && encoding_.is_row_by_row() && source.columns == source.row_length) {
    std::memcpy(destination, source.planes[0], source.rows * row_bytes);
    return 0;
  }
  if (format == StorageFormat{DType::kF32} && can_decode_into(source, destination)) {
    split_over_threads(
        source.rows, 1, source.rows * source.columns, threads, [&](std::int64_t begin, std::int64_t end) {
          float* const values = static_cast<float*>(destination) + begin * source.columns;
          decode(source.with_rows(begin, end - begin), {values, end - begin, source.columns, source.columns});
        });
    return 0;
  }
  std::atomic<std::uint64_t> clamped = 0;
  split_over_threads(source.rows, 1, source.rows * source.columns, threads, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> values(source.columns);
    TileDecoder decoder(source.with_rows(0, 1));
    for (std::int64_t row = begin; row < end; ++row) {
      decoder.decode(source.with_rows(row, 1), [&](std::int64_t /*row*/, std::int64_t column, const ConstMatrix& tile) {
        std::copy_n(tile.data, tile.columns, values.begin() + column);
      });
      clamped += target.encode(values, static_cast<std::byte*>(destination) + row * row_bytes, overflow);
    }
  });
  return clamped;
}

DeviceArray PlacedRows::plane(std::size_t number) const {
  const Plane& grid = codec->encoding().planes[number];
  const auto stride = static_cast<std::int64_t>(grid.stride(columns));
  const auto bytes = static_cast<std::int64_t>(grid.bytes_of(first_row, rows, columns).bytes);
  return DeviceArray::dense(planes[number], DType::kU8, {bytes / stride, stride});
}

bool Codec::decode_on_device(DeviceProgram&, const PlacedRows&, const DeviceArray&) const { return false; }

std::uint64_t Codec::encode(std::span<const float> /*row*/, void* /*destination*/, Overflow /*overflow*/) const {
  throw ArgumentError(fmt::format("Weights can be read from {}, but not written in it. Choose a floating-point dtype.",
                                  encoding_.name));
}

const Codec& codec_of(StorageFormat format) { return format.codec != nullptr ? *format.codec : float_codec(format); }

EncodedRows encoded_rows(const void* data, StorageFormat format, std::int64_t rows, std::int64_t columns) {
  return {&codec_of(format), {static_cast<const std::byte*>(data)}, columns, 0, rows, 0, columns};
}

}  // namespace headrace
