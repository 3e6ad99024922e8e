// A device's weights, and which of their pieces stay resident.
#include "stream/device_pool.h"

#include <algorithm>

namespace headrace::detail {
namespace {

// Each piece is a launch of its own, so they are as large as a ring of a few leaves room for.
constexpr std::uint64_t kLargestPiece = 128 * kMiB;
constexpr std::uint64_t kPiecesPerBudget = 48;
constexpr std::uint64_t kPiecesInRing = 6;
constexpr std::uint64_t kPassesPerJudgement = 3;

BudgetSplit split_for_device(std::uint64_t budget_bytes) {
  if (budget_bytes < kLeastBudget) throw_budget_error(budget_bytes, "", kLeastBudget);
  BudgetSplit split(budget_bytes);
  split.slot_alignment = DeviceArena::kAlignment;
  split.panel_bytes = std::min(budget_bytes / kPiecesPerBudget, kLargestPiece);
  split.scratch_bytes = 2 * split.panel_bytes;
  split.ring_bytes = kPiecesInRing * split.cost(split.panel_bytes);
  split.resident_bytes = budget_bytes - split.ring_bytes;
  return split;
}

bool is_widened(const WeightLayout& layout) { return layout.format != StorageFormat{layout.compute_dtype}; }

}  // namespace

std::size_t DeviceWeight::piece_of(std::int64_t row) const {
  const auto found =
      std::partition_point(pieces.begin(), pieces.end(), [&](const Piece& p) { return p.end_row <= row; });
  return static_cast<std::size_t>(found - pieces.begin());
}

DevicePool::DevicePool(std::shared_ptr<Device> device, std::uint64_t budget_bytes)
    : device_(std::move(device)), split_(split_for_device(budget_bytes)), arena_(*device_) {}

DevicePool::~DevicePool() {
  for (auto& [host, weight] : weights_) {
    for (Piece& piece : weight.pieces) set_resident(piece, false);
  }
  try {
    // The memory must not be reused while a stream still works on it.
    if (arena_.size_bytes() > 0) device_->synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a device that has failed works on nothing.
  }
}

DeviceStats DevicePool::stats() const {
  DeviceStats stats = stats_;
  stats.budget_bytes = split_.budget_bytes;
  stats.held_bytes = arena_.held_bytes();
  stats.peak_bytes = arena_.peak_bytes();
  return stats;
}

DeviceWeight& DevicePool::adopt(const std::shared_ptr<WeightState>& host) {
  if (const auto known = weights_.find(host); known != weights_.end()) return known->second;
  const std::string& name = host->layout.name;
  const std::size_t place =
      name.empty() ? places_.size() : place_of_name_.try_emplace(name, places_.size()).first->second;
  places_.resize(std::max(places_.size(), place + 1));
  DeviceWeight& weight = weights_[host] = {host, Uplink::of(host->pool, device_), host->layout, place};
  for (std::int64_t row = 0; row < host->rows; row = weight.pieces.back().end_row) {
    const std::int64_t rows = std::min(split_.panel_rows(host->row_bytes), rows_to_boundary(host->layout, row));
    Piece& piece = weight.pieces.emplace_back(Piece{&weight, row, row + rows, rows * host->row_bytes});
    piece.coldness = expected_coldness(host->layout.use);
    total_bytes_ += piece.bytes;
  }
  places_[place] = &weight;
  ++changes_;
  return weight;
}

void DevicePool::forget(DeviceWeight& weight) {
  std::erase_if(upcoming_, [&](const Piece* piece) { return piece->weight == &weight; });
  for (Piece& piece : weight.pieces) {
    drop(piece);
    total_bytes_ -= piece.bytes;
  }
  if (places_[weight.place] == &weight) places_[weight.place] = nullptr;
}

void DevicePool::forget_the_dead() {
  for (auto each = weights_.begin(); each != weights_.end();) {
    const bool is_dead = each->first.expired();
    if (is_dead) forget(each->second);
    each = is_dead ? weights_.erase(each) : std::next(each);
  }
}

void DevicePool::set_resident(Piece& piece, bool resident) {
  if (piece.resident == resident) return;
  piece.resident = resident;
  const auto host = piece.weight->host.lock();
  // A table's rows are looked up on the host, wherever else it is.
  if (host && guess_use(host->layout.name, host->layout.shape) != WeightUse::kLookup) {
    host->pool->set_on_device(*host, piece.first_row, piece.end_row, resident);
  }
}

void DevicePool::keep_plan_current(bool now) {
  const bool judge = total_bytes_ > 0 && used_bytes_ >= kPassesPerJudgement * total_bytes_;
  if (judge) judge_coldness();
  // Waiting for a share of the weights to change keeps the cost of a run of edits linear.
  if (now || judge || changes_ * 8 > weights_.size() || arena_.size_bytes() == 0) replan();
}

void DevicePool::judge_coldness() {
  double weighted_uses = 0;
  for (const auto& [host, weight] : weights_) {
    for (const Piece& piece : weight.pieces)
      weighted_uses += static_cast<double>(piece.uses * piece.uses * piece.bytes);
  }
  const double usual_uses = weighted_uses / static_cast<double>(std::exchange(used_bytes_, 0));
  for (auto& [host, weight] : weights_) {
    for (Piece& piece : weight.pieces) {
      piece.coldness = observed_coldness(weight.layout.use, std::exchange(piece.uses, 0), usual_uses);
    }
  }
}

void DevicePool::replan() {
  forget_the_dead();
  changes_ = 0;
  std::vector<DeviceWeight*> ordered;
  for (auto& [host, weight] : weights_) ordered.push_back(&weight);
  std::stable_sort(ordered.begin(), ordered.end(), [](const auto* a, const auto* b) { return a->place < b->place; });
  std::vector<Piece*> pieces;
  std::vector<Candidate> candidates;
  std::uint64_t working_bytes = 0;
  std::uint64_t all_cost = 0;
  for (DeviceWeight* weight : ordered) {
    const WeightLayout& layout = weight->layout;
    const std::uint64_t wide_bytes = stored_bytes({layout.compute_dtype}, layout.shape);
    // A weight may be leased beside its bias.
    working_bytes = std::max({working_bytes, whole_bytes(layout) + 2 * DeviceArena::kAlignment,
                              is_widened(layout) ? std::min(wide_bytes, split_.scratch_bytes) : 0});
    for (Piece& piece : weight->pieces) {
      if (piece.coldness == kOnlyLookedUp) {
        set_resident(piece, false);
        continue;
      }
      pieces.push_back(&piece);
      candidates.push_back({piece.bytes, candidates.size(), piece.coldness});
      all_cost += split_.cost(piece.bytes);
    }
  }
  const std::vector<bool> resident = choose_residents(candidates, split_, working_bytes);
  // A model that is smaller than its budget leaves the rest of the device alone.
  const std::uint64_t wanted =
      std::min(split_.budget_bytes, all_cost + all_cost / 16 + 2 * working_bytes + kLeastBudget);
  if (wanted > arena_.size_bytes()) start_afresh(wanted);
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i]->resident != resident[i]) drop(*pieces[i]);
    set_resident(*pieces[i], resident[i]);
  }
}

void DevicePool::start_afresh(std::uint64_t bytes) {
  forget_the_dead();
  for (auto& [host, weight] : weights_) {
    for (Piece& piece : weight.pieces) drop(piece);
  }
  const std::uint64_t size = arena_.size_bytes();
  if (bytes > size && size < split_.budget_bytes)
    arena_.resize(std::min(split_.budget_bytes, std::max(bytes, size + size / 2)));
}

void DevicePool::check_fit(const WeightLayout& layout, std::uint64_t leased_bytes) const {
  const std::uint64_t row_bytes = stored_row_bytes(layout.format, row_length(layout.shape));
  // The second is for pieces that are larger than any panel.
  const std::uint64_t needed =
      std::max(budget_needed(leased_bytes, row_bytes), leased_bytes + leased_bytes / (kPiecesPerBudget - 2));
  if (needed > split_.budget_bytes) throw_budget_error(split_.budget_bytes, layout.name, needed);
}

void DevicePool::load_resident(const Execution& execution) {
  for (const auto& [host, weight] : weights_) check_fit(weight.layout, whole_bytes(weight.layout));
  replan();
  upcoming_.clear();
  for (DeviceWeight* weight : places_) {
    for (Piece& piece : weight != nullptr ? std::span(weight->pieces) : std::span<Piece>()) {
      if (piece.resident && !piece.is_copied()) upcoming_.push_back(&piece);
    }
  }
  for (; !upcoming_.empty(); upcoming_.pop_front()) {
    prefetch(execution);
    Piece& piece = *upcoming_.front();
    if (piece.block) copy(piece, true, execution);
  }
  for (const auto& [host, weight] : weights_) weight.uplink->finish();
}

}  // namespace headrace::detail
