// config.json and generation_config.json for a GGUF file: its family's configuration, and its special tokens.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "gguf/families.h"
#include "gguf/model_file.h"

namespace headrace {
namespace {

using gguf::ModelFile;
using nlohmann::json;

// Files name one token that ends a text, but chat models end their turns with others too.
constexpr std::string_view kEndingTokens[] = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>",
                                              "<|eom_id|>",    "<|im_end|>",      "<end_of_turn>",
                                              "<|end|>",       "<|return|>",      "<|call|>"};

// Null for none, for which converters also write numbers outside the vocabulary.
json token_id(const ModelFile& file, std::string_view kind) {
  const auto id = file.integer("tokenizer.ggml." + std::string(kind) + "_token_id");
  return id && *id >= 0 && *id < file.rows("token_embd.weight") ? json(*id) : json();
}

json ending_ids(const ModelFile& file) {
  json ids = json::array();
  const auto add = [&](const json& id) {
    if (!id.is_null() && std::find(ids.begin(), ids.end(), id) == ids.end()) ids.push_back(id);
  };
  for (const std::string_view kind : {"eos", "eot", "eom"}) add(token_id(file, kind));
  if (const auto* const tokens = std::get_if<std::vector<std::string>>(file.find("tokenizer.ggml.tokens"))) {
    for (const std::string_view text : kEndingTokens) {
      // gpt-oss ends each message of a turn with this one, and goes on.
      if (text == "<|end|>" && file.architecture() == "gpt-oss") continue;
      const std::int64_t id = std::ranges::find(*tokens, text) - tokens->begin();
      if (id < std::min(std::ssize(*tokens), file.rows("token_embd.weight"))) add(id);
    }
  }
  return ids.size() > 1 ? ids : ids.empty() ? json() : ids.front();
}

}  // namespace

std::map<std::string, std::string> gguf_configuration(const Checkpoint& checkpoint) {
  const ModelFile file(checkpoint);
  json config = file.family().configure(file);
  json generation{{"bos_token_id", token_id(file, "bos")},
                  {"eos_token_id", token_id(file, "eos")},
                  {"pad_token_id", token_id(file, "padding")}};
  config.update(generation);
  std::map<std::string, std::string> texts{{"config.json", config.dump(2) + "\n"}};
  if (file.architecture() == "t5encoder") return texts;
  generation["eos_token_id"] = ending_ids(file);
  if (config.contains("decoder_start_token_id"))
    generation["decoder_start_token_id"] = config["decoder_start_token_id"];
  texts["generation_config.json"] = generation.dump(2) + "\n";
  return texts;
}

}  // namespace headrace
