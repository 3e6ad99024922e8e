// The formats of quantized safetensors checkpoints, in which codes, scales and zero points are separate tensors. A
// value is `scale * (code - zero)`, and a group is the values that share a scale. Equal arguments give equal formats,
// which last as long as the process. Every function is thread-safe, and throws ArgumentError for a layout that has no
// codec.
#pragma once

#include <cstdint>

#include "headrace/internal/encoding.h"

namespace headrace {

enum class Codes : std::uint8_t {
  kFloat8E4M3,
  kFloat8E5M2,
  kInt8,
  kPacked,        // Unsigned integers in a stream of bits, lowest first. A row is whole 32-bit words.
  kE2M1,          // Floats of 4 bits. The first of a pair is in the low half of its byte.
  kNormalFloat4,  // bitsandbytes' NF4. The first of a pair is in the high half of its byte.
  kFloat4,        // bitsandbytes' FP4, in the same order.
  kE2M1Down,      // As kE2M1, but a pair is in two rows of one column.
};

// Each is stored as the codes are. Without them the zero of packed codes is 2^(bits - 1), and that of others is 0.
enum class Zeros : std::uint8_t {
  kNone,
  kInt8,    // For int8 codes: one for each scale.
  kPacked,  // For packed codes of 2, 4 or 8 bits: a word holds those of consecutive rows, as [rows * bits / 32,
            // groups].
};

// What is done to every scale of a weight.
enum class Factor : std::uint8_t {
  kNone,
  kMultiplier,  // It is multiplied by one float32.
  kDivisor,     // It is divided by one float32.
  kOver127,
};

// A weight of [outputs, inputs]. Its planes are the codes, the scales, and then whichever it has of the zeros, the
// factor's float32, and each column's group as int32.
struct GroupedLayout {
  Codes codes = Codes::kInt8;
  int bits = 8;                 // Of a code. Packed ones have from 2 to 8.
  DType scale = DType::kF32;    // Or float16, bfloat16, float8_e4m3fn, or float8_e8m0fnu for 2^(byte - 127).
  std::int64_t group_rows = 1;  // Each may be kWholeDimension. A group at an edge may be partial.
  std::int64_t group_columns = kWholeDimension;
  Zeros zeros = Zeros::kNone;
  Factor factor = Factor::kNone;
  // If a plane gives each column's group, how many groups a row has. `group_columns` is then kWholeDimension.
  std::int64_t scattered_groups = 0;
};
StorageFormat grouped_format(const GroupedLayout& layout);

enum class Packing : std::uint8_t {
  kGptq,    // Zeros are stored less one.
  kGptqV2,  // Zeros are stored as they are.
  kAwq,
};

// A weight that rests as [inputs, outputs], so a model sees it transposed. Its planes are the tensors qweight, scales
// and qzeros, and g_idx if the groups are scattered.
struct TransposedLayout {
  Packing packing = Packing::kGptq;
  int bits = 4;                   // 2, 3, 4 or 8 for GPTQ, and 4 for AWQ.
  DType scale = DType::kF16;      // Or bfloat16 or float32.
  std::int64_t group_rows = 128;  // It may be kWholeDimension. The last group may be partial.
  // If g_idx does not give the groups in order, how many there are. `group_rows` is then kWholeDimension.
  std::int64_t scattered_groups = 0;
  // Whether the weight's rows are a multiple of 32, as 3 bits and the integer kernels need. If not, GPTQ's must fill
  // whole words.
  bool has_rows_in_32s = true;
};
// The outputs must fill whole words of qzeros, and be a multiple of 32 for 3 bits.
StorageFormat transposed_format(const TransposedLayout& layout);

// A weight whose left and right halves are two weights of one shape, in transposed formats. Its planes are those of the
// left half and then those of the right.
StorageFormat side_by_side_format(StorageFormat left, StorageFormat right);

}  // namespace headrace
