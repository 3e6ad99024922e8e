// Attention over keys and values that come in runs. The softmax is kept up to date after each run, so the runs need not
// be in memory together. The functions run on the calling thread, and trust their arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "headrace/dtype.h"

namespace headrace {

// Queries, keys and values are padded with zeros to a multiple of this many elements.
inline constexpr std::int64_t kHeadStep = 16;

struct HeadFormat {
  DType dtype = DType::kF32;  // Of the keys and values: float32, bfloat16 or float16.
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;
  float softcap = 0;  // If it is set, a score s counts as softcap * tanh(s / softcap).
};

// One head's keys and values for the positions from `first` on, one after another.
struct KeyRun {
  const std::byte* keys = nullptr;
  const std::byte* values = nullptr;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// One head of one token. Its result is sums / total, once it has met all its keys.
struct AttentionRow {
  const float* query = nullptr;  // Already scaled.
  float* sums = nullptr;         // Of the values, weighted by exp(score - largest).
  std::int32_t first_key = 0;    // It sees the positions [first_key, end_key).
  std::int32_t end_key = 0;
  float largest = std::numeric_limits<float>::lowest();
  float total = 0;
};

namespace simd {

// In both, a row's result does not depend on the rows that it is passed with. The first suits the few rows of decoding,
// and the second those of a prompt.
void attend_row_by_row(std::span<AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format);
void attend_in_lanes(std::span<AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format);

}  // namespace simd
}  // namespace headrace
