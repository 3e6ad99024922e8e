#include "checkpoint/naming.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "headrace/checkpoint_files.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kNowhere = std::string_view::npos;

bool remove_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

// Such as "-00001-of-00003".
bool remove_shard_number(std::string& name) {
  constexpr std::string_view kDigits = "0123456789";
  const std::size_t middle = name.rfind("-of-");
  if (middle == kNowhere || middle == 0) return false;
  const std::size_t start = name.find_last_not_of(kDigits, middle - 1);
  const std::size_t end = std::min(name.find_first_not_of(kDigits, middle + 4), name.size());
  if (start == kNowhere || name[start] != '-' || middle - start <= 5 || end - middle < 4 + 5) return false;
  if (end != name.size() && name[end] != '.') return false;
  name.erase(start, end - start);
  return true;
}

std::optional<WeightsName> parse_with_extension(std::string name, std::string_view extension) {
  WeightsName parsed;
  if (remove_suffix(name, extension)) {
    parsed.role = remove_shard_number(name) ? WeightsName::kShard : WeightsName::kSingle;
  } else {
    const std::size_t position = name.find(std::string(extension) + ".");
    if (position == kNowhere) return std::nullopt;
    std::string rest = name.substr(position + extension.size());
    if (!remove_suffix(rest, ".json")) return std::nullopt;
    if (rest == ".index" || rest.starts_with(".index.")) {
      parsed.role = WeightsName::kIndex;
      rest.erase(0, 6);
    } else if (remove_suffix(rest, ".index")) {
      parsed.role = WeightsName::kOldIndex;
    } else {
      return std::nullopt;
    }
    name = name.substr(0, position) + rest;
  }
  const std::size_t dot = name.find('.');
  parsed.stem = name.substr(0, dot);
  if (dot != kNowhere) parsed.variant = name.substr(dot + 1);
  return parsed;
}

std::string dotted(std::string_view variant) { return variant.empty() ? "" : "." + std::string(variant); }

struct Candidate : WeightsName {
  std::string name;
  bool standard = false;

  auto rank() const {
    // transformers tries the single file first, and diffusers the index.
    const bool diffusers = stem == kDiffusersStem;
    return std::tuple(!standard, is_pickle, diffusers, diffusers != is_index(), role);
  }
};

std::vector<Candidate> candidates_among(const std::vector<std::string>& names, std::string_view only_stem) {
  std::vector<Candidate> found;
  for (const std::string& name : names) {
    auto parsed = parse_weights_name(name);
    if (!parsed) continue;
    if (parsed->is_pickle && parsed->stem == "pytorch_model") parsed->stem = kTransformersStem;
    const bool standard = only_stem.empty() ? is_standard_stem(parsed->stem) : parsed->stem == only_stem;
    if (standard || (only_stem.empty() && !parsed->is_pickle)) found.push_back({*parsed, name, standard});
  }
  std::stable_sort(found.begin(), found.end(), [](const auto& a, const auto& b) { return a.rank() < b.rank(); });
  return found;
}

std::string listed(std::vector<std::string> items) {
  constexpr std::size_t kMostShown = 8;
  std::sort(items.begin(), items.end());
  items.erase(std::unique(items.begin(), items.end()), items.end());
  std::string text;
  for (std::size_t i = 0; i < std::min(items.size(), kMostShown); ++i) text += (i == 0 ? "" : ", ") + items[i];
  return items.size() > kMostShown ? fmt::format("{} and {} more", text, items.size() - kMostShown) : text;
}

std::string why_none(const std::vector<std::string>& names, const std::vector<Candidate>& candidates,
                     const OpenOptions& options) {
  std::vector<std::string> variants;
  for (const Candidate& candidate : candidates) {
    if (candidate.role == WeightsName::kShard && candidate.variant == options.variant) {
      return fmt::format(
          "holds shards such as {}, but their index, {}, is missing. Download it too", in_quotes(candidate.name),
          in_quotes(candidate.is_pickle ? "*.bin.index.json" : index_name(candidate.stem, candidate.variant)));
    }
    if (candidate.standard == candidates.front().standard) {
      variants.push_back(candidate.variant.empty() ? "the default (no variant)" : in_quotes(candidate.variant));
    }
  }
  if (!variants.empty()) {
    return fmt::format("has no {}. Ask for a variant that it has: {}",
                       options.variant.empty() ? "default weights" : "variant " + in_quotes(options.variant),
                       listed(variants));
  }
  if (std::find(names.begin(), names.end(), "model_index.json") != names.end()) {
    return "is a diffusers pipeline, not one model. Choose a subfolder, such as 'unet' or 'transformer'";
  }
  std::vector<std::string> gguf_files;
  for (const std::string& name : names) {
    if (name.ends_with(".gguf")) gguf_files.push_back(in_quotes(name));
  }
  if (!gguf_files.empty()) {
    return fmt::format("holds no safetensors, but GGUF: {}. Name the file that you mean", listed(gguf_files));
  }
  const std::string_view stem = options.stem.empty() ? kTransformersStem : options.stem;
  return fmt::format("holds no checkpoint: there is neither {} nor {}. Check the path, or name the file itself",
                     in_quotes(single_name(stem, options.variant)), in_quotes(index_name(stem, options.variant)));
}

}  // namespace

std::optional<WeightsName> parse_weights_name(std::string_view name) {
  if (name.starts_with('.')) return std::nullopt;
  if (auto parsed = parse_with_extension(std::string(name), ".safetensors")) return parsed;
  auto parsed = parse_with_extension(std::string(name), ".bin");
  if (parsed) parsed->is_pickle = true;
  return parsed;
}

bool is_standard_stem(std::string_view stem) { return stem == kTransformersStem || stem == kDiffusersStem; }

std::string single_name(std::string_view stem, std::string_view variant) {
  return fmt::format("{}{}.safetensors", stem, dotted(variant));
}

std::string index_name(std::string_view stem, std::string_view variant) {
  return fmt::format("{}.safetensors.index{}.json", stem, dotted(variant));
}

std::string old_index_name(std::string_view stem, std::string_view variant) {
  return fmt::format("{}.safetensors{}.index.json", stem, dotted(variant));
}

std::string shard_name(std::string_view stem, std::string_view variant, std::size_t number, std::size_t count) {
  return fmt::format("{}{}-{:05}-of-{:05}.safetensors", stem, dotted(variant), number, count);
}

CheckpointEntry choose_checkpoint(const fs::path& folder, const std::vector<std::string>& names,
                                  const OpenOptions& options) {
  const std::vector<Candidate> candidates = candidates_among(names, options.stem);
  // An adapter or a copy in another layout is no stand-in for standard weights that are absent or incomplete.
  const bool any_standard = !candidates.empty() && candidates.front().standard;
  const bool any_shard = std::any_of(candidates.begin(), candidates.end(),
                                     [](const Candidate& candidate) { return candidate.role != WeightsName::kSingle; });
  std::vector<const Candidate*> fitting;
  for (const Candidate& candidate : candidates) {
    if (candidate.role == WeightsName::kShard || candidate.standard != any_standard) continue;
    // In other names a dot need not start a variant: "mix_v1.5.safetensors".
    const bool fits = any_standard ? candidate.variant == options.variant
                                   : dotted(candidate.variant).ends_with(dotted(options.variant)) &&
                                         candidate.is_index() == any_shard;
    if (fits) fitting.push_back(&candidate);
  }
  const std::string label = printable(folder.string());
  if (fitting.empty()) throw CheckpointError(fmt::format("{} {}.", label, why_none(names, candidates, options)));
  if (!any_standard && fitting.size() > 1) {
    std::vector<std::string> shown;
    shown.reserve(fitting.size());
    for (const Candidate* candidate : fitting) shown.push_back(in_quotes(candidate->name));
    throw CheckpointError(
        fmt::format("{} holds several checkpoints: {}. Name the file that you mean.", label, listed(shown)));
  }
  const Candidate& chosen = *fitting.front();
  return {folder / chosen.name, chosen.is_index(), chosen.is_pickle, chosen.standard ? chosen.stem : ""};
}

}  // namespace headrace
