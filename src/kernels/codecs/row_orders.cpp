// The codecs of weights whose rows are stored in another order than the model's. They pass the work on to the codec of
// the rows themselves.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <charconv>

#include "formats/families.h"
#include "headrace/error.h"
#include "headrace/internal/codec.h"
#include "headrace/internal/formats.h"
#include "headrace/text.h"
#include "kernels/codecs/blocks.h"
#include "kernels/codecs/interned.h"
#include "kernels/split.h"
#include "kernels/stored_matrix.h"

namespace headrace {
namespace {

constexpr std::string_view kPairedInfix = " paired in heads of ";
constexpr std::string_view kAlternatingInfix = " alternating with ";

// The plane of `stored`, with blocks that span `block_rows` and hold `stored_rows` of its rows.
Plane widened_plane(StorageFormat stored, std::int64_t block_rows, std::int64_t stored_rows) {
  const Encoding& encoding = encoding_of(stored);
  if (stored.codec == nullptr ? !is_plain(stored) || !is_kernel_dtype(stored.dtype) : !encoding.is_row_by_row()) {
    throw ArgumentError(
        fmt::format("Rows of {} cannot be reordered. Store them in a floating-point or a block type.", encoding.name));
  }
  Plane plane = encoding.planes[0];
  plane.block_rows = block_rows;
  plane.block_bytes *= stored_rows;
  return plane;
}

class PairedCodec final : public Codec {
 public:
  PairedCodec(std::string name, StorageFormat stored, std::int64_t head_rows)
      : Codec({std::move(name), {widened_plane(stored, head_rows, head_rows)}}),
        inner_(codec_of(stored)),
        half_(head_rows / 2) {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    for_each_half(tile, [&](std::int64_t row, const EncodedRows& half) {
      inner_.decode(half, {values.data + row * values.row_stride, half.rows, values.columns, values.row_stride});
    });
  }

  // The rows are put in order while they are still small.
  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    const DeviceArray heads = rows.plane(0).split(1, {half_, 2, -1}).transposed(1, 2);
    const std::uint64_t skipped = rows.first_row % (2 * half_) * heads.sizes[3];
    const std::uint64_t first = program.copy(heads, DType::kU8).offset + skipped;
    return inner_.decode_on_device(program, {&inner_, {first}, rows.columns, 0, rows.rows}, values);
  }

  void multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                    const Matrix& y) const override {
    for_each_half(weight, [&](std::int64_t row, const EncodedRows& half) {
      if (orientation == Orientation::kOutIn) {
        inner_.multiply_add(x, half, orientation, {y.data + row, y.rows, half.rows, y.row_stride});
      } else {
        inner_.multiply_add({x.data + row, x.rows, half.rows, x.row_stride}, half, orientation, y);
      }
    });
  }

  bool has_integer_product() const override { return inner_.has_integer_product(); }

  // Whole heads are read in the order in which they lie, which memory delivers fastest.
  void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const override {
    const std::int64_t head_rows = 2 * half_;
    const std::int64_t begin = std::min(weight.rows, (head_rows - weight.first_row % head_rows) % head_rows);
    const std::int64_t end = weight.rows - (weight.rows - begin) % head_rows;
    const auto add_halves = [&](std::int64_t first, std::int64_t count) {
      for_each_half(weight.with_rows(first, count), [&](std::int64_t row, const EncodedRows& half) {
        add_block_product(x, half, nullptr, {y.data + first + row, y.rows, half.rows, y.row_stride});
      });
    };
    add_halves(0, begin);
    add_halves(end, weight.rows - end);
    if (begin == end) return;
    std::vector<std::int64_t> outputs(end - begin);
    for (std::int64_t head = 0; head < end - begin; head += head_rows) {
      for (std::int64_t row = 0; row < head_rows; ++row) outputs[head + row] = begin + head + row % 2 * half_ + row / 2;
    }
    add_block_product(x, encoded_rows(weight.grid_row(0, begin), inner_.format(), end - begin, weight.columns),
                      outputs.data(), y);
  }

  std::uint64_t convert(const EncodedRows& source, void* destination, StorageFormat format, int threads,
                        Overflow overflow) const override {
    const std::uint64_t row_bytes = stored_row_bytes(format, source.columns);
    std::atomic<std::uint64_t> clamped = 0;
    const auto convert_share = [&](std::int64_t begin, std::int64_t end) {
      for_each_half(source.with_rows(begin, end - begin), [&](std::int64_t row, const EncodedRows& half) {
        std::byte* const first = static_cast<std::byte*>(destination) + (begin + row) * row_bytes;
        clamped += inner_.convert(half, first, format, 1, overflow);
      });
    };
    split_over_threads(source.rows, 1, source.rows * source.columns, threads, convert_share);
    return clamped;
  }

 private:
  // Calls `visit(row, half)` for the block's part of each half of a head. Every second row of a matrix is a row of a
  // matrix that is twice as wide, and the inner codec takes that.
  template <typename Visit>
  void for_each_half(const EncodedRows& block, const Visit& visit) const {
    const std::int64_t row_bytes = static_cast<std::int64_t>(inner_.encoding().planes[0].stride(block.row_length));
    const std::int64_t head_rows = 2 * half_;
    for (std::int64_t row = 0; row < block.rows;) {
      const std::int64_t at = block.first_row % head_rows + row;
      const std::int64_t stored_row = at / head_rows * head_rows + 2 * (at % half_) + at / half_ % 2;
      const std::int64_t count = std::min(block.rows - row, half_ - at % half_);
      const std::byte* const first = block.planes[0] + stored_row * row_bytes;
      visit(row, EncodedRows{&inner_, {first}, 2 * block.row_length, 0, count, block.first_column, block.columns});
      row += count;
    }
  }

  const Codec& inner_;
  std::int64_t half_;
};

class AlternatingCodec final : public Codec {
 public:
  AlternatingCodec(std::string name, StorageFormat even, StorageFormat odd)
      : Codec({std::move(name), {widened_plane(even, 2, 1), widened_plane(odd, 2, 1)}}),
        inner_{&codec_of(even), &codec_of(odd)} {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    for (std::int64_t row = 0; row < std::min<std::int64_t>(2, tile.rows); ++row) {
      const EncodedRows rows = every_second_row(tile, row);
      rows.codec->decode(rows, {values.data + row * values.row_stride, rows.rows, rows.columns, 2 * values.row_stride});
    }
  }

  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    for (std::int64_t row = 0; row < std::min<std::int64_t>(2, rows.rows); ++row) {
      const std::int64_t at = rows.first_row % 2 + row;
      const std::int64_t count = (rows.rows - row + 1) / 2;
      const Codec& inner = *inner_[at % 2];
      const PlacedRows own{&inner, {rows.plane(at % 2).slice(0, at / 2, count).offset}, rows.columns, 0, count};
      if (!inner.decode_on_device(program, own, values.slice(0, row, count, 2))) return false;
    }
    return true;
  }

  bool has_integer_product() const override {
    return inner_[0]->has_integer_product() && inner_[1]->has_integer_product();
  }

  void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const override {
    for (std::int64_t first = 0; first < std::min<std::int64_t>(2, weight.rows); ++first) {
      const EncodedRows rows = every_second_row(weight, first);
      std::vector<std::int64_t> outputs(rows.rows);
      for (std::int64_t row = 0; row < rows.rows; ++row) outputs[row] = first + 2 * row;
      add_block_product(x, rows, outputs.data(), y);
    }
  }

 private:
  // From row `first` on, which is 0 or 1.
  EncodedRows every_second_row(const EncodedRows& block, std::int64_t first) const {
    const std::size_t plane = (block.first_row + first) % 2;
    const std::int64_t rows = (block.rows - first + 1) / 2;
    return {inner_[plane], {block.grid_row(plane, first)}, block.row_length, 0, rows, block.first_column,
            block.columns};
  }

  std::array<const Codec*, 2> inner_;
};

std::optional<StorageFormat> simple_format_named(std::string_view name) {
  for (const BlockLayout& layout : kBlockLayouts) {
    if (layout.name == name) return block_format(layout.type);
  }
  for (int number = 0; number < kDTypeCount; ++number) {
    const auto dtype = static_cast<DType>(number);
    if (dense_encoding(dtype).name == name) return StorageFormat{dtype};
    if (is_kernel_fp8(dtype) && row_scaled_encoding(dtype).name == name) return StorageFormat{dtype, true};
  }
  return std::nullopt;
}

}  // namespace

StorageFormat paired_rows_format(StorageFormat stored, std::int64_t head_rows) {
  constexpr std::int64_t kMostHeadRows = 1 << 20;
  if (head_rows <= 0 || head_rows % 2 != 0 || head_rows > kMostHeadRows) {
    throw ArgumentError(fmt::format("A head of {} rows cannot be stored in pairs. It needs an even number, up to {}.",
                                    head_rows, kMostHeadRows));
  }
  return interned<PairedCodec>(fmt::format("{}{}{}", encoding_of(stored).name, kPairedInfix, head_rows), stored,
                               head_rows);
}

StorageFormat alternating_rows_format(StorageFormat even, StorageFormat odd) {
  return interned<AlternatingCodec>(
      fmt::format("{}{}{}", encoding_of(even).name, kAlternatingInfix, encoding_of(odd).name), even, odd);
}

StorageFormat format_named(std::string_view name) {
  if (const auto format = simple_format_named(name)) return *format;
  if (const auto format = grouped_format_named(name)) return *format;
  if (const auto format = transposed_format_named(name)) return *format;
  if (const std::size_t at = name.find(kPairedInfix); at != std::string_view::npos) {
    const auto stored = simple_format_named(name.substr(0, at));
    const std::string_view digits = name.substr(at + kPairedInfix.size());
    const char* const end = digits.data() + digits.size();
    std::int64_t head_rows = 0;
    if (stored && std::from_chars(digits.data(), end, head_rows).ptr == end) {
      return paired_rows_format(*stored, head_rows);
    }
  }
  if (const std::size_t at = name.find(kAlternatingInfix); at != std::string_view::npos) {
    const auto even = simple_format_named(name.substr(0, at));
    const auto odd = simple_format_named(name.substr(at + kAlternatingInfix.size()));
    if (even && odd) return alternating_rows_format(*even, *odd);
  }
  throw ArgumentError(
      fmt::format("No format is named {}. Use the same version of headrace in every process.", in_quotes(name)));
}

}  // namespace headrace
