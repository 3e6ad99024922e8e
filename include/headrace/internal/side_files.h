// The files that go with a model's weights. For headrace's own adapters and program: nothing here is promised to stay.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

inline constexpr const char* kAdapterConfigName = "adapter_config.json";

enum class SideFile : std::uint8_t {
  kNone,           // The weights themselves, or a file that no loader reads.
  kConfiguration,  // Says what the model is, how it generates or how its weights are quantized.
  kTokenizer,      // Chat templates are among these.
  kProcessor,      // The settings for images, sound and other inputs.
  kCode,           // Runs only under trust_remote_code.
  kAdapter,        // The configuration or the weights of an adapter, which loading applies.
  kExtraWeights,   // A few tensors that loading adds to the checkpoint's, or that a model's class reads.
};

// The one rule for downloads and conversions. `path` is relative to the model's folder, with "/" between its parts.
SideFile classify_side_file(std::string_view path);

// The text of a JSON file, in UTF-8 and with no byte order mark. Empty if it is missing or cannot be read.
std::string read_json_file(const std::filesystem::path& path);
// Whether the file exists, and Python would read no JSON object from it.
bool is_broken_configuration(const std::filesystem::path& path);

// The warning for a loader that applies no adapters, if `checkpoint` is a folder that has one beside its weights.
std::optional<std::string> describe_ignored_adapter(const std::filesystem::path& checkpoint,
                                                    std::string_view model_class);

}  // namespace headrace
