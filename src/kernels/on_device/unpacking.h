// The steps that several formats take on a device. Each function adds some to a program, and a result is a dense array
// in its scratch.
#pragma once

#include <array>

#include "headrace/internal/device_program.h"
#include "kernels/codes.h"

namespace headrace::on_device {

// A byte for each field of 1, 2, 4 or 8 bits in `bytes`. A byte's fields, lowest first, lie along a new dimension after
// `dimension`.
DeviceArray unpack_fields(DeviceProgram& program, const DeviceArray& bytes, int dimension, int bits);

// A byte for each code of up to 8 bits in the last dimension, which is a stream of bits with the lowest first. It has
// whole groups of eight codes.
DeviceArray unpack_stream(DeviceProgram& program, const DeviceArray& bytes, int bits);

// The entry that each byte names in a table of 256.
DeviceArray look_up(DeviceProgram& program, const DeviceArray& bytes, const DeviceArray& table);

// The two floats that each byte stands for, along a new last dimension.
DeviceArray look_up_pairs(DeviceProgram& program, const DeviceArray& bytes, const PairTable& pairs);

// The entries of a matrix along one dimension that the int32s in `bytes` name. As on the host, a number that is out of
// range is clamped, since the file may have changed.
DeviceArray select_groups(DeviceProgram& program, const DeviceArray& matrix, int dimension, const DeviceArray& bytes);

// As float32.
DeviceArray widen_scales(DeviceProgram& program, const DeviceArray& bytes, DType dtype);

// Takes `zero` from unsigned bytes, in place, and returns them as signed ones.
DeviceArray centre(DeviceProgram& program, const DeviceArray& codes, int zero);

// How a matrix's values share the entries of a smaller one. Groups at the edges may be partial.
struct Groups {
  std::int64_t first_row = 0;  // Counted from where the groups begin.
  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

// Integers of up to 8 bits less their groups' float32 zeros. The result is float16, which holds each exactly.
DeviceArray subtract_zeros(DeviceProgram& program, const DeviceArray& codes, const DeviceArray& zeros, Groups groups);
// Writes the codes times their groups' float32 scales.
void apply_scales(DeviceProgram& program, const DeviceArray& codes, const DeviceArray& scales, Groups groups,
                  const DeviceArray& values);

// The values must be static.
template <typename Values>
DeviceArray constant(const Values& values, DType dtype) {
  return DeviceArray::of_constant(std::as_bytes(std::span(values)), dtype);
}

}  // namespace headrace::on_device
