// Element types and shapes. Everything here is a pure function.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace {

// The element types of the safetensors format, in that format's order of rank.
enum class DType : std::uint8_t {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
  // No file holds this type, and no tensor has it. As a `storage_dtype` it asks for blocks of about 4 bits a value.
  kInt4,
};
// Of the types that files hold.
inline constexpr int kDTypeCount = static_cast<int>(DType::kU64) + 1;

int element_bits(DType dtype);
// Rounded up to one for the 4- and 6-bit types.
int element_bytes(DType dtype);
// True for the real floating-point types, of any width.
bool is_floating(DType dtype);

// The name in a safetensors header, such as "BF16". Empty for kInt4.
std::string_view header_name(DType dtype);
// PyTorch's name without its prefix, such as "bfloat16". The 6-bit types have such a name but no PyTorch type.
std::string_view dtype_name(DType dtype);

std::optional<DType> dtype_from_header_name(std::string_view name);
// Reads a dtype as people write it, in any letter case: "bfloat16", "torch.bfloat16", "bf16", "fp8", "e5m2".
// Throws ArgumentError.
DType parse_dtype(std::string_view text);

using Shape = std::vector<std::int64_t>;

// Throws ArgumentError if a dimension is negative or the product overflows.
std::int64_t element_count(const Shape& shape);
// "[768, 3072]".
std::string format_shape(const Shape& shape);

// How many leading dimensions number the rows when a tensor is treated as a matrix. Rows are the unit of streaming and
// of fp8 scales. A row is the last dimension, joined with those before it while it has fewer than 64 elements, but
// never with the first: a convolution's row is one output channel, and a stack of matrices keeps their rows.
// A vector's rows are its elements.
std::size_t row_dimensions(const Shape& shape);
// The number of elements in one such row.
std::int64_t row_length(const Shape& shape);

}  // namespace headrace
