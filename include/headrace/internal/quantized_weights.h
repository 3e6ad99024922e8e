// The weights of a quantized safetensors checkpoint, each made of the tensors that hold its codes, scales and zeros.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "headrace/checkpoint_writer.h"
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
  std::vector<std::string> stored_names;  // The tensors that it stands for: its codes first, and any scales of inputs.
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
// With a tensor for each further name of a tied one. None is taken.
std::vector<RawTensor> raw_tensors(const Checkpoint& checkpoint);

// The stored tensors that the weights stand for, and the unneeded ones. The result points into `quantized`.
std::unordered_set<std::string_view> replaced_names(const QuantizedWeights& quantized);
// Each weight by the name of the tensor that holds its codes. The result points into `quantized`.
std::unordered_map<std::string_view, const StoredWeight*> weights_by_codes(const QuantizedWeights& quantized);
// The checkpoint's tensors but for the replaced ones, in its order.
std::vector<TensorInfo> other_tensors(const Checkpoint& checkpoint, const QuantizedWeights& quantized);

// What the model was in before it was quantized: as config.json says, or else as the tensors suggest.
DType original_dtype(const Checkpoint& checkpoint, const QuantizedWeights& quantized);

// Saves the checkpoint's tensors byte for byte, with their ties and metadata.
SaveResult save_as_it_is(const Checkpoint& source, const std::filesystem::path& folder, SaveOptions saving);
// What convert_checkpoint does with a storage dtype: it saves the values, and leaves out the metadata's declarations.
SaveResult save_dequantized(const Checkpoint& source, const QuantizedWeights& quantized,
                            const std::filesystem::path& folder, const ConvertOptions& options, SaveOptions saving);

// For a folder that a model is to be built from, and that may hold only the JSON files so far. Throws CheckpointError
// if they show a layout that is not read, unless the declaration is not binding and may be stale: the caller then
// checks the weights later. `source` is by default the folder.
void check_quantization(const std::filesystem::path& folder, std::string_view source = {});

}  // namespace headrace
