#include "gguf/model_file.h"

#include <fmt/format.h>

#include "gguf/families.h"
#include "headrace/text.h"

namespace headrace::gguf {
namespace {

// Building a model takes time for each, however small its tensors are.
constexpr std::int64_t kMostBlocks = 1024;
constexpr std::int64_t kMostExpertTensors = 1 << 18;

constexpr std::string_view kStack = "_exps";  // The module of a stack of experts ends with this.

}  // namespace

ModelFile::ModelFile(const Checkpoint& checkpoint) : Metadata(checkpoint), family_(family_of(*this)) {
  if (checkpoint.tensors().empty()) refuse_as_broken("it holds no tensors");
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (tensor.shape.empty() || element_count(tensor.shape) == 0 || !is_kernel_dtype(tensor.format.dtype)) {
      refuse_as_broken(fmt::format("the tensor {} is {} of shape {}", in_quotes(tensor.name),
                                   dtype_name(tensor.format.dtype), format_shape(tensor.shape)));
    }
    const TensorName name(tensor.name);
    if (!name.expert && name.module.ends_with(kStack) && tensor.shape.size() == (name.leaf == ".bias" ? 2 : 3)) {
      add_experts(name, StoredTensor::of(tensor));
    } else if (!name.expert && name.module == "blk.#.attn_qkv" && !family_.joins_attention_inputs) {
      add_attention_inputs(name, StoredTensor::of(tensor));
    } else {
      add(tensor.name, StoredTensor::of(tensor));
    }
  }
}

void ModelFile::add(std::string name, StoredTensor tensor) {
  const auto [entry, is_new] = tensors_.emplace(std::move(name), std::move(tensor));
  if (!is_new) refuse_as_broken(fmt::format("it holds {} both alone and joined with others", in_quotes(entry->first)));
}

void ModelFile::add_experts(const TensorName& name, const StoredTensor& stack) {
  if (stack.shape[0] > kMostExpertTensors - std::ssize(tensors_)) {
    refuse_as_broken(
        fmt::format("with its experts apart, it has more than {} tensors", format_count(kMostExpertTensors)));
  }
  const std::string kind = name.module.substr(0, name.module.size() - kStack.size());
  const bool has_halves =
      kind == "blk.#.ffn_gate_up" && stack.shape[1] % 2 == 0 && (name.leaf != ".bias" || !stack.format.codec);
  for (std::int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    const auto name_of = [&](std::string_view module) {
      return fmt::format("{}.{}{}", name.filled(module), expert, name.leaf);
    };
    if (has_halves) {
      const std::int64_t half = stack.shape[1] / 2;
      add(name_of("blk.#.ffn_gate"), stack.entry(expert).entries(0, half));
      add(name_of("blk.#.ffn_up"), stack.entry(expert).entries(half, half));
    } else {
      add(name_of(kind), stack.entry(expert));
    }
  }
}

void ModelFile::add_attention_inputs(const TensorName& name, const StoredTensor& together) {
  const std::int64_t all_heads = heads() + 2 * key_heads();
  if (together.shape[0] % all_heads != 0 || (together.shape.size() == 1 && together.format.codec != nullptr)) {
    refuse_as_broken(fmt::format("the tensor {} cannot be divided among {} heads",
                                 in_quotes(name.filled(name.module) + name.leaf), all_heads));
  }
  std::int64_t first = 0;
  for (const char input : {'q', 'k', 'v'}) {
    const std::int64_t rows = together.shape[0] / all_heads * (input == 'q' ? heads() : key_heads());
    add(fmt::format("blk.{}.attn_{}{}", name.block, input, name.leaf), together.entries(first, rows));
    first += rows;
  }
}

const StoredTensor& ModelFile::tensor(std::string_view name) const {
  const auto entry = tensors_.find(name);
  if (entry == tensors_.end()) refuse_as_broken(fmt::format("it lacks the tensor {}", in_quotes(name)));
  return entry->second;
}

const Shape& ModelFile::matrix_shape(std::string_view name) const {
  const Shape& shape = tensor(name).shape;
  if (shape.size() == 2) return shape;
  refuse_as_broken(fmt::format("the tensor {} is {}, and should be a matrix", in_quotes(name), format_shape(shape)));
}

std::int64_t ModelFile::blocks(std::string_view prefix, std::int64_t claimed) const {
  if (claimed > kMostBlocks) {
    refuse_as_broken(fmt::format("it claims {} blocks, and the limit is {}", claimed, kMostBlocks));
  }
  const auto has_block = [&](std::int64_t number) {
    const std::string start = fmt::format("{}{}.", prefix, number);
    const auto entry = tensors_.lower_bound(start);
    return entry != tensors_.end() && entry->first.starts_with(start);
  };
  std::int64_t found = 0;
  while (has_block(found)) ++found;
  if (found != claimed) refuse_as_broken(fmt::format("it claims {} blocks, and has tensors for {}", claimed, found));
  return claimed;
}

std::int64_t ModelFile::head_size() const {
  const std::int64_t width = columns("blk.0.attn_output.weight");
  if (width % heads() == 0 && heads() % key_heads() == 0 && width / heads() % 2 == 0) return width / heads();
  refuse_as_broken(fmt::format("its attention has {} outputs, which {} heads with {} for keys cannot give", width,
                               heads(), key_heads()));
}

}  // namespace headrace::gguf
