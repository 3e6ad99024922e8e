#include "quantized/layer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "headrace/internal/encoding.h"
#include "headrace/text.h"

namespace headrace::quantized {
namespace {

std::string_view name_of(const RawTensor* tensor) { return tensor->name; }

std::string weight_name_of(std::string_view codes) {
  for (const std::string_view suffix : {"_packed", "_blocks", ".blocks"}) {
    if (codes.ends_with(suffix)) return std::string(codes.substr(0, codes.size() - suffix.size()));
  }
  if (leaf_of(codes) != "qweight") return std::string(codes);
  return std::string(codes.substr(0, codes.rfind("qweight"))) + "weight";
}

// They say how a fast kernel would round what goes in or comes out. Computing without that is only more exact.
bool rounds_activations(std::string_view leaf) {
  constexpr std::string_view kLeaves[] = {"input_scale",  "input_zero_point",  "input_global_scale", "input_scale_ub",
                                          "output_scale", "output_zero_point", "activation_scale",   "act_scale",
                                          "qscale_act",   "scale_input",       "output_global_scale"};
  return std::ranges::find(kLeaves, leaf) != std::end(kLeaves);
}

bool may_change_results(std::string_view leaf) {
  constexpr std::string_view kOfCache[] = {"k_scale", "v_scale", "kv_scale"};
  return !rounds_activations(leaf) && std::ranges::find(kOfCache, leaf) == std::end(kOfCache) &&
         contains_any(leaf, {"scal", "zero", "offset", "biases", "g_idx", "absmax", "SCB", "smooth", "svdquant",
                             "rotation", "hadamard", "perm"});
}

}  // namespace

void refuse(std::string_view what) {
  throw Unreadable(fmt::format(
      "{}, which headrace does not decode. Use another quantization of the model, or its unquantized weights.", what));
}

void fail(std::string_view what) {
  throw Unreadable(fmt::format("{}. Download it again, with its configuration files.", what));
}

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

bool is_fp8(DType dtype) { return dtype == DType::kF8E4M3 || dtype == DType::kF8E5M2; }

TensorIndex::TensorIndex(std::span<const RawTensor> tensors) {
  by_name_.reserve(tensors.size());
  for (const RawTensor& tensor : tensors) by_name_.push_back(&tensor);
  std::ranges::stable_sort(by_name_, {}, name_of);
}

const RawTensor* TensorIndex::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(by_name_, name, {}, name_of);
  return found != by_name_.end() && (*found)->name == name ? *found : nullptr;
}

std::span<const RawTensor* const> TensorIndex::starting_with(std::string_view prefix) const {
  const auto start_of = [&](const RawTensor* tensor) { return name_of(tensor).substr(0, prefix.size()); };
  return {std::ranges::lower_bound(by_name_, prefix, {}, start_of),
          std::ranges::upper_bound(by_name_, prefix, {}, start_of)};
}

Layer::Layer(const TensorIndex& index, const RawTensor& codes)
    : index_(&index),
      codes_(&codes),
      name_(weight_name_of(codes.name)),
      prefix_(leaf_of(name_) == "weight" ? name_.substr(0, name_.rfind("weight")) : name_ + "_"),
      used_{&codes} {}

bool Layer::is_named_as_weight() const { return name_.ends_with("weight") || name_.ends_with("_proj"); }

const RawTensor* Layer::take(std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    if (const RawTensor* const tensor = index_->find(name)) return used_.emplace_back(tensor);
  }
  return nullptr;
}

const RawTensor& Layer::need(std::initializer_list<std::string> names) {
  if (const RawTensor* const tensor = take(names)) return *tensor;
  fail(
      fmt::format("{} holds codes that need {}, which is missing", in_quotes(codes_->name), in_quotes(*names.begin())));
}

void Layer::expect_shape(const RawTensor& tensor, const Shape& shape) const {
  if (tensor.shape == shape) return;
  fail(fmt::format("{} has the shape {}, where {} needs {}", in_quotes(tensor.name), format_shape(tensor.shape),
                   in_quotes(name_), format_shape(shape)));
}

void Layer::expect_dtype(const RawTensor& tensor, std::initializer_list<DType> dtypes) const {
  if (is_plain(tensor.format) && std::ranges::find(dtypes, tensor.format.dtype) != dtypes.end()) return;
  std::vector<std::string_view> names(dtypes.size());
  std::ranges::transform(dtypes, names.begin(), dtype_name);
  fail(fmt::format("{} is {}, where {} needs {}", in_quotes(tensor.name), encoding_of(tensor.format).name,
                   in_quotes(name_), fmt::join(names, " or ")));
}

std::vector<const RawTensor*> Layer::neighbours() const {
  std::vector<const RawTensor*> found;
  for (const RawTensor* tensor : index_->starting_with(prefix_)) {
    if (tensor->name.find('.', prefix_.size()) == std::string::npos) found.push_back(tensor);
  }
  std::ranges::copy(index_->starting_with(name_ + "."), std::back_inserter(found));
  return found;
}

bool Layer::is_taken() const {
  return std::ranges::any_of(neighbours(), [&](const RawTensor* tensor) {
    if (!tensor->is_taken) return false;
    return tensor == codes_ ? tensor->name != name_ : may_change_results(name_of(tensor).substr(prefix_.size()));
  });
}

std::vector<std::string> Layer::stored_names() const {
  std::vector<std::string> names;
  names.reserve(used_.size());
  for (const RawTensor* tensor : used_) names.push_back(tensor->name);
  for (const RawTensor* tensor : neighbours()) {
    if (tensor->is_taken || std::ranges::find(used_, tensor) != used_.end()) continue;
    const std::string_view leaf = name_of(tensor).substr(prefix_.size());
    if (rounds_activations(leaf)) names.push_back(tensor->name);
    if (may_change_results(leaf))
      refuse(fmt::format("{} also depends on {}", in_quotes(name_), in_quotes(tensor->name)));
  }
  return names;
}

}  // namespace headrace::quantized
