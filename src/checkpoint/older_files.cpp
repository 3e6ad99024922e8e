#include "checkpoint/older_files.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "checkpoint/model_config.h"
#include "checkpoint/naming.h"
#include "headrace/error.h"
#include "headrace/internal/quantization.h"
#include "headrace/internal/side_files.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// A reader of tensors takes transformers' safetensors before diffusers'. A reader of a diffusers model takes diffusers'
// name first, in either format.
bool is_preferred(const WeightsName& older, const SaveOptions& options, bool is_diffusers_model) {
  if (older.role == WeightsName::kShard || older.variant != options.variant || older.stem == options.stem) return false;
  return older.stem == kDiffusersStem ? is_diffusers_model : older.stem == kTransformersStem && !older.is_pickle;
}

// A folder's variants share its declaration, and quantized weights would be misread under another.
void check_other_variants(const fs::path& folder, const SaveOptions& options, const FileSystem& files) {
  for (const std::string& name : files.list(folder)) {
    const auto other = parse_weights_name(name);
    if (!other || other->variant == options.variant || classify_side_file(name) != SideFile::kNone) continue;
    const std::optional<std::string> companion = redeclaring_companion(folder, options.companions, files);
    if (!companion) return;
    throw CheckpointError(fmt::format(
        "{} and the new {} are not quantized alike, so one {} cannot describe both. Use another folder.",
        printable((folder / name).string()), printable(single_name(options.stem, options.variant)), *companion));
  }
}

}  // namespace

std::map<std::string, std::string> companions_beside_older_files(const fs::path& folder, const SaveOptions& options) {
  std::map<std::string, std::string> companions = without_named_weights(folder, options).companions;
  const FileSystem& files = options.file_system ? *options.file_system : local_file_system();
  check_other_variants(folder, options, files);
  if (!is_standard_stem(options.stem)) return companions;
  const auto given = companions.find(kConfigName);
  const nlohmann::json config =
      given == companions.end() ? read_json_object(folder / kConfigName, files) : parse_json_object(given->second);
  const bool is_diffusers_model = config.contains("_class_name");
  for (const std::string& name : files.list(folder)) {
    if (const auto older = parse_weights_name(name); older && is_preferred(*older, options, is_diffusers_model)) {
      throw CheckpointError(fmt::format("{} would be loaded in place of the new {}. Remove it, or use another folder.",
                                        printable((folder / name).string()),
                                        printable(single_name(options.stem, options.variant))));
    }
    if (name == kAdapterConfigName && config.is_object() && !is_diffusers_model && !companions.contains(name)) {
      throw CheckpointError(fmt::format(
          "{} describes an adapter, which loading would apply to the new weights. Move the adapter's files away, or "
          "use another folder.",
          printable((folder / name).string())));
    }
  }
  return companions;
}

}  // namespace headrace
