// Writing one safetensors file.
#pragma once

#include <array>
#include <future>
#include <memory>

#include "headrace/checkpoint_writer.h"
#include "io/huge_pages.h"

namespace headrace {

using Shard = std::vector<const OutgoingTensor*>;

// In the order given, closing a shard when the next tensor would not fit. There is always at least one.
std::vector<Shard> split_into_shards(std::span<const OutgoingTensor> tensors, std::uint64_t max_shard_bytes);

// The calling thread fills one buffer while others write the ones before it, directly.
class ShardWriter {
 public:
  ShardWriter(std::span<const OutgoingTensor> tensors, const Progress& progress);

  // Returns once the file is on the disk.
  void write(Shard shard, const std::map<std::string, std::string>& metadata, WritableFile& file);
  const std::map<std::string, std::uint64_t>& clamped() const { return clamped_; }

 private:
  static constexpr std::size_t kBuffers = 4;

  std::span<std::byte> buffer(std::size_t index) const;
  std::uint64_t append(WritableFile& file, std::uint64_t bytes, std::uint64_t unit, const ByteWriter& fill);
  void flush(WritableFile& file);

  const Progress& progress_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t done_bytes_ = 0;
  std::uint64_t buffer_bytes_ = 0;
  std::unique_ptr<HugePages> memory_;
  std::array<std::future<void>, kBuffers> writes_;
  std::size_t current_ = 0;
  std::uint64_t filled_bytes_ = 0;
  std::uint64_t file_offset_ = 0;
  std::map<std::string, std::uint64_t> clamped_;
};

}  // namespace headrace
