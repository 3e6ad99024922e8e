// What a checkpoint's tensors show of quantization, and the verdict.
#include "headrace/internal/quantization.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/naming.h"
#include "headrace/checkpoint_files.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Tensors = std::map<std::string_view, const OfferedTensor*>;

// Some layouts store the codes of "weight" as "weight_packed", "weight._data" and so on.
constexpr std::string_view kCodeSuffixes[] = {"_packed", "_blocks", ".blocks", "._data", "_qdata"};
// A name that continues the weight's with one of these words is a companion: "weight_scale_inv", "weight.absmax".
constexpr std::string_view kCompanionWords[] = {"scale", "zero", "absmax", "quant_state", "g_idx"};
// Other layouts put companions beside the codes, in the same module.
constexpr std::string_view kCodeLeaves[] = {"weight", "qweight", "q_weight", "W_q", "codes", "trellis", "B"};
constexpr std::string_view kCompanionLeaves[] = {
    "scale",  "scales", "scale_weight", "scale_inv", "qscale_weight", "w_scale", "wscales", "q_scale",   "s",  "SCB",
    "absmax", "qzeros", "zeros",        "zero",      "zero_point",    "biases",  "g_idx",   "codebooks", "suh"};
// No ordinary model has these, so they show codes even in a wide type, as after a cast to bfloat16.
constexpr std::string_view kUnmistakableWords[] = {"scale_inv", ".quant_state.", ".absmax"};

// The first part that the names of the codes and their companions contain tells the method.
constexpr std::pair<std::string_view, std::string_view> kMethodsByName[] = {{"quant_state", "bitsandbytes"},
                                                                            {"absmax", "bitsandbytes"},
                                                                            {"SCB", "bitsandbytes"},
                                                                            {"weight_packed", "compressed-tensors"},
                                                                            {"weight_scale_2", "modelopt"},
                                                                            {"g_idx", "gptq"},
                                                                            {"qzeros", "gptq or awq"},
                                                                            {"_blocks", "mxfp4"},
                                                                            {"biases", "mlx"},
                                                                            {"._data", "quanto"},
                                                                            {"_qdata", "torchao"},
                                                                            {"W_q", "hqq"},
                                                                            {"scale_inv", "fp8"}};

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool contains_any(std::string_view text, std::span<const std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

bool is_among(std::string_view name, std::span<const std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_fp8(StorageFormat format) {
  return is_plain(format) && is_floating(format.dtype) && element_bits(format.dtype) == 8 &&
         format.dtype != DType::kF8E8M0;
}

// Integers of 64 bits and booleans are indexes and masks.
bool may_hold_codes(StorageFormat format) {
  if (!is_plain(format) || format.dtype == DType::kBool) return false;
  return element_bits(format.dtype) <= (is_floating(format.dtype) ? 8 : 32);
}

bool is_used(const OfferedTensor& tensor) {
  return tensor.destination == Destination::kWideParameter || tensor.destination == Destination::kOther;
}

std::string_view weight_name_of(std::string_view codes) {
  for (const std::string_view suffix : kCodeSuffixes) {
    if (codes.ends_with(suffix)) return weight_name_of(codes.substr(0, codes.size() - suffix.size()));
  }
  return codes;
}

// The scales of activations do not change what a weight's values are.
bool continues_as_companion(std::string_view rest) {
  return (rest.starts_with('_') || rest.starts_with('.')) && contains_any(rest, kCompanionWords) &&
         !contains(rest, "input") && !contains(rest, "activation");
}

// Each tool has its own name for the scale of an fp8 weight, so any unused one in the same module counts, unless it is
// named for the module's input, output or bias, or for the attention cache.
bool may_scale_fp8(const OfferedTensor& sibling, std::string_view leaf) {
  constexpr std::string_view kOtherThings[] = {"input", "in_", "out", "act_", "activation", "bias"};
  constexpr std::string_view kOfAttention[] = {"k_scale", "v_scale", "kv_scale", "prob_scale"};
  return !is_used(sibling) && !is_fp8(sibling.format) && contains(leaf, "scal") && !contains(leaf, ".") &&
         !contains_any(leaf, kOtherThings) && !is_among(leaf, kOfAttention);
}

std::vector<const OfferedTensor*> companions_of(const OfferedTensor& codes, const Tensors& all) {
  const std::string_view weight = weight_name_of(codes.name);
  std::vector<const OfferedTensor*> found;
  for (auto at = all.upper_bound(weight); at != all.end() && at->first.starts_with(weight); ++at) {
    if (continues_as_companion(at->first.substr(weight.size()))) found.push_back(at->second);
  }
  if (!is_among(leaf_of(weight), kCodeLeaves)) return found;
  const std::string module(weight.substr(0, weight.size() - leaf_of(weight).size()));
  for (const std::string_view leaf : kCompanionLeaves) {
    // Beside a wide weight, a "scale" is most likely a parameter like any other.
    if (!may_hold_codes(codes.format) && !contains(leaf, "weight")) continue;
    const auto sibling = all.find(module + std::string(leaf));
    // So is an fp8 "scale" beside an fp8 weight: the whole model was cast.
    if (sibling == all.end() || (is_fp8(codes.format) && is_fp8(sibling->second->format))) continue;
    found.push_back(sibling->second);
  }
  if (!found.empty() || !is_fp8(codes.format)) return found;
  for (auto at = all.lower_bound(module); at != all.end() && at->first.starts_with(module); ++at) {
    if (may_scale_fp8(*at->second, at->first.substr(module.size()))) found.push_back(at->second);
  }
  return found;
}

// Whether a tensor that has no companions cannot be taken for the weight's values.
bool is_codes_alone(const OfferedTensor& tensor, bool is_declared) {
  if (!may_hold_codes(tensor.format) || tensor.destination == Destination::kOther) return false;
  if (tensor.destination == Destination::kWideParameter) return is_declared || !is_fp8(tensor.format);
  // Old checkpoints hold attention masks as bytes, of the shape [1, 1, n, n].
  return is_declared && tensor.shape.front() > 1;
}

std::string method_shown_by(const OfferedTensor& codes, const std::vector<std::string>& companions) {
  const std::string_view module = weight_name_of(codes.name);
  std::string endings = codes.name.substr(module.size() - leaf_of(module).size());
  for (const std::string& name : companions) endings += " " + name.substr(module.size() - leaf_of(module).size());
  for (const auto& [part, method] : kMethodsByName) {
    if (contains(endings, part)) return std::string(method);
  }
  return is_fp8(codes.format) ? "fp8" : std::string(dtype_name(codes.format.dtype));
}

// ComfyUI has no config.json, and marks its files with tensors.
std::optional<Quantization> declared_by_marker(std::span<const OfferedTensor> tensors) {
  for (const OfferedTensor& tensor : tensors) {
    if (is_used(tensor) || !(tensor.name.ends_with("scaled_fp8") || leaf_of(tensor.name) == "comfy_quant")) continue;
    return Quantization{"ComfyUI", "the tensor " + in_quotes(tensor.name)};
  }
  return std::nullopt;
}

bool is_named_as_companion(std::string_view name) {
  return contains_any(name, kCompanionWords) || is_among(leaf_of(name), kCompanionLeaves);
}

}  // namespace

std::optional<Quantization> find_quantization(std::span<const OfferedTensor> tensors,
                                              const std::optional<Quantization>& declared, bool model_lacks_values) {
  const std::optional<Quantization> declaration = declared ? declared : declared_by_marker(tensors);
  Tensors all;
  for (const OfferedTensor& tensor : tensors) all.emplace(tensor.name, &tensor);
  std::optional<Quantization> found;
  for (const auto& [name, tensor] : all) {
    if (tensor->shape.size() < 2 || (tensor->destination == Destination::kUnused && !model_lacks_values)) continue;
    std::vector<std::string> dropped;
    bool model_takes_scales = false;
    for (const OfferedTensor* companion : companions_of(*tensor, all)) {
      if (is_used(*companion)) {
        model_takes_scales = true;
      } else if (declaration || may_hold_codes(tensor->format) || contains_any(companion->name, kUnmistakableWords)) {
        dropped.push_back(companion->name);
      }
    }
    if (dropped.empty() && (found || model_takes_scales || !is_codes_alone(*tensor, declaration.has_value()))) continue;
    found = declaration.value_or(Quantization{});
    if (found->method.empty()) found->method = method_shown_by(*tensor, dropped);
    found->codes = name;
    found->companions = std::move(dropped);
    // Codes with companions make the better evidence, so the search goes on until it meets some.
    if (!found->companions.empty()) break;
  }
  return found;
}

std::optional<Quantization> find_quantization(const Checkpoint& checkpoint, std::span<const TensorInfo> among) {
  std::vector<OfferedTensor> tensors;
  tensors.reserve(among.size());
  for (const TensorInfo& tensor : among) tensors.push_back({tensor.name, tensor.format, tensor.shape});
  return find_quantization(tensors, declared_for(checkpoint), false);
}

std::string describe_quantization(const Quantization& quantization, std::string_view source) {
  std::vector<std::string> evidence;
  if (!quantization.declared_by.empty()) evidence.push_back(quantization.declared_by + " says so");
  if (!quantization.companions.empty()) {
    evidence.push_back(fmt::format("{} holds codes that need {}", in_quotes(quantization.codes),
                                   in_quotes(quantization.companions.front())));
  } else if (!quantization.codes.empty()) {
    evidence.push_back(in_quotes(quantization.codes) + " holds codes in place of floating-point weights");
  }
  return fmt::format("{} is quantized{}: {}.", printable(source),
                     quantization.method.empty() ? "" : " as " + in_quotes(quantization.method),
                     fmt::join(evidence, ", and "));
}

void refuse_quantization(const std::optional<Quantization>& quantization, std::string_view source) {
  if (!quantization) return;
  if (quantization->is_malformed) {
    throw CheckpointError(fmt::format("{} But {} is not a valid JSON object. Correct it, or download it again.",
                                      describe_quantization(*quantization, source), quantization->declared_by));
  }
  const std::string_view method = quantization->method;
  if (quantization->declared_by.empty() && (method.starts_with("gptq") || method == "modelopt")) {
    throw CheckpointError(describe_quantization(*quantization, source) +
                          " Its tensors do not show how to decode them, and nothing beside it says. Put the "
                          "config.json and any quantization settings that it came with into its folder.");
  }
  throw CheckpointError(
      describe_quantization(*quantization, source) +
      " headrace does not decode this layout. It reads fp8, MXFP4, compressed-tensors, bitsandbytes, "
      "GPTQ and AWQ, under their makers' names and with their configuration. Use one of those, or the "
      "model's unquantized weights, which a storage dtype can narrow.");
}

bool may_show_declaration_stale(const fs::path& folder) {
  for (const std::string& name : local_file_system().list(folder)) {
    const auto parsed = parse_weights_name(name);
    if (parsed && !parsed->is_index()) return true;
    if (!parsed) continue;
    const auto lists_scales = [](const IndexedShard& shard) {
      return std::ranges::any_of(shard.tensor_names, is_named_as_companion);
    };
    if (std::ranges::none_of(read_index(folder / name), lists_scales)) return true;
  }
  return false;
}

}  // namespace headrace
