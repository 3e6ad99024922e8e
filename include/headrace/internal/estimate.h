// How fast a language model would generate on a machine's processor, from its headers and its configuration.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/residency.h"

namespace headrace::internal {

// What config.json says about the work of one token.
struct ModelShape {
  struct CacheLayers {
    std::int64_t count = 0;
    std::int64_t token_values = 0;  // A token's keys and values in each.
    std::int64_t window = 0;        // How many tokens each keeps. Zero for all.
  };

  std::vector<CacheLayers> cache;
  std::int64_t context_tokens = 0;  // Zero if it has no limit.
  std::int64_t experts = 0;         // In each layer that has any.
  std::int64_t chosen_experts = 0;  // For each token.

  std::uint64_t cache_bytes(std::int64_t tokens, DType dtype) const;
  // Some mixtures give their stacks of experts names that say nothing. Their shapes do.
  void mark_experts(std::vector<WeightLayout>& weights) const;
};

// None unless the text is the configuration of a model that generates text.
std::optional<ModelShape> model_shape_of(std::string_view config);

// The speeds of a machine. Each may be measured when it is first asked for.
class Machine {
 public:
  virtual ~Machine() = default;

  virtual double disk_bytes_per_second() = 0;
  virtual double memory_bytes_per_second() = 0;
  // Of the stored bytes of resident weights like this one, multiplied by so many tokens at once.
  virtual double product_bytes_per_second(const WeightLayout& weight, std::int64_t tokens) = 0;
  // What Python and PyTorch spend around one use of a weight, whatever its size.
  virtual double seconds_per_weight() = 0;
};

struct Workload {
  ModelShape shape;
  std::vector<WeightLayout> weights;
  std::uint64_t budget_bytes = 0;
  std::uint64_t cache_bytes = 0;
  // The memory that the budget and the page cache have between them. Zero if the page cache is bypassed.
  std::uint64_t memory_bytes = 0;
};

enum class Limit : std::uint8_t { kDisk, kMemory, kKernels, kOverhead };

// For one text, with no drafts.
struct Estimate {
  double tokens_per_second = 0;
  Limit limit = Limit::kDisk;
  std::uint64_t bytes_used = 0;  // By each token, resident or not.
  std::uint64_t bytes_read = 0;
  bool reads_page_cache = false;
};

// Throws BudgetError if the weights cannot run in the budget.
Estimate estimate(const Workload& workload, Machine& machine);

struct Advice {
  enum class Change : std::uint8_t { kFourBits, kMoreBudget, kDraft };

  Change change;
  double tokens_per_second = 0;
  std::uint64_t bytes = 0;  // The size of the 4-bit weights, or of the budget.
};

// The changes that would gain a tenth or more, best first. No budget above `most_budget_bytes` is suggested.
std::vector<Advice> advise(const Workload& workload, Machine& machine, std::uint64_t most_budget_bytes);

}  // namespace headrace::internal
