#include "headrace/internal/disk_parameter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/heap.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "headrace/kernels.h"
#include "headrace/text.h"
#include "plan/budget.h"
#include "stream/fork_watch.h"
#include "train/chunk.h"

namespace headrace {
namespace {

using detail::Chunk;
using detail::Disk;
using detail::ForkWatch;

// Four blocks of this many floats fit on the stack, and in the second-level cache.
constexpr std::int64_t kValuesOnStack = 8192;

// A block of a chunk as floats: where it lies if it is float32, and otherwise a copy.
class Floats {
 public:
  Floats(const Floats&) = delete;
  Floats(std::byte* chunk, DType dtype, std::int64_t first, std::int64_t count)
      : own_(chunk + first * element_bytes(dtype)),
        dtype_(dtype),
        values_(dtype == DType::kF32 ? reinterpret_cast<float*>(own_) : copy_, count) {
    if (dtype != DType::kF32) cast(own_, dtype, copy_, DType::kF32, count, 1);
  }

  std::span<float> values() const { return values_; }
  void put_back() const {
    if (dtype_ != DType::kF32) cast(copy_, DType::kF32, own_, dtype_, values_.size(), 1);
  }

 private:
  float copy_[kValuesOnStack];
  std::byte* own_;
  DType dtype_;
  std::span<float> values_;
};

}  // namespace

bool has_room_for_training(const WeightStore& store, std::uint64_t trained_bytes,
                           std::optional<std::uint64_t> device_budget_bytes) {
  const BudgetRoom room = budget_room(store);
  // A trained weight is also a private copy, which may be wider than what its file holds.
  return 4 * trained_bytes <=
         (device_budget_bytes ? minus_or_zero(*device_budget_bytes, room.weight_bytes) : room.beside_weights_bytes);
}

Offload open_disk_beside(const WeightStore& store) {
  const std::uint64_t room = budget_room(store).most_bytes;
  if (room <= kLargestBouncedRead) {
    throw BudgetError(fmt::format("A budget of {} has no room for the buffers through which they would reach the disk.",
                                  format_size(store.budget().bytes())));
  }
  const StoreOptions& options = store.options();
  return Offload({std::nullopt, options.offload_dir, options.offload_dir, options.file_system, store.budget(), room});
}

DiskParameter::DiskParameter(const Offload& offload, DType dtype, std::int64_t size)
    : disk_(offload.disk_), dtype_(dtype), size_(size) {
  if (size < 0 || (dtype != DType::kF32 && dtype != DType::kBF16 && dtype != DType::kF16)) {
    throw ArgumentError(fmt::format("Values of {} are not trained on a disk. Keep them in memory.", dtype_name(dtype)));
  }
  ForkWatch::instance().watch_every_child();
  squares_.resize(divide_up(size, disk_->chunk_values()));
}

DiskParameter::~DiskParameter() {
  if (background_) disk_->finish(*background_);
}

Slice DiskParameter::take_place(Part part) {
  const auto unused = std::ranges::find_if(former_places_, [&](const FormerPlace& each) {
    return each.part == part && !ForkWatch::instance().children().any_running(each.first_fork, each.end_fork);
  });
  if (unused == former_places_.end()) {
    return disk_->take(part == kValues ? Disk::kParameters : Disk::kOptimizer, dtype_, size_);
  }
  Slice slice = std::move(unused->slice);
  former_places_.erase(unused);
  return slice;
}

void DiskParameter::claim(Part part) {
  if (parts_[part]) return;
  parts_[part] = take_place(part);
  forks_before_[part] = ForkWatch::instance().children().forks();
}

DiskParameter::Places DiskParameter::prepare_to_write(std::initializer_list<Part> written) {
  settle();
  for (const Part part : written) claim(part);
  ForkedChildren& children = ForkWatch::instance().children();
  const std::uint64_t forks = children.forks();
  Places next = parts_;
  std::vector<FormerPlace> left;
  // Every new place is taken before any part moves, so that a full disk changes nothing.
  for (const Part part : written) {
    if (!children.any_running(forks_before_[part], forks)) continue;
    next[part] = take_place(part);
    left.push_back({part, parts_[part], forks_before_[part], forks});
  }
  former_places_.insert(former_places_.end(), left.begin(), left.end());
  for (const Part part : written) forks_before_[part] = forks;
  return std::exchange(parts_, next);
}

void DiskParameter::flush() {
  if (parts_[kGradient]) settled(kGradient);
  settle();
}

void DiskParameter::settle() {
  if (background_) disk_->finish(*std::exchange(background_, nullptr));
  disk_->check("load the model again, and resume from its last checkpoint");
}

void DiskParameter::start(Work work, std::shared_ptr<const void> owner) {
  settle();
  const std::uint64_t owned_bytes = owner ? size_bytes() : 0;
  auto one = [this, work = std::move(work)](std::int64_t number, std::span<std::byte> buffer) {
    Chunk chunk(disk_.get(), number, disk_->chunk_values(), size_, buffer);
    work(chunk);
  };
  background_ = disk_->start(static_cast<std::int64_t>(squares_.size()), std::move(one), std::move(owner), owned_bytes);
}

void DiskParameter::set(Part part, const Weight& source) {
  prepare_to_write({part});
  start([this, part, &source](Chunk& chunk) {
    std::byte* const values = chunk.fill(parts_[part], source, 0);
    if (part != kGradient) return;
    squares_[chunk.index] = 0;
    for (std::int64_t at = 0; at < chunk.count; at += kValuesOnStack) {
      squares_[chunk.index] +=
          sum_of_squares(Floats(values, dtype_, at, std::min(kValuesOnStack, chunk.count - at)).values(), 1);
    }
  });
  settle();
  if (part == kGradient) is_cleared_ = false, scale_ = 1;
}

const Slice& DiskParameter::settled(Part part) {
  if (part == kGradient && (is_cleared_ || scale_ != 1)) update_gradient({});
  if (!parts_[part]) throw ArgumentError("This part of a parameter has no values on the disk. Set it first.");
  settle();
  return parts_[part];
}

void DiskParameter::read(Part part, std::int64_t first, std::span<std::byte> destination) {
  const Slice& slice = settled(part);
  const std::uint64_t skipped = first * element_bytes(dtype_);
  if (first < 0 || first > size_ || destination.size() > slice.size_bytes() - skipped) {
    throw ArgumentError("These values lie outside the parameter. Ask for fewer.");
  }
  slice.file->read(slice.offset + skipped, destination);
}

Extent DiskParameter::extent(Part part) { return settled(part).extent(); }

void DiskParameter::note_use() const { trim_heap_after(size_bytes()); }

void DiskParameter::clear_gradient() { is_cleared_ = true, scale_ = 1; }

void DiskParameter::add_gradient(SharedValues values) { update_gradient(std::move(values)); }

// Writes the gradient as it is now, plus the addend if that has data.
void DiskParameter::update_gradient(SharedValues addend) {
  const auto update = [this, old = prepare_to_write({kGradient})[kGradient], more = addend.data, has_old = !is_cleared_,
                       scale = static_cast<float>(scale_)](Chunk& chunk) {
    const std::size_t width = element_bytes(dtype_);
    std::byte* const sums = chunk.open(old, has_old);
    // The addend is only read, and Floats has one constructor for both uses.
    std::byte* const added = more ? const_cast<std::byte*>(more) + chunk.first * width : nullptr;
    if (!has_old) added ? std::memcpy(sums, added, chunk.count * width) : std::memset(sums, 0, chunk.count * width);
    squares_[chunk.index] = 0;
    for (std::int64_t at = 0; at < chunk.count; at += kValuesOnStack) {
      const std::int64_t count = std::min(kValuesOnStack, chunk.count - at);
      const Floats sum(sums, dtype_, at, count);
      if (has_old) {
        for (float& value : sum.values()) value *= scale;
        if (added) {
          const Floats other(added, dtype_, at, count);
          std::ranges::transform(sum.values(), other.values(), sum.values().begin(), std::plus());
        }
        sum.put_back();
      }
      squares_[chunk.index] += sum_of_squares(sum.values(), 1);
    }
    chunk.save(parts_[kGradient], sums);
  };
  start(update, std::move(addend.owner));
  is_cleared_ = false, scale_ = 1;
}

double DiskParameter::gradient_norm() {
  settle();
  return is_cleared_ ? 0 : std::abs(scale_) * std::sqrt(std::accumulate(squares_.begin(), squares_.end(), 0.0));
}

void DiskParameter::step(const AdamSettings& settings, std::int64_t step, double gradient_factor, bool has_moments) {
  if (step < 1 || !parts_[kValues] || (has_moments && !(parts_[kFirstMoments] && parts_[kSecondMoments]))) {
    throw ArgumentError("An Adam step needs the values, and the moments unless they are new. Set them first.");
  }
  if (is_cleared_) update_gradient({});
  const Places old = prepare_to_write({kValues, kFirstMoments, kSecondMoments});
  const auto factor = static_cast<float>(gradient_factor * scale_);
  start([this, old, settings, step, has_moments, factor](Chunk& chunk) {
    std::array<std::byte*, 4> opened{};
    for (const Part part : {kValues, kGradient, kFirstMoments, kSecondMoments}) {
      const bool is_new = !has_moments && part >= kFirstMoments;
      opened[part] = chunk.open(old[part], !is_new);
      if (is_new) std::memset(opened[part], 0, chunk.count * element_bytes(dtype_));
    }
    for (std::int64_t at = 0; at < chunk.count; at += kValuesOnStack) {
      const auto floats = [&](Part part) {
        return Floats(opened[part], dtype_, at, std::min(kValuesOnStack, chunk.count - at));
      };
      const Floats values = floats(kValues);
      const Floats gradient = floats(kGradient);
      const Floats first = floats(kFirstMoments);
      const Floats second = floats(kSecondMoments);
      adam_step({values.values(), gradient.values(), first.values(), second.values()}, settings, step, factor, 1);
      for (const Floats* changed : {&values, &first, &second}) changed->put_back();
    }
    for (const Part part : {kValues, kFirstMoments, kSecondMoments}) chunk.save(parts_[part], opened[part]);
  });
}

}  // namespace headrace
