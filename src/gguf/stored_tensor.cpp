#include "gguf/stored_tensor.h"

#include <algorithm>
#include <cstring>

#include "headrace/internal/codec.h"

namespace headrace::gguf {
namespace {

class ComputedSource final : public WeightSource {
 public:
  ComputedSource(std::uint64_t run_bytes, std::function<std::vector<float>(std::int64_t)> compute)
      : run_bytes_(run_bytes), compute_(std::move(compute)) {}

  void read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                     Transfer /*transfer*/) const override {
    for (std::size_t done = 0; done < needed_bytes;) {
      const std::vector<float> run = compute_(static_cast<std::int64_t>((offset + done) / run_bytes_));
      const auto rest = std::as_bytes(std::span(run)).subspan((offset + done) % run_bytes_);
      const std::size_t bytes = std::min(rest.size(), needed_bytes - done);
      std::memcpy(&buffer[done], rest.data(), bytes);
      done += bytes;
    }
  }

 private:
  std::uint64_t run_bytes_;
  std::function<std::vector<float>(std::int64_t)> compute_;
};

}  // namespace

StoredTensor StoredTensor::entries(std::int64_t first, std::int64_t count) const {
  StoredTensor part = *this;
  part.shape.front() = first;
  part.extent.offset += stored_bytes(format, part.shape);
  part.shape.front() = count;
  part.extent.bytes = stored_bytes(format, part.shape);
  return part;
}

StoredTensor StoredTensor::entry(std::int64_t index) const {
  StoredTensor part = entries(index, 1);
  part.shape.erase(part.shape.begin());
  return part;
}

StoredRows StoredTensor::as_rows(std::int64_t columns) const {
  return {format, columns == 0 ? 0 : element_count(shape) / columns, {extent}};
}

std::vector<float> StoredTensor::values() const {
  std::vector<std::byte> bytes(extent.bytes);
  extent.source->read_at_least(extent.offset, bytes, bytes.size(), Transfer::kBuffered);
  std::vector<float> result(element_count(shape));
  const EncodedRows row = encoded_rows(bytes.data(), format, 1, std::ssize(result));
  row.codec->convert(row, result.data(), {DType::kF32}, 1, Overflow::kAsPyTorch);
  return result;
}

StoredTensor computed_tensor(Shape shape, std::int64_t runs, std::function<std::vector<float>(std::int64_t)> compute) {
  const std::uint64_t bytes = stored_bytes({DType::kF32}, shape);
  return {
      std::move(shape), {DType::kF32}, {std::make_shared<ComputedSource>(bytes / runs, std::move(compute)), 0, bytes}};
}

}  // namespace headrace::gguf
