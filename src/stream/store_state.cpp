#include "stream/store_state.h"

#include <algorithm>

#include "headrace/error.h"

namespace headrace::detail {
namespace {

Budget budget_for(const StoreOptions& options) {
  if (options.budget && options.budget_bytes) {
    throw ArgumentError("A store was given both `budget` and `budget_bytes`. Give one of them.");
  }
  if (options.budget) return *options.budget;
  return options.budget_bytes ? Budget(*options.budget_bytes) : Budget::by_default();
}

}  // namespace

StoreState::StoreState(const StoreOptions& options)
    : options_(options),
      budget_(StoreAccess::state(budget_for(options))),
      owner(options),
      prefetcher(catalog_, owner, budget_->monitor, budget_->cache) {
  budget_->join(owner);
}

StoreState::~StoreState() { budget_->leave(owner); }

StoreStats StoreState::stats() const {
  const Lock lock = budget_->monitor.lock();
  StoreStats stats = owner.counters;
  stats.budget_bytes = budget_->memory.bytes();
  stats.held_bytes = owner.account.held_bytes;
  stats.peak_bytes = owner.account.peak_bytes;
  return stats;
}

void StoreState::add(WeightState& weight, const RowWriter& write_rows) {
  ResidentSet& residents = budget_->residents;
  std::vector<Panel*> unwritten;
  Lock lock = budget_->monitor.lock();
  weight.id = catalog_.declare(weight.layout.name, weight.panels.size());
  weight.is_in_store = true;
  ResidentSet::add_working_bytes(owner.model, whole_bytes(weight.layout, budget_->memory.bytes()));
  for (std::uint64_t number = catalog_.first_panel(weight.id); const auto& panel : weight.panels) {
    ++number;
    if (panel->weights++ > 0) continue;
    panel->name = catalog_.name(weight.id);
    if (panel->is_borrowed) continue;
    panel->number = number - 1;
    panel->use = weight.layout.use;
    residents.add(owner.model, *panel);
    if (!panel->home || !panel->is_only_looked_up()) residents.offer(*panel);
    if (!panel->home) unwritten.push_back(panel.get());
  }
  // Other models give way now, or these panels would be written to the disk only to be read back.
  if (!std::ranges::all_of(unwritten, &Panel::is_resident) && residents.outranks_residents(owner.model)) {
    budget_->replan();
    budget_->cache.prune_ring(lock);
  }
  lock.unlock();
  for (Panel* panel : unwritten) fill(*panel, weight.columns, write_rows);
  // Only now may anything be guessed about it.
  lock.lock();
  catalog_.add(weight);
}

void StoreState::fill(Panel& panel, std::int64_t columns, const RowWriter& write_rows) {
  PanelCache& cache = budget_->cache;
  Interrupts none;
  Lock lock = budget_->monitor.lock();
  budget_->monitor.wait_for_turn(lock, none);
  Block slot = cache.take_slot(panel);
  if (slot.empty()) slot = cache.take_room(lock, none, panel, slot_bytes(panel.bytes));
  const Monitor::Task writing(budget_->monitor, lock, Role::kScope,
                              [&](bool) { budget_->memory.give_back(owner.account, slot); });
  lock.unlock();
  write_rows(panel.first_row, panel.rows, slot.first(panel.bytes));
  const EncodedRows contents = encoded_rows(slot.data(), panel.format, panel.rows, columns);
  lock.lock();
  cache.accept(lock, panel, std::exchange(slot, {}), contents);
}

void StoreState::remove(WeightState& weight) {
  Lock lock = budget_->monitor.lock();
  prefetcher.forget(weight);
  catalog_.remove(weight);
  ResidentSet::remove_working_bytes(owner.model, whole_bytes(weight.layout, budget_->memory.bytes()));
  for (std::size_t i = 0; i < weight.rows_on_device.size(); ++i) count_on_device(weight, i, -weight.rows_on_device[i]);
  for (const auto& panel : weight.panels) {
    if (--panel->weights > 0 || panel->is_borrowed) continue;
    prefetcher.forget(*panel);
    budget_->cache.remove(lock, *panel);
    budget_->residents.remove(*panel);
  }
  if (owner.spill_file) owner.spill_file->trim();
}

void StoreState::load_resident(const Progress& progress) {
  std::vector<std::shared_ptr<Panel>> loading;
  Lock lock = budget_->monitor.lock();
  budget_->replan();
  budget_->cache.prune_ring(lock);
  std::uint64_t total_bytes = 0;
  for (WeightId id = 0; id < catalog_.size(); ++id) {
    for (const CatalogEntry* weight : catalog_.versions(id)) {
      for (const auto& panel : static_cast<const WeightState*>(weight)->panels) {
        if (!panel->is_resident() || panel->has_place()) continue;
        const Block slot = budget_->cache.take_slot(*panel);
        if (slot.empty()) continue;
        budget_->cache.start_read(*panel, slot);
        loading.push_back(panel);
        total_bytes += panel->bytes;
      }
    }
  }
  std::uint64_t done_bytes = 0;
  const std::function<void()> report = [&] { progress(done_bytes, total_bytes); };
  Interrupts reports = progress ? Interrupts(report) : Interrupts();
  for (const auto& panel : loading) {
    while (panel->is_queued() || panel->is_being_read()) budget_->monitor.wait(lock, reports);
    if (panel->failure) std::rethrow_exception(panel->failure);
    done_bytes += panel->bytes;
  }
  lock.unlock();
  if (progress && total_bytes > 0) report();
}

void count_on_device(WeightState& weight, std::size_t index, std::int64_t rows) {
  Panel& panel = *weight.panels[index];
  if (panel.is_borrowed) return;
  weight.rows_on_device.resize(weight.panels.size());
  std::int64_t& count = weight.rows_on_device[index];
  panel.weights_on_device -= count >= panel.rows ? 1 : 0;
  count += rows;
  panel.weights_on_device += count >= panel.rows ? 1 : 0;
  using enum ResidentSet::Elsewhere;
  weight.store->budget().residents.set_elsewhere(
      panel, panel.weights_on_device == 0 ? kNo : (panel.home ? kWithFile : kWithoutFile));
}

}  // namespace headrace::detail
