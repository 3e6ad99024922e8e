#include "headrace/dlpack.h"

#include <fmt/format.h>

#include "headrace/error.h"
#include "headrace/internal/arrangement.h"

namespace headrace {
namespace {

// The layout of DLManagedTensor, which DLPack has frozen.
struct ManagedTensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
  void* context;
  void (*deleter)(ManagedTensor*);
};

constexpr std::int32_t kCpuDevice = 1;

struct Export {
  Lease lease;
  Shape shape;
  Shape strides;
  ManagedTensor tensor{};
};

std::uint8_t type_code(DType dtype) {
  using enum DType;
  constexpr std::pair<DType, std::uint8_t> kCodes[] = {
      {kI8, 0},      {kI16, 0},         {kI32, 0},     {kI64, 0},         {kU8, 1},     {kU16, 1}, {kU32, 1},
      {kU64, 1},     {kF16, 2},         {kF32, 2},     {kF64, 2},         {kBF16, 4},   {kC64, 5}, {kBool, 6},
      {kF8E4M3, 10}, {kF8E4M3Fnuz, 11}, {kF8E5M2, 12}, {kF8E5M2Fnuz, 13}, {kF8E8M0, 14}};
  for (const auto& [known, code] : kCodes) {
    if (known == dtype) return code;
  }
  throw ArgumentError(fmt::format("{} is narrower than a byte. Export its bytes as uint8.", dtype_name(dtype)));
}

}  // namespace

DLManagedTensor* to_dlpack(Lease lease, DType dtype, const Shape& shape) {
  const std::uint8_t code = type_code(dtype);
  if (stored_bytes({dtype}, shape) != lease.bytes().size()) {
    throw ArgumentError(
        fmt::format("A lease of {} bytes is not {} values of {}. Pass the dtype and shape it was taken in.",
                    lease.bytes().size(), format_shape(shape), dtype_name(dtype)));
  }
  auto held = std::make_unique<Export>(Export{std::move(lease), shape, internal::row_major(shape).strides});
  held->tensor = {.data = held->lease.bytes().data(),
                  .device_type = kCpuDevice,
                  .rank = static_cast<std::int32_t>(shape.size()),
                  .type_code = code,
                  .bits = static_cast<std::uint8_t>(8 * element_bytes(dtype)),
                  .lanes = 1,
                  .shape = held->shape.data(),
                  .strides = held->strides.data(),
                  .context = held.get(),
                  .deleter = [](ManagedTensor* tensor) { delete static_cast<Export*>(tensor->context); }};
  return reinterpret_cast<DLManagedTensor*>(&held.release()->tensor);
}

}  // namespace headrace
