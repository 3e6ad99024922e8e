// Which values share a scale, and the weight that codes and scales make together.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/internal/grouped_formats.h"
#include "quantized/layer.h"

namespace headrace::quantized {

// A weight as one matrix, or as a stack of experts. A convolution's kernel is a matrix with a row for each output.
struct Matrices {
  Matrices(Shape shape, bool is_stack);

  Shape shape;
  bool is_stack;
  std::int64_t count;
  std::int64_t rows;
  std::int64_t columns;
};

// For codes that have the weight's shape, but for holding `per_byte` values in each byte.
Matrices matrices_of(const Layer& layer, const RawTensor& scales, int per_byte = 1);

struct Group {
  std::int64_t rows = 1;
  std::int64_t columns = kWholeDimension;

  friend bool operator==(const Group&, const Group&) = default;
};
inline constexpr Group kEachRow;
inline constexpr Group kEachColumn{kWholeDimension, 1};
inline constexpr Group kWholeMatrix{kWholeDimension, kWholeDimension};
inline constexpr Group kMicroscalingBlock{1, 32};

// How many groups of this size cover a dimension.
std::int64_t group_count(std::int64_t length, std::int64_t group);

bool fits(Group group, const RawTensor& scales, const Matrices& matrices);
// The declared group that the shape of the scales fits. If none is declared, the one that the shape leaves no doubt of:
// partial blocks at the edges would look like smaller blocks. Throws Unreadable.
Group group_of(const Layer& layer, const RawTensor& scales, const Matrices& matrices, std::span<const Group> declared);

// The values of a tensor that gives each input's group. Throws Unreadable unless all are below `groups`.
std::vector<std::int32_t> group_indexes(const Layer& layer, const RawTensor& tensor, std::int64_t inputs,
                                        std::int64_t groups);
// Whether each input's group is its position divided by `size`.
bool are_in_order(std::span<const std::int32_t> indexes, std::int64_t size);

// Bytes are powers of two. Throws Unreadable for a type that no scale has.
DType scale_dtype(Layer& layer, const RawTensor& scales);
// One float32, or one for each expert. Throws Unreadable.
Extent factor_extent(const Layer& layer, const RawTensor& factor, const Matrices& matrices);

// With one part for each matrix. A plane has the bytes of all the matrices in turn, or those of one, which they share.
StoredWeight weight_of(const Layer& layer, const Matrices& matrices, StorageFormat format,
                       std::span<const Extent> planes);
QuantizedWeight grouped_weight(const Layer& layer, std::string_view maker, const Matrices& matrices,
                               const GroupedLayout& layout, std::span<const Extent> planes);

// For a layer whose codes are fp8 or int8, or pairs of E2M1 if `codes` says so. A factor is optional.
struct Scaled {
  std::string_view maker;
  Codes codes;
  const RawTensor& scales;
  std::span<const Group> groups{};
  Factor factor = Factor::kNone;
  const RawTensor* factor_tensor = nullptr;
};
QuantizedWeight scaled_weight(Layer& layer, const Scaled& scaled);
// For fp8 or int8.
Codes byte_codes(DType dtype);

}  // namespace headrace::quantized
