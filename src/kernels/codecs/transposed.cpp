// The codecs of GPTQ and AWQ, whose weights rest as [inputs, outputs].
#include <fmt/format.h>

#include <numeric>
#include <sstream>
#include <vector>

#include "headrace/error.h"
#include "kernels/codecs/grouped.h"
#include "kernels/codecs/interned.h"
#include "kernels/on_device/decoding.h"
#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"

namespace headrace {
namespace {

constexpr std::string_view kPackingWords[] = {"GPTQ", "GPTQv2", "AWQ"};  // In the order of the enumerators.
constexpr std::string_view kRaggedWord = "ragged";
constexpr std::string_view kBesideInfix = " beside ";
constexpr std::int64_t kMostRowsUndecoded = 16;

// Such as "4-bit GPTQ 128 F16".
std::string name_of(const TransposedLayout& layout) {
  std::string name = fmt::format("{}-bit {} {} {}", layout.bits, kPackingWords[static_cast<int>(layout.packing)],
                                 size_in_name(layout.group_rows), header_name(layout.scale));
  if (!layout.has_rows_in_32s) name += fmt::format(" {}", kRaggedWord);
  if (layout.scattered_groups != 0) name += fmt::format(" scattered {}", layout.scattered_groups);
  return name;
}

bool is_valid(const TransposedLayout& layout) {
  const bool bits_fit =
      layout.bits == 4 || (layout.packing != Packing::kAwq &&
                           (layout.bits == 2 || layout.bits == 8 || (layout.bits == 3 && layout.has_rows_in_32s)));
  const bool groups_fit = layout.group_rows == kWholeDimension
                              ? layout.scattered_groups >= 0 && layout.scattered_groups <= 1 << 20
                              : layout.scattered_groups == 0 && layout.group_rows > 0 && layout.group_rows <= 1 << 30;
  return bits_fit && groups_fit &&
         (layout.scale == DType::kF16 || layout.scale == DType::kBF16 || layout.scale == DType::kF32);
}

bool suits_integers(const TransposedLayout& layout) {
  return layout.bits % 4 == 0 && layout.has_rows_in_32s && layout.scattered_groups == 0 &&
         layout.group_rows % kGroupValues == 0;
}

std::vector<Plane> planes_of(const TransposedLayout& layout) {
  const bool is_awq = layout.packing == Packing::kAwq;
  const std::int64_t rows = layout.has_rows_in_32s ? kGroupValues : is_awq ? 1 : 32 / layout.bits;
  const std::int64_t columns = is_awq ? 8 : 1;
  const auto groups = static_cast<std::uint64_t>(std::max<std::int64_t>(layout.scattered_groups, 1));
  const int zeros_bits = std::lcm(layout.bits, 32);
  std::vector<Plane> planes{{rows, columns, static_cast<std::uint64_t>(rows * columns * layout.bits / 8)},
                            {layout.group_rows, 1, groups * element_bytes(layout.scale)},
                            {layout.group_rows, zeros_bits / layout.bits, groups * zeros_bits / 8}};
  if (layout.scattered_groups > 0) planes.push_back({1, kWholeDimension, sizeof(std::int32_t)});
  return planes;
}

// Writes one row's codes, each of which has its own column of words.
void widen_gptq_codes(const TransposedPlanes& planes, int bits, std::int64_t row, std::int64_t first,
                      std::int64_t count, float* __restrict values) {
  const std::byte* const __restrict line = planes.line(row) + first * sizeof(std::uint32_t);
  const int shift = planes.shift(row);
  const std::uint32_t mask = (1U << bits) - 1;
  if (shift + bits <= 32) {
    for (std::int64_t at = 0; at < count; ++at) {
      values[at] = static_cast<float>(static_cast<std::int32_t>(value_at<std::uint32_t>(line, at) >> shift & mask));
    }
    return;
  }
  for (std::int64_t at = 0; at < count; ++at) {
    const std::uint32_t rest = value_at<std::uint32_t>(line + planes.line_bytes(), at) << (32 - shift);
    values[at] = static_cast<float>((value_at<std::uint32_t>(line, at) >> shift | rest) & mask);
  }
}

class TransposedCodec final : public Codec {
 public:
  TransposedCodec(std::string name, const TransposedLayout& layout)
      : Codec({std::move(name), planes_of(layout), suits_integers(layout) ? kBandRows : 1}), layout_(layout) {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    const TransposedPlanes planes(layout_, tile);
    std::vector<float> scales(tile.columns);
    std::vector<float> zeros(tile.columns);
    // Scattered rows are taken group by group, so that each group's scales and zeros are widened once.
    std::vector<std::pair<std::int64_t, std::int64_t>> order(tile.rows);
    for (std::int64_t row = 0; row < tile.rows; ++row) order[row] = {planes.group_of(row), row};
    std::ranges::sort(order);
    for (std::int64_t widened = -1; const auto& [group, row] : order) {
      if (std::exchange(widened, group) != group) {
        widen_scales(layout_.scale, planes.scales(group), tile.first_column, tile.columns, scales.data());
        planes.widen_zeros(group, tile.first_column, tile.columns, zeros.data());
      }
      float* const out = values.data + row * values.row_stride;
      if (layout_.packing == Packing::kAwq) {
        widen_awq_codes(planes.line(row), tile.first_column, tile.columns, out);
      } else {
        widen_gptq_codes(planes, layout_.bits, row, tile.first_column, tile.columns, out);
      }
      for (std::int64_t at = 0; at < tile.columns; ++at) out[at] = (out[at] - zeros[at]) * scales[at];
    }
  }

  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    on_device::decode_transposed(program, layout_, rows, values);
    return true;
  }

  // Scattered groups allow no integer sums, so they have a kernel in floats. It serves GPTQ's other groups too, for
  // as many rows as leave decoding the larger cost.
  void multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                    const Matrix& y) const override {
    const std::int64_t step = encoding().column_step();
    const bool is_whole_words = (weight.first_column | weight.columns | weight.first_row | weight.rows) % step == 0;
    if (orientation == Orientation::kInOut && layout_.packing != Packing::kAwq && layout_.bits != 3 && is_whole_words &&
        (layout_.scattered_groups > 0 || x.rows <= kMostRowsUndecoded)) {
      return simd::add_scattered_products(x, layout_, weight, y);
    }
    Codec::multiply_add(x, weight, orientation, y);
  }

  bool has_integer_product() const override { return suits_integers(layout_); }

  IntegerInputs integer_inputs() const override {
    return {Orientation::kInOut, layout_.packing != Packing::kAwq && layout_.bits == 4};
  }

  void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const override {
    simd::add_transposed_products(x, layout_, weight, y);
  }

 private:
  TransposedLayout layout_;
};

// The planes of both halves. A block of each stands for twice as many columns, since a half has only half of them.
std::vector<Plane> planes_side_by_side(const Codec& left, const Codec& right) {
  std::vector<Plane> planes = left.encoding().planes;
  std::ranges::copy(right.encoding().planes, std::back_inserter(planes));
  for (Plane& plane : planes) plane.block_columns *= plane.block_columns == kWholeDimension ? 1 : 2;
  return planes;
}

class SideBySideCodec final : public Codec {
 public:
  SideBySideCodec(std::string name, const Codec* left, const Codec* right)
      : Codec({std::move(name), planes_side_by_side(*left, *right), left->encoding().rows_together}),
        halves_{left, right} {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    for_each_half(tile, [&](std::int64_t column, const EncodedRows& half) {
      half.codec->decode(half, {values.data + column, half.rows, half.columns, values.row_stride});
    });
  }

  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    const std::int64_t width = rows.columns / 2;
    for (std::size_t plane = 0, side = 0; side < 2; plane += halves_[side++]->encoding().planes.size()) {
      PlacedRows half{halves_[side], {}, width, rows.first_row, rows.rows};
      std::copy_n(&rows.planes[plane], half.codec->encoding().planes.size(), half.planes.begin());
      if (!half.codec->decode_on_device(program, half, values.slice(1, side == 0 ? 0 : width, width))) return false;
    }
    return true;
  }

  void multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                    const Matrix& y) const override {
    for_each_half(weight, [&](std::int64_t column, const EncodedRows& half) {
      if (orientation == Orientation::kInOut) {
        half.codec->multiply_add(x, half, orientation, {y.data + column, y.rows, half.columns, y.row_stride});
      } else {
        half.codec->multiply_add({x.data + column, x.rows, half.columns, x.row_stride}, half, orientation, y);
      }
    });
  }

  bool has_integer_product() const override {
    return halves_[0]->has_integer_product() && halves_[1]->has_integer_product() &&
           halves_[0]->integer_inputs() == halves_[1]->integer_inputs();
  }

  IntegerInputs integer_inputs() const override { return halves_[0]->integer_inputs(); }

  void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const override {
    for_each_half(weight, [&](std::int64_t column, const EncodedRows& half) {
      half.codec->add_integer_product(x, half, {y.data + column, y.rows, half.columns, y.row_stride});
    });
  }

 private:
  // Calls `visit(column, half)` for the block's part of each half. `column` counts from the block's first.
  template <typename Visit>
  void for_each_half(const EncodedRows& block, const Visit& visit) const {
    const std::int64_t width = block.row_length / 2;
    for (std::size_t plane = 0, side = 0; side < 2; plane += halves_[side++]->encoding().planes.size()) {
      const auto start = static_cast<std::int64_t>(side) * width;
      const std::int64_t first = std::max(block.first_column, start);
      const std::int64_t count = std::min(block.first_column + block.columns, start + width) - first;
      if (count <= 0) continue;
      EncodedRows half{halves_[side], {}, width, block.first_row, block.rows, first - start, count};
      std::copy_n(&block.planes[plane], half.codec->encoding().planes.size(), half.planes.begin());
      visit(first - block.first_column, half);
    }
  }

  std::array<const Codec*, 2> halves_;
};

}  // namespace

TransposedPlanes::TransposedPlanes(const TransposedLayout& layout, const EncodedRows& block)
    : layout_(layout),
      codes_(block.planes[kCodesPlane]),
      scales_(block.planes[kScalesPlane]),
      zeros_(block.planes[kZerosPlane]),
      groups_(layout.scattered_groups > 0 ? block.planes[kGroupsPlane] : nullptr),
      bits_a_row_(layout.packing == Packing::kAwq ? 32 : layout.bits),
      line_bytes_(block.row_length * 4 * layout.bits / bits_a_row_),
      scales_bytes_(block.row_length * element_bytes(layout.scale)),
      zeros_bytes_(block.row_length * layout.bits / 8),
      first_in_block_(block.first_row % block.codec->encoding().planes[kCodesPlane].block_rows),
      first_in_group_(block.first_row % layout.group_rows) {}

void TransposedPlanes::widen_zeros(std::int64_t group, std::int64_t first, std::int64_t count, float* values) const {
  if (layout_.packing == Packing::kAwq) return widen_awq_codes(zeros(group), first, count, values);
  const int bits = layout_.bits;
  if (bits == 3) {
    widen_codes(Codes::kPacked, bits, zeros(group), first, count, values);
    if (layout_.packing == Packing::kGptqV2) return;
    for (std::int64_t at = 0; at < count; ++at) values[at] = values[at] == 7 ? 0 : values[at] + 1;
    return;
  }
  std::vector<std::uint32_t> words(count * bits / 32);
  std::memcpy(words.data(), zeros(group) + first * bits / 8, count * bits / 8);
  for (std::uint32_t& word : words) word += missing_from_zeros(layout_);
  widen_codes(Codes::kPacked, bits, reinterpret_cast<const std::byte*>(words.data()), 0, count, values);
}

StorageFormat transposed_format(const TransposedLayout& layout) {
  if (is_valid(layout)) return interned<TransposedCodec>(name_of(layout), layout);
  throw ArgumentError(fmt::format("No codec reads {}. Use the model's unquantized weights.", name_of(layout)));
}

StorageFormat side_by_side_format(StorageFormat left, StorageFormat right) {
  const std::string name = fmt::format("{}{}{}", encoding_of(left).name, kBesideInfix, encoding_of(right).name);
  const auto is_transposed = [](StorageFormat half) {
    return dynamic_cast<const TransposedCodec*>(half.codec) != nullptr;
  };
  if (is_transposed(left) && is_transposed(right) &&
      encoding_of(left).planes[kCodesPlane].block_rows == encoding_of(right).planes[kCodesPlane].block_rows) {
    return interned<SideBySideCodec>(name, left.codec, right.codec);
  }
  throw ArgumentError(fmt::format("No codec reads {}. Use the model's unquantized weights.", name));
}

std::optional<StorageFormat> transposed_format_named(std::string_view name) {
  if (const std::size_t at = name.find(kBesideInfix); at != std::string_view::npos) {
    const auto left = transposed_format_named(name.substr(0, at));
    const auto right = transposed_format_named(name.substr(at + kBesideInfix.size()));
    return left && right ? std::optional(side_by_side_format(*left, *right)) : std::nullopt;
  }
  std::istringstream words{std::string(name)};
  std::string bits, packing, rows, scale;
  words >> bits >> packing >> rows >> scale;
  TransposedLayout layout{enumerator_named<Packing>(kPackingWords, packing), static_cast<int>(size_named(bits) % 16),
                          dtype_from_header_name(scale).value_or(DType::kBool), size_named(rows)};
  for (std::string word; words >> word;) {
    layout.has_rows_in_32s = layout.has_rows_in_32s && word != kRaggedWord;
    layout.scattered_groups = size_named(word);
  }
  return is_valid(layout) && name_of(layout) == name ? std::optional(transposed_format(layout)) : std::nullopt;
}

}  // namespace headrace
