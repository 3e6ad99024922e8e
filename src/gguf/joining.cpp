#include "gguf/joining.h"

#include <algorithm>

#include "headrace/internal/arrangement.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/formats.h"

namespace headrace::gguf {
namespace {

DType exact_dtype(std::span<const StoredTensor> tensors) {
  const auto is_as_first = [&](const StoredTensor& each) { return each.format == tensors.front().format; };
  return std::ranges::all_of(tensors, is_as_first) ? value_dtype(tensors.front().format) : DType::kF32;
}

StoredWeight of_parts(std::string name, Shape shape, std::vector<StoredRows> parts, DType dtype) {
  const auto row_bytes = [&](const StoredRows& part) {
    return stored_row_bytes(part.format, row_length(part.format, shape));
  };
  StorageFormat widest = std::ranges::max_element(parts, {}, row_bytes)->format;
  if (is_plain(widest)) widest = {dtype};
  return {std::move(name), std::move(shape), widest, std::move(parts), dtype};
}

StoredWeight whole(std::string name, const StoredTensor& tensor) {
  return of_parts(std::move(name), tensor.shape, {tensor.as_rows(row_length(tensor.format, tensor.shape))},
                  value_dtype(tensor.format));
}

}  // namespace

StoredWeight concatenated(std::string name, Shape shape, std::vector<StoredTensor> tensors) {
  if (tensors.size() == 1) return whole(std::move(name), {std::move(shape), tensors[0].format, tensors[0].extent});
  // The store joins the short rows of a stack into longer ones, which would cross from one tensor into the next. Such
  // stacks, which only toy models have, are computed like vectors, an entry at a time.
  const std::int64_t columns = shape.back();
  if (shape.size() == 1 || row_length(shape) != columns) {
    const std::int64_t runs = shape.size() == 1 ? 1 : shape.front();
    const std::int64_t tensors_a_run = std::ssize(tensors) / runs;
    const auto compute = [tensors = std::move(tensors), tensors_a_run](std::int64_t run) {
      std::vector<float> values;
      for (const StoredTensor& each : std::span(tensors).subspan(run * tensors_a_run, tensors_a_run)) {
        std::ranges::copy(each.values(), std::back_inserter(values));
      }
      return values;
    };
    return whole(std::move(name), computed_tensor(std::move(shape), runs, compute));
  }
  std::vector<StoredRows> parts;
  for (const StoredTensor& tensor : tensors) {
    StoredRows rows = tensor.as_rows(columns);
    Extent* const last = parts.empty() || parts.back().format != rows.format ? nullptr : &parts.back().planes.front();
    if (last != nullptr && last->source == tensor.extent.source && last->offset + last->bytes == tensor.extent.offset) {
      last->bytes += tensor.extent.bytes;
      parts.back().rows += rows.rows;
    } else {
      parts.push_back(std::move(rows));
    }
  }
  return of_parts(std::move(name), std::move(shape), std::move(parts), exact_dtype(tensors));
}

StoredWeight alternated(std::string name, Shape shape, std::vector<StoredTensor> tensors) {
  const std::int64_t pairs = std::ssize(tensors) / 2;
  if (tensors.front().shape.size() == 1) {
    const auto compute = [tensors = std::move(tensors)](std::int64_t pair) {
      const std::vector<float> even = tensors[2 * pair].values();
      const std::vector<float> odd = tensors[2 * pair + 1].values();
      std::vector<float> values(2 * even.size());
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = (i % 2 == 0 ? even : odd)[i / 2];
      return values;
    };
    return whole(std::move(name), computed_tensor(std::move(shape), pairs, compute));
  }
  std::vector<StoredRows> parts;
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const StoredTensor& even = tensors[2 * pair];
    const StoredTensor& odd = tensors[2 * pair + 1];
    parts.push_back({alternating_rows_format(even.format, odd.format), 2 * even.shape[0], {even.extent, odd.extent}});
  }
  return of_parts(std::move(name), std::move(shape), std::move(parts), exact_dtype(tensors));
}

StoredWeight unpaired(std::string name, const StoredTensor& tensor, std::int64_t head_size) {
  if (tensor.shape.size() == 2) {
    const StoredRows rows{paired_rows_format(tensor.format, head_size), tensor.shape[0], {tensor.extent}};
    return of_parts(std::move(name), tensor.shape, {rows}, value_dtype(tensor.format));
  }
  const auto compute = [tensor, head_size](std::int64_t /*run*/) {
    const std::vector<float> stored = tensor.values();
    std::vector<float> values(stored.size());
    for (std::int64_t i = 0; i < std::ssize(stored); ++i) {
      const std::int64_t in_head = i % head_size;
      values[i - in_head + in_head % 2 * (head_size / 2) + in_head / 2] = stored[i];
    }
    return values;
  };
  return whole(std::move(name), computed_tensor(tensor.shape, 1, compute));
}

StoredWeight less_one(std::string name, const StoredTensor& vector) {
  const auto compute = [vector](std::int64_t /*run*/) {
    std::vector<float> values = vector.values();
    for (float& value : values) value -= 1;
    return values;
  };
  return whole(std::move(name), computed_tensor(vector.shape, 1, compute));
}

StoredWeight reshaped(StoredWeight weight, const Shape& shape) {
  const StorageFormat format = weight.format;
  if (!is_plain(format) && (shape.empty() || shape.back() % encoding_of(format).column_step() != 0)) {
    weight.view = internal::row_major(shape);
    return weight;
  }
  return whole(std::move(weight.name), {shape, format, weight.parts.front().planes.front()});
}

}  // namespace headrace::gguf
