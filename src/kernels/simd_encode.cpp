// A trial stretches a group's codes over a little more or less than its range, and rounds the values to them. Least
// squares then gives the best step and offset for those codes, and their error. The trial of the least error wins.
#include "kernels/simd_encode.h"

#include <bit>
#include <limits>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_encode.cpp"
#include <hwy/foreach_target.h>

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

static_assert(kBatchGroups % kLanes == 0);

// No float16 scale resolves smaller values, and their squares could be subnormal, which is slow.
constexpr float kSmallestMagnitude = 0x1p-40F;
// A model depends most on its largest weights, which plain least squares would clip and shrink. So a value's error
// counts once, and this much more for each mean square of its group that its own square holds.
constexpr float kImportanceOfSize = 0.5F;
// How many steps beyond the outermost code a trial puts an end of the group's range.
constexpr float kOverhangs[] = {-0.45F, -0.2F, 0, 0.25F, 0.5F};
constexpr float kOverhangsAboutZero[] = {0.6F, 0.3F, 0, -0.3F, -0.6F, -1, -1.5F, -2, -2.5F, -3, -4, -5};

HWY_INLINE Floats all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats quotient_or_zero(Floats a, Floats b) {
  const auto is_zero = hn::Eq(b, all(0));
  return hn::IfThenZeroElse(is_zero, hn::Div(a, hn::IfThenElse(is_zero, all(1), b)));
}

struct Grid {
  Floats step;
  Floats offset;
  Floats error;
};

HWY_INLINE void keep_better(Grid& best, const Grid& other) {
  const auto is_better = hn::Lt(other.error, best.error);
  best = {hn::IfThenElse(is_better, other.step, best.step), hn::IfThenElse(is_better, other.offset, best.offset),
          hn::Min(other.error, best.error)};
}

// One vector's worth of a batch's groups.
struct Groups {
  GroupBatch& batch;
  int first;

  HWY_INLINE Floats load(const PerGroup<float>& each) const { return hn::LoadU(kFloats, each.data() + first); }
  HWY_INLINE void store(Floats values, PerGroup<float>& each) const { hn::StoreU(values, kFloats, &each[first]); }
  HWY_INLINE void store(Floats values, PerGroup<std::int32_t>& each) const {
    hn::StoreU(hn::NearestInt(values), kInts, &each[first]);
  }

  // Calls `use(i, value, code)` for each place in the groups.
  template <typename Use>
  HWY_INLINE void round(Floats step, Floats offset, const Use& use) const {
    const Floats factor = quotient_or_zero(all(1), step);
    const Floats shift = hn::Neg(hn::Mul(offset, factor));
    const Floats lowest = all(static_cast<float>(batch.shape.lowest_code));
    const Floats highest = all(static_cast<float>(batch.shape.highest_code));
    // Adding this leaves no bit for a fraction, so it rounds, in fewer instructions than Round takes on some targets.
    const Floats rounder = all(0x1.8p23F);
    for (int i = 0, length = batch.shape.length; i < length; ++i) {
      const Floats value = load(batch.values[i]);
      const Floats place = hn::Min(hn::Max(hn::MulAdd(value, factor, shift), lowest), highest);
      use(i, value, hn::Sub(hn::Add(place, rounder), rounder));
    }
  }

  HWY_INLINE Grid measured(Floats step, Floats offset) const {
    Floats error = all(0);
    round(step, offset, [&](int i, Floats value, Floats code) HWY_ATTR {
      const Floats miss = hn::Sub(hn::MulAdd(step, code, offset), value);
      error = hn::MulAdd(hn::Mul(miss, load(batch.importance[i])), miss, error);
    });
    return {step, offset, error};
  }
};

// The sums are weighted by importance.
struct Summary {
  Floats least, greatest;  // The range always includes zero.
  Floats count, sum, squares;
};

HWY_INLINE Summary weigh(const Groups& groups) {
  GroupBatch& batch = groups.batch;
  Summary summary{all(0), all(0), all(0), all(0), all(0)};
  Floats squares = all(0);
  for (int i = 0; i < batch.shape.length; ++i) {
    Floats value = groups.load(batch.values[i]);
    value = hn::IfThenZeroElse(hn::Lt(hn::Abs(value), all(kSmallestMagnitude)), value);
    groups.store(value, batch.values[i]);
    summary.least = hn::Min(summary.least, value);
    summary.greatest = hn::Max(summary.greatest, value);
    squares = hn::MulAdd(value, value, squares);
  }
  const Floats factor = quotient_or_zero(all(kImportanceOfSize * static_cast<float>(batch.shape.length)), squares);
  for (int i = 0; i < batch.shape.length; ++i) {
    const Floats value = groups.load(batch.values[i]);
    const Floats importance = hn::MulAdd(hn::Mul(value, value), factor, all(1));
    groups.store(importance, batch.importance[i]);
    summary.count = hn::Add(summary.count, importance);
    summary.sum = hn::MulAdd(importance, value, summary.sum);
    summary.squares = hn::MulAdd(hn::Mul(importance, value), value, summary.squares);
  }
  return summary;
}

// The best grid for the codes that this one gives. Its error is infinite if there is none.
template <bool kHasOffset>
HWY_INLINE Grid refitted(const Groups& groups, const Summary& summary, Floats step, Floats offset) {
  Floats codes = all(0);
  Floats squares = all(0);
  Floats products = all(0);
  groups.round(step, offset, [&](int i, Floats value, Floats code) HWY_ATTR {
    const Floats weighted = hn::Mul(code, groups.load(groups.batch.importance[i]));
    if constexpr (kHasOffset) codes = hn::Add(codes, weighted);
    squares = hn::MulAdd(weighted, code, squares);
    products = hn::MulAdd(weighted, value, products);
  });
  if constexpr (!kHasOffset) {
    step = quotient_or_zero(products, squares);
    return {step, all(0), hn::NegMulAdd(step, products, summary.squares)};
  } else {
    const Floats mean_code = hn::Div(codes, summary.count);
    const Floats spread = hn::NegMulAdd(mean_code, codes, squares);
    step = quotient_or_zero(hn::NegMulAdd(mean_code, summary.sum, products), spread);
    offset = hn::NegMulAdd(step, mean_code, hn::Div(summary.sum, summary.count));
    const Floats error = hn::NegMulAdd(offset, summary.sum, hn::NegMulAdd(step, products, summary.squares));
    // Codes that are all equal have a spread of rounding errors alone.
    const auto is_valid = hn::And(hn::Gt(spread, all(0.5F)), hn::Le(offset, all(0)));
    return {step, offset, hn::IfThenElse(is_valid, error, all(std::numeric_limits<float>::infinity()))};
  }
}

HWY_INLINE Grid fit_with_offset(const Groups& groups, const Summary& summary) {
  const auto steps = static_cast<float>(groups.batch.shape.highest_code);
  const Floats range = hn::Sub(summary.greatest, summary.least);
  Grid best = groups.measured(hn::Div(range, all(steps)), summary.least);
  for (const float below : kOverhangs) {
    for (const float above : kOverhangs) {
      const Floats step = hn::Mul(range, all(1 / (steps + below + above)));
      keep_better(best, refitted<true>(groups, summary, step, hn::MulAdd(step, all(below), summary.least)));
    }
  }
  keep_better(best, refitted<true>(groups, summary, best.step, best.offset));
  return best;
}

// The step's sign puts the value of the largest magnitude on the negative side, which may have one code more.
HWY_INLINE Grid fit_about_zero(const Groups& groups, const Summary& summary) {
  const auto lowest = static_cast<float>(groups.batch.shape.lowest_code);
  const Floats extreme =
      hn::IfThenElse(hn::Gt(summary.greatest, hn::Neg(summary.least)), summary.greatest, summary.least);
  Grid best = groups.measured(hn::Div(extreme, all(lowest)), all(0));
  for (const float overhang : kOverhangsAboutZero) {
    keep_better(best, refitted<false>(groups, summary, hn::Mul(extreme, all(1 / (lowest - overhang))), all(0)));
  }
  return best;
}

}  // namespace

bool fit_groups(const float* values, int count, float limit, GroupBatch& batch) {
  const int length = batch.shape.length;
  if (largest_magnitude_bits(values, count * length) > std::bit_cast<std::int32_t>(limit)) return false;
  for (int i = 0; i < length; ++i) {
    for (int group = 0; group < count; ++group) batch.values[i][group] = values[group * length + i];
    for (int group = count; group < kBatchGroups; ++group) batch.values[i][group] = 0;
  }
  for (int first = 0; first < kBatchGroups; first += kLanes) {
    const Groups groups{batch, first};
    const Summary summary = weigh(groups);
    const Grid best = batch.shape.lowest_code == 0 ? fit_with_offset(groups, summary) : fit_about_zero(groups, summary);
    groups.store(best.step, batch.steps);
    groups.store(best.offset, batch.offsets);
  }
  return true;
}

void snap_to_multiples(GroupBatch& batch, Multiples& multiples) {
  const int offset_reach = batch.shape.lowest_code == 0 ? 1 : 0;
  const auto allowed = [&](Floats multiple, int change) HWY_ATTR {
    return hn::Min(
        hn::Max(hn::Add(multiple, all(static_cast<float>(change))), all(static_cast<float>(multiples.lowest))),
        all(static_cast<float>(multiples.highest)));
  };
  for (int first = 0; first < kBatchGroups; first += kLanes) {
    const Groups groups{batch, first};
    const Floats step_unit = groups.load(multiples.step_units);
    const Floats offset_unit = groups.load(multiples.offset_units);
    const Floats near_step = hn::Round(quotient_or_zero(groups.load(batch.steps), step_unit));
    const Floats near_offset = hn::Round(quotient_or_zero(groups.load(batch.offsets), offset_unit));
    Grid best{all(0), all(0), all(std::numeric_limits<float>::infinity())};
    for (int step_change = -1; step_change <= 1; ++step_change) {
      for (int offset_change = -offset_reach; offset_change <= offset_reach; ++offset_change) {
        keep_better(best, groups.measured(hn::Mul(allowed(near_step, step_change), step_unit),
                                          hn::Mul(allowed(near_offset, offset_change), offset_unit)));
      }
    }
    groups.store(best.step, batch.steps);
    groups.store(best.offset, batch.offsets);
    groups.store(quotient_or_zero(best.step, step_unit), multiples.of_steps);
    groups.store(quotient_or_zero(best.offset, offset_unit), multiples.of_offsets);
  }
}

void assign_codes(GroupBatch& batch) {
  for (int first = 0; first < kBatchGroups; first += kLanes) {
    const Groups groups{batch, first};
    groups.round(groups.load(batch.steps), groups.load(batch.offsets),
                 [&](int i, Floats /*value*/, Floats code) HWY_ATTR { groups.store(code, batch.codes[i]); });
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(fit_groups);
HWY_EXPORT(snap_to_multiples);
HWY_EXPORT(assign_codes);

bool fit_groups(const float* values, int groups, float limit, GroupBatch& batch) {
  return HWY_DYNAMIC_DISPATCH(fit_groups)(values, groups, limit, batch);
}

void snap_to_multiples(GroupBatch& batch, Multiples& multiples) {
  HWY_DYNAMIC_DISPATCH(snap_to_multiples)(batch, multiples);
}

void assign_codes(GroupBatch& batch) { HWY_DYNAMIC_DISPATCH(assign_codes)(batch); }

}  // namespace headrace::simd
#endif
