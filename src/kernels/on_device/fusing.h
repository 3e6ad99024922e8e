// A codec's steps as one kernel for NVIDIA's GPUs. Each thread works out a few values from the stored bytes, and what
// would pass between the steps stays in its registers. So a format needs no code of its own for this.
#pragma once

#include <optional>
#include <string>

#include "headrace/internal/codec.h"

namespace headrace::on_device {

// Its parameters are the addresses of the rows' planes, and then that of the dense matrix that it writes. That begins a
// whole number of rows after a multiple of 16 bytes.
struct FusedKernel {
  static constexpr const char* kName = "headrace_decode";
  static constexpr unsigned kThreadsPerBlock = 256;

  std::string ptx;
  unsigned blocks = 0;
};

// All that a kernel depends on.
struct DecodingShape {
  DecodingShape(const PlacedRows& placed, DType wide);

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the comparison's zero for a pointer.
  friend auto operator<=>(const DecodingShape&, const DecodingShape&) = default;

  const Codec* codec;
  std::int64_t columns;
  std::int64_t first_row;  // The lowest that lies in the same place in every plane's grid.
  std::int64_t rows;
  DType dtype;
};

// None if there are too many values for 32-bit indices, or if ragged edges would make it too long to be worth
// compiling.
std::optional<FusedKernel> fuse_decoding(const DecodingShape& shape);

}  // namespace headrace::on_device
