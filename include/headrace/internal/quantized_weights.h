// The weights of a quantized safetensors checkpoint, each made of the tensors that hold its codes, scales and zeros.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/internal/quantization.h"
#include "headrace/internal/stored_weight.h"

namespace headrace {

// A contiguous tensor, wherever it lies.
struct RawTensor {
  std::string name;
  StorageFormat format;
  Shape shape;
  Extent extent;
  // The model, or a hook of it, takes the tensor as it is. A weight with such a scale is left as its codes.
  bool is_taken = false;
};

struct QuantizedWeight {
  StoredWeight weight;                    // It has the name and the shown shape that the unquantized model gives it.
  std::string layout;                     // For people, such as "GPTQ, 4 bits, groups of 128".
  std::vector<std::string> stored_names;  // The tensors that it stands for, with any scales of its activations.
};

struct QuantizedWeights {
  std::vector<QuantizedWeight> weights;
  std::vector<std::string> unneeded;    // Markers, and scales of the attention cache, which no model asks for.
  std::optional<DType> original_dtype;  // Of the weights before they were quantized, if the tensors show it.
};

// The weights in a layout that headrace reads. Other tensors are left out, and find_quantization judges them. It reads
// only small tensors, such as bitsandbytes' states and GPTQ's groups. `source` names the checkpoint. Throws
// CheckpointError for a layout that would be misread, and for a scale that is missing or misshapen.
QuantizedWeights quantized_weights(std::span<const RawTensor> tensors, const std::optional<Quantization>& declared,
                                   std::string_view source);
// For a checkpoint with no model.
QuantizedWeights quantized_weights(const Checkpoint& checkpoint);

// The checkpoint's tensors that are neither part of these weights nor unneeded, in its order.
std::vector<const TensorInfo*> other_tensors(const Checkpoint& checkpoint, const QuantizedWeights& quantized);

// For a folder that a model is to be built from, and that may hold only the JSON files so far. Throws CheckpointError
// if they show a layout that is not read, unless the declaration is not binding and may be stale: the caller then
// checks the weights later. `source` is by default the folder.
void check_quantization(const std::filesystem::path& folder, std::string_view source = {});

}  // namespace headrace
