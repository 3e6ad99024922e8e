#include "kernels/relay.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <span>
#include <thread>

#include "base/parallel.h"
#include "kernels/simd.h"
#include "kernels/stored_matrix.h"

namespace headrace {
namespace {

// A block, and the start of the thread's next one, stay in the second-level cache.
constexpr std::int64_t kBlockBytes = 128 << 10;
// With less, too much of the time goes on the first block and the last, during which threads are idle.
constexpr std::int64_t kFewestBytes = 1 << 20;
// The pieces of longer rows are read about as fast as whole blocks.
constexpr std::int64_t kLongestRowBytes = 6 << 10;
// Multiplying is only a few times as fast as loading, so further threads would only wait for their turns.
constexpr int kMostThreads = 4;
// A turn takes a few microseconds and an interrupt some tens. A thread that has lost its core stays away for longer.
constexpr std::chrono::microseconds kLongestSpin{100};

// Reads a byte of each cache line. Prefetch instructions would be slower: a busy processor drops them.
void load_into_cache(std::span<const std::byte> bytes) {
  constexpr std::size_t kLineBytes = 64;
  constexpr std::size_t kStreams = 4;
  const volatile std::byte* const data = bytes.data();
  const std::size_t run = bytes.size() / (kStreams * kLineBytes) * kLineBytes;
  for (std::size_t at = 0; at < run; at += kLineBytes) {
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      [[maybe_unused]] const std::byte value = data[stream * run + at];
    }
  }
}

class Relay {
 public:
  Relay(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y)
      : x_(x),
        weight_(weight),
        y_(y),
        row_bytes_(weight.columns * element_bytes(weight.dtype)),
        block_rows_(std::max<std::int64_t>(kBlockBytes / row_bytes_, 1)) {}

  // Takes blocks until none is left. It waits only for threads that have taken one, so they need not run side by side.
  // A thread that `may_leave` takes no more after a long wait, since handing over is slow among threads without cores.
  void run(bool may_leave) {
    std::size_t prefetched_bytes = 0;
    for (std::int64_t row = take_block(); row < weight_.rows;) {
      load_into_cache(bytes_of(row).subspan(prefetched_bytes));
      const bool leaves = !await_turn(row) && may_leave;
      // Taken only now, the blocks go round the threads in the order of their turns.
      const std::int64_t next = leaves ? weight_.rows : take_block();
      const std::int64_t rows = rows_of(row);
      simd::add_cached_rows({x_.data + row, 1, rows, x_.row_stride}, block_of(weight_, row, rows, 0, weight_.columns),
                            y_, row_data(weight_, next < weight_.rows ? next : row));
      added_rows_.store(row + rows, std::memory_order_release);
      prefetched_bytes = std::min(bytes_of(row).size() / simd::kBytesPerPrefetchedByte, bytes_of(next).size());
      row = next;
    }
  }

 private:
  // A block goes by its first row, which is the weight's number of rows if there is no such block.
  std::int64_t take_block() { return std::min(taken_rows_.fetch_add(block_rows_), weight_.rows); }
  std::int64_t rows_of(std::int64_t row) const { return std::min(block_rows_, weight_.rows - row); }
  std::span<const std::byte> bytes_of(std::int64_t row) const {
    return {row_data(weight_, row), static_cast<std::size_t>(rows_of(row) * row_bytes_)};
  }

  // Waits until all earlier rows have been added. Returns whether that was soon.
  bool await_turn(std::int64_t row) const {
    const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
    bool is_soon = true;
    while (added_rows_.load(std::memory_order_acquire) != row) {
      is_soon = std::chrono::steady_clock::now() < deadline;
      if (is_soon) {
        hwy::Pause();
      } else {
        std::this_thread::yield();
      }
    }
    return is_soon;
  }

  ConstMatrix x_;
  StoredMatrix weight_;
  Matrix y_;
  std::int64_t row_bytes_;
  std::int64_t block_rows_;
  // These two change at every turn, so they lie in a cache line apart from the rest.
  alignas(64) std::atomic<std::int64_t> taken_rows_ = 0;
  std::atomic<std::int64_t> added_rows_ = 0;
};

}  // namespace

bool suits_relay(std::int64_t x_rows, const StoredMatrix& weight, int threads) {
  const std::int64_t row_bytes = weight.columns * element_bytes(weight.dtype);
  return x_rows == 1 && threads > 1 && threads <= kMostThreads && weight.row_stride == weight.columns &&
         row_bytes <= kLongestRowBytes && weight.rows * row_bytes >= kFewestBytes && simd::outruns_memory(weight.dtype);
}

void multiply_in_relay(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y, int threads) {
  Relay relay(x, weight, y);
  run_in_parallel(threads, [&](int part) { relay.run(part > 0); });
}

}  // namespace headrace
