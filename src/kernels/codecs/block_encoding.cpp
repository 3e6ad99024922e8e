// Rounds the scales that the search finds to what a block can hold, and packs them with the codes.
#include "kernels/codecs/block_encoding.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "headrace/internal/quantizing.h"
#include "kernels/simd.h"
#include "kernels/simd_encode.h"

namespace headrace {
namespace {

using simd::GroupBatch;
using simd::kBatchGroups;
using simd::PerGroup;

// Rounds the scales to float16 in place, and returns their bits.
PerGroup<std::uint16_t> round_to_float16(PerGroup<float>& scales) {
  for (float& scale : scales) {
    if (std::abs(scale) >= 0x1p-14F) continue;
    // Subnormals are far apart, and the one below might leave much of a group beyond the codes.
    scale = std::copysign(std::ceil(std::abs(scale) * 0x1p24F - 0.01F) * 0x1p-24F, scale);
  }
  PerGroup<std::uint16_t> bits;
  simd::narrow(scales.data(), 1, bits.data(), DType::kF16, kBatchGroups, Overflow::kClamp);
  simd::widen(bits.data(), DType::kF16, 1, scales.data(), kBatchGroups);
  return bits;
}

// For each group, the unit of which its block's scale of the largest magnitude is `multiple` times.
PerGroup<float> units_of(const PerGroup<float>& scales, int block_groups, int multiple) {
  PerGroup<float> units;
  for (int first = 0; first < kBatchGroups; first += block_groups) {
    const float extreme =
        std::ranges::max(std::span(scales).subspan(first, block_groups), {}, [](float x) { return std::abs(x); });
    std::fill_n(&units[first], block_groups, extreme / static_cast<float>(multiple));
  }
  return units;
}

// Appends a block's fields.
class Packer {
 public:
  explicit Packer(std::byte* destination) : at_(destination) {}

  template <typename Value>
  void put(Value value) {
    std::memcpy(at_, &value, sizeof value);
    at_ += sizeof value;
  }
  template <typename ByteAt>
  void put_bytes(int count, const ByteAt& byte_at) {
    std::byte* const start = std::exchange(at_, at_ + count);
    for (int i = 0; i < count; ++i) start[i] = static_cast<std::byte>(byte_at(i));
  }

 private:
  std::byte* at_;
};

int nibbles(int low, int high) { return (low & 15) | (high & 15) << 4; }

// Q4_1, Q5_1 and Q8_0, whose blocks are one group each.
void pack_small(GroupBatch& batch, int groups, Packer& out) {
  const PerGroup<std::uint16_t> steps = round_to_float16(batch.steps);
  const PerGroup<std::uint16_t> offsets = round_to_float16(batch.offsets);
  simd::assign_codes(batch);
  for (int group = 0; group < groups; ++group) {
    const auto code = [&](int i) { return batch.codes[i][group]; };
    out.put(steps[group]);
    if (batch.shape.lowest_code < 0) {
      out.put_bytes(32, code);
      continue;
    }
    out.put(offsets[group]);
    if (batch.shape.highest_code > 15) {
      std::uint32_t fifth_bits = 0;
      for (int i = 0; i < 32; ++i) fifth_bits |= static_cast<std::uint32_t>(code(i) >> 4) << i;
      out.put(fifth_bits);
    }
    out.put_bytes(16, [&](int i) { return nibbles(code(i), code(i + 16)); });
  }
}

// Q4_K and Q5_K: eight groups, with multiples of 6 bits. The offsets' unit is stored negated.
void pack_with_offsets(GroupBatch& batch, int groups, Packer& out) {
  simd::Multiples multiples{units_of(batch.steps, 8, 63), units_of(batch.offsets, 8, -63), 0, 63};
  const PerGroup<std::uint16_t> step_units = round_to_float16(multiples.step_units);
  const PerGroup<std::uint16_t> offset_units = round_to_float16(multiples.offset_units);
  for (float& unit : multiples.offset_units) unit = -unit;
  simd::snap_to_multiples(batch, multiples);
  simd::assign_codes(batch);
  for (int first = 0; first < groups; first += 8) {
    const std::int32_t* const steps = &multiples.of_steps[first];
    const std::int32_t* const offsets = &multiples.of_offsets[first];
    out.put(step_units[first]);
    out.put(offset_units[first]);
    out.put_bytes(4, [&](int j) { return steps[j] | steps[j + 4] >> 4 << 6; });
    out.put_bytes(4, [&](int j) { return offsets[j] | offsets[j + 4] >> 4 << 6; });
    out.put_bytes(4, [&](int j) { return nibbles(steps[j + 4], offsets[j + 4]); });
    if (batch.shape.highest_code > 15) {
      out.put_bytes(32, [&](int i) {
        int fifth_bits = 0;
        for (int j = 0; j < 8; ++j) fifth_bits |= batch.codes[i][first + j] >> 4 << j;
        return fifth_bits;
      });
    }
    for (int group = first; group < first + 8; group += 2) {
      out.put_bytes(32, [&](int i) { return nibbles(batch.codes[i][group], batch.codes[i][group + 1]); });
    }
  }
}

// Q6_K: a batch is one block of sixteen groups, with multiples of 8 bits.
void pack_six_bits(GroupBatch& batch, int /*groups*/, Packer& out) {
  simd::Multiples multiples{units_of(batch.steps, 16, 127), {}, -127, 127};
  const std::uint16_t unit = round_to_float16(multiples.step_units).front();
  simd::snap_to_multiples(batch, multiples);
  simd::assign_codes(batch);
  const auto code = [&](int i) { return batch.codes[i % 16][i / 16] + 32; };
  for (const int half : {0, 128}) {
    out.put_bytes(64, [&](int i) { return nibbles(code(half + i), code(half + 64 + i)); });
  }
  for (const int half : {0, 128}) {
    out.put_bytes(32, [&](int i) {
      int high_bits = 0;
      for (int j = 0; j < 4; ++j) high_bits |= code(half + 32 * j + i) >> 4 << 2 * j;
      return high_bits;
    });
  }
  out.put_bytes(16, [&](int j) { return multiples.of_steps[j]; });
  out.put(unit);
}

struct Encoder {
  BlockType type;
  simd::GroupShape shape;
  void (*pack)(GroupBatch& batch, int groups, Packer& out);
};

// Q8_0 leaves out -128, which kernels that negate codes cannot take.
constexpr Encoder kEncoders[] = {
    {BlockType::kQ41, {32, 0, 15}, pack_small},        {BlockType::kQ51, {32, 0, 31}, pack_small},
    {BlockType::kQ80, {32, -127, 127}, pack_small},    {BlockType::kQ4K, {32, 0, 15}, pack_with_offsets},
    {BlockType::kQ5K, {32, 0, 31}, pack_with_offsets}, {BlockType::kQ6K, {16, -32, 31}, pack_six_bits},
};

}  // namespace

bool encode_blocks(const BlockLayout& layout, std::span<const float> row, std::byte* blocks) {
  const Encoder* const encoder = std::ranges::find(kEncoders, layout.type, &Encoder::type);
  if (encoder == std::end(kEncoders)) return false;
  if (row.size() % layout.values != 0) {
    throw ArgumentError(fmt::format("A row of {} values is not whole {} blocks, which hold {}. Choose a plain dtype.",
                                    row.size(), layout.name, layout.values));
  }
  GroupBatch batch;
  batch.shape = encoder->shape;
  Packer out(blocks);
  const std::size_t length = batch.shape.length;
  while (!row.empty()) {
    const auto groups = static_cast<int>(std::min<std::size_t>(kBatchGroups, row.size() / length));
    if (!simd::fit_groups(row.data(), groups, kLargestQuantizedMagnitude, batch)) throw UnquantizableValue();
    encoder->pack(batch, groups, out);
    row = row.subspan(groups * length);
  }
  return true;
}

}  // namespace headrace
