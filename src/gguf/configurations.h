// For each family, the contents of the config.json that its file was made from, as far as the file tells. Sizes come
// from the tensors, so that a model is never larger than its file. What no file records is as in the published models.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace headrace::gguf {

class ModelFile;

nlohmann::json llama_configuration(const ModelFile& file);  // Also Mistral's and Mixtral's.
nlohmann::json qwen2_configuration(const ModelFile& file);
nlohmann::json qwen2_moe_configuration(const ModelFile& file);
nlohmann::json qwen3_configuration(const ModelFile& file);
nlohmann::json qwen3_moe_configuration(const ModelFile& file);
nlohmann::json gemma2_configuration(const ModelFile& file);
nlohmann::json gemma3_configuration(const ModelFile& file);
nlohmann::json phi3_configuration(const ModelFile& file);
nlohmann::json granite_configuration(const ModelFile& file);
nlohmann::json granite_moe_configuration(const ModelFile& file);
nlohmann::json gpt_oss_configuration(const ModelFile& file);
nlohmann::json gpt2_configuration(const ModelFile& file);
nlohmann::json t5_configuration(const ModelFile& file);  // Also that of an encoder alone, and UMT5's.

}  // namespace headrace::gguf
