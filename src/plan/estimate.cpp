#include "headrace/internal/estimate.h"

#include <algorithm>

#include "headrace/internal/formats.h"
#include "headrace/internal/quantizing.h"
#include "plan/budget.h"

namespace headrace::internal {
namespace {

// Reading and computing overlap, but share the cores and the memory bus. So this much of the shorter one adds to the
// longer. Experts are known only a layer ahead, so the two mostly take turns.
constexpr double kNotOverlapped = 0.4;
constexpr double kNotOverlappedWithExperts = 0.85;
// A byte from the page cache costs so many more bytes of memory traffic, in the kernel's copy.
constexpr double kCopyCost = 1.5;
// With a small model of the same family as its draft, a pass checks about six tokens and keeps three.
constexpr std::int64_t kCheckedTokens = 6;
constexpr double kKeptTokens = 3;
// A draft's steps, as a share of a pass over resident weights.
constexpr double kDraftingCost = 1;
constexpr double kLeastGain = 1.1;

// Encoders run once for a prompt, and heads that predict further tokens never.
bool is_idle_while_decoding(const WeightLayout& weight) {
  const std::string path = "." + weight.name;
  return std::ranges::any_of(std::array{".vision", ".visual.", ".audio_tower.", ".multi_modal_projector.",
                                        ".connector.", ".encoder.block.", ".encoder.layers.", ".mtp."},
                             [&](const char* part) { return path.find(part) != std::string::npos; });
}

// How much of a weight one token uses.
double share_of(const WeightLayout& weight, const ModelShape& shape) {
  if (weight.use == WeightUse::kLookup) return 0;
  const bool is_routed = weight.use == WeightUse::kRouted && shape.chosen_experts > 0 && shape.experts > 0;
  return is_routed ? std::min(1.0, static_cast<double>(shape.chosen_experts) / static_cast<double>(shape.experts)) : 1;
}

std::uint64_t total_bytes(const std::vector<WeightLayout>& weights) {
  std::uint64_t bytes = 0;
  for (const WeightLayout& weight : weights) bytes += stored_bytes(weight.format, weight.shape);
  return bytes;
}

struct Pass {
  double used_bytes = 0;
  double read_bytes = 0;
  bool reads_page_cache = false;
  double product_seconds = 0;  // With attention, and copying from the page cache.
  double overhead_seconds = 0;
  double disk_seconds = 0;
  double not_overlapped = 0;

  double seconds() const {
    const double computing = product_seconds + overhead_seconds;
    return std::max(computing, disk_seconds) + not_overlapped * std::min(computing, disk_seconds);
  }
};

Pass pass_over(const Workload& workload, Machine& machine, std::int64_t tokens) {
  std::vector<WeightLayout> weights = workload.weights;
  std::erase_if(weights, is_idle_while_decoding);
  // The KV cache takes the place of resident weights. What is left of it is read like them.
  const std::uint64_t least = std::max(smallest_budget(weights).bytes, BudgetSplit(workload.budget_bytes).ring_bytes);
  const std::uint64_t cached = std::min(workload.cache_bytes, minus_or_zero(workload.budget_bytes, least));
  const ResidencyPlan plan = plan_residency(weights, workload.budget_bytes - cached);
  Pass pass{static_cast<double>(workload.cache_bytes), static_cast<double>(workload.cache_bytes - cached)};
  std::uint64_t streamed_bytes = workload.cache_bytes - cached;
  double uses = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const WeightLayout& weight = weights[i];
    const double share = share_of(weight, workload.shape);
    const std::uint64_t bytes = stored_bytes(weight.format, weight.shape);
    if (share == 0 || bytes == 0) continue;
    const std::uint64_t absent = minus_or_zero(bytes, plan.resident_bytes_of[i]);
    streamed_bytes += absent;
    pass.used_bytes += share * static_cast<double>(bytes);
    pass.read_bytes += share * static_cast<double>(absent);
    uses +=
        share * static_cast<double>(weight.use == WeightUse::kRouted && weight.shape.size() == 3 ? weight.shape[0] : 1);
    if (weight.use == WeightUse::kWhole) continue;
    pass.product_seconds += share * static_cast<double>(bytes) / machine.product_bytes_per_second(weight, tokens);
  }
  pass.not_overlapped = workload.shape.experts > 1 ? kNotOverlappedWithExperts : kNotOverlapped;
  pass.overhead_seconds = uses * machine.seconds_per_weight();
  pass.reads_page_cache =
      streamed_bytes > 0 && streamed_bytes <= minus_or_zero(workload.memory_bytes, workload.budget_bytes);
  const double traffic =
      static_cast<double>(workload.cache_bytes) + (pass.reads_page_cache ? kCopyCost * pass.read_bytes : 0);
  pass.product_seconds += traffic / machine.memory_bytes_per_second();
  if (pass.read_bytes > 0 && !pass.reads_page_cache)
    pass.disk_seconds = pass.read_bytes / machine.disk_bytes_per_second();
  return pass;
}

Limit limit_of(const Pass& pass, Machine& machine) {
  if (pass.disk_seconds > pass.product_seconds + pass.overhead_seconds) return Limit::kDisk;
  if (pass.overhead_seconds > pass.product_seconds) return Limit::kOverhead;
  const double traffic = pass.used_bytes + (pass.reads_page_cache ? kCopyCost * pass.read_bytes : 0);
  return traffic / machine.memory_bytes_per_second() > pass.product_seconds / 2 ? Limit::kMemory : Limit::kKernels;
}

Workload in_four_bits(Workload workload) {
  for (WeightLayout& weight : workload.weights) {
    if (weight.use == WeightUse::kWhole) continue;
    weight.format = choose_storage_by_name(weight.name, weight.format, weight.shape, DType::kInt4);
  }
  return workload;
}

// The least of a few steps at which nothing is read.
std::uint64_t budget_for_all(const Workload& workload) {
  std::uint64_t bytes = std::max(total_bytes(workload.weights), smallest_budget(workload.weights).bytes);
  while (plan_residency(workload.weights, bytes).bytes_read_per_pass > 0) bytes += bytes / 32;
  return bytes + workload.cache_bytes;
}

}  // namespace

Estimate estimate(const Workload& workload, Machine& machine) {
  const Pass pass = pass_over(workload, machine, 1);
  return {pass.seconds() > 0 ? 1 / pass.seconds() : 0, limit_of(pass, machine),
          static_cast<std::uint64_t>(pass.used_bytes), static_cast<std::uint64_t>(pass.read_bytes),
          pass.reads_page_cache};
}

std::vector<Advice> advise(const Workload& workload, Machine& machine, std::uint64_t most_budget_bytes) {
  const Pass now = pass_over(workload, machine, 1);
  std::vector<Advice> advice;
  const auto consider = [&](Advice::Change change, double seconds, std::uint64_t bytes) {
    if (seconds > 0 && now.seconds() >= kLeastGain * seconds) advice.push_back({change, 1 / seconds, bytes});
  };
  // Files that are called 4-bit keep some weights in 6 bits.
  if (const Workload narrow = in_four_bits(workload);
      4 * total_bytes(narrow.weights) < 3 * total_bytes(workload.weights)) {
    if (smallest_budget(narrow.weights).bytes <= workload.budget_bytes) {
      consider(Advice::Change::kFourBits, pass_over(narrow, machine, 1).seconds(), total_bytes(narrow.weights));
    }
  }
  if (now.read_bytes > 0 && most_budget_bytes > workload.budget_bytes) {
    Workload roomy = workload;
    roomy.budget_bytes = std::min(budget_for_all(workload), most_budget_bytes);
    consider(Advice::Change::kMoreBudget, pass_over(roomy, machine, 1).seconds(), roomy.budget_bytes);
  }
  // More tokens in a mixture's pass choose more experts, so a draft saves it little.
  if (workload.shape.experts <= 1 && now.read_bytes > 0) {
    const double drafting = kDraftingCost * (now.product_seconds + now.overhead_seconds);
    consider(Advice::Change::kDraft, (pass_over(workload, machine, kCheckedTokens).seconds() + drafting) / kKeptTokens,
             0);
  }
  std::ranges::sort(advice, std::greater(), &Advice::tokens_per_second);
  return advice;
}

}  // namespace headrace::internal
