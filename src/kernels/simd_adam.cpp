// The vectorised optimizer step.
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_adam.cpp"
#include <hwy/foreach_target.h>

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

template <typename Tag>
HWY_INLINE void update(Tag tag, const AdamSlice& slice, const AdamFactors& factors, std::size_t at) {
  const auto splat = [&](float value) HWY_ATTR { return hn::Set(tag, value); };
  const auto weight = hn::LoadU(tag, &slice.weights[at]);
  const auto gradient = hn::MulAdd(weight, splat(factors.coupled_decay),
                                   hn::Mul(hn::LoadU(tag, &slice.gradients[at]), splat(factors.gradient)));
  const auto old_first = hn::LoadU(tag, &slice.first_moments[at]);
  const auto first = hn::MulAdd(hn::Sub(gradient, old_first), splat(factors.first_rate), old_first);
  const auto second = hn::MulAdd(hn::Mul(gradient, splat(factors.second_rate)), gradient,
                                 hn::Mul(hn::LoadU(tag, &slice.second_moments[at]), splat(factors.beta2)));
  const auto divisor = hn::MulAdd(hn::Sqrt(second), splat(factors.root_correction), splat(factors.epsilon));
  hn::StoreU(hn::NegMulAdd(hn::Div(first, divisor), splat(factors.step_size), hn::Mul(weight, splat(factors.kept))),
             tag, &slice.weights[at]);
  hn::StoreU(first, tag, &slice.first_moments[at]);
  hn::StoreU(second, tag, &slice.second_moments[at]);
  hn::StoreU(hn::Zero(tag), tag, &slice.gradients[at]);
}

}  // namespace

void adam(const AdamSlice& given, const AdamFactors& given_factors, std::size_t begin, std::size_t end) {
  // Copies, which the stores cannot alias.
  const AdamSlice slice = given;
  const AdamFactors factors = given_factors;
  for (; begin + kLanes <= end; begin += kLanes) update(kFloats, slice, factors, begin);
  for (; begin < end; ++begin) update(hn::CappedTag<float, 1>(), slice, factors, begin);
}

float sum_of_squares(const float* values, std::size_t count) {
  Floats sums = hn::Zero(kFloats);
  std::size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    const Floats some = hn::LoadU(kFloats, values + at);
    sums = hn::MulAdd(some, some, sums);
  }
  float sum = hn::GetLane(hn::SumOfLanes(kFloats, sums));
  for (; at < count; ++at) sum += values[at] * values[at];
  return sum;
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(adam);
HWY_EXPORT(sum_of_squares);

void adam(const AdamSlice& slice, const AdamFactors& factors, std::size_t begin, std::size_t end) {
  HWY_DYNAMIC_DISPATCH(adam)(slice, factors, begin, end);
}

float sum_of_squares(const float* values, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares)(values, count);
}

}  // namespace headrace::simd
#endif
