#include "train/disk.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/heap.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "io/huge_pages.h"
#include "io/local_file.h"
#include "io/timeline_span.h"
#include "plan/budget.h"

namespace headrace {
namespace detail {
namespace {

// A step has the values, the master, the gradient and two moments open at once.
constexpr std::uint64_t kBytesPerValue = 5 * sizeof(float);
// The least that keeps every request of a 16-bit slice aligned.
constexpr std::uint64_t kChunkStep = 2048;
// Requests of 2 MiB, eight at a time, reach a disk's limit.
constexpr std::uint64_t kLargestChunk = 512 * kKiB;
constexpr std::uint64_t kMostLanes = 8;
constexpr std::uint64_t kLeastBuffers = kChunkStep * kBytesPerValue;

std::uint64_t padded_bytes(DType dtype, std::int64_t size) {
  return round_up(static_cast<std::uint64_t>(size) * element_bytes(dtype), kDirectAlignment);
}

}  // namespace

Disk::Sizes::Sizes(const OffloadOptions& options)
    : shared(options.budget || options.budget_bytes ? options.budget : Budget::by_default()),
      budget_bytes(shared ? shared->bytes() : options.budget_bytes.value_or(0)) {
  if (budget_bytes < kLeastBudget + kLeastBuffers) refuse_budget(budget_bytes, {kLeastBudget});
  const std::uint64_t usual = options.parameters || shared ? budget_bytes / 4 : budget_bytes - kLeastBudget;
  const std::uint64_t share = std::min(usual, options.most_buffer_bytes.value_or(usual));
  lanes = static_cast<int>(std::clamp<std::uint64_t>(share / kLeastBuffers, 1, kMostLanes));
  chunk_values = static_cast<std::int64_t>(
      std::clamp(round_down(share / lanes / kBytesPerValue, kChunkStep), kChunkStep, kLargestChunk));
  buffer_bytes = lanes * chunk_values * kBytesPerValue;
}

Disk::Disk(const OffloadOptions& options)
    : sizes_(options),
      file_system_(options.file_system ? *options.file_system : local_file_system()),
      files_{{options.parameters}, {options.optimizer}},
      // The page cache would only be emptied again by each step's writes.
      store_({options.budget_bytes ? std::optional(sizes_.budget_bytes - sizes_.buffer_bytes) : std::nullopt,
              IoMode::kDirect, options.parameters.value_or(""), options.file_system, sizes_.shared}),
      lanes_(sizes_.lanes, take_buffers()) {}

Lease Disk::take_buffers() {
  if (sizes_.shared) {
    // A smaller reservation would not be aligned for direct I/O.
    const std::uint64_t bytes = std::max(sizes_.buffer_bytes, kLargestBouncedRead + 1);
    const auto reserved = std::make_shared<Lease>(reserve_memory(store_, bytes, "the optimizer's buffers"));
    return {reserved->bytes().first(sizes_.buffer_bytes), reserved};
  }
  const auto pages = std::make_shared<HugePages>(sizes_.buffer_bytes);
  return {pages->bytes(), pages};
}

Disk::~Disk() { finish_all(); }

void Disk::refuse_budget(std::uint64_t budget_bytes, const SmallestBudget& store) {
  const std::uint64_t buffers =
      std::clamp(divide_up(store.bytes, 3), kLeastBuffers, kMostLanes * kLargestChunk * kBytesPerValue);
  throw_budget_error(budget_bytes, store.weight, store.bytes + buffers);
}

bool Disk::needs_master(const SliceSize& slice, const Disk* disk) {
  const bool is_far = disk != nullptr && disk->holds(kParameters) && !slice.stays_in_memory && !disk->holds(kOptimizer);
  return slice.is_trained && (slice.dtype != DType::kF32 || is_far);
}

void Disk::reserve(std::span<const SliceSize> slices) {
  std::uint64_t bytes[2] = {};
  for (const SliceSize& slice : slices) {
    if (!slice.stays_in_memory) bytes[kParameters] += padded_bytes(slice.dtype, slice.size);
    if (slice.is_trained)
      bytes[kOptimizer] += (needs_master(slice, this) ? 4 : 3) * padded_bytes(DType::kF32, slice.size);
  }
  for (const Tier tier : {kOptimizer, kParameters}) {
    if (holds(tier)) make_room(tier, bytes[tier]);
  }
}

void Disk::make_room(Tier tier, std::uint64_t bytes) {
  TierFile& own = files_[tier];
  if (!own.file) own.file = file_system_.create_unnamed(own.folder.value_or(""));
  const std::uint64_t lacking = minus_or_zero(own.used_bytes + bytes, own.reserved_bytes);
  if (lacking > 0) own.file->reserve(own.reserved_bytes, lacking);
  own.reserved_bytes += lacking;
}

Slice Disk::take(Tier tier, DType dtype, std::int64_t size) {
  if (!holds(tier)) return Slice::in_memory(dtype, size);
  const std::uint64_t bytes = padded_bytes(dtype, size);
  make_room(tier, bytes);
  files_[tier].used_bytes += bytes;
  return {dtype, size, nullptr, files_[tier].file, files_[tier].used_bytes - bytes};
}

std::shared_ptr<const File> Disk::open_shared(const std::string& address) {
  std::shared_ptr<const File>& file = others_files_[address];
  if (!file) file = open_shared_file(address);
  return file;
}

std::shared_ptr<Job> Disk::start(std::int64_t chunks, Job::Work work, std::shared_ptr<const void> owner,
                                 std::uint64_t owned_bytes) {
  while (!running_.empty() && (owned_bytes_ > sizes_.buffer_bytes || lanes_.is_done(*running_.front().job))) {
    finish_oldest();
  }
  check();
  trim_heap_after(owned_bytes);
  running_.push_back({lanes_.start(chunks, std::move(work)), std::move(owner), owned_bytes});
  owned_bytes_ += owned_bytes;
  return running_.back().job;
}

void Disk::finish(Job& job) {
  try {
    if (const std::exception_ptr failure = lanes_.finish(job)) std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    if (!failure_) failure_ = error.what();
  }
}

void Disk::finish_oldest() {
  finish(*running_.front().job);
  owned_bytes_ -= running_.front().owned_bytes;
  running_.pop_front();
}

void Disk::finish_all() {
  while (!running_.empty()) finish_oldest();
}

void Disk::check(std::string_view remedy) const {
  if (!failure_) return;
  throw CheckpointError(fmt::format("{} The training state on the disk is incomplete now, so {}.", *failure_, remedy));
}

void Disk::clear_failure() {
  finish_all();
  failure_.reset();
}

void Disk::read(const Slice& slice, std::int64_t first, std::int64_t count, std::byte* buffer) {
  const std::uint64_t bytes = count * element_bytes(slice.dtype);
  const TimelineSpan span("read", "training state", bytes);
  slice.file->read_at_least(slice.offset + first * element_bytes(slice.dtype),
                            {buffer, padded_bytes(slice.dtype, count)}, bytes, Transfer::kDirect);
  bytes_read_ += bytes;
}

void Disk::write(const Slice& slice, std::int64_t first, std::int64_t count, const std::byte* buffer) {
  const TimelineSpan span("write", "training state", count * element_bytes(slice.dtype));
  slice.file->write(slice.offset + first * element_bytes(slice.dtype), {buffer, padded_bytes(slice.dtype, count)},
                    Transfer::kDirect);
  bytes_written_ += count * element_bytes(slice.dtype);
}

StoreStats Disk::added_to(StoreStats stats) const {
  const std::uint64_t bytes_apart = sizes_.shared ? 0 : sizes_.buffer_bytes;
  stats.budget_bytes += bytes_apart;
  stats.held_bytes += bytes_apart;
  stats.peak_bytes += bytes_apart;
  stats.bytes_read += bytes_read_;
  stats.bytes_written += bytes_written_;
  return stats;
}

}  // namespace detail

Offload::Offload(const OffloadOptions& options) : disk_(std::make_shared<detail::Disk>(options)) {}

void Offload::reserve(std::span<const SliceSize> slices) { disk_->reserve(slices); }
bool Offload::holds_parameters() const { return disk_->holds(detail::Disk::kParameters); }
bool Offload::holds_optimizer() const { return disk_->holds(detail::Disk::kOptimizer); }
WeightStore& Offload::store() const { return disk_->store(); }
StoreStats Offload::stats() const { return disk_->added_to(store().stats()); }
StoreStats Offload::stats_beside_store() const { return disk_->added_to({}); }
void Offload::clear_failure() { disk_->clear_failure(); }

void Offload::settle() {
  disk_->finish_all();
  disk_->check();
}

}  // namespace headrace
