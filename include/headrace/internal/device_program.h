// How a device decodes a quantized weight: as a few steps on whole arrays, each of which is one operator of any tensor
// library. The engine writes the steps and gives every array its place, so a front end knows no format and allocates
// nothing. Nothing here is thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/dtype.h"

namespace headrace {

// A strided view of a device's block of memory. Its methods give other views of the same values. A negative dimension
// counts from the last.
struct DeviceArray {
  static DeviceArray dense(std::uint64_t offset, DType dtype, Shape sizes);
  // The values are static, and the front end keeps a copy of them on the device.
  static DeviceArray of_constant(std::span<const std::byte> values, DType dtype);

  DeviceArray slice(int dimension, std::int64_t first, std::int64_t count, std::int64_t step = 1) const;
  // With `parts` in the place of one dimension, whose size is their product. One of them may be -1.
  DeviceArray split(int dimension, Shape parts) const;
  // With one dimension in the place of all from `first` on, whose values lie one after another.
  DeviceArray flattened(int first) const;
  DeviceArray transposed(int one, int other) const;
  // The same bytes as another dtype. The last dimension is contiguous, and changes its size.
  DeviceArray as(DType other) const;

  std::uint64_t offset = 0;
  DType dtype = DType::kU8;
  Shape sizes;
  Shape strides;                        // In elements.
  std::span<const std::byte> constant;  // Unless it is empty, the array lies here and not in the block.
};

// The inputs are a, b and c. They broadcast, arithmetic is in the widest of their dtypes, and the result is cast to the
// output's. Shifts and masks never mix dtypes, since PyTorch's CUDA kernels for them work in the output's.
enum class DeviceOperation : std::uint8_t {
  kCopy,         // a
  kShift,        // a >> b
  kMask,         // a & number
  kAddNumber,    // a + number, which wraps around
  kAdd,          // a + number * b
  kMultiply,     // a * b
  kDivide,       // a / b
  kMultiplyAdd,  // a * b + c
  kClamp,        // a, kept between 0 and number
  kSelect,       // The entries of a, along dimension `number`, that b names
};

struct DeviceStep {
  DeviceOperation operation = DeviceOperation::kCopy;
  DeviceArray output;
  std::vector<DeviceArray> inputs;
  std::int64_t number = 0;
};

// Steps in order, and the scratch that holds what passes between them.
class DeviceProgram {
 public:
  explicit DeviceProgram(std::uint64_t scratch_offset) : scratch_offset_(scratch_offset) {}

  DeviceArray allocate(DType dtype, Shape sizes);
  // Returns the output, whose sizes are those that the inputs broadcast to.
  DeviceArray add(DeviceOperation operation, DeviceArray output, std::vector<DeviceArray> inputs,
                  std::int64_t number = 0);
  // A dense copy in the scratch.
  DeviceArray copy(const DeviceArray& values, DType dtype);

  std::span<const DeviceStep> steps() const { return steps_; }
  std::uint64_t scratch_bytes() const { return scratch_bytes_; }

 private:
  std::uint64_t scratch_offset_;
  std::uint64_t scratch_bytes_ = 0;
  std::vector<DeviceStep> steps_;
};

}  // namespace headrace
