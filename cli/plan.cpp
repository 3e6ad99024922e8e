// `headrace plan`: how a budget would be spent on a model, and what to expect of it.
#include <fmt/format.h>

#include <memory>

#include "commands.h"
#include "forecast.h"
#include "headrace/checkpoint.h"
#include "headrace/error.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/quantized_weights.h"
#include "headrace/memory.h"
#include "headrace/residency.h"
#include "headrace/text.h"
#include "terminal.h"
#include "tree.h"

namespace headrace::cli {
namespace {

struct PlanArguments {
  ModelArguments model;
  std::string budget;
  std::string io = "auto";
  std::int64_t context_tokens = 0;
  bool exact = false;
  std::string dtype = "float32";
  std::string storage_dtype;
  bool json = false;
};

struct Report {
  std::vector<TensorInfo> tensors;  // As they would rest.
  std::vector<WeightLayout> layouts;
  std::uint64_t total_bytes = 0;
  std::uint64_t budget_bytes = 0;
  AvailableMemory available = available_memory();
  SmallestBudget smallest;
  ResidencyPlan plan;

  std::uint64_t headroom_bytes() const {
    return available.bytes - std::min(available.bytes, plan.resident_bytes + plan.staging_bytes + plan.scratch_bytes);
  }
};

// A GGUF file's tensors, as `load` would stream them.
std::vector<TensorInfo> gguf_tensors(const Checkpoint& checkpoint) {
  std::vector<TensorInfo> tensors;
  const GgufNames names = has_gguf_family(checkpoint) ? GgufNames::kModel : GgufNames::kStored;
  for (const StoredWeight& weight : gguf_weights(checkpoint, names)) {
    tensors.push_back({weight.name, weight.format, weight.shape});
  }
  return tensors;
}

// With a quantized checkpoint's weights in the place of their codes, which keeps the order of the layers.
std::vector<TensorInfo> decoded_tensors(const Checkpoint& checkpoint, const std::string& label) {
  const QuantizedWeights quantized = quantized_weights(raw_tensors(checkpoint), declared_for(checkpoint), label);
  refuse_quantization(find_quantization(checkpoint, other_tensors(checkpoint, quantized)), label);
  const auto by_codes = weights_by_codes(quantized);
  const auto replaced = replaced_names(quantized);
  std::vector<TensorInfo> tensors;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (const auto found = by_codes.find(tensor.name); found != by_codes.end()) {
      tensors.push_back({found->second->name, found->second->format, found->second->shape});
    } else if (!replaced.contains(tensor.name)) {
      tensors.push_back(tensor);
    }
  }
  return tensors;
}

std::vector<TensorInfo> model_tensors(const Checkpoint& checkpoint, const PlanArguments& arguments) {
  if (gguf_metadata(checkpoint) != nullptr) return gguf_tensors(checkpoint);
  try {
    return decoded_tensors(checkpoint, arguments.model.name);
  } catch (const CheckpointError& error) {
    if (!arguments.storage_dtype.empty()) throw;
    fmt::print(stderr, "headrace: warning: {} This plan holds only for a model that applies the scales itself.\n",
               error.what());
    return checkpoint.tensors();
  }
}

Report make_report(const ModelFiles& files, const std::optional<internal::ModelShape>& shape,
                   const PlanArguments& arguments) {
  std::optional<DType> storage;
  if (!arguments.storage_dtype.empty()) storage = parse_dtype(arguments.storage_dtype);
  Report report;
  for (const auto& [name, checkpoint] : files.components()) {
    std::vector<TensorInfo> tensors = model_tensors(checkpoint, arguments);
    std::vector<WeightLayout> layouts = guess_layouts(tensors, storage, parse_dtype(arguments.dtype));
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (!name.empty()) layouts[i].name = tensors[i].name.insert(0, name + ".");
      report.tensors.push_back(std::move(tensors[i]));
      report.layouts.push_back(std::move(layouts[i]));
    }
  }
  if (shape) shape->mark_experts(report.layouts);
  for (std::size_t i = 0; i < report.tensors.size(); ++i) {
    report.tensors[i].format = report.layouts[i].format;
    report.total_bytes += report.tensors[i].bytes = stored_bytes(report.layouts[i].format, report.layouts[i].shape);
  }
  report.budget_bytes =
      arguments.budget.empty() ? default_budget().bytes : parse_size(arguments.budget, report.total_bytes);
  report.smallest = smallest_budget(report.layouts);
  report.plan = plan_residency(report.layouts, report.budget_bytes);
  return report;
}

std::string as_json(const Report& report, const Forecast& forecast) {
  const ResidencyPlan& plan = report.plan;
  std::string text = fmt::format(
      R"({{"budget_bytes": {}, "total_bytes": {}, "resident_bytes": {}, "staging_bytes": {}, "scratch_bytes": {}, )"
      R"("headroom_bytes": {}, "bytes_read_per_pass": {}, "smallest_budget_bytes": {}, {}"tensors": [)",
      report.budget_bytes, report.total_bytes, plan.resident_bytes, plan.staging_bytes, plan.scratch_bytes,
      report.headroom_bytes(), plan.bytes_read_per_pass, report.smallest.bytes, forecast.json_members());
  for (std::size_t i = 0; i < report.tensors.size(); ++i) {
    text += fmt::format(R"({}{{"name": {}, "bytes": {}, "resident_bytes": {}}})", i == 0 ? "\n" : ",\n",
                        json_string(report.tensors[i].name), report.tensors[i].bytes, plan.resident_bytes_of[i]);
  }
  return text + "\n]}\n";
}

std::string as_text(const Report& report) {
  const ResidencyPlan& plan = report.plan;
  std::string text = draw_tree(report.tensors, plan.resident_bytes_of, [](const TreeLine& line) {
    const double share = line.bytes == 0 ? 1 : static_cast<double>(line.marked_bytes) / static_cast<double>(line.bytes);
    return fmt::format("{:>9}  {} {:>3.0f}%", format_size(line.bytes), bar(share, 20), 100 * share);
  });
  text += fmt::format("\n{} stays resident. {} is read when it is needed.\n\n", bar(1, 1), bar(0, 1));
  const auto row = [&](std::string_view label, const std::string& size, const std::string& note) {
    text += table_row(label, size, note);
  };
  row("Weights", format_size(report.total_bytes), "as they are stored");
  row("Budget", format_size(report.budget_bytes), "of which:");
  row("  resident", format_size(plan.resident_bytes), "spread evenly, so that reading overlaps computing");
  row("  staging", format_size(plan.staging_bytes), "what the other weights pass through");
  row("  scratch", format_size(plan.scratch_bytes), "converted copies, and weights that are needed whole");
  row("Headroom", format_size(report.headroom_bytes()),
      fmt::format("left for activations, by {}", printable(report.available.origin)));
  row("Read each pass", format_size(plan.bytes_read_per_pass), "if it uses every weight; embedding rows come on top");
  row("Smallest budget", format_size_rounded_up(report.smallest.bytes),
      report.smallest.weight.empty() ? "the least for any model" : "set by " + in_quotes(report.smallest.weight));
  return text;
}

void plan(const PlanArguments& arguments) {
  const ForecastOptions options{arguments.context_tokens, parse_dtype(arguments.dtype), parse_io_mode(arguments.io),
                                arguments.exact};
  if (!arguments.budget.empty()) parse_size(arguments.budget, 0);
  ModelFiles files(arguments.model);
  const std::optional<internal::ModelShape> shape = shape_of(files);
  const Report report = make_report(files, shape, arguments);
  const Forecast forecast(files, shape, report.layouts, report.budget_bytes, options);
  const std::string outlook = forecast.as_text();
  print(arguments.json ? as_json(report, forecast) : as_text(report) + (outlook.empty() ? "" : "\n" + outlook));
}

}  // namespace

void add_plan(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("plan", "Say what a model needs and how fast it would run here, before any download");
  const auto arguments = std::make_shared<PlanArguments>();
  const auto option = [&](const std::string& name, std::string& value, const std::string& type,
                          const std::string& help) { return command.add_option(name, value, help)->type_name(type); };
  arguments->model.add_to(command, "PATH");
  option("--budget", arguments->budget, "SIZE", "Memory for weights, such as 200MB or 50% (default: what is free)");
  command
      .add_option("--context", arguments->context_tokens,
                  "The length of a conversation (default: 4096, or the model's limit if less)")
      ->type_name("TOKENS")
      ->check(CLI::Range(1, 1'000'000'000).description(""));
  option("--io", arguments->io, "MODE", "auto, direct or cached (default: auto)");
  command.add_flag("--exact", arguments->exact, "Plan for products that do not round their activations");
  option("--variant", arguments->model.variant, "V", "Plan for these weights, such as fp16");
  option("--dtype", arguments->dtype, "T", "What to compute in (default: float32)");
  option("--storage-dtype", arguments->storage_dtype, "T", "What weights rest in, such as fp8 (default: the file's)");
  command.add_flag("--json", arguments->json, "Print one JSON object");
  command.callback([arguments] { plan(*arguments); });
}

}  // namespace headrace::cli
