// Decides whether a checkpoint is quantized: whether it holds codes, which become weights only with the scales beside
// them. Plain fp8 without scales is not quantized in this sense, and nor is headrace's own scaled fp8.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/checkpoint.h"

namespace headrace {

// What is known of a quantized layout.
struct Quantization {
  std::string method;                     // Such as "gptq" or "fp8". Empty if nothing names it.
  std::string declared_by{};              // Such as "'text_config.quantization_config' in config.json". May be empty.
  std::string codes{};                    // The first tensor that holds codes. Empty if only a declaration was read.
  std::vector<std::string> companions{};  // That tensor's scales, zero points and group indexes.
  // The model's own library acts on the declaration whatever the tensors are, by building other layers.
  bool is_binding = false;
  std::string settings{};     // The declaration, as a JSON object.
  std::string model_type{};   // From the config.json beside the declaration. May be empty.
  bool is_malformed = false;  // The file that `declared_by` names is not JSON.
};

// Where a stored tensor's values would go.
enum class Destination : std::uint8_t {
  kUnknown,        // There is no model to ask.
  kUnused,         // The model has no place for it.
  kWideParameter,  // A floating-point parameter of 16 bits or more.
  kOther,          // A buffer, a parameter that is meant to hold codes, or a load hook.
};

struct OfferedTensor {
  std::string name;  // As it is stored.
  StorageFormat format;
  Shape shape;
  Destination destination = Destination::kUnknown;
};

// What the JSON files in a folder declare. One that is malformed, and may be a declaration, counts as that of an
// unknown method. `replaced` gives other paths for some of the files' names, as pending_companions does.
std::optional<Quantization> declared_in_folder(const std::filesystem::path& folder,
                                               const std::map<std::string, std::filesystem::path>& replaced = {});
// The same for the folder that a checkpoint lies in, and then for its headers' metadata.
std::optional<Quantization> declared_for(const Checkpoint& checkpoint);

// The name of a companion that would change what the folder declares. None if there is none.
std::optional<std::string> redeclaring_companion(const std::filesystem::path& folder,
                                                 const std::map<std::string, std::string>& companions,
                                                 const FileSystem& files);

// A declaration counts only if the tensors bear it out, so one that was left on dequantized weights does no harm. Codes
// count unless the model takes their scales too. Codes that the model does not use count only if it lacks values for
// some tensor, which they may stand for. A pure function.
std::optional<Quantization> find_quantization(std::span<const OfferedTensor> tensors,
                                              const std::optional<Quantization>& declared, bool model_lacks_values);
// For some of a checkpoint's tensors, with no model.
std::optional<Quantization> find_quantization(const Checkpoint& checkpoint, std::span<const TensorInfo> among);

// A sentence that names the method and the evidence. `source` names the checkpoint.
std::string describe_quantization(const Quantization& quantization, std::string_view source);
// For codes that quantized_weights has left out. Throws CheckpointError if there is one.
void refuse_quantization(const std::optional<Quantization>& quantization, std::string_view source);

// Whether a folder, which may hold only the JSON files so far, has something that can show a declaration to be stale:
// the weights, or a shard index that lists no scales.
bool may_show_declaration_stale(const std::filesystem::path& folder);

// Whether a side file, or an entry of a header's metadata, is nothing but a declaration.
bool is_declaration_file(std::string_view name);
bool is_declaration_key(std::string_view key);

// The text of a config.json without what declares quantization, from which a library builds its ordinary layers.
std::string without_quantization(std::string_view config);

}  // namespace headrace
