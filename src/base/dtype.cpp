#include "headrace/dtype.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/ascii.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {
namespace {

struct Traits {
  std::string_view header_name;
  std::string_view name;
  int bits;
  bool floating;
};

constexpr std::array<Traits, kDTypeCount + 1> kTraits{{
    {"BOOL", "bool", 8, false},
    {"F4", "float4_e2m1fn_x2", 4, true},
    {"F6_E2M3", "float6_e2m3fn", 6, true},
    {"F6_E3M2", "float6_e3m2fn", 6, true},
    {"U8", "uint8", 8, false},
    {"I8", "int8", 8, false},
    {"F8_E5M2", "float8_e5m2", 8, true},
    {"F8_E4M3", "float8_e4m3fn", 8, true},
    {"F8_E8M0", "float8_e8m0fnu", 8, true},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8, true},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8, true},
    {"I16", "int16", 16, false},
    {"U16", "uint16", 16, false},
    {"F16", "float16", 16, true},
    {"BF16", "bfloat16", 16, true},
    {"I32", "int32", 32, false},
    {"U32", "uint32", 32, false},
    {"F32", "float32", 32, true},
    {"C64", "complex64", 64, false},
    {"F64", "float64", 64, true},
    {"I64", "int64", 64, false},
    {"U64", "uint64", 64, false},
    {"", "int4", 4, false},
}};

constexpr std::array<std::pair<std::string_view, DType>, 14> kNicknames{{
    {"fp64", DType::kF64},
    {"double", DType::kF64},
    {"fp32", DType::kF32},
    {"float", DType::kF32},
    {"fp16", DType::kF16},
    {"half", DType::kF16},
    {"fp8", DType::kF8E4M3},
    {"float8", DType::kF8E4M3},
    {"e4m3", DType::kF8E4M3},
    {"fp8_e4m3", DType::kF8E4M3},
    {"float8_e4m3", DType::kF8E4M3},
    {"e5m2", DType::kF8E5M2},
    {"fp8_e5m2", DType::kF8E5M2},
    {"int4", DType::kInt4},
}};

const Traits& traits(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)); }

}  // namespace

int element_bits(DType dtype) { return traits(dtype).bits; }
int element_bytes(DType dtype) { return (traits(dtype).bits + 7) / 8; }
bool is_floating(DType dtype) { return traits(dtype).floating; }
std::string_view header_name(DType dtype) { return traits(dtype).header_name; }
std::string_view dtype_name(DType dtype) { return traits(dtype).name; }

std::optional<DType> dtype_from_header_name(std::string_view name) {
  for (int i = 0; i < kDTypeCount; ++i) {
    if (kTraits[i].header_name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

DType parse_dtype(std::string_view text) {
  std::string name = lower_case(trimmed(text));
  if (name.starts_with("torch.")) name.erase(0, 6);
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name == kTraits[i].name || name == lower_case(kTraits[i].header_name)) return static_cast<DType>(i);
  }
  for (const auto& [nickname, dtype] : kNicknames) {
    if (name == nickname) return dtype;
  }
  throw ArgumentError(fmt::format(
      "{} is not a dtype that headrace knows. Use float32, bfloat16, float16, float8_e4m3fn, float8_e5m2, int8 or "
      "int4.",
      in_quotes(text)));
}

std::int64_t element_count(const Shape& shape) {
  const bool empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
  std::int64_t count = empty ? 0 : 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) {
      throw ArgumentError(fmt::format("No tensor can have the shape {}. Check its dimensions.", format_shape(shape)));
    }
  }
  return count;
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::size_t row_dimensions(const Shape& shape) {
  if (shape.size() < 2) return shape.size();
  constexpr std::int64_t kShortestRow = 64;
  std::size_t leading = shape.size() - 1;
  for (std::int64_t length = shape.back(); leading > 1 && length < kShortestRow;) {
    length *= std::min(shape[--leading], kShortestRow);
  }
  return leading;
}

std::int64_t row_length(const Shape& shape) {
  return element_count(Shape(shape.begin() + static_cast<std::ptrdiff_t>(row_dimensions(shape)), shape.end()));
}

}  // namespace headrace
