// One layer's attention in one pass, over pages of keys and values.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "headrace/internal/kv_store.h"
#include "kernels/attention.h"

namespace headrace::detail {

// How a layer's keys and values lie in a page: for each head, the keys of all the page's tokens and then their values.
struct LayerShape {
  LayerShape(const internal::Heads& keys, const internal::Heads& values, internal::Window seen);

  std::uint64_t key_bytes() const;
  std::uint64_t value_bytes() const;
  std::uint64_t token_bytes() const { return heads * (key_bytes() + value_bytes()); }
  std::int64_t tokens_in(std::uint64_t page_bytes) const {
    return static_cast<std::int64_t>(page_bytes / token_bytes());
  }
  // Copies `count` rows from `first_row` on to the page's tokens from `first_token` on.
  void write(const internal::Heads& keys, const internal::Heads& values, std::int64_t first_row, std::int64_t count,
             std::span<std::byte> page, std::int64_t first_token) const;
  friend bool operator==(const LayerShape&, const LayerShape&) = default;

  DType dtype;
  std::int64_t heads;
  std::int64_t key_size;
  std::int64_t value_size;
  internal::Window window;
};

// A page that one of the pass's segments attends to.
struct SeenPage {
  std::size_t segment = 0;
  std::int64_t first = 0;  // The position of its first token.
  std::int64_t count = 0;
  std::span<const std::byte> bytes;
};

class LayerAttention {
 public:
  // The keys, values, shape and segments must outlive it.
  LayerAttention(const internal::Heads& queries, const internal::Heads& keys, const internal::Heads& values,
                 const LayerShape& shape, std::span<const internal::Segment> segments,
                 const internal::AttentionOptions& options, int threads);

  // Each page is passed once, in the order of segments and positions.
  void add(std::span<const SeenPage> pages, const Execution& execution);
  // Writes [rows, query heads, value size].
  void write(void* output, DType dtype, int threads) const;

 private:
  struct Task;
  void run(const Task& task) const;
  void put_alternative(std::int64_t row, std::int64_t head, std::int64_t position, KeyRun& run,
                       std::vector<std::byte>& copy) const;

  const internal::Heads& keys_;
  const internal::Heads& values_;
  const LayerShape& shape_;
  const std::span<const internal::Segment> segments_;
  const HeadFormat format_;
  const std::int64_t row_count_;
  const std::int64_t group_;  // Query heads for each head of keys.
  std::vector<std::int64_t> first_rows_;
  std::unique_ptr<float[]> floats_;  // The rows' queries, and then their sums.
  std::vector<AttentionRow> rows_;   // By head of keys, row, and place in the group.
};

}  // namespace headrace::detail
