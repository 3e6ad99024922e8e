// Pages of equal size, in memory that is reserved from a budget, or else in a file. Not thread-safe.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "base/free_ranges.h"
#include "headrace/weight_store.h"
#include "io/read_queue.h"

namespace headrace::detail {

class PagePool;

class Page : ReadQueue::Request {
 public:
  explicit Page(PagePool& pool) : pool_(pool) {}
  Page(const Page&) = delete;
  ~Page();

  // Its contents are in memory, or on their way there.
  bool has_place() const { return place_.has_value(); }

 private:
  friend class PagePool;
  PagePool& pool_;
  std::optional<std::size_t> place_;  // Counts the places of all slabs.
  std::byte* data_ = nullptr;
  std::optional<std::uint64_t> home_;  // Where the file has its present contents.
  std::list<Page*>* list_ = nullptr;   // Set while it has a place.
  std::list<Page*>::iterator entry_;
  int pins_ = 0;
  // The pool's mutex guards these two.
  bool is_arriving_ = false;
  std::exception_ptr failure_;
};

// Pages are used in a cycle, as weights are. So when memory is short, a fixed set stays and the others pass through:
// first to leave is the page that the file has and that was used last, then the one that has been full for longest.
class PagePool {
 public:
  // Keeps a page in its place, with its contents.
  class Pin {
   public:
    explicit Pin(Page& page) : page_(&page) { ++page.pins_; }
    Pin(Pin&& other) noexcept : page_(std::exchange(other.page_, nullptr)) {}
    ~Pin();
    std::byte* data() const { return page_->data_; }

   private:
    Page* page_;
  };

  // `free_some` is asked to destroy pages before any is written out, and returns whether it did. Pages are a power of
  // two in size, and must not outlive the pool.
  PagePool(WeightStore store, std::uint64_t page_bytes, std::function<bool()> free_some);
  ~PagePool();

  std::uint64_t page_bytes() const { return page_bytes_; }
  bool uses_file() const { return file_ != nullptr; }
  // How many pages may be read ahead.
  std::size_t most_ahead() const;

  // These four may write other pages to the file. They throw CheckpointError if that fails, and BudgetError.
  std::shared_ptr<Page> make();
  std::shared_ptr<Page> copy(Page& page);
  Pin pin(Page& page);
  // Starts to read a page that has no place. False if as many are on their way as should be.
  bool read_ahead(Page& page);

  // Says that a pinned page has been written to, and whether it will be again.
  void note_change(Page& page, bool is_full);
  // Takes the page out of memory. Throws CheckpointError.
  void spill(Page& page);

  // No page may be pinned for these. The first moves pages together, and gives the budget the slabs that this frees.
  void shrink(bool only_if_much_is_free);
  // Also ends the reading threads.
  void rest();

 private:
  friend class Page;
  std::size_t places_per_slab() const { return slab_bytes_ / page_bytes_; }
  bool grow();
  Page* choose_victim() const;
  bool find_room();
  void place(Page& page, std::list<Page*>& list);
  void take_lowest_place(Page& page);
  void move_to(Page& page, std::list<Page*>& list, bool at_front = false);
  void leave_place(Page& page);
  void leave_home(Page& page);
  void start_read(Page& page);
  std::exception_ptr await(Page& page);
  void settle_reads();

  WeightStore store_;
  const std::uint64_t page_bytes_;
  const std::uint64_t slab_bytes_;
  const Transfer transfer_;
  const std::function<bool()> free_some_;
  std::vector<Lease> slabs_;
  std::set<std::size_t> free_places_;
  // Each page that has a place is in one of these. They leave in this order, each from the front.
  std::list<Page*> clean_;
  std::list<Page*> full_;
  std::list<Page*> open_;
  std::list<Page*> ahead_;

  std::shared_ptr<WritableFile> file_;
  FreeRanges free_homes_;
  std::size_t homes_ = 0;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::optional<ReadQueue> reads_;
};

}  // namespace headrace::detail
