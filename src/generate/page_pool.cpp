#include "generate/page_pool.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "headrace/text.h"
#include "io/timeline_span.h"
#include "stream/store_state.h"

namespace headrace::detail {
namespace {

constexpr std::string_view kPurpose = "the KV cache";
constexpr std::uint64_t kMostBytesAhead = 32 * kMiB;

// Each reservation makes the budget plan again, so pages are reserved a panel's worth at a time.
std::uint64_t slab_bytes_for(const WeightStore& store, std::uint64_t page_bytes) {
  const std::uint64_t panel_bytes = StoreAccess::state(store)->budget().memory.split().panel_bytes;
  return budget_room(store).free_bytes >= 4 * panel_bytes ? std::max(panel_bytes, page_bytes) : page_bytes;
}

void count(const WeightStore& store, const StoreStats& traffic) {
  StoreState& state = *StoreAccess::state(store);
  const Lock lock = state.budget().monitor.lock();
  add_counters(state.owner.counters, traffic);
}

}  // namespace

Page::~Page() {
  if (list_ == &pool_.ahead_) pool_.await(*this);
  pool_.leave_place(*this);
  pool_.leave_home(*this);
}

PagePool::Pin::~Pin() {
  if (page_ != nullptr) --page_->pins_;
}

PagePool::PagePool(WeightStore store, std::uint64_t page_bytes, std::function<bool()> free_some)
    : store_(std::move(store)),
      page_bytes_(page_bytes),
      slab_bytes_(slab_bytes_for(store_, page_bytes)),
      transfer_(page_bytes > Arena::kLargestUnalignedBlock && store_.options().io != IoMode::kCached
                    ? Transfer::kDirect
                    : Transfer::kBuffered),
      free_some_(std::move(free_some)),
      free_homes_(std::numeric_limits<std::int64_t>::max()) {}

PagePool::~PagePool() = default;

std::size_t PagePool::most_ahead() const {
  return std::min(slabs_.size() * places_per_slab() / 4, divide_up(kMostBytesAhead, page_bytes_));
}

std::shared_ptr<Page> PagePool::make() {
  auto page = std::make_shared<Page>(*this);
  place(*page, open_);
  return page;
}

std::shared_ptr<Page> PagePool::copy(Page& page) {
  // There may be room for only one of the two.
  std::vector<std::byte> contents(page_bytes_);
  std::memcpy(contents.data(), pin(page).data(), page_bytes_);
  std::shared_ptr<Page> twin = make();
  std::memcpy(twin->data_, contents.data(), page_bytes_);
  return twin;
}

PagePool::Pin PagePool::pin(Page& page) {
  // A read ahead that failed is tried again, since the fault may have ended.
  if (page.list_ == &ahead_ && await(page)) leave_place(page);
  if (!page.has_place()) start_read(page);
  if (page.list_ == &ahead_) {
    if (const std::exception_ptr failure = await(page)) {
      leave_place(page);
      std::rethrow_exception(failure);
    }
  }
  if (page.home_) move_to(page, clean_, true);
  return Pin(page);
}

bool PagePool::read_ahead(Page& page) {
  if (ahead_.size() >= most_ahead() || !find_room()) return false;
  start_read(page);
  return true;
}

void PagePool::note_change(Page& page, bool is_full) {
  leave_home(page);
  move_to(page, is_full ? full_ : open_);
}

void PagePool::spill(Page& page) {
  if (page.list_ == &ahead_) await(page);
  if (!page.home_) {
    const std::uint64_t offset = free_homes_.take_lowest(page_bytes_, 1).value();
    try {
      const PanelOwner& owner = StoreAccess::state(store_)->owner;
      if (!file_) file_ = owner.file_system.create_unnamed(owner.offload_dir);
      const TimelineSpan span("write", kPurpose, page_bytes_);
      file_->write(offset, {page.data_, page_bytes_}, transfer_);
    } catch (const CheckpointError& error) {
      free_homes_.give_back(offset, page_bytes_);
      throw CheckpointError(fmt::format("The KV cache has outgrown its {} of the budget, and needs the disk. {}",
                                        format_size(slabs_.size() * slab_bytes_), error.what()));
    }
    page.home_ = offset;
    ++homes_;
    count(store_, {.bytes_written = page_bytes_});
  }
  leave_place(page);
}

void PagePool::shrink(bool only_if_much_is_free) {
  const std::size_t spare_slabs = free_places_.size() / places_per_slab();
  // Pages that the file has would soon come back into the free places.
  if (only_if_much_is_free && (spare_slabs < 2 + slabs_.size() / 4 || homes_ > clean_.size())) return;
  settle_reads();
  const std::size_t kept_slabs = slabs_.size() - spare_slabs;
  const std::size_t end = kept_slabs * places_per_slab();
  for (const std::list<Page*>* list : {&clean_, &full_, &open_}) {
    for (Page* page : *list) {
      if (*page->place_ < end) continue;
      const std::byte* const contents = page->data_;
      take_lowest_place(*page);
      std::memcpy(page->data_, contents, page_bytes_);
    }
  }
  free_places_.erase(free_places_.lower_bound(end), free_places_.end());
  while (slabs_.size() > kept_slabs) slabs_.pop_back();
}

void PagePool::rest() {
  shrink(false);
  reads_.reset();
  if (homes_ == 0) file_.reset();
  if (!file_) return;
  // The last gap is the one past the end of the file.
  for (const auto& [start, end] : free_homes_.gaps()) file_->discard(start, std::min(end - start, kMiB << 20));
}

bool PagePool::grow() {
  if (budget_room(store_).free_bytes < slab_bytes_) return false;
  try {
    slabs_.push_back(reserve_memory(store_, slab_bytes_, kPurpose));
  } catch (const BudgetError&) {  // Leases are in the way, and the file will have to do.
    return false;
  }
  for (std::size_t i = 0; i < places_per_slab(); ++i) free_places_.insert((slabs_.size() - 1) * places_per_slab() + i);
  return true;
}

Page* PagePool::choose_victim() const {
  for (const std::list<Page*>* list : {&clean_, &full_, &open_}) {
    const auto victim = std::ranges::find(*list, 0, &Page::pins_);
    if (victim != list->end()) return *victim;
  }
  return nullptr;
}

bool PagePool::find_room() {
  while (free_places_.empty()) {
    if (grow() || free_some_()) continue;
    Page* const victim = choose_victim();
    if (victim == nullptr) return false;
    spill(*victim);
  }
  return true;
}

void PagePool::place(Page& page, std::list<Page*>& list) {
  if (!find_room()) settle_reads();
  if (!find_room()) {
    throw BudgetError(fmt::format("Drafts and leases leave the KV cache no room in the budget of {}. Use a larger one.",
                                  format_size(store_.stats().budget_bytes)));
  }
  page.entry_ = list.insert(list.end(), &page);
  page.list_ = &list;
  take_lowest_place(page);
}

void PagePool::take_lowest_place(Page& page) {
  const std::size_t place = free_places_.extract(free_places_.begin()).value();
  page.place_ = place;
  page.data_ = slabs_[place / places_per_slab()].bytes().data() + place % places_per_slab() * page_bytes_;
}

void PagePool::move_to(Page& page, std::list<Page*>& list, bool at_front) {
  list.splice(at_front ? list.begin() : list.end(), *std::exchange(page.list_, &list), page.entry_);
}

void PagePool::leave_place(Page& page) {
  if (!page.place_) return;
  free_places_.insert(*std::exchange(page.place_, std::nullopt));
  std::exchange(page.list_, nullptr)->erase(page.entry_);
}

void PagePool::leave_home(Page& page) {
  if (!page.home_) return;
  free_homes_.give_back(*std::exchange(page.home_, std::nullopt), page_bytes_);
  --homes_;
}

void PagePool::start_read(Page& page) {
  const auto read = [this](ReadQueue::Request& request) {
    const auto& arriving = static_cast<Page&>(request);
    const TimelineSpan span("read", kPurpose, page_bytes_);
    file_->read_at_least(*arriving.home_, {arriving.data_, page_bytes_}, page_bytes_, transfer_);
  };
  const auto finish = [this](ReadQueue::Request& request, std::exception_ptr failure) {
    auto& arriving = static_cast<Page&>(request);
    arriving.is_arriving_ = false;
    arriving.failure_ = std::move(failure);
    arrived_.notify_all();
  };
  if (!reads_) reads_.emplace(mutex_, read, finish);
  place(page, ahead_);
  count(store_, {.bytes_read = page_bytes_});
  try {
    const std::lock_guard lock(mutex_);
    reads_->push(page);
    page.is_arriving_ = true;
  } catch (...) {
    leave_place(page);
    throw;
  }
}

std::exception_ptr PagePool::await(Page& page) {
  std::unique_lock lock(mutex_);
  if (!page.is_arriving_) return page.failure_;
  const TimelineSpan span("stall", kPurpose);
  const auto start = Interrupts::Clock::now();
  reads_->hurry(page);
  arrived_.wait(lock, [&] { return !page.is_arriving_; });
  lock.unlock();
  count(store_, {.stall_seconds = seconds_since(start)});
  return page.failure_;
}

void PagePool::settle_reads() {
  while (!ahead_.empty()) {
    Page& page = *ahead_.front();
    await(page) ? leave_place(page) : move_to(page, clean_, true);
  }
}

}  // namespace headrace::detail
