// A GGUF file becomes the safetensors checkpoint that it was made from, with the dequantized values.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "checkpoint/companions.h"
#include "headrace/internal/gguf.h"
#include "headrace/text.h"
#include "stream/convert.h"

namespace headrace {
namespace {

// Blocks are decoded to float32, unless the options say otherwise.
std::map<std::string, std::string> configuration_files(const Checkpoint& source, const ConvertOptions& options) {
  std::map<std::string, std::string> companions = gguf_configuration(source);
  nlohmann::json config = nlohmann::json::parse(companions["config.json"]);
  config["dtype"] = dtype_name(DType::kF32);
  companions["config.json"] = config.dump(2) + "\n";
  return with_converted_dtype(std::move(companions), options);
}

}  // namespace

SaveResult convert_gguf(const Checkpoint& source, const std::filesystem::path& folder, const ConvertOptions& options) {
  const bool is_known = has_gguf_family(source);
  const ToConvert contents{.weights = gguf_weights(source, is_known ? GgufNames::kPublished : GgufNames::kStored)};
  SaveOptions saving{options.max_shard_bytes, options.variant};
  saving.progress = options.progress;
  if (is_known) saving.companions = configuration_files(source, options);
  SaveResult result = save_converted(contents, folder, options, saving);
  const std::string label = printable(source.path().string());
  if (!is_known) {
    result.warnings.push_back(fmt::format(
        "The architecture of {} is not a known one, so its tensors keep their names and there is no config.json.",
        label));
  } else if (gguf_metadata(source)->contains("tokenizer.ggml.tokens")) {
    result.warnings.push_back(
        fmt::format("The tokenizer of {} is not converted. Save it from Python, with "
                    "headrace.load_tokenizer(file).save_pretrained(folder).",
                    label));
  }
  return result;
}

}  // namespace headrace
