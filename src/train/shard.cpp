#include "headrace/shard.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "headrace/error.h"
#include "headrace/text.h"
#include "io/huge_pages.h"
#include "train/disk.h"

namespace headrace {
namespace {

// Allocates memory whose contents are unspecified. The allocator reuses small blocks. It would map large ones anew, and
// they would then be faulted in a small page at a time.
Slice scratch(DType dtype, std::int64_t size) {
  if (static_cast<std::uint64_t>(size) * element_bytes(dtype) >= kHugePageBytes) return Slice::in_memory(dtype, size);
  const std::shared_ptr<std::byte[]> bytes(new std::byte[size * element_bytes(dtype) + 1]);
  return {dtype, size, {bytes, bytes.get()}};
}

std::span<std::byte> bytes_of(const Slice& slice) { return {slice.memory.get(), slice.size_bytes()}; }

WeightLayout weight_layout(const ShardLayout& layout) {
  return {layout.name, layout.shape, {layout.dtype}, layout.use, layout.dtype};
}

}  // namespace

std::pair<std::int64_t, std::int64_t> ShardLayout::range(int rank, int world_size) const {
  return stage == 0 ? owned_range(shape, 0, 1) : owned_range(shape, rank, world_size);
}

SliceSize ShardLayout::slice(int rank, int world_size) const {
  const auto [first, end] = range(rank, world_size);
  return {dtype, end - first, is_trained, stays_whole};
}

std::string ShardLayout::description() const {
  return fmt::format("a tensor of {} as {} ({})", format_shape(shape), dtype_name(dtype), name);
}

bool stays_whole(const TrainingConfig& config, const Shape& shape) {
  return config.stage < 3 || element_count(shape) <= config.persistence_threshold;
}

std::optional<Offload> open_offload(Ranks& ranks, const TrainingConfig& config, std::span<const ShardLayout> layouts,
                                    const std::optional<Budget>& shared) {
  const auto folder = [](const OffloadTarget& target) {
    return target.place == OffloadTarget::kDisk ? std::optional(target.folder) : std::nullopt;
  };
  OffloadOptions options{std::nullopt, folder(config.offload_parameters), folder(config.offload_optimizer)};
  if (!options.parameters && !options.optimizer) return std::nullopt;
  std::uint64_t total_bytes = 0;
  for (const ShardLayout& layout : layouts) total_bytes += stored_bytes({layout.dtype}, layout.shape);
  options.budget = shared;
  if (!shared && !config.budget.empty()) options.budget_bytes = parse_size(config.budget, total_bytes);
  std::optional<Offload> offload;
  ranks.together([&] {
    offload.emplace(options);
    std::vector<SliceSize> slices;
    std::vector<WeightLayout> streamed;
    for (const ShardLayout& layout : layouts) {
      slices.push_back(layout.slice(ranks.rank(), ranks.size()));
      if (options.parameters && !layout.stays_whole) streamed.push_back(weight_layout(layout));
    }
    // In a shared budget, the store already holds the buffers.
    const StoreStats store = offload->store().stats();
    if (const SmallestBudget least = smallest_budget(streamed); store.budget_bytes - store.held_bytes < least.bytes) {
      detail::Disk::refuse_budget(offload->stats().budget_bytes, least);
    }
    offload->reserve(slices);
  });
  return offload;
}

std::optional<Offload> begin_training(Ranks& ranks, const TrainingConfig& config, std::span<const ShardLayout> layouts,
                                      const std::optional<Budget>& shared) {
  constexpr const char* kPlaces[] = {"device", "host", "disk"};
  ranks.gather_bucket = config.gather_bucket;
  ranks.reduce_bucket = config.reduce_bucket;
  ranks.meet(fmt::format("initialize with stage {} on {} and {}, accumulating {}", config.stage,
                         kPlaces[config.offload_parameters.place], kPlaces[config.offload_optimizer.place],
                         config.accumulation_steps));
  return open_offload(ranks, config, layouts, shared);
}

Shard::Shard(std::shared_ptr<Ranks> ranks, ShardLayout layout, WeightStore store)
    : ranks_(std::move(ranks)), layout_(std::move(layout)), store_(std::move(store)) {}

std::shared_ptr<Shard> Shard::create(std::shared_ptr<Ranks> ranks, ShardLayout layout,
                                     const std::optional<Offload>& offload) {
  if (!ranks) throw ArgumentError("A shard needs its ranks. Pass them.");
  layout.stays_whole = layout.stays_whole || layout.stage < 3;
  WeightStore store = offload && offload->holds_parameters() ? offload->store() : ranks->store();
  std::shared_ptr<Shard> shard(new Shard(std::move(ranks), std::move(layout), std::move(store)));
  shard->unit_ = shard->ranks_->add(shard, element_count(shard->layout_.shape), shard->layout_.description());
  shard->place(offload);
  return shard;
}

void Shard::place(const std::optional<Offload>& offload) {
  const SliceSize size = layout_.slice(ranks_->rank(), ranks_->size());
  std::vector<std::int64_t> sizes(ranks_->size());
  for (int rank = 0; rank < ranks_->size(); ++rank) sizes[rank] = range(rank).second - range(rank).first;
  is_at_hand_ = layout_.stays_whole || ranks_->shares_memory();
  if (layout_.stays_whole) {
    whole_ = Slice::in_memory(layout_.dtype, element_count(layout_.shape));
    state_.emplace(size, offload,
                   Slice{size.dtype, size.size, {whole_.memory, part_of(whole_, ranks_->rank()).data()}});
    extents_ = {whole_.extent()};
  } else if (!is_at_hand_) {
    state_.emplace(size, offload);
  } else if (!offload || !offload->holds_parameters()) {
    const std::vector<Slice> slices = ranks_->shared_slices(sizes, layout_.dtype);
    state_.emplace(size, offload, slices[ranks_->rank()]);
    for (const Slice& slice : slices) extents_.push_back(slice.extent());
  } else {
    ranks_->together([&] { state_.emplace(size, offload); });
    const Slice& own = state_->values();
    const auto places = ranks_->share(fmt::format("{} {}", own.offset, own.file->shared_address()));
    ranks_->together([&] {
      for (int rank = 0; rank < ranks_->size(); ++rank) {
        const std::string address = places[rank].substr(places[rank].find(' ') + 1);
        extents_.push_back(rank == ranks_->rank()
                               ? own.extent()
                               : file_extent(offload->disk_->open_shared(address), std::stoull(places[rank]),
                                             sizes[rank] * element_bytes(size.dtype)));
      }
    });
  }
}

std::span<std::byte> Shard::part_of(const Slice& whole, int rank) const {
  const auto [first, end] = range(rank);
  return bytes_of(whole).subspan(first * element_bytes(whole.dtype), (end - first) * element_bytes(whole.dtype));
}

void Shard::renew_weight() {
  if (is_at_hand_ && !weight_) weight_ = store_.add(weight_layout(layout_), extents_);
}

Weight Shard::gathered() {
  if (is_at_hand_) {
    renew_weight();
    if (!std::exchange(is_gathered_, true)) ranks_->note_gathered(unit_);
  } else {
    ranks_->note_use(unit_);
    if (!ranks_->is_ready(unit_)) ranks_->gather(unit_);
  }
  return weight_.value();
}

void Shard::release() {
  is_gathered_ = false;
  if (!is_at_hand_) weight_.reset();
}

void Shard::serve_gather(std::span<const int> ranks, Transfers& transfers) {
  const int self = ranks_->rank();
  const Slice& values = state_->values();
  const bool wants = std::find(ranks.begin(), ranks.end(), self) != ranks.end();
  const Slice own = values.memory ? values : scratch(values.dtype, values.size);
  if (values.file) values.file->read(values.offset, bytes_of(own));
  for (const int rank : ranks) {
    if (rank != self) transfers.sends.push_back({rank, bytes_of(own)});
  }
  std::vector<Extent> extents;
  for (int rank = 0; wants && rank < ranks_->size(); ++rank) {
    const Slice part = rank == self ? own : scratch(values.dtype, range(rank).second - range(rank).first);
    if (rank != self) transfers.receives.push_back({rank, bytes_of(part)});
    extents.push_back(part.extent());
  }
  transfers.afterwards.emplace_back([this, own, extents] {
    if (extents.empty()) return;
    weight_ = store_.add(weight_layout(layout_), extents);
    is_gathered_ = true;
    ranks_->note_gathered(unit_);
  });
}

void Shard::reduce(SharedValues gradient, int threads) {
  if (!layout_.is_trained) {
    throw ArgumentError(
        fmt::format("{} is not trained, and takes no gradient. Leave it out.", in_quotes(layout_.name)));
  }
  if (gradient_) ranks_->flush();
  gradient_ = std::move(gradient);
  threads_ = threads;
  ranks_->reduce(unit_);
}

void Shard::discard_gradient() {
  ranks_->cancel_reduction(unit_);
  gradient_.reset();
  state_->discard_gradient();
}

void Shard::serve_reduction(std::span<const int> ranks, Transfers& transfers) {
  const int width = element_bytes(layout_.dtype);
  std::vector<SharedValues> parts;
  for (const int rank : ranks) {
    if (rank != ranks_->rank()) {
      const Slice part = scratch(layout_.dtype, state_->values().size);
      transfers.receives.push_back({rank, bytes_of(part)});
      parts.push_back({part.memory.get(), part.memory});
      continue;
    }
    const SharedValues whole = std::exchange(gradient_, std::nullopt).value();
    for (int owner = 0; owner < ranks_->size(); ++owner) {
      const auto [first, end] = range(owner);
      const std::span<const std::byte> bytes(whole.data + first * width, (end - first) * width);
      owner == rank ? parts.push_back({bytes.data(), whole.owner}) : transfers.sends.push_back({owner, bytes});
    }
  }
  transfers.afterwards.emplace_back([this, parts] { state_->add_gradient(parts, threads_); });
}

void Shard::scatter(const Weight* values, DType dtype, int source, bool is_edit, int threads) {
  owned_range({}, source, ranks_->size());
  std::optional<Weight> received;
  if (ranks_->rank() != source) {
    const Slice own = scratch(dtype, state_->values().size);
    ranks_->exchange({{}, {{source, bytes_of(own)}}});
    received = ranks_->store().add({"", {own.size}, {dtype}}, {own.extent()});
  } else if (values == nullptr || element_count(values->layout().shape) != element_count(layout_.shape)) {
    throw ArgumentError(fmt::format("{} needs values of the shape {}. Pass them on rank {}.", in_quotes(layout_.name),
                                    format_shape(layout_.shape), source));
  }
  for (int rank = 0; rank < ranks_->size() && !received; ++rank) {
    if (rank == source) continue;
    const Slice part = scratch(dtype, range(rank).second - range(rank).first);
    values->read(range(rank).first, part.size, part.memory.get(), dtype, {threads});
    ranks_->exchange({{{rank, bytes_of(part)}}});
  }
  const Weight& own = received ? *received : *values;
  const std::int64_t first = received ? 0 : range(source).first;
  is_edit ? state_->edit(own, first, threads) : state_->set(own, first, threads);
}

void Shard::publish(Ranks& ranks, std::span<Shard* const> shards) {
  Transfers transfers;
  for (const Shard* shard : shards) {
    for (int rank = 0; shard->whole_ && shard->layout_.stage > 0 && rank < ranks.size(); ++rank) {
      if (rank == ranks.rank()) continue;
      transfers.sends.push_back({rank, shard->part_of(shard->whole_, ranks.rank())});
      transfers.receives.push_back({rank, shard->part_of(shard->whole_, rank)});
    }
  }
  ranks.exchange(transfers);
  ranks.meet("publishing new weights");
  // Dropping the old weights drops the stale values that were prefetched. The new weights are added at once, so that
  // the store can prefetch them.
  for (Shard* shard : shards) shard->weight_.reset();
  for (Shard* shard : shards) {
    if (!shard->whole_) shard->renew_weight();
  }
}

}  // namespace headrace
