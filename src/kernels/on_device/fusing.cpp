#include "kernels/on_device/fusing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "kernels/on_device/ptx_steps.h"

namespace headrace::on_device {
namespace {

// A step's array has up to eight bytes for each value.
constexpr std::int64_t kMostFusedValues = std::int64_t{1} << 27;
constexpr std::size_t kMostInstructions = 4000;
constexpr std::int64_t kWidestStoreBytes = 16;

// The steps are written for made-up offsets, far apart: the planes in turn, the output, and the scratch.
constexpr std::int64_t kAreaBytes = std::int64_t{1} << 40;
constexpr std::int64_t kOutputArea = kMostPlanes * kAreaBytes;
constexpr std::int64_t kScratchArea = kOutputArea + kAreaBytes;

std::int64_t start_of(const DeviceArray& array) { return static_cast<std::int64_t>(array.offset); }

std::int64_t end_of(const DeviceArray& array) {
  std::int64_t last = 0;
  for (std::size_t at = 0; at < array.sizes.size(); ++at) last += (array.sizes[at] - 1) * array.strides[at];
  return start_of(array) + (last + 1) * element_bytes(array.dtype);
}

// Where an offset lies in an array.
struct Location {
  std::vector<Index> indices;  // Always those of one of its values, so that it is safe to work that out.
  Index byte;                  // Within the value.
  std::string is_inside;       // A predicate, or empty if the offset is always inside.
};

// Finds a value by going back through the steps that made it.
class Fuser {
 public:
  explicit Fuser(std::span<const DeviceStep> steps) : steps_(steps) {}

  Ptx& ptx() { return ptx_; }
  const std::string& tables() const { return tables_; }
  bool is_too_long() const { return ptx_.instruction_count() > kMostInstructions; }

  // One value of the array as it is after so many steps. The indices are for a shape that it broadcasts to.
  std::string value_at(const DeviceArray& array, std::span<const Index> indices, std::size_t steps_done) {
    const std::int64_t bytes = element_bytes(array.dtype);
    indices = indices.last(array.sizes.size());
    Index offset = start_of(array);
    for (std::size_t at = 0; at < indices.size(); ++at) {
      if (array.sizes[at] > 1) offset = offset + indices[at] * (array.strides[at] * bytes);
    }
    if (!array.constant.empty()) return from_table(array.constant, offset, bytes);
    if (start_of(array) >= kOutputArea) return written(array, offset, bytes, steps_done).value_or(zero(bytes));
    const std::int64_t plane = start_of(array) / kAreaBytes;
    return load(parameter(fmt::format("plane{}", plane)), offset + -plane * kAreaBytes, bytes);
  }

  std::string parameter(std::string_view name) {
    const std::string generic = ptx_.add("ld.param.u64", {fmt::format("[{}]", name)}, Ptx::Kind::kBits64);
    return ptx_.add("cvta.to.global.u64", {generic}, Ptx::Kind::kBits64);
  }

  std::string address(const std::string& base, const Index& offset) {
    const std::string varying = (offset + -offset.least()).in_register(ptx_);
    return fmt::format("[{}+{}]", ptx_.add("mad.wide.u32", {varying, "1", base}, Ptx::Kind::kBits64), offset.least());
  }

 private:
  std::string zero(std::int64_t bytes) { return ptx_.number(0, register_for(bytes)); }

  std::string load(const std::string& base, const Index& offset, std::int64_t bytes) {
    return ptx_.add(fmt::format("ld.global.nc.u{}", 8 * bytes), {address(base, offset)}, register_for(bytes));
  }

  std::string from_table(std::span<const std::byte> table, const Index& offset, std::int64_t bytes) {
    if (offset.least() == offset.most()) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, &table[offset.least()], bytes);
      return ptx_.number(bits, register_for(bytes));
    }
    const auto [name, is_new] = table_names_.try_emplace(table.data(), fmt::format("table{}", table_names_.size()));
    if (is_new) {
      const std::span numbers(reinterpret_cast<const std::uint8_t*>(table.data()), table.size());
      tables_ +=
          fmt::format(".global .align 8 .b8 {}[{}] = {{{}}};\n", name->second, table.size(), fmt::join(numbers, ", "));
    }
    return load(ptx_.add("mov.u64", {name->second}, Ptx::Kind::kBits64), offset, bytes);
  }

  // The bytes at an offset in `reader`, from the last step that wrote them. None if no step has.
  std::optional<std::string> written(const DeviceArray& reader, const Index& offset, std::int64_t bytes,
                                     std::size_t steps_done) {
    for (std::size_t step = steps_done; step-- > 0 && !is_too_long();) {
      const DeviceArray& output = steps_[step].output;
      if (end_of(output) <= start_of(reader) || end_of(reader) <= start_of(output)) continue;
      const std::int64_t written_bytes = element_bytes(output.dtype);
      if (written_bytes < bytes) {
        const std::int64_t half = bytes / 2;
        const std::string low = written(reader, offset, half, step + 1).value_or(zero(half));
        return join_bytes(ptx_, low, written(reader, offset + half, half, step + 1).value_or(zero(half)), half);
      }
      const std::optional<Location> at = locate(output, offset);
      if (!at) continue;
      const std::string own = bytes_within(ptx_, result_of(step, at->indices), written_bytes, at->byte, bytes);
      const auto earlier = at->is_inside.empty() ? std::nullopt : written(reader, offset, bytes, step);
      if (!earlier) return own;
      return ptx_.add(bytes == 8 ? "selp.b64" : "selp.b32", {own, *earlier, at->is_inside}, register_for(bytes));
    }
    return std::nullopt;
  }

  // None if the offset is never inside.
  std::optional<Location> locate(const DeviceArray& array, const Index& offset) {
    const std::int64_t bytes = element_bytes(array.dtype);
    std::vector<std::size_t> outermost_first;
    for (std::size_t at = 0; at < array.sizes.size(); ++at) {
      if (array.sizes[at] > 1) outermost_first.push_back(at);
    }
    std::ranges::sort(outermost_first, std::greater(), [&](std::size_t at) { return array.strides[at]; });
    Location found{std::vector<Index>(array.sizes.size()), offset + -start_of(array)};
    for (const std::size_t at : outermost_first) {
      const std::int64_t stride = array.strides[at] * bytes;
      // An offset before the array is moved on by whole strides for the division.
      const auto shift = static_cast<std::int64_t>(divide_up(std::max<std::int64_t>(-found.byte.least(), 0), stride));
      const auto [index, rest] = (found.byte + shift * stride).divided(ptx_, stride);
      found.indices[at] = index + -shift;
      found.byte = rest;
      if (!confine(found.indices[at], array.sizes[at], found.is_inside)) return std::nullopt;
    }
    return confine(found.byte, bytes, found.is_inside) ? std::optional(found) : std::nullopt;
  }

  // Keeps the index in [0, end), and adds to the predicate that it was there. False if it never is.
  bool confine(Index& index, std::int64_t end, std::string& is_inside) {
    if (index.most() < 0 || index.least() >= end) return false;
    if (index.least() >= 0 && index.most() < end) return true;
    // Without its sign, a negative index is too large.
    const std::string value = index.in_register(ptx_);
    const std::string fits = ptx_.add("setp.lt.u32", {value, std::to_string(end)}, Ptx::Kind::kPredicate);
    is_inside = is_inside.empty() ? fits : ptx_.add("and.pred", {is_inside, fits}, Ptx::Kind::kPredicate);
    index = Index(ptx_.add("min.u32", {value, std::to_string(end - 1)}), end - 1);
    return true;
  }

  std::string result_of(std::size_t number, std::vector<Index> indices) {
    const DeviceStep& step = steps_[number];
    if (step.operation == DeviceOperation::kSelect) {
      Index& chosen = indices[step.number];
      chosen = Index(value_at(step.inputs[1], {&chosen, 1}, number), step.inputs[0].sizes[step.number] - 1);
      return value_at(step.inputs[0], indices, number);
    }
    std::vector<std::string> inputs;
    inputs.reserve(step.inputs.size());
    for (const DeviceArray& input : step.inputs) inputs.push_back(value_at(input, indices, number));
    return apply_step(ptx_, step, inputs);
  }

  std::span<const DeviceStep> steps_;
  Ptx ptx_;
  std::map<const std::byte*, std::string> table_names_;
  std::string tables_;  // Their declarations.
};

// Threads from `count` on end here.
Index thread_number(Ptx& ptx, std::int64_t count) {
  const std::string number =
      ptx.add("mad.lo.u32", {ptx.add("mov.u32", {"%ctaid.x"}), std::to_string(FusedKernel::kThreadsPerBlock),
                             ptx.add("mov.u32", {"%tid.x"})});
  ptx.add_line(fmt::format("@{} ret", ptx.add("setp.ge.u32", {number, std::to_string(count)}, Ptx::Kind::kPredicate)));
  return {number, count - 1};
}

// Neighbouring values of `bytes` each go out in one instruction.
void store_values(Ptx& ptx, const std::string& address, std::vector<std::string> values, std::int64_t bytes) {
  if (bytes == 2 && values.size() > 1) {
    for (std::size_t at = 0; at < values.size() / 2; ++at) {
      values[at] = join_bytes(ptx, values[2 * at], values[2 * at + 1], bytes);
    }
    values.resize(values.size() / 2);
    bytes = 4;
  }
  ptx.add_line(values.size() == 1
                   ? fmt::format("st.global.b{} {}, {}", 8 * bytes, address, values[0])
                   : fmt::format("st.global.v{}.b32 {}, {{{}}}", values.size(), address, fmt::join(values, ", ")));
}

}  // namespace

DecodingShape::DecodingShape(const PlacedRows& placed, DType wide)
    : codec(placed.codec), columns(placed.columns), rows(placed.rows), dtype(wide) {
  std::int64_t period = 1;
  for (const Plane& plane : codec->encoding().planes) {
    if (plane.block_rows != kWholeDimension) period = std::lcm(period, plane.block_rows);
  }
  first_row = placed.first_row % period;
}

std::optional<FusedKernel> fuse_decoding(const DecodingShape& shape) {
  const std::int64_t count = shape.rows * shape.columns;
  const std::int64_t bytes = element_bytes(shape.dtype);
  if (count > kMostFusedValues || (bytes != 2 && bytes != 4)) return std::nullopt;
  PlacedRows rows{shape.codec, {}, shape.columns, shape.first_row, shape.rows};
  std::string parameters;
  for (std::size_t plane = 0; plane < shape.codec->encoding().planes.size(); ++plane) {
    rows.planes[plane] = plane * kAreaBytes;
    parameters += fmt::format(".param .u64 plane{}, ", plane);
  }
  const DeviceArray output = DeviceArray::dense(kOutputArea, shape.dtype, {shape.rows, shape.columns});
  DeviceProgram program(kScratchArea);
  if (!shape.codec->decode_on_device(program, rows, output)) return std::nullopt;

  Fuser fuser(program.steps());
  const std::int64_t per_thread = std::gcd(shape.columns, kWidestStoreBytes / bytes);
  const Index first = thread_number(fuser.ptx(), count / per_thread) * per_thread;
  std::vector<std::string> values;
  for (std::int64_t at = 0; at < per_thread; ++at) {
    const Index index = first + at;
    values.push_back(fuser.value_at(output.flattened(0), {&index, 1}, program.steps().size()));
  }
  if (fuser.is_too_long()) return std::nullopt;
  store_values(fuser.ptx(), fuser.address(fuser.parameter("output"), first * bytes), values, bytes);
  // The driver compiles it for any later GPU. Rounding to bfloat16 came with compute capability 8.0.
  return FusedKernel{
      fmt::format(
          ".version 7.0\n.target sm_{}\n.address_size 64\n{}.visible .entry {}({}.param .u64 output)\n{{\n{}}}\n",
          shape.dtype == DType::kBF16 ? 80 : 60, fuser.tables(), FusedKernel::kName, parameters, fuser.ptx().text()),
      static_cast<unsigned>(divide_up(count / per_thread, FusedKernel::kThreadsPerBlock))};
}

}  // namespace headrace::on_device
