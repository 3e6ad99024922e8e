#include "kernels/on_device/ptx_steps.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "headrace/error.h"

namespace headrace::on_device {
namespace {

using Kind = Ptx::Kind;

[[noreturn]] void refuse_dtype(DType dtype) {
  throw HeadraceError(
      fmt::format("A fused kernel cannot do this step in {}. Report it as a fault of headrace.", dtype_name(dtype)));
}

std::string float_literal(float value) { return fmt::format("0f{:08X}", std::bit_cast<std::uint32_t>(value)); }

std::string lowest_bytes(Ptx& ptx, const std::string& value, std::int64_t count) {
  return count >= 4 ? value : ptx.add("and.b32", {value, std::to_string((1 << 8 * count) - 1)});
}

std::string as_integer(Ptx& ptx, const std::string& bits, DType dtype) {
  if (dtype != DType::kU8 && dtype != DType::kI8 && dtype != DType::kI32) refuse_dtype(dtype);
  return dtype == DType::kI8 ? ptx.add("cvt.s32.s8", {bits}) : bits;
}

// The seven low bits are those of a float16 whose exponent is 8 too small. All ones there stand for NaN.
std::string e4m3_as_float(Ptx& ptx, const std::string& bits) {
  const std::string magnitude = ptx.add("and.b32", {bits, "127"});
  const std::string sign = ptx.add("shl.b32", {ptx.add("and.b32", {bits, "128"}), "8"});
  const std::string small = ptx.add("cvt.f32.f16", {ptx.add("mad.lo.u32", {magnitude, "128", sign})});
  const std::string is_nan = ptx.add("setp.eq.u32", {magnitude, "127"}, Kind::kPredicate);
  return ptx.add("selp.b32", {"0x7FC00000", ptx.add("mul.rn.f32", {small, float_literal(256)}), is_nan});
}

std::string as_float(Ptx& ptx, const std::string& bits, DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return bits;
    case DType::kBF16:
      return ptx.add("shl.b32", {bits, "16"});
    case DType::kF16:
      return ptx.add("cvt.f32.f16", {bits});
    case DType::kF8E5M2:
      return ptx.add("cvt.f32.f16", {ptx.add("shl.b32", {bits, "8"})});
    case DType::kF8E4M3:
      return e4m3_as_float(ptx, bits);
    default:
      return ptx.add("cvt.rn.f32.s32", {as_integer(ptx, bits, dtype)});
  }
}

std::string rounded_to(Ptx& ptx, const std::string& value, DType dtype) {
  if (dtype == DType::kF32) return value;
  if (dtype != DType::kF16 && dtype != DType::kBF16) refuse_dtype(dtype);
  const char* const rounding = dtype == DType::kF16 ? "cvt.rn.f16.f32" : "cvt.rn.bf16.f32";
  return ptx.add("cvt.u32.u16", {ptx.add(rounding, {value}, Kind::kBits16)});
}

std::string in_floats(Ptx& ptx, const DeviceStep& step, std::span<const std::string> inputs) {
  const auto input = [&](std::size_t at) { return as_float(ptx, inputs[at], step.inputs[at].dtype); };
  switch (step.operation) {
    case DeviceOperation::kCopy:
      return input(0);
    case DeviceOperation::kAdd:
      return ptx.add("fma.rn.f32", {input(1), float_literal(static_cast<float>(step.number)), input(0)});
    case DeviceOperation::kMultiply:
      return ptx.add("mul.rn.f32", {input(0), input(1)});
    case DeviceOperation::kDivide:
      return ptx.add("div.rn.f32", {input(0), input(1)});
    case DeviceOperation::kMultiplyAdd:
      return ptx.add("fma.rn.f32", {input(0), input(1), input(2)});
    default:
      refuse_dtype(step.output.dtype);
  }
}

std::string in_integers(Ptx& ptx, const DeviceStep& step, std::span<const std::string> inputs) {
  const auto input = [&](std::size_t at) { return as_integer(ptx, inputs[at], step.inputs[at].dtype); };
  const std::string number = std::to_string(static_cast<std::int32_t>(step.number));
  switch (step.operation) {
    case DeviceOperation::kCopy:
      return input(0);
    case DeviceOperation::kShift:
      return ptx.add("shr.s32", {input(0), input(1)});
    case DeviceOperation::kMask:
      return ptx.add("and.b32", {input(0), number});
    case DeviceOperation::kAddNumber:
      return ptx.add("add.s32", {input(0), number});
    case DeviceOperation::kAdd:
      return ptx.add("mad.lo.s32", {input(1), number, input(0)});
    case DeviceOperation::kClamp:
      return ptx.add("min.s32", {ptx.add("max.s32", {input(0), "0"}), number});
    default:
      refuse_dtype(step.output.dtype);
  }
}

}  // namespace

std::string apply_step(Ptx& ptx, const DeviceStep& step, std::span<const std::string> inputs) {
  const DType dtype = step.output.dtype;
  if (is_floating(dtype)) return rounded_to(ptx, in_floats(ptx, step, inputs), dtype);
  if (dtype != DType::kI64) return lowest_bytes(ptx, in_integers(ptx, step, inputs), element_bytes(dtype));
  if (step.operation != DeviceOperation::kShift) refuse_dtype(dtype);
  return ptx.add("shr.s64", {inputs[0], ptx.add("cvt.u32.u64", {inputs[1]})}, Kind::kBits64);
}

std::string bytes_within(Ptx& ptx, std::string value, std::int64_t bytes, const Index& first, std::int64_t count) {
  if (count == bytes) return value;
  value = ptx.add(bytes == 8 ? "shr.u64" : "shr.u32", {value, (first * 8).in_register(ptx)}, register_for(bytes));
  return lowest_bytes(ptx, bytes == 8 ? ptx.add("cvt.u32.u64", {value}) : value, count);
}

std::string join_bytes(Ptx& ptx, const std::string& low, const std::string& high, std::int64_t bytes) {
  if (bytes == 4) return ptx.add("mov.b64", {fmt::format("{{{}, {}}}", low, high)}, Kind::kBits64);
  return ptx.add("or.b32", {low, ptx.add("shl.b32", {high, std::to_string(8 * bytes)})});
}

}  // namespace headrace::on_device
