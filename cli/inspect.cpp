// `headrace inspect`: what a checkpoint holds.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <map>
#include <memory>

#include "commands.h"
#include "headrace/checkpoint_reader.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/quantized_weights.h"
#include "headrace/kernels.h"
#include "headrace/text.h"
#include "model_files.h"
#include "terminal.h"
#include "tree.h"

namespace headrace::cli {
namespace {

struct InspectArguments {
  ModelArguments model;
  bool check = false;
  bool json = false;
};

using Findings = std::vector<NonFinite>;

struct Layouts {
  QuantizedWeights quantized;
  std::map<std::string, std::uint64_t> counts;  // Of the weights in each layout.
  std::string refusal;                          // Why a model could not be loaded from the checkpoint, if so.
};

// A checkpoint whose layout is refused can still be inspected.
Layouts layouts_of(const Checkpoint& checkpoint) {
  Layouts layouts;
  // An ordinary checkpoint is spared the search, which takes longer than reading its headers.
  const auto is_wide = [](const TensorInfo& each) {
    return is_floating(each.format.dtype) && element_bits(each.format.dtype) > 8;
  };
  if (gguf_metadata(checkpoint) != nullptr || std::ranges::all_of(checkpoint.tensors(), is_wide)) return layouts;
  try {
    layouts.quantized = quantized_weights(checkpoint);
    for (const QuantizedWeight& each : layouts.quantized.weights) ++layouts.counts[each.layout];
    refuse_quantization(find_quantization(checkpoint, other_tensors(checkpoint, layouts.quantized)),
                        checkpoint.path().string());
  } catch (const CheckpointError& error) {
    layouts.refusal = error.what();
  }
  return layouts;
}

NonFinite check_values(const StoredWeight& weight) {
  constexpr std::int64_t kValuesAtOnce = 1 << 20;
  const Weight stored = standalone_record(weight.shape, weight.format, weight.parts);
  const std::int64_t total = element_count(weight.shape);
  std::vector<float> values(std::min(total, kValuesAtOnce));
  NonFinite found;
  for (std::int64_t first = 0; first < total; first += kValuesAtOnce) {
    const std::int64_t count = std::min(total - first, kValuesAtOnce);
    stored.read(first, count, values.data(), DType::kF32, {});
    const NonFinite more = count_non_finite(values.data(), DType::kF32, count, 1);
    found = {found.nans + more.nans, found.infinities + more.infinities};
  }
  return found;
}

// Codes are judged by the values that they decode to, whatever type they are labelled as.
Findings check(const Checkpoint& checkpoint, const QuantizedWeights& quantized) {
  const std::vector<TensorInfo>& tensors = checkpoint.tensors();
  const auto by_codes = weights_by_codes(quantized);
  std::vector<TensorInfo> others;
  std::ranges::copy_if(tensors, std::back_inserter(others),
                       [&](const TensorInfo& each) { return !by_codes.contains(each.name); });
  ProgressBar bar("Checking");
  const Progress progress = bar.callback();
  std::uint64_t done_bytes = 0;
  const auto report = [&](std::uint64_t bytes, std::uint64_t /*of_these*/) {
    done_bytes = bytes;
    if (progress) progress(bytes, checkpoint.total_bytes());
  };
  const Findings of_others = check_tensors(others, {.progress = report});
  Findings findings;
  auto next = of_others.begin();
  for (const TensorInfo& tensor : tensors) {
    const auto weight = by_codes.find(tensor.name);
    findings.push_back(weight == by_codes.end() ? *next++ : check_values(*weight->second));
    if (weight != by_codes.end()) report(done_bytes + tensor.bytes, 0);
  }
  return findings;
}

bool is_clean(const NonFinite& found) { return found.nans == 0 && found.infinities == 0; }

// Such as "BF16" or "Q4_K".
std::string_view type_of(const TensorInfo& tensor) {
  return tensor.format.codec != nullptr ? encoding_of(tensor.format).name : header_name(tensor.format.dtype);
}

std::string json_object(const std::map<std::string, std::string>& entries) {
  std::vector<std::string> members;
  members.reserve(entries.size());
  for (const auto& [key, value] : entries) members.push_back(json_string(key) + ": " + json_string(value));
  return fmt::format("{{{}}}", fmt::join(members, ", "));
}

std::uint64_t count_values(const Checkpoint& checkpoint) {
  std::uint64_t count = 0;
  for (const TensorInfo& tensor : checkpoint.tensors()) count += element_count(tensor.shape);
  return count;
}

// Nothing for an ordinary checkpoint.
std::string json_members(const Layouts& layouts) {
  std::vector<std::string> counts;
  counts.reserve(layouts.counts.size());
  for (const auto& [layout, count] : layouts.counts)
    counts.push_back(fmt::format("{}: {}", json_string(layout), count));
  return (counts.empty() ? "" : fmt::format(R"(, "layouts": {{{}}})", fmt::join(counts, ", "))) +
         (layouts.refusal.empty() ? "" : R"(, "refusal": )" + json_string(layouts.refusal));
}

std::string as_json(const Checkpoint& checkpoint, const Layouts& layouts, const Findings& findings) {
  const std::vector<TensorInfo>& tensors = checkpoint.tensors();
  std::string text = fmt::format(
      R"({{"path": {}, "tensor_count": {}, "value_count": {}, "total_bytes": {}, "metadata": {}, "ties": {}, "tensors": [)",
      json_string(checkpoint.path().string()), tensors.size(), count_values(checkpoint), checkpoint.total_bytes(),
      json_object(checkpoint.metadata()), json_object(checkpoint.ties()));
  std::string file;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo& tensor = tensors[i];
    if (i == 0 || tensor.file != tensors[i - 1].file) file = json_string(tensor.file->path().filename().string());
    fmt::format_to(std::back_inserter(text),
                   R"({}{{"name": {}, "dtype": "{}", "scaled": {}, "shape": [{}], "bytes": {}, "file": {})",
                   i == 0 ? "\n" : ",\n", json_string(tensor.name), type_of(tensor), tensor.format.scaled,
                   fmt::join(tensor.shape, ", "), tensor.bytes, file);
    if (!findings.empty())
      text += fmt::format(R"(, "nans": {}, "infinities": {})", findings[i].nans, findings[i].infinities);
    text += '}';
  }
  return text + "\n]" + json_members(layouts) + "}\n";
}

std::string as_text(const Checkpoint& checkpoint, const Layouts& layouts) {
  constexpr std::size_t kLongestValue = 200;
  const std::vector<TensorInfo>& tensors = checkpoint.tensors();
  std::size_t files = 1;
  for (std::size_t i = 1; i < tensors.size(); ++i) files += tensors[i].file != tensors[i - 1].file ? 1 : 0;
  std::string text = fmt::format("{}\n{} tensors, {} values, {} in {} file{}\n", printable(checkpoint.path().string()),
                                 format_count(tensors.size()), format_count(count_values(checkpoint)),
                                 format_size(checkpoint.total_bytes()), files, files == 1 ? "" : "s");
  for (const auto& [layout, count] : layouts.counts) {
    text += fmt::format("{} quantized weight{}: {}\n", format_count(count), count == 1 ? "" : "s", layout);
  }
  if (!layouts.refusal.empty()) text += layouts.refusal + "\n";
  for (const auto& [key, value] : checkpoint.metadata()) {
    text += fmt::format("{}: {}{}\n", printable(key), printable(value.substr(0, kLongestValue)),
                        value.size() > kLongestValue ? "..." : "");
  }
  for (const auto& [alias, name] : checkpoint.ties())
    text += fmt::format("{} is {}\n", printable(alias), printable(name));
  return text + "\n" + draw_tree(tensors, {}, [](const TreeLine& line) {
           std::string size = fmt::format("{:>9}", format_size(line.bytes));
           if (line.tensor == nullptr) return size;
           return fmt::format("{}  {}{} {}", size, line.tensor->format.scaled ? "scaled " : "", type_of(*line.tensor),
                              format_shape(line.tensor->shape));
         });
}

std::string describe(const Checkpoint& checkpoint, const Findings& findings) {
  std::string text;
  for (std::size_t i = 0; i < findings.size(); ++i) {
    if (is_clean(findings[i])) continue;
    text += fmt::format("{}: {} NaN, {} infinite\n", printable(checkpoint.tensors()[i].name),
                        format_count(findings[i].nans), format_count(findings[i].infinities));
  }
  return "\n" + (text.empty() ? "Every byte was read, and every value is finite.\n" : text);
}

// `reports` has one for each component.
std::string for_pipeline(const ModelFiles& files, const std::vector<std::string>& reports, bool is_json) {
  std::uint64_t bytes = 0;
  std::vector<std::string> members;
  for (std::size_t i = 0; i < reports.size(); ++i) {
    bytes += files.components()[i].checkpoint.total_bytes();
    members.push_back(json_string(files.components()[i].name) + ": " + reports[i]);
  }
  if (is_json) {
    return fmt::format(R"({{"path": {}, "total_bytes": {}, "components": {{{}}}}})", json_string(files.path().string()),
                       bytes, fmt::join(members, ", ")) +
           "\n";
  }
  return fmt::format("{}\nA pipeline of {} models, {}\n\n{}", printable(files.path().string()), reports.size(),
                     format_size(bytes), fmt::join(reports, "\n"));
}

void inspect(const InspectArguments& arguments) {
  ModelFiles files(arguments.model);
  std::vector<std::string> reports;
  bool is_sound = true;
  for (const auto& [name, checkpoint] : files.components()) {
    const auto is_here = [](const TensorInfo& tensor) { return HubRepository::has(tensor.file->path()); };
    if (arguments.check && files.is_on_hub() && !std::ranges::all_of(checkpoint.tensors(), is_here)) {
      throw ArgumentError(
          "--check reads every byte, and inspect downloads no weights. Run or convert the model first.");
    }
    const Layouts layouts = layouts_of(checkpoint);
    const Findings findings = arguments.check ? check(checkpoint, layouts.quantized) : Findings();
    is_sound &= std::ranges::all_of(findings, is_clean);
    reports.push_back(arguments.json
                          ? as_json(checkpoint, layouts, findings)
                          : as_text(checkpoint, layouts) + (arguments.check ? describe(checkpoint, findings) : ""));
  }
  print(files.is_pipeline() ? for_pipeline(files, reports, arguments.json) : std::move(reports.front()));
  // Freeing each tensor of a large checkpoint would take a tenth of the run.
  if (!files.is_on_hub()) std::exit(is_sound ? 0 : 1);
  if (!is_sound) throw CLI::RuntimeError(1);
}

}  // namespace

void add_inspect(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("inspect", "Show a checkpoint's tensors, without reading the weights");
  const auto arguments = std::make_shared<InspectArguments>();
  arguments->model.add_to(command, "PATH");
  command.add_option("--variant", arguments->model.variant, "Show these weights, such as fp16")->type_name("V");
  command.add_flag("--check", arguments->check, "Read every byte, and exit with 1 if there are NaNs or infinities");
  command.add_flag("--json", arguments->json, "Print one JSON object");
  command.callback([arguments] { inspect(*arguments); });
}

}  // namespace headrace::cli
