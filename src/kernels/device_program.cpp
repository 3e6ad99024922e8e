#include "headrace/internal/device_program.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/arithmetic.h"

namespace headrace {
namespace {

// Kernels use their widest loads only at such addresses.
constexpr std::uint64_t kAlignment = 16;

std::size_t place_of(int dimension, const Shape& sizes) {
  return dimension < 0 ? sizes.size() + dimension : static_cast<std::size_t>(dimension);
}

std::int64_t product_of(std::span<const std::int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

Shape strides_of(const Shape& sizes, std::int64_t last_stride) {
  Shape strides(sizes.size());
  std::exclusive_scan(sizes.rbegin(), sizes.rend(), strides.rbegin(), last_stride, std::multiplies());
  return strides;
}

void replace(Shape& numbers, std::size_t at, const Shape& with) {
  numbers.insert(numbers.erase(numbers.begin() + static_cast<std::ptrdiff_t>(at)), with.begin(), with.end());
}

}  // namespace

DeviceArray DeviceArray::dense(std::uint64_t offset, DType dtype, Shape sizes) {
  Shape strides = strides_of(sizes, 1);
  return {offset, dtype, std::move(sizes), std::move(strides), {}};
}

DeviceArray DeviceArray::of_constant(std::span<const std::byte> values, DType dtype) {
  return {0, dtype, {std::ssize(values) / element_bytes(dtype)}, {1}, values};
}

DeviceArray DeviceArray::slice(int dimension, std::int64_t first, std::int64_t count, std::int64_t step) const {
  DeviceArray part = *this;
  const std::size_t at = place_of(dimension, sizes);
  part.offset += first * strides[at] * element_bytes(dtype);
  part.sizes[at] = count;
  part.strides[at] *= step;
  return part;
}

DeviceArray DeviceArray::split(int dimension, Shape parts) const {
  DeviceArray finer = *this;
  const std::size_t at = place_of(dimension, sizes);
  if (const auto open = std::ranges::find(parts, -1); open != parts.end()) *open = sizes[at] / -product_of(parts);
  replace(finer.sizes, at, parts);
  replace(finer.strides, at, strides_of(parts, strides[at]));
  return finer;
}

DeviceArray DeviceArray::flattened(int first) const {
  DeviceArray flat = *this;
  const std::size_t at = place_of(first, sizes);
  flat.sizes.resize(at);
  flat.sizes.push_back(product_of(std::span(sizes).subspan(at)));
  flat.strides.resize(at);
  flat.strides.push_back(1);
  return flat;
}

DeviceArray DeviceArray::transposed(int one, int other) const {
  DeviceArray turned = *this;
  for (Shape* numbers : {&turned.sizes, &turned.strides}) {
    std::swap((*numbers)[place_of(one, sizes)], (*numbers)[place_of(other, sizes)]);
  }
  return turned;
}

DeviceArray DeviceArray::as(DType other) const {
  DeviceArray cast = *this;
  const auto rescale = [&](std::int64_t& count) { count = count * element_bytes(dtype) / element_bytes(other); };
  std::for_each(cast.strides.begin(), cast.strides.end() - 1, rescale);
  rescale(cast.sizes.back());
  cast.dtype = other;
  return cast;
}

DeviceArray DeviceProgram::allocate(DType dtype, Shape sizes) {
  const std::uint64_t offset = scratch_offset_ + scratch_bytes_;
  scratch_bytes_ += round_up(product_of(sizes) * element_bytes(dtype), kAlignment);
  return DeviceArray::dense(offset, dtype, std::move(sizes));
}

DeviceArray DeviceProgram::add(DeviceOperation operation, DeviceArray output, std::vector<DeviceArray> inputs,
                               std::int64_t number) {
  steps_.push_back({operation, output, std::move(inputs), number});
  return output;
}

DeviceArray DeviceProgram::copy(const DeviceArray& values, DType dtype) {
  return add(DeviceOperation::kCopy, allocate(dtype, values.sizes), {values});
}

}  // namespace headrace
