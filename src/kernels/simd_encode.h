// The vectorised search for the scales of quantized blocks. Each lane of a vector works on a group of its own, so no
// result depends on a group's neighbours. The functions run on the calling thread, and trust their arguments.
#pragma once

#include <array>
#include <cstdint>

namespace headrace::simd {

inline constexpr int kBatchGroups = 16;
inline constexpr int kLongestGroup = 32;

template <typename Value>
using PerGroup = std::array<Value, kBatchGroups>;

// A group is the values that share a scale. Each becomes `step * code + offset`.
struct GroupShape {
  int length;
  int lowest_code;  // If it is 0 the offset is searched too, and is never positive. Otherwise the offset is 0.
  int highest_code;
};

// Value `i` of group `g` is at [i][g].
struct alignas(64) GroupBatch {
  GroupShape shape;
  alignas(64) PerGroup<float> values[kLongestGroup];
  PerGroup<float> importance[kLongestGroup];  // What a value's squared error is multiplied by.
  PerGroup<std::int32_t> codes[kLongestGroup];
  PerGroup<float> steps;
  PerGroup<float> offsets;
};

// Steps and offsets that are small whole multiples of units, which several groups share.
struct Multiples {
  PerGroup<float> step_units;
  PerGroup<float> offset_units;
  int lowest;
  int highest;
  PerGroup<std::int32_t> of_steps;
  PerGroup<std::int32_t> of_offsets;
};

// Fills the batch with `groups` groups of `values`, and zeros, and finds the steps and offsets of the least error.
// False, with nothing found, if a value is NaN or has a magnitude over `limit`.
bool fit_groups(const float* values, int groups, float limit, GroupBatch& batch);
// Moves each step and offset to the nearby multiples of the least error.
void snap_to_multiples(GroupBatch& batch, Multiples& multiples);
// Gives each value the nearest code.
void assign_codes(GroupBatch& batch);

}  // namespace headrace::simd
