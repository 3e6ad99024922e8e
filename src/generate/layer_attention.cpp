#include "generate/layer_attention.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "kernels/split.h"
#include "kernels/zeroing.h"
#include "stream/interrupts.h"

namespace headrace::detail {
namespace {

using internal::Heads;

// Whole vectors for every instruction set, and enough work to pay for reading the keys.
constexpr std::int64_t kPromptRowsPerTask = 192;
constexpr std::int64_t kDecodingRowsPerTask = 8;
// Tasks are run in groups of about this many multiplications, with a check for an interrupt after each.
constexpr std::int64_t kCostPerCheck = std::int64_t{1} << 33;

std::int64_t padded(std::int64_t size) { return static_cast<std::int64_t>(round_up(size, kHeadStep)); }

const std::byte* head_of(const Heads& heads, std::int64_t row, std::int64_t head) {
  return static_cast<const std::byte*>(heads.data) +
         (row * heads.row_stride + head * heads.head_stride) * element_bytes(heads.dtype);
}

void copy_head(const Heads& heads, std::int64_t row, std::int64_t head, std::span<std::byte> target) {
  const std::size_t bytes = heads.size * element_bytes(heads.dtype);
  std::memcpy(target.data(), head_of(heads, row, head), bytes);
  std::ranges::fill(target.subspan(bytes), std::byte{0});
}

}  // namespace

LayerShape::LayerShape(const Heads& keys, const Heads& values, internal::Window seen)
    : dtype(keys.dtype), heads(keys.count), key_size(keys.size), value_size(values.size), window(seen) {}

std::uint64_t LayerShape::key_bytes() const { return padded(key_size) * element_bytes(dtype); }

std::uint64_t LayerShape::value_bytes() const { return padded(value_size) * element_bytes(dtype); }

void LayerShape::write(const Heads& keys, const Heads& values, std::int64_t first_row, std::int64_t count,
                       std::span<std::byte> page, std::int64_t first_token) const {
  const std::int64_t tokens = tokens_in(page.size());
  const std::uint64_t key = key_bytes();
  const std::uint64_t value = value_bytes();
  for (std::int64_t head = 0; head < heads; ++head) {
    const std::span<std::byte> own = page.subspan(head * tokens * (key + value));
    for (std::int64_t i = 0; i < count; ++i) {
      copy_head(keys, first_row + i, head, own.subspan((first_token + i) * key, key));
      copy_head(values, first_row + i, head, own.subspan(tokens * key + (first_token + i) * value, value));
    }
  }
}

struct LayerAttention::Task {
  std::span<const SeenPage> pages;  // Of one segment.
  std::int64_t head;
  std::span<AttentionRow> rows;
  std::optional<std::int64_t> alternative;  // Its row in the pass, if the rows are an alternative's.
};

LayerAttention::LayerAttention(const Heads& queries, const Heads& keys, const Heads& values, const LayerShape& shape,
                               std::span<const internal::Segment> segments, const internal::AttentionOptions& options,
                               int threads)
    : keys_(keys),
      values_(values),
      shape_(shape),
      segments_(segments),
      format_{shape.dtype, padded(shape.key_size), padded(shape.value_size), options.softcap},
      row_count_(queries.rows),
      group_(queries.count / shape.heads),
      rows_(queries.rows * queries.count) {
  const std::size_t count = rows_.size() * (format_.key_size + format_.value_size);
  floats_ = std::make_unique_for_overwrite<float[]>(count);
  zero_new_memory({floats_.get(), count}, threads);
  float* const sums = floats_.get() + rows_.size() * format_.key_size;
  std::int64_t row = 0;
  for (const internal::Segment& segment : segments) {
    first_rows_.push_back(row);
    for (std::int64_t i = 0, tokens = std::ssize(segment.tokens); i < segment.rows(); ++i) {
      const std::int64_t position = i < tokens ? segment.start + i : segment.alternatives[i - tokens].position;
      for (std::int64_t head = 0; head < queries.count; ++head) {
        const std::int64_t index = (head / group_ * row_count_ + row) * group_ + head % group_;
        const std::span<float> query(floats_.get() + index * format_.key_size, queries.size);
        cast(head_of(queries, row, head), queries.dtype, query.data(), DType::kF32, query.size(), 1);
        for (float& element : query) element *= options.scale;
        AttentionRow& made = rows_[index] = {query.data(), sums + index * format_.value_size,
                                             static_cast<std::int32_t>(shape.window.first_seen_from(position)),
                                             static_cast<std::int32_t>(position + 1)};
        if (options.sinks.empty()) continue;
        made.largest = std::max(made.largest, options.sinks[head]);
        made.total = 1;
      }
      ++row;
    }
  }
}

void LayerAttention::add(std::span<const SeenPage> pages, const Execution& execution) {
  Interrupts interrupts(execution.check_interrupt);
  std::vector<Task> tasks;
  std::int64_t cost = 0;
  const auto run_tasks = [&] {
    share_between_threads(std::ssize(tasks), 1, cost, execution.threads, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t task = begin; task < end; ++task) run(tasks[task]);
    });
    tasks.clear();
    cost = 0;
    interrupts.poll();
  };
  while (!pages.empty()) {
    const std::size_t index = pages.front().segment;
    const std::span own(pages.begin(), std::ranges::upper_bound(pages, index, {}, &SeenPage::segment));
    const std::int64_t keys = own.back().first + own.back().count - own.front().first;
    const std::int64_t count = std::ssize(segments_[index].tokens) * group_;
    const std::int64_t step = segments_[index].is_prompt ? kPromptRowsPerTask : kDecodingRowsPerTask;
    for (std::int64_t head = 0; head < shape_.heads; ++head) {
      AttentionRow* const rows = &rows_[(head * row_count_ + first_rows_[index]) * group_];
      for (std::int64_t row = 0; row < count; row += step) {
        tasks.push_back({own, head, {rows + row, rows + std::min(count, row + step)}});
        cost += std::ssize(tasks.back().rows) * keys * (format_.key_size + format_.value_size);
        if (cost >= kCostPerCheck * execution.threads) run_tasks();
      }
      for (std::int64_t row = count / group_; row < segments_[index].rows(); ++row) {
        tasks.push_back({own, head, {rows + row * group_, rows + (row + 1) * group_}, first_rows_[index] + row});
      }
    }
    pages = pages.subspan(own.size());
  }
  run_tasks();
}

void LayerAttention::run(const Task& task) const {
  const std::int64_t tokens = shape_.tokens_in(task.pages.front().bytes.size());
  const std::uint64_t all_keys_bytes = tokens * shape_.key_bytes();
  const std::uint64_t offset = task.head * (all_keys_bytes + tokens * shape_.value_bytes());
  std::vector<KeyRun> runs;
  runs.reserve(task.pages.size());
  for (const SeenPage& page : task.pages) {
    runs.push_back({&page.bytes[offset], &page.bytes[offset + all_keys_bytes], page.first, page.count});
  }
  std::vector<std::byte> copy;
  if (task.alternative) {
    const std::int64_t position = task.rows.front().end_key - 1;
    const auto holds_it = [&](const KeyRun& run) { return run.first <= position && position < run.first + run.count; };
    if (const auto own = std::ranges::find_if(runs, holds_it); own != runs.end()) {
      put_alternative(*task.alternative, task.head, position, *own, copy);
    }
  }
  // The choice does not depend on the number of rows, so neither does a token's rounding.
  const bool is_prompt = segments_[task.pages.front().segment].is_prompt;
  (is_prompt ? simd::attend_in_lanes : simd::attend_row_by_row)(task.rows, runs, format_);
}

// Points the run to a copy that ends with the alternative's own key and value. It so gets the bits that it would have
// as one of the segment's tokens.
void LayerAttention::put_alternative(std::int64_t row, std::int64_t head, std::int64_t position, KeyRun& run,
                                     std::vector<std::byte>& copy) const {
  const std::int64_t before = position - run.first;
  copy.resize((before + 1) * (shape_.key_bytes() + shape_.value_bytes()));
  const auto fill = [&](std::byte* target, const std::byte* earlier, const Heads& own, std::uint64_t bytes) {
    std::copy_n(earlier, before * bytes, target);
    copy_head(own, row, head, {target + before * bytes, bytes});
    return target;
  };
  run = {fill(copy.data(), run.keys, keys_, shape_.key_bytes()),
         fill(copy.data() + (before + 1) * shape_.key_bytes(), run.values, values_, shape_.value_bytes()), run.first,
         before + 1};
}

void LayerAttention::write(void* output, DType dtype, int threads) const {
  const std::int64_t heads = shape_.heads * group_;
  const std::int64_t size = shape_.value_size;
  split_over_threads(row_count_, 1, row_count_ * heads * size, threads, [&](std::int64_t begin, std::int64_t end) {
    std::vector<float> result(heads * size);
    for (std::int64_t row = begin; row < end; ++row) {
      for (std::int64_t head = 0; head < heads; ++head) {
        const AttentionRow& own = rows_[(head / group_ * row_count_ + row) * group_ + head % group_];
        const float share = 1 / own.total;
        std::transform(own.sums, own.sums + size, &result[head * size], [&](float sum) { return sum * share; });
      }
      std::byte* const target = static_cast<std::byte*>(output) + row * heads * size * element_bytes(dtype);
      cast(result.data(), DType::kF32, target, dtype, result.size(), 1);
    }
  });
}

}  // namespace headrace::detail
