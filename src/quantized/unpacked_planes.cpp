#include "quantized/unpacked_planes.h"

#include <algorithm>

#include "quantized/layer.h"
#include "stream/computed_extent.h"

namespace headrace::quantized {
namespace {

constexpr std::int64_t kMostUnpackedBytes = std::int64_t{256} << 10;

// The words of the stream lie `stride` apart.
std::byte value_at(const std::uint32_t* stream, std::int64_t stride, std::int64_t bit, int bits) {
  const std::uint32_t* const word = stream + bit / 32 * stride;
  std::uint32_t field = *word >> bit % 32;
  if (bit % 32 + bits > 32) field |= word[stride] << (32 - bit % 32);
  return static_cast<std::byte>((field & ((1U << bits) - 1)) - (1U << (bits - 1)));
}

// `first_word` and `end_word` give the words that a row needs, and `write_row` gets those from the first on.
template <typename First, typename End, typename WriteRow>
Extent computed_rows(const Extent& words, std::int64_t rows, std::int64_t columns, First first_word, End end_word,
                     WriteRow write_row) {
  const auto write = [=](std::int64_t first, std::int64_t count, std::span<std::byte> destination) {
    const std::int64_t start = first_word(first);
    const auto stored = read_elements<std::uint32_t>(words, start, end_word(first + count - 1) - start);
    for (std::int64_t row = 0; row < count; ++row) {
      write_row(first + row, &stored[first_word(first + row) - start], &destination[row * columns]);
    }
  };
  const auto is_cached = [=](std::int64_t first, std::int64_t count) {
    return words.source->is_cached(words.offset + 4 * first_word(first),
                                   4 * (end_word(first + count - 1) - first_word(first)));
  };
  return computed_extent({rows, static_cast<std::uint64_t>(columns),
                          std::max<std::int64_t>(kMostUnpackedBytes / columns, 1), write, is_cached});
}

}  // namespace

Extent unpacked_rows(const Extent& words, int bits, std::int64_t rows, std::int64_t columns) {
  const std::int64_t row_words = (columns * bits + 31) / 32;
  return computed_rows(
      words, rows, columns, [=](std::int64_t row) { return row * row_words; },
      [=](std::int64_t row) { return (row + 1) * row_words; },
      [=](std::int64_t /*row*/, const std::uint32_t* stored, std::byte* values) {
        for (std::int64_t at = 0; at < columns; ++at) values[at] = value_at(stored, 1, at * bits, bits);
      });
}

Extent unpacked_columns(const Extent& words, int bits, std::int64_t matrices, std::int64_t rows, std::int64_t columns) {
  const std::int64_t column_bits = (rows * bits + 31) / 32 * 32;
  const auto first_bit = [=](std::int64_t row) { return row / rows * column_bits + row % rows * bits; };
  return computed_rows(
      words, matrices * rows, columns, [=](std::int64_t row) { return first_bit(row) / 32 * columns; },
      [=](std::int64_t row) { return (first_bit(row) + bits + 31) / 32 * columns; },
      [=](std::int64_t row, const std::uint32_t* stored, std::byte* values) {
        const std::int64_t bit = first_bit(row) % 32;
        for (std::int64_t at = 0; at < columns; ++at) values[at] = value_at(stored + at, columns, bit, bits);
      });
}

}  // namespace headrace::quantized
