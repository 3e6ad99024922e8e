#include "headrace/internal/side_files.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <nlohmann/json.hpp>
#include <string>

#include "base/unicode.h"
#include "checkpoint/model_config.h"
#include "checkpoint/naming.h"
#include "headrace/internal/paths.h"
#include "headrace/text.h"

namespace headrace {
namespace {

struct Rule {
  const char* pattern;
  SideFile kind;
};

using enum SideFile;

// The first match decides. The names are those that transformers, peft and the quantizers read.
constexpr Rule kRules[] = {
    {"config.json", kConfiguration},
    {"generation_config.json", kConfiguration},
    {"quantize_config.json", kConfiguration},
    {"quantization_config.json", kConfiguration},
    {"quant_config.json", kConfiguration},
    {"hf_quant_config.json", kConfiguration},
    {"quantization_map.json", kConfiguration},
    {"quanto_qmap.json", kConfiguration},
    {kAdapterConfigName, kAdapter},
    {"adapter_model.safetensors", kAdapter},
    {"adapter_model.bin", kAdapter},
    {"head.safetensors", kExtraWeights},
    {"readout.safetensors", kExtraWeights},
    {"spk_dict.pt", kExtraWeights},  // Qwen2.5-Omni's voices.
    {"*.py", kCode},
    {"custom_generate/*.py", kCode},
    {"custom_generate/requirements.txt", kCode},
    {"tokenizer*", kTokenizer},
    {"*.tokenizer", kTokenizer},
    {"vocab*", kTokenizer},
    {"*.vocab", kTokenizer},
    {"*vocab*.json", kTokenizer},
    {"*vocab*.txt", kTokenizer},
    {"merges*", kTokenizer},
    {"special_tokens*", kTokenizer},
    {"added_tokens*", kTokenizer},
    {"spiece*", kTokenizer},
    {"sentencepiece*", kTokenizer},
    {"*.model", kTokenizer},
    {"*.spm", kTokenizer},
    {"*.tiktoken", kTokenizer},
    {"*.bpe", kTokenizer},
    {"tekken*.json", kTokenizer},
    {"bpe.codes", kTokenizer},
    {"dict.txt", kTokenizer},
    {"emoji.json", kTokenizer},
    {"byte_maps.json", kTokenizer},
    {"normalizer.json", kTokenizer},
    {"word_pronunciation.json", kTokenizer},
    {"word_shape.json", kTokenizer},
    {"chat_template*", kTokenizer},
    {"additional_chat_templates/*.jinja", kTokenizer},
    {"*config.json", kProcessor},
    {"modeling_*", kCode},
    {"configuration_*", kCode},
};

}  // namespace

SideFile classify_side_file(std::string_view path) {
  const std::string text(path);
  for (const Rule& rule : kRules) {
    if (::fnmatch(rule.pattern, text.c_str(), FNM_PATHNAME | FNM_PERIOD) != 0) continue;
    // A name such as "tokenizer.safetensors" belongs to some other model's weights.
    const bool is_weights = parse_weights_name(path).has_value();
    return is_weights && rule.kind != kAdapter && rule.kind != kExtraWeights ? kNone : rule.kind;
  }
  return kNone;
}

std::string read_json_file(const std::filesystem::path& path) {
  return without_byte_order_mark(read_json_text(path, local_file_system()));
}

bool is_broken_configuration(const std::filesystem::path& path) {
  const FileSystem& files = local_file_system();
  return files.kind(path) == FileKind::kFile && read_json_object(path, files).is_null();
}

std::optional<std::string> describe_ignored_adapter(const std::filesystem::path& checkpoint,
                                                    std::string_view model_class) {
  std::error_code ignored;
  if (!std::filesystem::exists(expand_home(checkpoint) / kAdapterConfigName, ignored)) return std::nullopt;
  return fmt::format(
      "{} also holds an adapter, which is not applied to this {}. Apply or merge it with peft, or name the file of the "
      "weights to go without it.",
      printable(checkpoint.string()), printable(model_class));
}

}  // namespace headrace
