#include "headrace/internal/tool_calls.h"

#include <algorithm>
#include <array>

#include "serve/json.h"

namespace headrace::internal {
namespace {

using detail::field;
using detail::OrderedJson;

constexpr std::array<std::string_view, 4> kOpeners = {"<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>"};
constexpr std::array<std::string_view, 3> kClosers = {"</tool_call>", "<|/tool_call|>", ";"};
constexpr std::string_view kSpaces = " \t\r\n";

// The rest of a text that is being read. A method that fails leaves it anywhere.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : rest_(text) {}

  bool is_at_end() { return skip_spaces().empty(); }
  bool is_at_json() { return skip_spaces().starts_with('{') || rest_.starts_with('['); }

  bool skip(std::string_view word) {
    if (!skip_spaces().starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  // What comes before `end`, which is skipped too.
  std::optional<std::string> until(std::string_view end) {
    const std::size_t at = rest_.find(end);
    if (at == std::string_view::npos) return std::nullopt;
    std::string text(rest_.substr(0, at));
    rest_.remove_prefix(at + end.size());
    return text;
  }

  std::string name() {
    std::string text(skip_spaces().substr(0, rest_.find_first_of("<[{ \t\r\n")));
    rest_.remove_prefix(text.size());
    return text;
  }

  // The object or list that begins here.
  OrderedJson json() {
    skip_spaces();
    std::size_t end = 0;
    bool is_in_string = false;
    for (int depth = 0; end < rest_.size() && (end == 0 || depth > 0); ++end) {
      const char c = rest_[end];
      if (c == '"') is_in_string = !is_in_string;
      if (is_in_string && c == '\\') ++end;
      if (!is_in_string) depth += c == '{' || c == '[' ? 1 : c == '}' || c == ']' ? -1 : 0;
    }
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(text.size());
    return detail::parse_untrusted(text);
  }

 private:
  std::string_view skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kSpaces), rest_.size()));
    return rest_;
  }

  std::string_view rest_;
};

// Null if no such tool was offered.
const OrderedJson& function_named(const OrderedJson& tools, const std::string& name) {
  const auto is_it = [&](const OrderedJson& tool) { return field(field(tool, "function"), "name") == name; };
  const auto found = std::find_if(tools.begin(), tools.end(), is_it);
  return field(found == tools.end() ? tools : *found, "function");
}

// Between tags a string has no quotes, so only the tool's schema tells "7" from 7.
OrderedJson typed_value(std::string_view text, const OrderedJson& function, const std::string& key) {
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (text.ends_with('\n')) text.remove_suffix(1);
  const OrderedJson& type = field(field(field(field(function, "parameters"), "properties"), key), "type");
  if (type == "boolean" && (text == "True" || text == "False")) return text == "True";
  const bool may_be_text = std::find(type.begin(), type.end(), "string") != type.end();
  const OrderedJson value = detail::parse_untrusted(text);
  return may_be_text || value.is_discarded() ? OrderedJson(text) : value;
}

bool add_call(const OrderedJson& name, const OrderedJson& given, std::vector<ToolCall>& calls) {
  const OrderedJson arguments = given.is_string() ? detail::parse_untrusted(given.get<std::string>()) : given;
  if (!name.is_string() || name.get<std::string>().empty() || !(arguments.is_object() || arguments.is_null()))
    return false;
  calls.push_back({name.get<std::string>(), arguments.is_null() ? "{}" : detail::text_of(arguments)});
  return true;
}

// {"name": …, "arguments": …}, or a list of those.
bool read_json(Cursor& cursor, std::vector<ToolCall>& calls) {
  const OrderedJson value = cursor.json();
  const OrderedJson list = value.is_array() ? value : OrderedJson::array({value});
  return std::all_of(list.begin(), list.end(), [&](const OrderedJson& call) {
    return add_call(field(call, "name"), field(call, call.contains("arguments") ? "arguments" : "parameters"), calls);
  });
}

// Qwen's <function=f><parameter=k>v</parameter></function>, after its first tag has been opened.
bool read_function_tags(Cursor& cursor, const OrderedJson& tools, std::vector<ToolCall>& calls) {
  const std::string name = cursor.until(">").value_or("");
  OrderedJson arguments = OrderedJson::object();
  while (cursor.skip("<parameter=")) {
    const auto key = cursor.until(">");
    const auto value = cursor.until("</parameter>");
    if (!key || !value) return false;
    arguments[*key] = typed_value(*value, function_named(tools, name), *key);
  }
  return cursor.skip("</function>") && add_call(name, arguments, calls);
}

// Mistral's f[ARGS]{…}, and GLM's f<arg_key>k</arg_key><arg_value>v</arg_value>.
bool read_name_first(Cursor& cursor, const OrderedJson& tools, std::vector<ToolCall>& calls) {
  const std::string name = cursor.name();
  if (cursor.skip("[CALL_ID]")) cursor.name();
  if (cursor.skip("[ARGS]")) return add_call(name, cursor.json(), calls);
  OrderedJson arguments = OrderedJson::object();
  while (cursor.skip("<arg_key>")) {
    const auto key = cursor.until("</arg_key>");
    const auto value = cursor.skip("<arg_value>") ? cursor.until("</arg_value>") : std::nullopt;
    if (!key || !value) return false;
    arguments[*key] = typed_value(*value, function_named(tools, name), *key);
  }
  return cursor.skip("</tool_call>") && add_call(name, arguments, calls);
}

// Empty unless the whole text is calls.
std::vector<ToolCall> calls_in(std::string_view text, const OrderedJson& tools) {
  std::vector<ToolCall> calls;
  Cursor cursor(text);
  const auto skip = [&](std::string_view word) { return cursor.skip(word); };
  while (!cursor.is_at_end()) {
    std::ranges::for_each(kOpeners, skip);
    const bool is_call = cursor.is_at_json()         ? read_json(cursor, calls)
                         : cursor.skip("<function=") ? read_function_tags(cursor, tools, calls)
                                                     : read_name_first(cursor, tools, calls);
    if (!is_call) return {};
    std::ranges::for_each(kClosers, skip);
  }
  return calls;
}

}  // namespace

std::optional<ToolSyntax> tool_syntax_of(std::string_view chat_template) {
  const auto has = [&](std::string_view word) { return chat_template.find(word) != std::string_view::npos; };
  if (!has("tools")) return std::nullopt;
  if (has(R"("parameters": )") && has("ipython")) return ToolSyntax::kBare;
  return std::ranges::any_of(kOpeners, has) ? std::optional(ToolSyntax::kMarked) : std::nullopt;
}

std::vector<std::string> tool_markers() {
  std::vector<std::string> markers{"[ARGS]", "[CALL_ID]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"};
  markers.insert(markers.end(), kOpeners.begin(), kOpeners.end());
  markers.insert(markers.end(), kClosers.begin(), kClosers.end());
  return markers;
}

std::string with_calls_shown(const std::string& messages, std::string_view chat_template) {
  const auto has = [&](std::string_view word) { return chat_template.find(word) != std::string_view::npos; };
  const auto* const opener = std::ranges::find_if(kOpeners, has);
  if (opener == kOpeners.end() || has("tool_calls")) return messages;
  OrderedJson list = OrderedJson::parse(messages);
  for (OrderedJson& message : list) {
    OrderedJson calls = OrderedJson::array();
    for (const OrderedJson& call : field(message, "tool_calls")) calls.push_back(field(call, "function"));
    if (!calls.empty())
      message["content"] = message["content"].get<std::string>().append(*opener) + detail::text_of(calls);
  }
  return detail::text_of(list);
}

std::string ToolCallReader::add(std::string_view text) {
  held_ += text;
  if (is_in_calls_) return "";
  std::size_t end = held_.size();
  for (const std::string_view opener : kOpeners) end = std::min(end, held_.find(opener));
  const std::size_t first = held_.find_first_not_of(kSpaces);
  if (syntax_ == ToolSyntax::kBare && !has_shown_text_ && first != std::string::npos && held_[first] == '{')
    end = first;
  is_in_calls_ = end < held_.size();
  for (const std::string_view opener : kOpeners) {
    for (std::size_t length = 1; !is_in_calls_ && length < opener.size(); ++length) {
      if (held_.ends_with(opener.substr(0, length))) end = std::min(end, held_.size() - length);
    }
  }
  // Spaces before a call belong to it.
  while (end > 0 && kSpaces.find(held_[end - 1]) != std::string_view::npos) --end;
  std::string shown = held_.substr(0, end);
  held_.erase(0, end);
  has_shown_text_ |= !shown.empty();
  return shown;
}

ToolCallReader::Ending ToolCallReader::finish() const {
  if (!is_in_calls_) return {held_, {}};
  const OrderedJson tools = detail::parse_untrusted(tools_);
  std::vector<ToolCall> calls = calls_in(held_, tools);
  // With no marker, an answer that happens to be JSON is told from a call only by the name.
  const auto is_unknown = [&](const ToolCall& call) { return function_named(tools, call.name).is_null(); };
  if (calls.empty() || (syntax_ == ToolSyntax::kBare && std::ranges::any_of(calls, is_unknown))) return {held_, {}};
  return {"", std::move(calls)};
}

}  // namespace headrace::internal
