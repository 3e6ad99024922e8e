// Offers each tensor that may hold codes to the makers' readers.
#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "base/ascii.h"
#include "checkpoint/naming.h"
#include "headrace/checkpoint_files.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "quantized/makers.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using namespace quantized;

struct Maker {
  std::string_view method;
  Reader (*reader)(const Json& settings);
};

constexpr Maker kMakers[] = {{"awq", awq_reader},
                             {"bitsandbytes", bitsandbytes_reader},
                             {"comfyui", [](const Json& settings) { return comfyui_reader(settings, nullptr); }},
                             {"compressed-tensors", compressed_tensors_reader},
                             {"fbgemm_fp8", fbgemm_reader},
                             {"fp8", fp8_reader},
                             {"gptq", gptq_reader},
                             {"modelopt", modelopt_reader},
                             {"mxfp4", mxfp4_reader},
                             {"mxfp8", fp8_reader}};

// Empty if the method is not one that is read. Throws Unreadable.
Reader declared_reader(const Quantization& declared) {
  const Maker* const maker = std::ranges::find(kMakers, lower_case(declared.method), &Maker::method);
  if (maker == std::end(kMakers)) return {};
  const Json settings = parse_json_object(declared.settings);
  return maker->reader(settings.is_null() ? Json::object() : settings);
}

[[noreturn]] void throw_unreadable(const Unreadable& reason, const Quantization& quantization,
                                   std::string_view source) {
  const std::string evidence =
      quantization.declared_by.empty() ? "" : fmt::format(" ({} says so)", quantization.declared_by);
  throw CheckpointError(fmt::format("{} is quantized as {}{}, but {}", printable(source),
                                    in_quotes(quantization.method), evidence, reason.what()));
}

// For the tensors of layers without codes. AWQ divides what comes out of some models' activation functions by a tensor
// that their ordinary classes lack.
template <typename Has>
void check_inputs_unscaled(std::string_view name, bool is_awq, Has has) {
  const std::string_view leaf = leaf_of(name);
  const std::string module(name.substr(0, name.size() - leaf.size()));
  if (leaf == "qzeros" && !has(module + "qweight")) {
    fail(fmt::format("{} needs {}, which is missing", in_quotes(name), in_quotes(module + "qweight")));
  }
  if (leaf == "pre_quant_scale" ||
      (leaf == "scales" && is_awq && !has(module + "qweight") && !has(module + "qzeros"))) {
    refuse(fmt::format("{} scales a layer's inputs", in_quotes(name)));
  }
}

bool may_be_codes(const RawTensor& tensor, const TensorIndex& index) {
  if (tensor.shape.size() < 2 || !is_plain(tensor.format) || element_count(tensor.shape) == 0) return false;
  if (contains_any(leaf_of(tensor.name), {"scale", "zero"})) return false;
  const DType dtype = tensor.format.dtype;
  return element_bits(dtype) <= 8 || !is_floating(dtype) || has_bitsandbytes_state(index, tensor.name);
}

// GPT-2's layers keep their weights as [inputs, outputs]. These makers replace them with ordinary linear layers.
bool is_transposed_by_model(const Quantization& declared, std::string_view name) {
  const std::string method = lower_case(declared.method);
  const std::string& type = declared.model_type;
  return (method == "gptq" || method == "awq" || method == "bitsandbytes") &&
         (type == "gpt2" || type == "openai-gpt" || type == "imagegpt" || type == "decision_transformer") &&
         contains_any(name, {".c_attn.", ".q_attn.", ".c_proj.", ".c_fc."});
}

bool scales_attention_cache(const RawTensor& tensor, bool is_declared) {
  constexpr std::string_view kLeaves[] = {"q_scale",    "k_scale",      "v_scale",      "kv_scale",
                                          "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"};
  if (tensor.name.ends_with("k_proj.k_bias") || tensor.name.ends_with("v_proj.v_bias")) return is_declared;
  // Some models have vectors of their own with these names.
  return std::ranges::find(kLeaves, leaf_of(tensor.name)) != std::end(kLeaves) &&
         (is_declared || element_count(tensor.shape) == 1);
}

class Recognition {
 public:
  Recognition(std::span<const RawTensor> tensors, const std::optional<Quantization>& declared)
      : tensors_(tensors), index_(tensors), declared_(declared) {
    const auto marker =
        std::ranges::find_if(tensors, [](const RawTensor& each) { return each.name.ends_with("scaled_fp8"); });
    if (marker != tensors.end() && !marker->is_taken) marker_ = &*marker;
  }

  // Throws Unreadable.
  QuantizedWeights run() {
    const Reader declared = declared_ ? declared_reader(*declared_) : Reader();
    if (declared_ && !declared) return {};
    // Layouts whose tensors describe themselves come first, and those that must be guessed at come last.
    const Json none;
    std::vector<Reader> readers{comfyui_reader(none, marker_), bitsandbytes_reader(none), mxfp4_reader(none)};
    if (declared) readers.push_back(declared);
    readers.insert(readers.end(), {fp8_reader(none), compressed_tensors_reader(none), awq_reader(none)});
    for (const RawTensor& tensor : tensors_) {
      if (!may_be_codes(tensor, index_)) continue;
      Layer layer(index_, tensor);
      if (layer.is_taken()) continue;
      current_ = &tensor;
      for (const Reader& reader : readers) {
        if (std::optional<QuantizedWeight> weight = reader(layer)) {
          add(layer, std::move(*weight));
          break;
        }
      }
    }
    if (declared_ || !result_.weights.empty()) judge_the_rest();
    return std::move(result_);
  }

  // What to call the checkpoint, after `run` has thrown. None if the fault is in a declaration that does not matter,
  // since it was left on dequantized weights or the model applies the scales.
  std::optional<Quantization> culprit() const {
    if (declared_ && current_ != nullptr) return declared_;
    std::vector<OfferedTensor> offered;
    for (const RawTensor& tensor : tensors_) {
      offered.push_back(
          {tensor.name, tensor.format, tensor.shape, tensor.is_taken ? Destination::kOther : Destination::kUnknown});
    }
    std::optional<Quantization> found = find_quantization(offered, declared_, true);
    if (found || current_ == nullptr) return found;
    return Quantization{std::string(dtype_name(current_->format.dtype))};
  }

 private:
  void add(const Layer& layer, QuantizedWeight quantized) {
    StoredWeight& weight = quantized.weight;
    if (layer.codes().name != layer.name() && layer.has(layer.name())) {
      fail(fmt::format("it has both {} and {}", in_quotes(layer.name()), in_quotes(layer.codes().name)));
    }
    quantized.stored_names = layer.stored_names();
    if (declared_ && weight.shown_shape().size() == 2 && is_transposed_by_model(*declared_, weight.name)) {
      if (weight.view) {
        weight.view.reset();
      } else {
        weight = transposed(std::move(weight));
      }
    }
    if (!result_.original_dtype) result_.original_dtype = layer.original_dtype;
    result_.weights.push_back(std::move(quantized));
  }

  void judge_the_rest() {
    const Json settings = declared_ ? parse_json_object(declared_->settings) : Json();
    const bool has_cache_scheme = is_set(member(settings, "kv_cache_scheme")) ||
                                  is_set(member(settings, "kv_cache_quant_algo")) ||
                                  is_set(member(member(settings, "quantization"), "kv_cache_quant_algo"));
    // With no declaration, only AWQ's codes are read under this name.
    const auto has_qweight = [](const QuantizedWeight& each) { return leaf_of(each.stored_names[0]) == "qweight"; };
    const bool is_awq =
        declared_ ? lower_case(declared_->method) == "awq" : std::ranges::any_of(result_.weights, has_qweight);
    for (const RawTensor& tensor : tensors_) {
      if (tensor.is_taken) continue;
      if (!result_.weights.empty()) {
        check_inputs_unscaled(tensor.name, is_awq,
                              [&](const std::string& name) { return index_.find(name) != nullptr; });
      }
      if (tensor.name.ends_with("scaled_fp8") || scales_attention_cache(tensor, has_cache_scheme) ||
          is_idle_scale(tensor)) {
        result_.unneeded.push_back(tensor.name);
      }
    }
  }

  // ComfyUI's old files may give a scale of 1 to a layer that they left wide. Any other would have to be applied.
  bool is_idle_scale(const RawTensor& tensor) const {
    const std::string_view leaf = leaf_of(tensor.name);
    if (leaf != "scale_weight" && leaf != "scale_input") return false;
    const RawTensor* const weight = index_.find(tensor.name.substr(0, tensor.name.size() - leaf.size()) + "weight");
    if (weight == nullptr || element_bits(weight->format.dtype) <= 8) return false;
    const bool is_float = tensor.format == StorageFormat{DType::kF32} && element_count(tensor.shape) == 1;
    if (leaf == "scale_input" || (is_float && read_elements<float>(tensor).front() == 1)) return true;
    refuse(fmt::format("{} scales a weight that is not fp8", in_quotes(tensor.name)));
  }

  std::span<const RawTensor> tensors_;
  TensorIndex index_;
  const std::optional<Quantization>& declared_;
  const RawTensor* marker_ = nullptr;
  const RawTensor* current_ = nullptr;
  QuantizedWeights result_;
};

void check_indexes(const fs::path& folder, const Quantization& declared) {
  for (const std::string& file : local_file_system().list(folder)) {
    const auto parsed = parse_weights_name(file);
    if (!parsed || !parsed->is_index()) continue;
    std::unordered_set<std::string> names;
    for (const IndexedShard& shard : read_index(folder / file))
      names.insert(shard.tensor_names.begin(), shard.tensor_names.end());
    for (const std::string& name : names) {
      check_inputs_unscaled(name, lower_case(declared.method) == "awq",
                            [&](const std::string& other) { return names.contains(other); });
    }
  }
}

}  // namespace

QuantizedWeights quantized_weights(std::span<const RawTensor> tensors, const std::optional<Quantization>& declared,
                                   std::string_view source) {
  Recognition recognition(tensors, declared);
  try {
    return recognition.run();
  } catch (const Unreadable& reason) {
    if (const std::optional<Quantization> culprit = recognition.culprit()) throw_unreadable(reason, *culprit, source);
    return {};
  }
}

void check_quantization(const fs::path& folder, std::string_view source) {
  const std::optional<Quantization> declared = declared_in_folder(folder);
  if (!declared) return;
  const std::string label = source.empty() ? folder.string() : std::string(source);
  const auto may_be_stale = [&] { return !declared->is_binding && may_show_declaration_stale(folder); };
  try {
    if (declared_reader(*declared)) return check_indexes(folder, *declared);
  } catch (const Unreadable& reason) {
    if (!may_be_stale()) throw_unreadable(reason, *declared, label);
  }
  if (!may_be_stale()) refuse_quantization(declared, label);
}

}  // namespace headrace
