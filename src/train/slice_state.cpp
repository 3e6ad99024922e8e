// What is done to a slice, a chunk at a time and in the same way wherever each part of it rests.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/on_exit.h"
#include "headrace/error.h"
#include "headrace/offload.h"
#include "io/huge_pages.h"
#include "kernels/split.h"
#include "train/chunk.h"

namespace headrace {
namespace {

using detail::Chunk;
using detail::Disk;

constexpr std::int64_t kChunkInMemory = 32768;
// A block of this many values fits on the stack, and in the first-level cache.
constexpr std::int64_t kBlock = 2048;

void add_values(const std::byte* values, DType dtype, std::span<float> sums) {
  float wide[kBlock];
  for (std::size_t at = 0; at < sums.size(); at += kBlock) {
    const std::size_t count = std::min<std::size_t>(kBlock, sums.size() - at);
    cast(values + at * element_bytes(dtype), dtype, wide, DType::kF32, count, 1);
    for (std::size_t i = 0; i < count; ++i) sums[at + i] += wide[i];
  }
}

// Copies into the master each value that differs from what the master rounds to.
void adopt_edits(const std::byte* values, DType dtype, std::span<float> master) {
  const std::size_t width = element_bytes(dtype);
  std::byte rounded[kBlock * sizeof(double)];
  for (std::size_t at = 0; at < master.size(); at += kBlock) {
    const std::size_t count = std::min<std::size_t>(kBlock, master.size() - at);
    const std::byte* const given = values + at * width;
    cast(&master[at], DType::kF32, rounded, dtype, count, 1);
    if (std::memcmp(rounded, given, count * width) == 0) continue;
    for (std::size_t i = 0; i < count; ++i) {
      if (std::memcmp(rounded + i * width, given + i * width, width) == 0) continue;
      cast(given + i * width, dtype, &master[at + i], DType::kF32, 1, 1);
    }
  }
}

void follow(Chunk& chunk, const Slice& master, const std::byte* values, DType dtype) {
  const std::span<float> wide = chunk.floats(master, true);
  adopt_edits(values, dtype, wide);
  chunk.save(master, wide.data());
}

}  // namespace

Slice Slice::in_memory(DType dtype, std::int64_t size) {
  Slice slice{dtype, size};
  if (slice.size_bytes() < kHugePageBytes) {
    const auto bytes = std::make_shared<std::vector<std::byte>>(slice.size_bytes() + 1);
    slice.memory = {bytes, bytes->data()};
  } else {
    const auto pages = std::make_shared<HugePages>(slice.size_bytes());
    slice.memory = {pages, pages->bytes().data()};
  }
  return slice;
}

Extent Slice::extent() const {
  return memory ? memory_extent({memory.get(), size_bytes()}, memory) : file_extent(file, offset, size_bytes());
}

SliceState::SliceState(const SliceSize& size, const std::optional<Offload>& offload, Slice values)
    : disk_(offload ? offload->disk_ : nullptr),
      values_(std::move(values)),
      has_own_master_(Disk::needs_master(size, disk_.get())) {
  if (size.size < 0 || (values_ && (values_.size != size.size || values_.dtype != size.dtype))) {
    throw ArgumentError("A slice's values differ from its size or its dtype. Give values that match.");
  }
  if (size.is_trained && !(is_floating(size.dtype) && can_cast(size.dtype, DType::kF32))) {
    throw ArgumentError(fmt::format("Values of {} cannot be trained. Freeze them.", dtype_name(size.dtype)));
  }
  const auto take = [&](Disk::Tier tier, DType dtype) {
    return disk_ ? disk_->take(tier, dtype, size.size) : Slice::in_memory(dtype, size.size);
  };
  if (!values_) {
    values_ = size.stays_in_memory ? Slice::in_memory(size.dtype, size.size) : take(Disk::kParameters, size.dtype);
  }
  master_ = has_own_master_ ? take(Disk::kOptimizer, DType::kF32) : values_;
  if (size.is_trained) {
    for (Slice* slice : {&gradient_, &first_moments_, &second_moments_}) *slice = take(Disk::kOptimizer, DType::kF32);
  }
  if (!values_.file && !gradient_.file) disk_ = nullptr;
  squares_.resize(divide_up(size.size, disk_ ? disk_->chunk_values() : kChunkInMemory));
}

SliceState::~SliceState() { await_background(); }

std::shared_ptr<detail::Job> SliceState::start(int threads, Work work, std::shared_ptr<const void> owner,
                                               std::uint64_t owned_bytes) {
  await_background();
  const auto chunks = static_cast<std::int64_t>(squares_.size());
  const std::int64_t step = disk_ ? disk_->chunk_values() : kChunkInMemory;
  auto one = [this, step, work = std::move(work)](std::int64_t number, std::span<std::byte> buffer) {
    Chunk chunk(disk_.get(), number, step, values_.size, buffer);
    work(chunk);
  };
  if (disk_) return disk_->start(chunks, std::move(one), std::move(owner), owned_bytes);
  split_over_threads(chunks, 1, values_.size, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t number = begin; number < end; ++number) one(number, {});
  });
  return nullptr;
}

void SliceState::run(int threads, Work work) {
  if (const auto job = start(threads, std::move(work))) {
    disk_->finish(*job);
    disk_->check();
  }
}

void SliceState::await_background() {
  if (background_) disk_->finish(*std::exchange(background_, nullptr));
}

void SliceState::set(const Weight& source, std::int64_t first, int threads) {
  run(threads, [&](Chunk& chunk) {
    const std::byte* const wide = chunk.fill(master_, source, first);
    if (!has_own_master_) return;
    std::byte* const narrow = chunk.open(values_, false);
    cast(wide, DType::kF32, narrow, values_.dtype, chunk.count, 1);
    chunk.save(values_, narrow);
  });
}

void SliceState::set_moments(const Weight& first_moments, const Weight& second_moments, int threads) {
  if (!gradient_) throw ArgumentError("A slice that is not trained has no moments. Leave it out.");
  run(threads, [&](Chunk& chunk) {
    chunk.fill(first_moments_, first_moments, 0);
    chunk.fill(second_moments_, second_moments, 0);
  });
}

void SliceState::edit(const Weight& source, std::int64_t first, int threads) {
  run(threads, [&](Chunk& chunk) {
    const std::byte* const values = chunk.fill(values_, source, first);
    if (has_own_master_) follow(chunk, master_, values, values_.dtype);
  });
}

void SliceState::follow_edits(int threads) {
  if (!has_own_master_ || !values_.memory) return;
  run(threads, [&](Chunk& chunk) { follow(chunk, master_, chunk.open(values_, true), values_.dtype); });
}

void SliceState::follow_master(int threads) {
  if (!has_own_master_) return;
  run(threads, [&](Chunk& chunk) {
    std::byte* const narrow = chunk.open(values_, false);
    cast(chunk.open(master_, true), DType::kF32, narrow, values_.dtype, chunk.count, 1);
    chunk.save(values_, narrow);
  });
}

void SliceState::add_gradient(std::span<const SharedValues> parts, int threads) {
  if (!gradient_) throw ArgumentError("A slice that is not trained takes no gradient. Leave it out.");
  if (parts.empty()) return;
  const auto kept = std::make_shared<std::vector<SharedValues>>(parts.begin(), parts.end());
  const auto add = [this, all = kept.get(), adds = has_gradient_](Chunk& chunk) {
    const std::span<float> sums = chunk.floats(gradient_, adds);
    for (const SharedValues& part : *all) {
      const std::byte* const values = part.data + chunk.first * element_bytes(values_.dtype);
      if (adds || &part != all->data()) {
        add_values(values, values_.dtype, sums);
      } else {
        cast(values, values_.dtype, sums.data(), DType::kF32, sums.size(), 1);
      }
    }
    squares_[chunk.index] = sum_of_squares(sums, 1);
    chunk.save(gradient_, sums.data());
  };
  background_ = start(threads, add, kept, parts.size() * values_.size_bytes());
  has_gradient_ = true;
}

void SliceState::set_gradient(const Weight& source, float factor, int threads) {
  if (!gradient_) throw ArgumentError("A slice that is not trained takes no gradient. Leave it out.");
  run(threads, [&](Chunk& chunk) {
    const std::span<float> sums = chunk.floats(gradient_, false);
    source.read(chunk.first, chunk.count, sums.data(), DType::kF32, {});
    for (float& sum : sums) sum *= factor;
    squares_[chunk.index] = sum_of_squares(sums, 1);
    chunk.save(gradient_, sums.data());
  });
  has_gradient_ = true;
}

double SliceState::gradient_squares() {
  await_background();
  if (disk_) disk_->check();
  return has_gradient_ ? std::accumulate(squares_.begin(), squares_.end(), 0.0) : 0;
}

void SliceState::discard_gradient() { has_gradient_ = false; }

void adam_steps(std::span<const std::pair<SliceState*, AdamSettings>> slices, float gradient_factor, int threads) {
  const auto step = [gradient_factor](const SliceState& state, const AdamSettings& settings, Chunk& chunk) {
    const bool is_first = state.steps == 1;
    const AdamSlice opened{chunk.floats(state.master_, true),
                           chunk.floats(state.gradient_, true),
                           chunk.floats(state.first_moments_, !is_first),
                           chunk.floats(state.second_moments_, !is_first),
                           state.has_own_master_ ? chunk.open(state.values_, false) : nullptr,
                           state.values_.dtype};
    if (is_first) {
      std::ranges::fill(opened.first_moments, 0);
      std::ranges::fill(opened.second_moments, 0);
    }
    if (state.has_own_master_ && state.values_.memory) {
      adopt_edits(static_cast<const std::byte*>(opened.narrow_weights), opened.narrow_dtype, opened.weights);
    }
    adam_step(opened, settings, state.steps, gradient_factor, 1);
    chunk.save(state.master_, opened.weights.data());
    chunk.save(state.first_moments_, opened.first_moments.data());
    chunk.save(state.second_moments_, opened.second_moments.data());
    if (state.has_own_master_) chunk.save(state.values_, opened.narrow_weights);
  };
  {
    const OnExit finish([&] {
      for (const auto& slice : slices) slice.first->await_background();
    });
    for (const auto& slice : slices) {
      SliceState& state = *slice.first;
      if (!std::exchange(state.has_gradient_, false)) continue;
      ++state.steps;
      state.background_ =
          state.start(threads, [&step, &slice](Chunk& chunk) { step(*slice.first, slice.second, chunk); });
    }
  }
  for (const auto& slice : slices) {
    if (slice.first->disk_) slice.first->disk_->check();
  }
}

}  // namespace headrace
