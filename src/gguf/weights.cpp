// A file's tensors under the names that a model gives them.
#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "checkpoint/header.h"
#include "gguf/families.h"
#include "gguf/joining.h"
#include "gguf/model_file.h"
#include "gguf/rope.h"
#include "headrace/text.h"

namespace headrace {
namespace {

using gguf::ModelFile;
using gguf::TensorName;

class Renaming {
 public:
  Renaming(const Checkpoint& checkpoint, GgufNames names)
      : file_(checkpoint), family_(file_.family()), is_published_(names == GgufNames::kPublished) {
    for (const auto& [name, tensor] : file_.tensors()) {
      if (name == gguf::kRopeDivisors || name == gguf::kLongRopeDivisors || name == gguf::kShortRopeDivisors) continue;
      const TensorName stored(name);
      if (!(stored.expert ? note_expert(stored, tensor) : note(stored, tensor))) {
        file_.refuse_as_unsupported(fmt::format("it has the tensor {} of shape {}, for which {} models have no place",
                                                in_quotes(name), format_shape(tensor.shape), family_.architecture));
      }
    }
  }

  std::vector<StoredWeight> weights() const {
    std::vector<StoredWeight> all;
    all.reserve(modules_.size() + stacks_.size());
    for (const auto& [name, target] : modules_) all.push_back(module_weight(name, target));
    for (const auto& [name, target] : stacks_) all.push_back(stack_weight(name, target));
    return all;
  }

 private:
  // The stored tensors that make up one of the model's, by their place in it.
  struct Target {
    std::string module;  // Of one of them, as it is stored.
    std::map<std::int64_t, gguf::StoredTensor> tensors;
  };

  bool note(const TensorName& stored, const gguf::StoredTensor& tensor) {
    const auto rule = std::ranges::find_if(family_.names, [&](const gguf::NameRule& each) {
      return each.stored == stored.module && (each.only_with.empty() || file_.has(stored.filled(each.only_with)));
    });
    if (rule == family_.names.end() || tensor.shape.size() > 2) return false;
    if (rule->name.empty()) return true;
    const std::string name = stored.filled(is_published_ && !rule->published.empty() ? rule->published : rule->name);
    return add(modules_[rule->is_parameter ? name : name + stored.leaf], stored, rule - family_.names.begin(), tensor);
  }

  bool note_expert(const TensorName& stored, const gguf::StoredTensor& tensor) {
    const gguf::ExpertNames& names = family_.experts;
    const bool is_up = stored.module == "blk.#.ffn_up";
    const bool is_down = stored.module == "blk.#.ffn_down";
    const bool is_bias = stored.leaf == ".bias";
    if (names.down.empty() || !(is_up || is_down || stored.module == "blk.#.ffn_gate")) return false;
    if (tensor.shape.size() != (is_bias ? 1 : 2) || (is_bias && !family_.alternates_gate_and_up)) return false;
    const std::int64_t expert = stored.expert.value_or(0);
    if (is_published_ && !names.published_up.empty()) {
      const std::string_view name = is_down ? names.published_down : is_up ? names.published_up : names.published_gate;
      return add(modules_[stored.filled(name)], stored, 0, tensor);
    }
    const std::string_view name = is_down ? (is_published_ ? names.published_down : names.down)
                                          : (is_published_ ? names.published_gate : names.gate_and_up);
    return add(stacks_[stored.filled(name) + (is_bias ? "_bias" : "")], stored,
               is_down ? expert : 2 * expert + (is_up ? 1 : 0), tensor);
  }

  static bool add(Target& target, const TensorName& stored, std::int64_t place, const gguf::StoredTensor& tensor) {
    target.module = stored.module;
    return target.tensors.emplace(place, tensor).second;
  }

  [[noreturn]] void refuse_parts(const std::string& name) const {
    file_.refuse_as_broken(fmt::format("the tensors that make up {} do not fit together", in_quotes(name)));
  }

  StoredWeight module_weight(const std::string& name, const Target& target) const {
    const gguf::StoredTensor& first = target.tensors.begin()->second;
    if (family_.pairs_rotary_rows && (target.module == "blk.#.attn_q" || target.module == "blk.#.attn_k")) {
      if (first.shape[0] % file_.head_size() != 0) refuse_parts(name);
      return gguf::unpaired(name, first, file_.head_size());
    }
    if (family_.adds_one_to_norms && target.module.ends_with("_norm")) return gguf::less_one(name, first);
    Shape shape = first.shape;
    shape[0] = 0;
    std::vector<gguf::StoredTensor> tensors;
    for (const auto& [place, tensor] : target.tensors) {
      if (!std::equal(shape.begin() + 1, shape.end(), tensor.shape.begin() + 1, tensor.shape.end())) refuse_parts(name);
      shape[0] += tensors.emplace_back(tensor).shape[0];
    }
    // A layer with one output is stored as a vector.
    if (target.module == "blk.#.ffn_gate_inp_shexp" && shape.size() == 1) shape.insert(shape.begin(), 1);
    StoredWeight weight = gguf::concatenated(name, shape, std::move(tensors));
    const bool is_transposed = family_.transposes_blocks && target.module.starts_with("blk.") && shape.size() == 2;
    return is_transposed ? transposed(std::move(weight)) : weight;
  }

  StoredWeight stack_weight(const std::string& name, const Target& target) const {
    Shape shape = target.tensors.begin()->second.shape;
    std::vector<gguf::StoredTensor> tensors;
    for (const auto& [place, tensor] : target.tensors) {
      if (place != std::ssize(tensors) || tensor.shape != shape) refuse_parts(name);
      tensors.push_back(tensor);
    }
    const std::int64_t tensors_an_expert = target.module == "blk.#.ffn_down" ? 1 : 2;
    if (std::ssize(tensors) % tensors_an_expert != 0) refuse_parts(name);
    shape[0] *= tensors_an_expert;
    shape.insert(shape.begin(), std::ssize(tensors) / tensors_an_expert);
    const bool alternates = family_.alternates_gate_and_up && tensors_an_expert == 2;
    StoredWeight weight = (alternates ? gguf::alternated : gguf::concatenated)(name, shape, std::move(tensors));
    return family_.alternates_gate_and_up && shape.size() == 3 ? transposed(std::move(weight)) : weight;
  }

  ModelFile file_;
  const gguf::Family& family_;
  bool is_published_;
  std::map<std::string, Target> modules_;
  std::map<std::string, Target> stacks_;
};

// ComfyUI's converter gives a tensor rows of whole blocks where it has none, and notes its true shape.
std::vector<StoredWeight> stored_weights(const Checkpoint& checkpoint) {
  const gguf::Metadata metadata(checkpoint);
  std::vector<StoredWeight> weights;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    weights.push_back(gguf::concatenated(tensor.name, tensor.shape, {gguf::StoredTensor::of(tensor)}));
    const std::string key = "comfy.gguf.orig_shape." + tensor.name;
    if (metadata.find(key) == nullptr) continue;
    const auto* const shape = std::get_if<Shape>(metadata.find(key));
    if (shape == nullptr || tensor_bytes({DType::kU8}, *shape) != element_count(tensor.shape))
      metadata.refuse_value(key);
    weights.back() = gguf::reshaped(std::move(weights.back()), *shape);
  }
  return weights;
}

}  // namespace

bool has_gguf_family(const Checkpoint& checkpoint) {
  return gguf::find_family(gguf::Metadata(checkpoint).architecture()) != nullptr;
}

bool is_gguf_language_model(const Checkpoint& checkpoint) {
  const gguf::Metadata metadata(checkpoint);
  return has_gguf_family(checkpoint) || metadata.find(".block_count") != nullptr ||
         metadata.find("tokenizer.ggml.model") != nullptr || metadata.text("general.type", "model") != "model";
}

std::vector<StoredWeight> gguf_weights(const Checkpoint& checkpoint, GgufNames names) {
  return names == GgufNames::kStored ? stored_weights(checkpoint) : Renaming(checkpoint, names).weights();
}

GgufNames gguf_names_for(const Checkpoint& checkpoint, const std::vector<std::string>& own_names,
                         const std::function<std::string(const std::string&)>& rename) {
  const std::unordered_set<std::string_view> own(own_names.begin(), own_names.end());
  const auto is_wanted = [&](const TensorInfo& tensor) {
    try {
      return own.contains(rename ? rename(tensor.name) : tensor.name);
    } catch (const std::exception&) {  // It is written for other names.
      return false;
    }
  };
  if (own.empty() || 2 * std::ranges::count_if(checkpoint.tensors(), is_wanted) > std::ssize(own)) {
    return GgufNames::kStored;
  }
  if (!is_gguf_language_model(checkpoint)) return GgufNames::kStored;
  const auto is_stack = [](const std::string& name) { return name.ends_with("experts.gate_up_proj"); };
  return std::ranges::any_of(own_names, is_stack) ? GgufNames::kModel : GgufNames::kPublished;
}

}  // namespace headrace
