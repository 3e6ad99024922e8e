#include "serve/messages.h"

#include <fmt/format.h>

namespace headrace::detail {
namespace {

const std::string& text_in(const OrderedJson& object, const std::string& key, const std::string& place) {
  const OrderedJson& value = field(object, key);
  if (!value.is_string()) refuse_value(place + "." + key, value, "a string");
  return value.get_ref<const std::string&>();
}

std::string content_of(const OrderedJson& content, const std::string& place) {
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) refuse_value(place, content, "a string or a list of parts");
  std::string text;
  for (std::size_t i = 0; i < content.size(); ++i) {
    const std::string part = fmt::format("{}[{}]", place, i);
    if (text_in(content[i], "type", part) != "text") refuse_unsupported(part + ".type", "Send only parts of text.");
    text += (i == 0 ? "" : "\n") + text_in(content[i], "text", part);
  }
  return text;
}

OrderedJson calls_of(const OrderedJson& calls, const std::string& place) {
  if (!calls.is_array()) refuse_value(place, calls, "a list");
  OrderedJson result = OrderedJson::array();
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const std::string call = fmt::format("{}[{}]", place, i);
    const OrderedJson& function = field(calls[i], "function");
    const std::string& text = text_in(function, "arguments", call + ".function");
    const OrderedJson arguments = parse_untrusted(text.empty() ? "{}" : text);
    if (!arguments.is_object()) refuse_value(call + ".function.arguments", text, "the text of a JSON object");
    result.push_back(
        {{"id", text_in(calls[i], "id", call)},
         {"type", "function"},
         {"function", {{"name", text_in(function, "name", call + ".function")}, {"arguments", arguments}}}});
  }
  return result;
}

OrderedJson message_of(const OrderedJson& given, const std::string& place) {
  if (!given.is_object()) refuse_value(place, given, "an object");
  const std::string& role = text_in(given, "role", place);
  if (role != "system" && role != "developer" && role != "user" && role != "assistant" && role != "tool") {
    refuse_value(place + ".role", role, "system, developer, user, assistant or tool");
  }
  for (const char* key : {"audio", "function_call"}) {
    if (!field(given, key).is_null()) refuse_unsupported(fmt::format("{}.{}", place, key), "Leave it out.");
  }
  const OrderedJson& content = field(given, "content");
  const OrderedJson& calls = field(given, "tool_calls");
  const bool has_calls = role == "assistant" && !calls.empty();
  OrderedJson message{{"role", role == "developer" ? "system" : role},
                      {"content", content.is_null() && has_calls ? "" : content_of(content, place + ".content")}};
  if (has_calls) message["tool_calls"] = calls_of(calls, place + ".tool_calls");
  if (role == "tool") message["tool_call_id"] = text_in(given, "tool_call_id", place);
  for (const char* key : {"name", "reasoning_content"}) {
    if (!field(given, key).is_null()) message[key] = text_in(given, key, place);
  }
  return message;
}

}  // namespace

void refuse_value(const std::string& parameter, const OrderedJson& value, std::string_view wanted) {
  const bool is_missing = value.is_null();
  throw Refused({400,
                 fmt::format("'{}' is {}. It must be {}.", parameter, is_missing ? "missing" : "not valid", wanted),
                 parameter, is_missing ? "missing_required_parameter" : "invalid_value"});
}

void refuse_unsupported(const std::string& parameter, std::string_view remedy) {
  throw Refused({400, fmt::format("This server does not support this value of '{}'. {}", parameter, remedy), parameter,
                 "unsupported_value"});
}

OrderedJson template_messages(const OrderedJson& messages) {
  if (!messages.is_array() || messages.empty()) refuse_value("messages", messages, "a list of at least one message");
  OrderedJson result = OrderedJson::array();
  for (std::size_t i = 0; i < messages.size(); ++i) {
    result.push_back(message_of(messages[i], fmt::format("messages[{}]", i)));
  }
  return result;
}

void check_tools(const OrderedJson& tools) {
  if (!tools.is_array()) refuse_value("tools", tools, "a list");
  for (std::size_t i = 0; i < tools.size(); ++i) {
    const std::string place = fmt::format("tools[{}]", i);
    if (text_in(tools[i], "type", place) != "function") refuse_unsupported(place + ".type", "Offer only functions.");
    const OrderedJson& function = field(tools[i], "function");
    text_in(function, "name", place + ".function");
    if (const OrderedJson& schema = field(function, "parameters"); !schema.is_null() && !schema.is_object()) {
      refuse_value(place + ".function.parameters", schema, "a JSON Schema, as an object");
    }
    if (field(function, "strict") == true) {
      refuse_unsupported(place + ".function.strict", "Nothing here holds a model to a schema, so leave it out.");
    }
  }
}

}  // namespace headrace::detail
