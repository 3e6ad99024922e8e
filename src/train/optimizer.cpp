#include "headrace/optimizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "headrace/error.h"
#include "io/timeline_span.h"
#include "kernels/simd.h"
#include "kernels/split.h"

namespace headrace {
namespace {

// New weights are narrowed while they are still in the first-level cache.
constexpr std::int64_t kValuesInCache = 2048;

}  // namespace

void adam_step(const AdamSlice& slice, const AdamSettings& settings, std::int64_t step, float gradient_factor,
               int threads) {
  const std::size_t size = slice.weights.size();
  if (step < 1 || slice.gradients.size() != size || slice.first_moments.size() != size ||
      slice.second_moments.size() != size) {
    throw ArgumentError("An Adam step needs weights, gradients and moments of one size, and steps count from 1.");
  }
  const TimelineSpan span("compute", "Adam", slice.weights.size_bytes());
  const auto correction = [&](double beta) { return settings.bias_correction ? 1 - std::pow(beta, step) : 1; };
  const auto single = [](double value) { return static_cast<float>(value); };
  const simd::AdamFactors factors{
      .gradient = gradient_factor,
      .coupled_decay = single(settings.decoupled_decay ? 0 : settings.weight_decay),
      .kept = single(settings.decoupled_decay ? 1 - settings.learning_rate * settings.weight_decay : 1),
      .first_rate = single(1 - settings.beta1),
      .second_rate = single(1 - settings.beta2),
      .beta2 = single(settings.beta2),
      .root_correction = single(1 / std::sqrt(correction(settings.beta2))),
      .epsilon = single(settings.epsilon),
      .step_size = single(settings.learning_rate / correction(settings.beta1))};
  const auto count = static_cast<std::int64_t>(size);
  split_over_threads(count, kValuesInCache, count, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t at = begin; at < end; at += kValuesInCache) {
      const std::int64_t stop = std::min(end, at + kValuesInCache);
      simd::adam(slice, factors, at, stop);
      if (slice.narrow_weights == nullptr) continue;
      cast(&slice.weights[at], DType::kF32,
           static_cast<std::byte*>(slice.narrow_weights) + at * element_bytes(slice.narrow_dtype), slice.narrow_dtype,
           stop - at, 1);
    }
  });
}

double sum_of_squares(std::span<const float> values, int threads) {
  const auto count = static_cast<std::int64_t>(values.size());
  std::vector<double> sums((count + kValuesInCache - 1) / kValuesInCache);
  split_over_threads(count, kValuesInCache, count, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t at = begin; at < end; at += kValuesInCache) {
      sums[at / kValuesInCache] = simd::sum_of_squares(&values[at], std::min(kValuesInCache, end - at));
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

double gradient_factor(double sum_of_squares, double scale, double clipping) {
  // As torch.nn.utils.clip_grad_norm_.
  const double norm = std::sqrt(sum_of_squares) / scale;
  return (clipping > 0 ? std::min(clipping / (norm + 1e-6), 1.0) : 1) / scale;
}

void LossScaler::update(bool overflowed) {
  if (!is_dynamic) return;
  good_steps = overflowed ? 0 : good_steps + 1;
  if (!overflowed && counts_consecutive_overflows) overflows = 0;
  if (overflowed && ++overflows >= hysteresis) {
    if (scale <= least_scale) {
      throw HeadraceError(
          fmt::format("Gradients overflow float16 even at a loss scale of {}. Use bf16, or a lower rate.", scale));
    }
    scale = std::max(scale / 2, least_scale);
  } else if (good_steps >= window) {
    scale *= 2;
    good_steps = overflows = 0;
  }
}

}  // namespace headrace
