#include "checkpoint/shard_file.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/on_exit.h"
#include "checkpoint/header.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/quantizing.h"

namespace headrace {
namespace {

std::uint64_t bytes_of(const OutgoingTensor& tensor) { return tensor_bytes(tensor.format, tensor.shape).value_or(0); }

}  // namespace

std::vector<Shard> split_into_shards(std::span<const OutgoingTensor> tensors, std::uint64_t max_shard_bytes) {
  std::vector<Shard> shards;
  Shard open;
  std::uint64_t open_bytes = 0;
  for (const OutgoingTensor& tensor : tensors) {
    const std::uint64_t bytes = bytes_of(tensor);
    if (bytes > max_shard_bytes) {
      shards.push_back({&tensor});
      continue;
    }
    if (open_bytes + bytes > max_shard_bytes) {
      shards.push_back(std::exchange(open, {}));
      open_bytes = 0;
    }
    open.push_back(&tensor);
    open_bytes += bytes;
  }
  if (!open.empty() || shards.empty()) shards.push_back(std::move(open));
  return shards;
}

ShardWriter::ShardWriter(std::span<const OutgoingTensor> tensors, const Progress& progress) : progress_(progress) {
  std::uint64_t largest_unit = 0;
  for (const OutgoingTensor& tensor : tensors) {
    total_bytes_ += bytes_of(tensor);
    largest_unit = std::max(largest_unit, unit_bytes(tensor.format, tensor.shape));
  }
  // A flush leaves less than one aligned block behind, and then a unit must fit.
  buffer_bytes_ =
      round_up(std::max(std::min(total_bytes_, 4 * kMiB), largest_unit + kDirectAlignment), kDirectAlignment);
  memory_ = std::make_unique<HugePages>(kBuffers * buffer_bytes_);
}

std::span<std::byte> ShardWriter::buffer(std::size_t index) const {
  return memory_->bytes().subspan(index * buffer_bytes_, buffer_bytes_);
}

void ShardWriter::write(Shard shard, const std::map<std::string, std::string>& metadata, WritableFile& file) {
  // The widest types come first, so that every tensor is aligned for its own.
  const auto type_in_file = [](const OutgoingTensor* t) { return is_plain(t->format) ? t->format.dtype : DType::kU8; };
  std::stable_sort(shard.begin(), shard.end(), [&](auto* a, auto* b) { return type_in_file(a) > type_in_file(b); });
  Header header{{}, metadata};
  std::uint64_t data_bytes = 0;
  for (const OutgoingTensor* tensor : shard) {
    header.tensors.push_back({tensor->name, tensor->format, tensor->shape, nullptr, data_bytes, bytes_of(*tensor)});
    data_bytes += header.tensors.back().bytes;
  }
  const std::string start = encode_header(std::move(header));
  file.reserve(0, start.size() + data_bytes);

  const OnExit wait_for_writes([&] { writes_ = {}; });
  file_offset_ = filled_bytes_ = 0;
  append(file, start.size(), 1, [&](std::uint64_t offset, std::span<std::byte> destination) {
    std::memcpy(destination.data(), start.data() + offset, destination.size());
    return 0;
  });
  for (const OutgoingTensor* tensor : shard) {
    if (bytes_of(*tensor) == 0) continue;
    const ByteWriter fill = tensor->open();
    const auto fill_and_count = [&](std::uint64_t offset, std::span<std::byte> destination) {
      done_bytes_ += destination.size();
      try {
        return fill(offset, destination);
      } catch (const UnquantizableValue&) {
        throw UnquantizableValue(tensor->name);
      }
    };
    const std::uint64_t clamped =
        append(file, bytes_of(*tensor), unit_bytes(tensor->format, tensor->shape), fill_and_count);
    if (clamped > 0) clamped_[tensor->name] = clamped;
  }
  flush(file);
  for (std::future<void>& write : writes_) {
    if (write.valid()) write.get();
  }
  file.write(file_offset_, buffer(current_).first(filled_bytes_), Transfer::kBuffered);
  file.sync();
}

std::uint64_t ShardWriter::append(WritableFile& file, std::uint64_t bytes, std::uint64_t unit, const ByteWriter& fill) {
  std::uint64_t clamped = 0;
  for (std::uint64_t done = 0; done < bytes;) {
    if (filled_bytes_ + unit > buffer_bytes_) flush(file);
    const std::uint64_t count = std::min(bytes - done, round_down(buffer_bytes_ - filled_bytes_, unit));
    clamped += fill(done, buffer(current_).subspan(filled_bytes_, count));
    done += count;
    filled_bytes_ += count;
  }
  return clamped;
}

// Sends the buffer's whole blocks on their way, and moves the rest to the start of the next buffer.
void ShardWriter::flush(WritableFile& file) {
  if (progress_) progress_(done_bytes_, total_bytes_);
  const std::span<std::byte> full = buffer(current_).first(round_down(filled_bytes_, kDirectAlignment));
  if (full.empty()) return;
  writes_[current_] =
      std::async(std::launch::async, [&file, full, at = file_offset_] { file.write(at, full, Transfer::kDirect); });
  current_ = (current_ + 1) % kBuffers;
  if (writes_[current_].valid()) writes_[current_].get();
  file_offset_ += full.size();
  filled_bytes_ -= full.size();
  std::memcpy(buffer(current_).data(), full.data() + full.size(), filled_bytes_);
}

}  // namespace headrace
