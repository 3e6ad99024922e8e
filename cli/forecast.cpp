#include "forecast.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "headrace/error.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/machine.h"
#include "headrace/internal/side_files.h"
#include "headrace/memory.h"
#include "headrace/text.h"
#include "terminal.h"

namespace headrace::cli {
namespace {

using internal::Advice;
using OrderedJson = nlohmann::ordered_json;

constexpr std::int64_t kUsualContextTokens = 4096;
// These three are in the order of their enumerations.
constexpr std::array kLimitNames = {"disk", "memory", "kernels", "overhead"};
constexpr std::array kLimitTexts = {"the disk", "memory bandwidth", "the processor's arithmetic",
                                    "the time that Python and PyTorch take for each layer"};
constexpr std::array kChangeNames = {"4-bit", "budget", "draft"};

std::string rate(double per_second) {
  return fmt::format("{:.{}f}", per_second, per_second < 1 ? 2 : per_second < 20 ? 1 : 0);
}

std::string describe(const Advice& advice) {
  switch (advice.change) {
    case Advice::Change::kFourBits:
      return fmt::format("a 4-bit file of about {}, such as a Q4_K_M GGUF, or 'convert --storage-dtype int4'",
                         format_size(advice.bytes));
    case Advice::Change::kMoreBudget:
      return fmt::format("a budget of {}", format_size_rounded_up(advice.bytes));
    case Advice::Change::kDraft:
      return "a small model of the same family as --draft, if a pass then gives three tokens";
  }
  return "";
}

// The largest of the model's files, if that is here.
std::shared_ptr<const File> file_to_time(const ModelFiles& files) {
  const std::vector<TensorInfo>& tensors = files.components().front().checkpoint.tensors();
  const auto largest =
      std::ranges::max_element(tensors, {}, [](const TensorInfo& each) { return each.file->size_bytes(); });
  const bool is_here = largest != tensors.end() && (!files.is_on_hub() || HubRepository::has(largest->file->path()));
  return is_here ? largest->file : nullptr;
}

std::filesystem::path configuration_of(const ModelFiles& files) {
  return files.components().front().checkpoint.path().parent_path() / "config.json";
}

}  // namespace

std::optional<internal::ModelShape> shape_of(const ModelFiles& files) {
  const Checkpoint& checkpoint = files.components().front().checkpoint;
  if (files.is_pipeline()) return std::nullopt;
  if (gguf_metadata(checkpoint) == nullptr) return internal::model_shape_of(read_json_file(configuration_of(files)));
  return has_gguf_family(checkpoint) ? internal::model_shape_of(gguf_configuration(checkpoint).at("config.json"))
                                     : std::nullopt;
}

Forecast::Forecast(ModelFiles& files, const std::optional<internal::ModelShape>& shape,
                   const std::vector<WeightLayout>& weights, std::uint64_t budget_bytes, const ForecastOptions& options)
    : shape_(shape) {
  if (files.is_on_hub()) {
    download_ = files.download_size();
    free_disk_bytes_ = std::filesystem::space(internal::download_folder()).available;
  }
  if (const std::uint64_t free = available_memory().bytes; budget_bytes > free) {
    warnings_.push_back(fmt::format(
        "The budget is more than the {} that is free, and a run that filled it would be killed. Give at most {}.",
        format_size(free), format_size(default_budget().bytes)));
  }
  if (!shape) {
    if (is_broken_configuration(configuration_of(files))) {
      warnings_.emplace_back("config.json is not a JSON object, so the KV cache and speed are unknown. Correct it.");
    } else if (options.context_tokens > 0) {
      warnings_.emplace_back("No configuration shows this to be a language model, so --context has no effect.");
    }
    return;
  }
  internal::Workload workload{*shape, weights, budget_bytes};
  const std::int64_t limit = shape->context_tokens;
  if (limit > 0 && options.context_tokens > limit) {
    throw ArgumentError(fmt::format("--context is {}, and this model's limit is {} tokens. Ask for fewer.",
                                    format_count(options.context_tokens), format_count(limit)));
  }
  context_tokens_ = options.context_tokens > 0 ? options.context_tokens
                    : limit > 0                ? std::min(limit, kUsualContextTokens)
                                               : kUsualContextTokens;
  cache_bytes_ = shape->cache_bytes(context_tokens_, options.dtype);
  check_cache(shape->cache_bytes(1, options.dtype), budget_bytes);
  workload.memory_bytes = options.io == IoMode::kDirect ? 0 : internal::memory_for_weights();
  const std::shared_ptr<const File> file = file_to_time(files);
  internal::MeasuredMachine machine({file, file ? "" : internal::download_folder(),
                                     files.components().front().checkpoint.total_bytes(), options.is_exact});
  try {
    Speeds speeds{estimate(workload, machine), {}, advise(workload, machine, default_budget().bytes), {}};
    if (speeds.at_start.bytes_read > 0 && !speeds.at_start.reads_page_cache)
      speeds.disk_bytes_per_second = machine.disk_bytes_per_second();
    workload.cache_bytes = cache_bytes_;
    speeds.at_context = estimate(workload, machine);
    speeds_ = std::move(speeds);
  } catch (const HeadraceError& error) {
    warnings_.push_back(fmt::format("The speed cannot be estimated. {}", error.what()));
  }
}

void Forecast::check_cache(std::uint64_t token_bytes, std::uint64_t budget_bytes) {
  // The cache gets less than half of a small budget.
  const std::uint64_t least = 3 * token_bytes;
  if (token_bytes == 0) {
    warnings_.emplace_back(
        "No KV cache is counted, since the configuration gives no heads and layers as whole numbers. Unless the model "
        "is recurrent, correct them.");
  } else if (budget_bytes < least) {
    warnings_.push_back(fmt::format("The budget may have no room for one token's KV cache. Give at least {}.",
                                    format_size_rounded_up(least)));
  } else if (cache_bytes_ > budget_bytes) {
    warnings_.push_back(
        fmt::format("At {} tokens the KV cache exceeds the budget, and needs up to {} of disk in --offload-dir.",
                    format_count(context_tokens_), format_size(cache_bytes_)));
  }
}

std::string Forecast::as_text() const {
  std::string text;
  if (download_) {
    const std::uint64_t lacking = download_->lacking_bytes;
    text +=
        table_row("Download", format_size(download_->bytes),
                  lacking == 0 ? "all of it is here already"
                               : fmt::format("{} still to fetch, {} the {} free for downloads", format_size(lacking),
                                             lacking > free_disk_bytes_ ? "which is MORE than" : "into",
                                             format_size(free_disk_bytes_)));
  }
  if (shape_) {
    text +=
        table_row("KV cache", format_size(cache_bytes_),
                  fmt::format("at {} tokens; it takes the place of resident weights", format_count(context_tokens_)));
  }
  std::string warnings;
  for (const std::string& warning : warnings_) warnings += "\n" + warning + "\n";
  if (!speeds_) return text + warnings;
  const internal::Estimate& start = speeds_->at_start;
  const std::string experts = shape_ && shape_->chosen_experts > 0
                                  ? fmt::format(", with {} of {} experts", shape_->chosen_experts, shape_->experts)
                                  : "";
  const std::string source =
      start.bytes_read == 0 ? "all is resident"
      : start.reads_page_cache
          ? "from the page cache, while this much memory stays free"
          : fmt::format("from the disk, at {}/s",
                        format_size(static_cast<std::uint64_t>(speeds_->disk_bytes_per_second.value_or(0))));
  text += table_row("Read each token", format_size(start.bytes_read), source + experts);
  text += table_row("Tokens a second", rate(start.tokens_per_second),
                    fmt::format("on this processor, with no drafts; {} at {} tokens",
                                rate(speeds_->at_context.tokens_per_second), format_count(context_tokens_)));
  text += fmt::format("\nThe limit is {}.{}\n", kLimitTexts.at(static_cast<std::size_t>(start.limit)),
                      speeds_->advice.empty() ? "" : " What would help most, in tokens a second:");
  for (const Advice& advice : speeds_->advice)
    text += fmt::format("{:>8}  with {}\n", rate(advice.tokens_per_second), describe(advice));
  return text + warnings;
}

std::string Forecast::json_members() const {
  OrderedJson members{{"download_bytes", nullptr},
                      {"download_lacking_bytes", nullptr},
                      {"context_tokens", nullptr},
                      {"kv_cache_bytes", nullptr},
                      {"bytes_read_per_token", nullptr},
                      {"tokens_per_second", nullptr},
                      {"tokens_per_second_at_context", nullptr},
                      {"limited_by", nullptr},
                      {"advice", OrderedJson::array()},
                      {"warnings", warnings_}};
  if (download_)
    members.update({{"download_bytes", download_->bytes}, {"download_lacking_bytes", download_->lacking_bytes}});
  if (shape_) members.update({{"context_tokens", context_tokens_}, {"kv_cache_bytes", cache_bytes_}});
  if (speeds_) {
    members.update({{"bytes_read_per_token", speeds_->at_start.bytes_read},
                    {"tokens_per_second", speeds_->at_start.tokens_per_second},
                    {"tokens_per_second_at_context", speeds_->at_context.tokens_per_second},
                    {"limited_by", kLimitNames.at(static_cast<std::size_t>(speeds_->at_start.limit))}});
    for (const Advice& advice : speeds_->advice) {
      members["advice"].push_back({{"change", kChangeNames.at(static_cast<std::size_t>(advice.change))},
                                   {"tokens_per_second", advice.tokens_per_second},
                                   {"text", describe(advice)}});
    }
  }
  std::string text;
  for (const auto& [key, value] : members.items())
    text += fmt::format("{}: {}, ", json_string(key), value.dump(-1, ' ', true, OrderedJson::error_handler_t::replace));
  return text;
}

}  // namespace headrace::cli
