#include "kernels/on_device/unpacking.h"

#include <algorithm>

namespace headrace::on_device {
namespace {

using enum DeviceOperation;

template <typename Integer, std::size_t kCount>
constexpr std::array<Integer, kCount> kCounting = [] {
  std::array<Integer, kCount> numbers{};
  for (std::size_t at = 0; at < kCount; ++at) numbers[at] = static_cast<Integer>(at);
  return numbers;
}();

// Consecutive rows or columns that fall in `groups` groups, `size` in each.
struct Run {
  std::int64_t first;
  std::int64_t first_group;
  std::int64_t groups;
  std::int64_t size;
};

// At most three: the rest of a group, whole groups, and the start of one.
std::vector<Run> runs_of(std::int64_t first, std::int64_t count, std::int64_t group_size) {
  std::vector<Run> runs;
  for (std::int64_t at = 0, group = 0; at < count;) {
    const std::int64_t size = std::min(count - at, group_size - (first + at) % group_size);
    const Run& run = runs.emplace_back(Run{at, group, size == group_size ? (count - at) / size : 1, size});
    at += run.groups * size;
    group += run.groups;
  }
  return runs;
}

void add_by_groups(DeviceProgram& program, DeviceOperation operation, const DeviceArray& output,
                   const DeviceArray& input, const DeviceArray& entries, Groups groups, std::int64_t number) {
  for (const Run& down : runs_of(groups.first_row, output.sizes[0], groups.rows)) {
    for (const Run& across : runs_of(0, output.sizes[1], groups.columns)) {
      const auto tile = [&](const DeviceArray& matrix) {
        return matrix.slice(0, down.first, down.groups * down.size)
            .slice(1, across.first, across.groups * across.size)
            .split(1, {across.groups, across.size})
            .split(0, {down.groups, down.size});
      };
      const DeviceArray own =
          entries.slice(0, down.first_group, down.groups).slice(1, across.first_group, across.groups);
      program.add(operation, tile(output), {tile(input), own.split(1, {-1, 1}).split(0, {-1, 1})}, number);
    }
  }
}

}  // namespace

DeviceArray unpack_fields(DeviceProgram& program, const DeviceArray& bytes, int dimension, int bits) {
  const DeviceArray spread = bytes.split(dimension, {-1, 1});
  if (bits == 8) return program.copy(spread, DType::kU8);
  Shape sizes = spread.sizes;
  Shape shift_sizes(sizes.size(), 1);
  sizes[dimension + 1] = shift_sizes[dimension + 1] = 8 / bits;
  const DeviceArray shifts = constant(kCounting<std::uint8_t, 8>, DType::kU8).slice(0, 0, 8 / bits, bits);
  const DeviceArray fields =
      program.add(kShift, program.allocate(DType::kU8, sizes), {spread, shifts.split(0, shift_sizes)});
  return program.add(kMask, fields, {fields}, (1 << bits) - 1);
}

DeviceArray unpack_stream(DeviceProgram& program, const DeviceArray& bytes, int bits) {
  const int last = static_cast<int>(bytes.sizes.size()) - 1;
  if (8 % bits == 0) return unpack_fields(program, bytes, last, bits).flattened(last);
  // Each group goes to the low bytes of an int64. What its other bytes hold is masked away.
  const DeviceArray groups = bytes.split(last, {-1, bits});
  Shape sizes = groups.sizes;
  sizes.back() = 8;
  const DeviceArray words = program.allocate(DType::kU8, sizes);
  program.add(kCopy, words.slice(-1, 0, bits), {groups});
  const DeviceArray shifts = constant(kCounting<std::int64_t, 64>, DType::kI64).slice(0, 0, 8, bits);
  const DeviceArray shifted =
      program.add(kShift, program.allocate(DType::kI64, sizes), {words.as(DType::kI64), shifts});
  return program.add(kMask, words, {shifted.as(DType::kU8).slice(-1, 0, 8, 8)}, (1 << bits) - 1).flattened(last);
}

DeviceArray look_up(DeviceProgram& program, const DeviceArray& bytes, const DeviceArray& table) {
  const DeviceArray indices = program.copy(bytes, DType::kI32);
  DeviceArray entries = program.allocate(table.dtype, bytes.sizes);
  program.add(kSelect, entries.flattened(0), {table, indices.flattened(0)});
  return entries;
}

// A pair is fetched as one int64.
DeviceArray look_up_pairs(DeviceProgram& program, const DeviceArray& bytes, const PairTable& pairs) {
  return look_up(program, bytes, constant(pairs, DType::kI64)).split(-1, {-1, 1}).as(DType::kF32);
}

DeviceArray select_groups(DeviceProgram& program, const DeviceArray& matrix, int dimension, const DeviceArray& bytes) {
  const DeviceArray stored = bytes.flattened(0).as(DType::kI32);
  const DeviceArray groups =
      program.add(kClamp, program.allocate(DType::kI32, stored.sizes), {stored}, matrix.sizes[dimension] - 1);
  Shape sizes = matrix.sizes;
  sizes[dimension] = groups.sizes[0];
  return program.add(kSelect, program.allocate(matrix.dtype, sizes), {matrix, groups}, dimension);
}

DeviceArray widen_scales(DeviceProgram& program, const DeviceArray& bytes, DType dtype) {
  if (dtype == DType::kF8E8M0) return look_up(program, bytes, constant(kE8M0Values, DType::kF32));
  return program.copy(bytes.as(dtype), DType::kF32);
}

DeviceArray centre(DeviceProgram& program, const DeviceArray& codes, int zero) {
  const DeviceArray centred = codes.as(DType::kI8);
  return program.add(kAddNumber, centred, {centred}, -zero);
}

DeviceArray subtract_zeros(DeviceProgram& program, const DeviceArray& codes, const DeviceArray& zeros, Groups groups) {
  DeviceArray centred = program.allocate(DType::kF16, codes.sizes);
  add_by_groups(program, kAdd, centred, codes, zeros, groups, -1);
  return centred;
}

void apply_scales(DeviceProgram& program, const DeviceArray& codes, const DeviceArray& scales, Groups groups,
                  const DeviceArray& values) {
  add_by_groups(program, kMultiply, values, codes, scales, groups, 0);
}

}  // namespace headrace::on_device
