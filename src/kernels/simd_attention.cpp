// Attention in two ways: with a vector along one row's head, and with one row in each lane.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/attention.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_attention.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"
// It needs highway.h first.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

// The softmax is brought up to date after at most this many keys.
constexpr std::int64_t kBlockKeys = 32;
constexpr float kUnseen = -std::numeric_limits<float>::infinity();

// Smaller weights would be subnormal, which some processors multiply a hundred times more slowly.
HWY_INLINE Floats weight_of(Floats score, Floats largest) {
  const Floats least = hn::Set(kFloats, -80);
  const Floats below = hn::Sub(score, largest);
  return hn::IfThenZeroElse(hn::Lt(below, least), hn::Exp(kFloats, hn::Max(below, least)));
}

HWY_INLINE Floats capped(Floats score, float softcap) {
  const Floats cap = hn::Set(kFloats, softcap);
  return softcap == 0 ? score : hn::Mul(cap, hn::Tanh(kFloats, hn::Div(score, cap)));
}

struct Block {
  const float* keys;
  const float* values;
  std::int64_t first;
  std::int64_t count;
  std::int64_t next_bytes;  // From these keys and values to those that come next.
};

// Calls `visit` with the keys that some row sees, as floats. Where blocks begin depends on the runs alone.
template <typename Visit>
void for_each_block(std::span<const AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format,
                    const Visit& visit) {
  const std::int64_t first_key = std::ranges::min(rows, {}, &AttentionRow::first_key).first_key;
  const std::int64_t end_key = std::ranges::max(rows, {}, &AttentionRow::end_key).end_key;
  const bool is_wide = format.dtype == DType::kF32;
  const std::int64_t width = element_bytes(format.dtype);
  std::vector<float> wide(is_wide ? 0 : kBlockKeys * (format.key_size + format.value_size));
  for (const KeyRun& run : runs) {
    for (std::int64_t at = 0; at < run.count; at += kBlockKeys) {
      const std::int64_t count = std::min({kBlockKeys, run.count - at, end_key - run.first - at});
      if (count <= 0 || run.first + at + count <= first_key) continue;
      const std::byte* const keys = run.keys + at * format.key_size * width;
      const std::byte* const values = run.values + at * format.value_size * width;
      if (is_wide) {
        const bool leaves_run = at + count == run.count && &run != &runs.back();
        const auto next =
            reinterpret_cast<std::intptr_t>(leaves_run ? (&run + 1)->keys : keys + count * format.key_size * width);
        visit(Block{reinterpret_cast<const float*>(keys), reinterpret_cast<const float*>(values), run.first + at, count,
                    next - reinterpret_cast<std::intptr_t>(keys)});
        continue;
      }
      float* const wide_values = wide.data() + kBlockKeys * format.key_size;
      simd::widen(keys, format.dtype, 1, wide.data(), count * format.key_size);
      simd::widen(values, format.dtype, 1, wide_values, count * format.value_size);
      visit(Block{wide.data(), wide_values, run.first + at, count, 0});
    }
  }
}

// It writes a multiple of four scores.
HWY_INLINE void score_keys(const float* query, const float* keys, std::int64_t count, std::int64_t size,
                           std::int64_t next_bytes, float* scores) {
  for (std::int64_t key = 0; key < count; key += 4) {
    const float* rows[4];
    Floats sums[4];
    HEADRACE_UNROLLED for (int j = 0; j < 4; ++j) {
      rows[j] = keys + std::min(key + j, count - 1) * size;
      sums[j] = hn::Zero(kFloats);
    }
    for (std::int64_t at = 0; at < size; at += kLanes) {
      const Floats part = hn::LoadU(kFloats, query + at);
      HEADRACE_UNROLLED for (int j = 0; j < 4; ++j) {
        prefetch<Cache::kSecondLevel>(rows[j] + at, next_bytes);
        sums[j] = hn::MulAdd(part, hn::LoadU(kFloats, rows[j] + at), sums[j]);
      }
    }
    store_four_totals(sums[0], sums[1], sums[2], sums[3], scores + key);
  }
}

template <int kVectors>
HWY_INLINE void add_values(const float* weights, const float* values, std::int64_t count, std::int64_t size,
                           std::int64_t next_bytes, Floats kept, float* sums) {
  Floats parts[kVectors];
  HEADRACE_UNROLLED for (int j = 0; j < kVectors; ++j) parts[j] = hn::Mul(kept, hn::LoadU(kFloats, sums + j * kLanes));
  for (std::int64_t key = 0; key < count; ++key) {
    const Floats weight = hn::Set(kFloats, weights[key]);
    HEADRACE_UNROLLED for (int j = 0; j < kVectors; ++j) {
      const float* const value = values + key * size + j * kLanes;
      prefetch<Cache::kSecondLevel>(value, next_bytes);
      parts[j] = hn::MulAdd(weight, hn::LoadU(kFloats, value), parts[j]);
    }
  }
  HEADRACE_UNROLLED for (int j = 0; j < kVectors; ++j) hn::StoreU(parts[j], kFloats, sums + j * kLanes);
}

void attend_with_row(AttentionRow& row, const Block& block, const HeadFormat& format) {
  constexpr int kMostVectors = 8;
  const std::int64_t skipped = std::max<std::int64_t>(row.first_key - block.first, 0);
  const std::int64_t count = std::min(block.count, row.end_key - block.first) - skipped;
  if (count <= 0) return;
  alignas(kCacheLine) float scores[kBlockKeys] = {};
  score_keys(row.query, block.keys + skipped * format.key_size, count, format.key_size, block.next_bytes, scores);

  const Floats before = hn::Set(kFloats, row.largest);
  Floats largest = before;
  for (std::int64_t at = 0; at < count; at += kLanes) {
    const Floats score =
        hn::IfThenElse(hn::FirstN(kFloats, count - at), capped(hn::Load(kFloats, scores + at), format.softcap),
                       hn::Set(kFloats, kUnseen));
    hn::Store(score, kFloats, scores + at);
    largest = hn::Max(largest, score);
  }
  largest = hn::MaxOfLanes(kFloats, largest);
  Floats total = hn::Zero(kFloats);
  for (std::int64_t at = 0; at < count; at += kLanes) {
    const Floats weight = weight_of(hn::Load(kFloats, scores + at), largest);
    hn::Store(weight, kFloats, scores + at);
    total = hn::Add(total, weight);
  }
  const Floats kept = hn::GetLane(largest) == row.largest ? hn::Set(kFloats, 1) : weight_of(before, largest);
  row.largest = hn::GetLane(largest);
  row.total = row.total * hn::GetLane(kept) + hn::GetLane(hn::SumOfLanes(kFloats, total));

  const float* const values = block.values + skipped * format.value_size;
  for (std::int64_t at = 0; at < format.value_size; at += kMostVectors * kLanes) {
    with_constant<kMostVectors>((format.value_size - at) / kLanes, [&](auto vectors) {
      add_values<vectors>(scores, values + at, count, format.value_size, block.next_bytes, kept, row.sums + at);
    });
  }
}

// Up to kVectors * kLanes rows, transposed, so that the softmax needs no sums across lanes.
template <int kVectors>
class RowsInLanes {
 public:
  static constexpr std::int64_t kRows = kVectors * kLanes;

  RowsInLanes(std::span<AttentionRow> rows, const HeadFormat& format)
      : rows_(rows), format_(format), queries_(format.key_size * kVectors), sums_(format.value_size * kVectors) {
    for (std::int64_t lane = 0; lane < kRows; ++lane) {
      const AttentionRow& row = rows[std::min(lane, std::ssize(rows) - 1)];
      for (std::int64_t at = 0; at < format.key_size; ++at) floats(queries_)[at * kRows + lane] = row.query[at];
      for (std::int64_t at = 0; at < format.value_size; ++at) floats(sums_)[at * kRows + lane] = row.sums[at];
      first_keys_[lane] = row.first_key;
      end_keys_[lane] = row.end_key;
      largest_[lane] = row.largest;
      totals_[lane] = row.total;
    }
  }

  void add(const Block& block) {
    for (std::int64_t key = 0; key < block.count; key += kTile) {
      const float* keys[kTile];
      HEADRACE_UNROLLED for (int i = 0; i < kTile; ++i) {
        keys[i] = block.keys + std::min(key + i, block.count - 1) * format_.key_size;
      }
      multiply(keys, 1, queries_.data(), format_.key_size, nullptr, scores() + key * kVectors);
    }
    Floats kept[kVectors];
    for (int j = 0; j < kVectors; ++j) kept[j] = weigh(block, j);
    for (std::int64_t at = 0; at < format_.value_size; at += kTile) {
      const float* values[kTile];
      HEADRACE_UNROLLED for (int i = 0; i < kTile; ++i) values[i] = block.values + at + i;
      multiply(values, format_.value_size, scores(), block.count, kept, sums_.data() + at * kVectors);
    }
  }

  void write_back() const {
    for (std::int64_t lane = 0; AttentionRow& row : rows_) {
      for (std::int64_t at = 0; at < format_.value_size; ++at) row.sums[at] = floats(sums_)[at * kRows + lane];
      row.largest = largest_[lane];
      row.total = totals_[lane++];
    }
  }

 private:
  static constexpr int kTile = 4;

  static float* floats(const Vectors& vectors) { return reinterpret_cast<float*>(vectors.data()); }
  Floats* scores() const { return scores_.data(); }

  // results[i] = kept * results[i] + the sum over k of factors[i][k * step] * vectors[k]. With no `kept` it is the sum.
  static HWY_INLINE void multiply(const float* const (&factors)[kTile], std::int64_t step, const Floats* vectors,
                                  std::int64_t depth, const Floats* kept, Floats* results) {
    Floats sums[kTile * kVectors];
    HEADRACE_UNROLLED for (int i = 0; i < kTile * kVectors; ++i) {
      sums[i] = kept == nullptr ? hn::Zero(kFloats) : hn::Mul(kept[i % kVectors], results[i]);
    }
    for (std::int64_t k = 0; k < depth; ++k) {
      HEADRACE_UNROLLED for (int i = 0; i < kTile; ++i) {
        const Floats factor = hn::Set(kFloats, factors[i][k * step]);
        HEADRACE_UNROLLED for (int j = 0; j < kVectors; ++j) {
          sums[i * kVectors + j] = hn::MulAdd(factor, vectors[k * kVectors + j], sums[i * kVectors + j]);
        }
      }
    }
    HEADRACE_UNROLLED for (int i = 0; i < kTile * kVectors; ++i) results[i] = sums[i];
  }

  // Turns one vector's scores into weights. Returns how much of its earlier sums is kept.
  HWY_INLINE Floats weigh(const Block& block, int vector) {
    const Ints first_key = hn::Load(kInts, first_keys_ + vector * kLanes);
    const Ints end_key = hn::Load(kInts, end_keys_ + vector * kLanes);
    const Floats before = hn::Load(kFloats, largest_ + vector * kLanes);
    Floats largest = before;
    for (std::int64_t key = 0; key < block.count; ++key) {
      const Ints position = hn::Set(kInts, static_cast<std::int32_t>(block.first + key));
      const auto is_seen = hn::RebindMask(kFloats, hn::AndNot(hn::Lt(position, first_key), hn::Lt(position, end_key)));
      Floats& score = scores()[key * kVectors + vector];
      score = hn::IfThenElse(is_seen, capped(score, format_.softcap), hn::Set(kFloats, kUnseen));
      largest = hn::Max(largest, score);
    }
    const Floats kept = weight_of(before, largest);
    Floats total = hn::Mul(kept, hn::Load(kFloats, totals_ + vector * kLanes));
    for (std::int64_t key = 0; key < block.count; ++key) {
      Floats& score = scores()[key * kVectors + vector];
      score = weight_of(score, largest);
      total = hn::Add(total, score);
    }
    hn::Store(largest, kFloats, largest_ + vector * kLanes);
    hn::Store(total, kFloats, totals_ + vector * kLanes);
    return kept;
  }

  const std::span<AttentionRow> rows_;
  const HeadFormat& format_;
  const Vectors queries_;
  const Vectors sums_;
  const Vectors scores_{kBlockKeys * kVectors};
  alignas(kCacheLine) std::int32_t first_keys_[kRows];
  alignas(kCacheLine) std::int32_t end_keys_[kRows];
  alignas(kCacheLine) float largest_[kRows];
  alignas(kCacheLine) float totals_[kRows];
};

}  // namespace

void attend_row_by_row(std::span<AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format) {
  for_each_block(rows, runs, format, [&](const Block& block) {
    for (AttentionRow& row : rows) attend_with_row(row, block, format);
  });
}

void attend_in_lanes(std::span<AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format) {
  constexpr int kMostVectors = kHas32Registers ? 4 : 3;
  while (!rows.empty()) {
    const std::span<AttentionRow> some = rows.first(std::min<std::size_t>(rows.size(), kMostVectors * kLanes));
    with_constant<kMostVectors>(pieces(std::ssize(some), kLanes), [&](auto vectors) {
      RowsInLanes<vectors> lanes(some, format);
      for_each_block(some, runs, format, [&](const Block& block) { lanes.add(block); });
      lanes.write_back();
    });
    rows = rows.subspan(some.size());
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(attend_row_by_row);
HWY_EXPORT(attend_in_lanes);

void attend_row_by_row(std::span<AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format) {
  HWY_DYNAMIC_DISPATCH(attend_row_by_row)(rows, runs, format);
}

void attend_in_lanes(std::span<AttentionRow> rows, std::span<const KeyRun> runs, const HeadFormat& format) {
  HWY_DYNAMIC_DISPATCH(attend_in_lanes)(rows, runs, format);
}

}  // namespace headrace::simd
#endif
