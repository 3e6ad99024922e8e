#include "device/device_plan.h"

#include <algorithm>
#include <set>

namespace headrace::detail {
namespace {

// The ring is measured in pieces of the usual size. It has to outlast a run of weights that are copied for longer than
// they are computed with, such as those that a denoiser multiplies by one row. But it takes room from the residents, so
// once its pieces are ample it grows slowly.
constexpr std::uint64_t kPiecesPerBudget = 48;
constexpr std::uint64_t kAmplePiece = 32 * kMiB;
constexpr std::uint64_t kAmplePiecesPerBudget = 640;
constexpr std::uint64_t kPiecesInRing = 10;
constexpr std::uint64_t kLargestScratch = 256 * kMiB;
constexpr std::size_t kMostPiecesAhead = 256;

void tell_host(const Piece& piece, bool is_resident) {
  const auto host = piece.weight->host.lock();
  // A table's rows are looked up on the host unless all of it is on the device in the dtype that is asked for.
  if (host && guess_use(host->layout.name, host->layout.shape) != WeightUse::kLookup) {
    set_on_device(*host, piece.first_row, piece.end_row, is_resident);
  }
}

bool needs_widening(const DeviceWeight& weight) {
  const StorageFormat wide{weight.layout.compute_dtype};
  return std::ranges::any_of(weight.pieces, [&](const Piece& piece) { return piece.format != wide; });
}

bool can_stay_widened(const DeviceWeight& weight) {
  const WeightLayout& layout = weight.layout;
  return needs_widening(weight) && !weight.is_used_in_other_dtypes &&
         std::ranges::all_of(weight.pieces, &Piece::is_resident) && can_cast(layout.format.dtype, layout.compute_dtype);
}

// Adds the pieces of these rows that need a copy. It returns false once `upcoming` reaches far enough ahead.
bool add_unsettled(const RowRange& rows, std::deque<Piece*>& upcoming) {
  for (Piece& piece : static_cast<DeviceWeight&>(*rows.weight).pieces_of(rows.first_row, rows.end_row)) {
    if (!piece.is_settled()) upcoming.push_back(&piece);
  }
  return upcoming.size() < kMostPiecesAhead;
}

bool is_settled(const CatalogEntry& weight) {
  return std::ranges::all_of(static_cast<const DeviceWeight&>(weight).pieces, &Piece::is_settled);
}

}  // namespace

BudgetSplit split_for_device(std::uint64_t budget_bytes) {
  if (budget_bytes < kLeastBudget) throw_budget_error(budget_bytes, "", kLeastBudget);
  BudgetSplit split(budget_bytes);
  split.slot_alignment = DeviceArena::kAlignment;
  split.panel_bytes = std::min(budget_bytes / kPiecesPerBudget, kAmplePiece + budget_bytes / kAmplePiecesPerBudget);
  split.scratch_bytes = std::min(2 * (budget_bytes / kPiecesPerBudget), kLargestScratch);
  split.ring_bytes = kPiecesInRing * split.cost(split.panel_bytes);
  split.resident_bytes = budget_bytes - split.ring_bytes;
  return split;
}

DevicePlan::~DevicePlan() {
  for (const auto& [host, weight] : weights_) {
    for (const Piece& piece : weight.pieces) {
      if (piece.is_resident()) tell_host(piece, false);
    }
  }
}

// A weight may be leased beside its bias.
std::uint64_t DevicePlan::working_bytes(const DeviceWeight& weight) const {
  const WeightLayout& layout = weight.layout;
  const std::uint64_t wide_bytes = needs_widening(weight) ? stored_bytes({layout.compute_dtype}, layout.shape) : 0;
  const auto packed = std::ranges::find_if(weight.pieces, &Piece::is_packed);
  const std::uint64_t decoding_bytes = packed == weight.pieces.end() ? 0 : packed->decoding_bytes;
  return std::min(decoding_bytes, split_.scratch_bytes) +
         std::max(whole_bytes(layout, split_.budget_bytes) + 2 * DeviceArena::kAlignment,
                  std::min(wide_bytes, split_.scratch_bytes));
}

DeviceWeight& DevicePlan::adopt(const std::shared_ptr<WeightState>& host) {
  if (const auto known = weights_.find(host); known != weights_.end()) return known->second;
  const WeightLayout& layout = host->layout;
  const auto [entry, is_new] = models_.try_emplace(host->store);
  DeviceModel& model = entry->second;
  if (is_new) {
    model.uplink = Uplink::of(*host->store, cache_.device());
    residents_.add(model.residency);
  }
  DeviceWeight& weight = weights_.try_emplace(host, host, model).first->second;
  for (const PieceLayout& rows : cut_into_pieces(*host, split_, cache_.decoder() != nullptr)) {
    Piece& piece = weight.pieces.emplace_back();
    static_cast<PieceLayout&>(piece) = rows;
    piece.weight = &weight;
    piece.bytes = rows.stored_bytes();
    piece.use = layout.use;
  }
  weight.widened.weight = &weight;
  weight.widened.end_row = weight.rows;
  weight.widened.bytes = weight.rows * weight.columns * element_bytes(layout.compute_dtype);
  weight.id = model.catalog.declare(layout.name, weight.pieces.size());
  model.catalog.add(weight);
  for (std::uint64_t number = model.catalog.first_panel(weight.id); Piece& piece : weight.pieces) {
    piece.number = number++;
    residents_.add(model.residency, piece);
  }
  weight.working_bytes = working_bytes(weight);
  ResidentSet::add_working_bytes(model.residency, weight.working_bytes);
  return weight;
}

DeviceWeight* DevicePlan::find(const std::shared_ptr<WeightState>& host) {
  const auto known = weights_.find(host);
  return known == weights_.end() ? nullptr : &known->second;
}

std::vector<DeviceWeight*> DevicePlan::weights_in_order() {
  std::vector<DeviceWeight*> weights;
  for (auto& [store, model] : models_) {
    for (WeightId id = 0; id < model.catalog.size(); ++id) {
      if (CatalogEntry* const weight = model.catalog.find(id)) weights.push_back(static_cast<DeviceWeight*>(weight));
    }
  }
  return weights;
}

void DevicePlan::forget_the_dead() {
  // A store outlives its weights, so those of a store that is found dead here are all found dead below.
  std::vector<decltype(models_)::iterator> dead_models;
  for (auto each = models_.begin(); each != models_.end(); ++each) {
    if (each->first.expired()) dead_models.push_back(each);
  }
  for (auto each = weights_.begin(); each != weights_.end();) {
    DeviceWeight& weight = each->second;
    if (!each->first.expired()) {
      ++each;
      continue;
    }
    cache_.remove(weight);
    for (Piece& piece : weight.pieces) residents_.remove(piece);
    ResidentSet::remove_working_bytes(weight.model.residency, weight.working_bytes);
    std::erase_if(weight.model.likely_experts, [&](const RowRange& rows) { return rows.weight == &weight; });
    weight.model.lookahead.forget(weight);
    weight.model.catalog.remove(weight);
    each = weights_.erase(each);
  }
  for (const auto& each : dead_models) {
    residents_.remove(each->second.residency);
    models_.erase(each);
  }
}

bool DevicePlan::is_current(const DeviceWeight& in_use) const {
  return !residents_.is_stale(in_use.model.residency) && cache_.arena().size_bytes() > 0;
}

void DevicePlan::keep_current(const DeviceWeight& in_use) {
  if (!is_current(in_use)) replan();
}

void DevicePlan::set_favoured(const std::shared_ptr<StoreState>& store, bool is_favoured) {
  if (const auto model = models_.find(store); model != models_.end()) {
    residents_.set_favoured(model->second.residency, is_favoured);
  }
}

void DevicePlan::set_stays_widened(DeviceWeight& weight, bool stays_widened) {
  if (std::exchange(weight.stays_widened, stays_widened) != stays_widened) cache_.drop(weight);
}

void DevicePlan::note_dtype(DeviceWeight& weight, DType dtype) {
  if (dtype == weight.layout.compute_dtype || weight.widened.pins > 0) return;
  weight.is_used_in_other_dtypes = true;
  set_stays_widened(weight, false);
}

std::uint64_t DevicePlan::plan_widening(std::uint64_t spare_bytes) {
  // The stored pieces pass through on their way.
  std::uint64_t passing_bytes = 0;
  std::uint64_t extra_bytes = 0;
  std::set<const DeviceWeight*> chosen;
  for (const DeviceWeight* weight : weights_in_order()) {
    if (spare_bytes == 0 || !can_stay_widened(*weight)) continue;
    std::uint64_t stored = 0;
    for (const Piece& piece : weight->pieces) stored += piece.bytes;
    const std::uint64_t extra = extra_bytes + minus_or_zero(split_.cost(weight->widened.bytes), stored);
    const std::uint64_t passing = std::max(passing_bytes, 2 * split_.cost(weight->pieces.front().bytes));
    if (extra + passing > spare_bytes) continue;
    extra_bytes = extra;
    passing_bytes = passing;
    chosen.insert(weight);
  }
  for (auto& [host, weight] : weights_) set_stays_widened(weight, chosen.contains(&weight));
  return extra_bytes + passing_bytes;
}

void DevicePlan::replan() {
  forget_the_dead();
  const std::vector<ResidentSet::Item*> changed = residents_.replan();
  for (ResidentSet::Item* item : changed) tell_host(static_cast<Piece&>(*item), item->is_resident());
  for (ResidentSet::Item* item : changed) cache_.drop(static_cast<Piece&>(*item));
  for (auto& [store, model] : models_) model.streams_experts = false;
  bool streams = false;
  for (const auto& [host, weight] : weights_) {
    for (const Piece& piece : weight.pieces) {
      if (piece.is_resident() || piece.use == WeightUse::kLookup) continue;
      streams = true;
      if (piece.use == WeightUse::kRouted) weight.model.streams_experts = true;
    }
  }
  const std::uint64_t room = split_.room_for_some(residents_.working_bytes(false));
  cache_.confine_residents(streams && residents_.resident_cost() <= room ? std::optional(room) : std::nullopt);
  // A model that is smaller than its budget leaves the rest of the device alone.
  const std::uint64_t cost = residents_.cost_of_all();
  const std::uint64_t needed =
      std::min(split_.budget_bytes, cost + cost / 16 + 2 * residents_.working_bytes(true) + kLeastBudget);
  const std::uint64_t wanted = needed + plan_widening(split_.budget_bytes - needed);
  if (wanted > cache_.arena().size_bytes()) start_afresh(wanted);
}

void DevicePlan::start_afresh(std::uint64_t bytes) {
  forget_the_dead();
  cache_.drop_all();
  const std::uint64_t size = cache_.arena().size_bytes();
  if (bytes > size && size < split_.budget_bytes) {
    cache_.arena().resize(std::min(split_.budget_bytes, std::max(bytes, size + size / 2)));
  }
}

void DevicePlan::check_fit(const WeightLayout& layout, std::uint64_t leased_bytes) const {
  const StorageFormat widest = layout.format.codec == nullptr ? layout.format : StorageFormat{layout.compute_dtype};
  const std::uint64_t row_bytes = stored_row_bytes(widest, row_length(layout.format, layout.shape));
  // A device's piece may be larger than any panel, and then needs more room than the host's rule leaves.
  const std::uint64_t needed =
      std::max(budget_needed(leased_bytes, row_bytes), leased_bytes + leased_bytes / (kPiecesPerBudget - 2));
  if (needed <= split_.budget_bytes) return;
  // How much a packed piece and its decoding take depends on the budget, and is never more than this.
  const std::uint64_t for_decoding = layout.format.codec == nullptr ? 0 : needed / 8;
  throw_budget_error(split_.budget_bytes, layout.name, needed + for_decoding);
}

void DevicePlan::load_resident(const Execution& execution) {
  for (const auto& [host, weight] : weights_) check_fit(weight.layout, whole_bytes(weight.layout, split_.budget_bytes));
  replan();
  std::deque<Piece*> missing;
  for (DeviceWeight* weight : weights_in_order()) {
    for (Piece& piece : weight->pieces) {
      if (piece.stays() && !piece.is_copied()) missing.push_back(&piece);
    }
  }
  cache_.expect(std::move(missing), 0);
  cache_.load_expected(execution);
}

void DevicePlan::finish_copies() {
  for (const auto& [store, model] : models_) model.uplink->finish();
}

void DevicePlan::foresee(DeviceWeight& weight, std::int64_t first_row, std::int64_t end_row, UseKind kind) {
  const RowRange use{&weight, first_row, end_row};
  std::deque<Piece*> upcoming;
  add_unsettled(use, upcoming);
  weight.model.lookahead.observe(use, kind, !upcoming.empty());
  if (weight.layout.use == WeightUse::kRouted) {
    weight.model.routing.note_use(use);
    std::erase_if(weight.model.likely_experts, [&](const RowRange& rows) { return overlap(rows, use); });
  }
  expect_after(use, std::move(upcoming));
}

std::optional<DeviceWeight*> DevicePlan::router_after(const DeviceWeight& weight) {
  DeviceModel& model = weight.model;
  const auto next = model.streams_experts ? model.routing.router_after(weight) : std::nullopt;
  return next ? std::optional(static_cast<DeviceWeight*>(*next)) : std::nullopt;
}

void DevicePlan::guess_experts(DeviceWeight& router, std::span<const float> scores, std::span<const float> next_scores,
                               std::int64_t rows) {
  router.model.likely_experts = router.model.routing.guess(router, scores, next_scores, rows).likely;
  expect_after({&router, 0, router.rows}, {});
}

void DevicePlan::expect_after(const RowRange& use, std::deque<Piece*> upcoming) {
  DeviceModel& model = static_cast<DeviceWeight*>(use.weight)->model;
  const std::span<const RowRange> chosen = model.lookahead.chosen();
  for (const RowRange& rows : chosen) add_unsettled(rows, upcoming);
  const std::size_t sure_to_be_used = upcoming.size();
  if (sure_to_be_used == 0 && model.likely_experts.empty()) return;
  // No learned order has the experts in it, so they take their places by the declared one.
  const std::size_t count = model.catalog.size();
  const auto distance = [&](const RowRange& rows) { return (rows.weight->id + count - use.weight->id) % count; };
  auto likely = model.likely_experts.begin();
  const auto add_likely_before = [&](std::size_t limit) {
    for (; likely != model.likely_experts.end() && distance(*likely) < limit; ++likely) {
      if (std::ranges::find(chosen, *likely) == chosen.end()) add_unsettled(*likely, upcoming);
    }
  };
  const auto host = static_cast<DeviceWeight*>(use.weight)->host.lock();
  const std::uint64_t host_reach_bytes = host ? bytes_to_expect(*host->store) : 0;
  std::uint64_t bytes = 0;
  model.lookahead.foresee(is_settled, [&](const RowRange& rows) {
    add_likely_before(distance(rows));
    std::size_t added = upcoming.size();
    if (rows == use || !add_unsettled(rows, upcoming)) return false;
    for (; added < upcoming.size(); ++added) bytes += upcoming[added]->bytes;
    return minus_or_zero(bytes, split_.ring_bytes) < host_reach_bytes;
  });
  add_likely_before(count);
  cache_.expect(std::move(upcoming), sure_to_be_used);
}

}  // namespace headrace::detail
