#include "gguf/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "gguf/model_file.h"
#include "headrace/text.h"

namespace headrace::gguf {
namespace {

using nlohmann::json;

std::vector<float> divisors(const ModelFile& file, std::string_view name, std::int64_t frequencies) {
  const StoredTensor& tensor = file.tensor(name);
  if (tensor.shape == Shape{frequencies}) {
    std::vector<float> values = tensor.values();
    if (std::ranges::all_of(values, [](float value) { return std::isfinite(value) && value > 0; })) return values;
  }
  file.refuse_as_broken(fmt::format("{} does not hold {} positive numbers", in_quotes(name), frequencies));
}

// Llama 3 divides its slow frequencies by a factor, keeps the fast ones, and blends those in between. Files hold only
// the result. Null unless the published models' limits for "slow" and "fast" give that result.
json as_llama3(const std::vector<float>& found, double base) {
  constexpr int kContext = 8192;
  constexpr double kSlowTurns = 1;
  constexpr double kFastTurns = 4;
  const double factor = found.back();
  for (std::size_t i = 0; i < found.size(); ++i) {
    const double frequency = std::pow(base, -static_cast<double>(i) / static_cast<double>(found.size()));
    const double turns = kContext * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((turns - kSlowTurns) / (kFastTurns - kSlowTurns), 0.0, 1.0);
    if (std::abs(found[i] * (kept + (1 - kept) / factor) - 1) > 1e-4) return {};
  }
  return {{"rope_type", "llama3"},
          {"factor", factor},
          {"low_freq_factor", kSlowTurns},
          {"high_freq_factor", kFastTurns},
          {"original_max_position_embeddings", kContext}};
}

// LongRoPE takes any divisors: one list for short inputs, and one for those beyond the original context.
json as_longrope(const ModelFile& file, const std::vector<float>& for_short, const std::vector<float>& for_long) {
  const std::int64_t context = original_context(file);
  return {{"rope_type", "longrope"},
          {"short_factor", for_short},
          {"long_factor", for_long},
          {"factor", std::max(1.0, static_cast<double>(file.count(".context_length")) / static_cast<double>(context))},
          {"attention_factor", file.positive(".rope.scaling.attn_factor").value_or(1)},
          {"original_max_position_embeddings", context}};
}

json as_yarn(const ModelFile& file, double factor) {
  json rope{{"rope_type", "yarn"}, {"factor", factor}, {"original_max_position_embeddings", original_context(file)}};
  if (const auto fast = file.positive(".rope.scaling.yarn_beta_fast")) rope["beta_fast"] = *fast;
  if (const auto slow = file.positive(".rope.scaling.yarn_beta_slow")) rope["beta_slow"] = *slow;
  if (const auto truncates = file.flag(".rope.scaling.yarn_truncate")) rope["truncate"] = *truncates;
  const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
  const double usual = gain(1) / gain(file.number(".rope.scaling.yarn_log_multiplier").value_or(0));
  const double attention = file.positive(".rope.scaling.yarn_attn_factor").value_or(usual) *
                           file.positive(".rope.scaling.attn_factor").value_or(1);
  if (attention != gain(1)) rope["attention_factor"] = attention;
  return rope;
}

json scaling(const ModelFile& file, std::int64_t frequencies, double base) {
  const std::string type = file.text(".rope.scaling.type", "linear");
  if (type != "none" && type != "linear" && type != "yarn" && type != "longrope") {
    file.refuse_as_unsupported(fmt::format("its rotary embedding is scaled by {}", in_quotes(type)));
  }
  const double factor = file.positive(".rope.scaling.factor").value_or(file.positive(".rope.scale_linear").value_or(1));
  const bool is_stretched = factor != 1 && (type == "linear" || type == "yarn");
  const bool has_two_lists = file.has(kLongRopeDivisors) || type == "longrope";
  if (is_stretched && (has_two_lists || file.has(kRopeDivisors))) {
    file.refuse_as_unsupported("its rotary embedding is scaled in two ways at once");
  }
  if (has_two_lists) {
    return as_longrope(file, divisors(file, kShortRopeDivisors, frequencies),
                       divisors(file, kLongRopeDivisors, frequencies));
  }
  if (file.has(kRopeDivisors)) {
    const std::vector<float> found = divisors(file, kRopeDivisors, frequencies);
    json rope = as_llama3(found, base);
    return rope.is_null() ? as_longrope(file, found, found) : rope;
  }
  if (!is_stretched) return {{"rope_type", "default"}};
  return type == "yarn" ? as_yarn(file, factor) : json{{"rope_type", "linear"}, {"factor", factor}};
}

}  // namespace

std::int64_t original_context(const ModelFile& file) {
  return file.count(".rope.scaling.original_context_length", file.count(".context_length"));
}

json rope_parameters(const ModelFile& file) {
  const std::int64_t head = file.head_size();
  const std::int64_t rotated = file.count(".rope.dimension_count", head);
  if (rotated > head || rotated % 2 != 0) file.refuse_value(".rope.dimension_count");
  const double base = file.positive(".rope.freq_base").value_or(10000);
  json rope = scaling(file, rotated / 2, base);
  rope["rope_theta"] = base;
  if (rotated < head) {
    // transformers multiplies it by the head's size and rounds down.
    const double share = static_cast<double>(rotated) / static_cast<double>(head);
    const bool is_short = static_cast<std::int64_t>(share * static_cast<double>(head)) < rotated;
    rope["partial_rotary_factor"] = is_short ? std::nextafter(share, 1.0) : share;
  }
  return rope;
}

}  // namespace headrace::gguf
