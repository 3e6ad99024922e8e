#include "headrace/internal/prompt_file.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "base/unicode.h"
#include "checkpoint/json.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::internal {
namespace {

// A template may depend on the order of a message's keys.
using Json = nlohmann::ordered_json;

bool is_json_lines(std::string_view text, std::string_view name) {
  const std::string lowered = lower_case(name);
  if (lowered.ends_with(".jsonl") || lowered.ends_with(".ndjson") || lowered.ends_with(".json")) return true;
  text = trimmed(text);
  return text.starts_with('{') && trimmed(text.substr(1)).starts_with('"');
}

Json parse(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t, const Json&) {
    if (depth > static_cast<int>(kDeepestNesting)) throw ArgumentError("It nests too deeply. Correct it.");
    return true;
  });
}

void read_object(const Json& object, PromptLine& line) {
  if (object.contains("prompt") == object.contains("messages")) {
    throw ArgumentError(R"(It needs either a "prompt" or "messages". Give it one of them.)");
  }
  const Json& prompt = object.contains("prompt") ? object["prompt"] : object["messages"];
  if (!prompt.is_array() && !(prompt.is_string() && object.contains("prompt"))) {
    throw ArgumentError(R"(A "prompt" is a text or a list, and "messages" are a list. Correct it.)");
  }
  line.prompt = prompt.dump();
}

void read_line(std::string_view text, bool is_json, PromptLine& line) {
  try {
    line.prompt = Json(text).dump();
  } catch (const Json::type_error&) {
    throw ArgumentError("It is not UTF-8 text. Save the file as UTF-8.");
  }
  if (!is_json) return;
  try {
    const Json value = parse(text);
    if (value.contains("id")) line.object_with_id = text;
    if (value.is_object()) return read_object(value, line);
    if (!value.is_string() && !value.is_array()) {
      throw ArgumentError(R"(It holds no prompt. Write it as {"prompt": "..."}.)");
    }
    line.prompt = value.dump();
  } catch (const Json::parse_error& error) {
    throw ArgumentError(fmt::format("Its JSON is broken or cut short at byte {}. Correct it.", error.byte));
  } catch (const Json::out_of_range&) {
    throw ArgumentError("It holds a number that is too large. Correct it.");
  }
}

// One value over several lines, whose inner lines could pass for prompts.
bool is_one_document(std::string_view text) {
  text = trimmed(text);
  const std::size_t end = text.find_first_of("\r\n");
  if (end != std::string_view::npos) return Json::accept(text);
  const auto is_a_prompt = [](const Json& each) { return each.is_string() || each.contains("prompt"); };
  if (!text.starts_with('[') || text.find('[', 1) < text.find_first_of("{\"")) return false;
  const Json list = Json::parse(text, nullptr, false);
  return list.is_array() && !list.empty() && is_a_prompt(list.front());
}

}  // namespace

std::vector<PromptLine> parse_prompt_file(std::string_view bytes, std::string_view name) {
  const std::string contents = without_byte_order_mark(bytes);
  const std::string label = name == "-" ? "Standard input" : printable(name);
  if (contents.find('\0') != std::string::npos) {
    throw ArgumentError(fmt::format("{} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.", label));
  }
  const bool is_json = is_json_lines(contents, name);
  if (is_json && is_one_document(contents)) {
    throw ArgumentError(fmt::format(
        "{} is one JSON document, and not JSON Lines. Put each prompt on a line of its own, as \"jq -c '.[]'\" does.",
        label));
  }
  std::vector<PromptLine> lines;
  std::string_view rest = contents;
  for (std::int64_t number = 1; !rest.empty(); ++number) {
    const std::string_view text = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(text.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest.size(), 1));
    if (trimmed(text).empty()) continue;
    PromptLine& line = lines.emplace_back(PromptLine{number});
    try {
      read_line(text, is_json, line);
    } catch (const ArgumentError& error) {
      line.prompt.clear();
      line.problem = error.what();
    }
  }
  if (lines.empty()) throw ArgumentError(fmt::format("{} holds no prompts. Put one on each line.", label));
  return lines;
}

}  // namespace headrace::internal
