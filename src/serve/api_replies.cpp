#include "headrace/internal/api_replies.h"

#include <fmt/format.h>

#include "serve/json.h"

namespace headrace::internal {
namespace {

using detail::OrderedJson;
using detail::text_of;

OrderedJson model_object(std::string_view name, std::int64_t created) {
  return {{"id", name}, {"object", "model"}, {"created", created}, {"owned_by", "headrace"}};
}

std::string as_event(const OrderedJson& data) { return "data: " + text_of(data) + "\n\n"; }

}  // namespace

std::string model_reply(std::string_view name, std::int64_t created) { return text_of(model_object(name, created)); }

std::string model_list_reply(std::string_view name, std::int64_t created) {
  return text_of({{"object", "list"}, {"data", OrderedJson::array({model_object(name, created)})}});
}

class ApiReply::Writer {
 public:
  Writer(ApiRequest request, std::string model, std::string id, std::int64_t created, std::optional<ToolSyntax> syntax);

  std::string add_text(std::size_t choice, std::string_view text);
  std::string add_call(std::size_t choice, const ToolCall& call);
  std::string finish(std::size_t choice, bool ran_out_of_tokens, const TokenCounts& counts);

 private:
  using Json = OrderedJson;
  struct Choice {
    std::optional<ToolCallReader> reader;
    std::string text;
    std::vector<ToolCall> calls;
    std::string finish_reason;
    bool has_begun = false;
  };

  bool is_chat() const { return request_.endpoint == Endpoint::kChat; }
  Json envelope(const Json& choices) const;
  Json call_object(std::size_t choice, std::size_t number) const;
  Json usage() const;
  std::string event(std::size_t choice, const Json& content);
  std::string show(std::size_t choice, std::string_view text);
  std::string whole_body() const;

  ApiRequest request_;
  std::string model_;
  std::string id_;
  std::int64_t created_;
  std::vector<Choice> choices_;
  std::size_t finished_ = 0;
  TokenCounts counts_;
};

ApiReply::Writer::Writer(ApiRequest request, std::string model, std::string id, std::int64_t created,
                         std::optional<ToolSyntax> syntax)
    : request_(std::move(request)),
      model_(std::move(model)),
      id_(std::move(id)),
      created_(created),
      choices_(request_.prompts.size() * request_.choices_per_prompt) {
  if (!syntax || request_.tools.empty()) return;
  for (Choice& choice : choices_) choice.reader.emplace(*syntax, request_.tools);
}

OrderedJson ApiReply::Writer::envelope(const Json& choices) const {
  const char* const kind = !is_chat()         ? "text_completion"
                           : request_.streams ? "chat.completion.chunk"
                                              : "chat.completion";
  Json object{{"id", (is_chat() ? "chatcmpl-" : "cmpl-") + id_},
              {"object", kind},
              {"created", created_},
              {"model", model_},
              {"choices", choices}};
  if (request_.streams_usage) object["usage"] = nullptr;
  return object;
}

OrderedJson ApiReply::Writer::call_object(std::size_t choice, std::size_t number) const {
  const ToolCall& call = choices_[choice].calls[number];
  // Mistral's templates take back only ids of nine letters and digits.
  const std::size_t hash = std::hash<std::string>()(fmt::format("{} {} {}", id_, choice, number));
  return {{"id", fmt::format("c{:08x}", hash & 0xFFFFFFFF)},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
}

OrderedJson ApiReply::Writer::usage() const {
  return {{"prompt_tokens", counts_.prompt},
          {"completion_tokens", counts_.generated},
          {"total_tokens", counts_.prompt + counts_.generated},
          {"prompt_tokens_details", {{"cached_tokens", counts_.cached}}}};
}

// `content` is a chat's delta, or a completion's text.
std::string ApiReply::Writer::event(std::size_t choice, const Json& content) {
  if (!request_.streams) return "";
  const auto one = [&](const Json& own, const std::string& reason) {
    return as_event(envelope(Json::array({{{"index", choice},
                                           {is_chat() ? "delta" : "text", own},
                                           {"logprobs", nullptr},
                                           {"finish_reason", reason.empty() ? Json() : Json(reason)}}})));
  };
  const bool needs_role = is_chat() && !std::exchange(choices_[choice].has_begun, true);
  return (needs_role ? one({{"role", "assistant"}, {"content", ""}}, "") : "") +
         one(content, choices_[choice].finish_reason);
}

std::string ApiReply::Writer::show(std::size_t choice, std::string_view text) {
  if (text.empty()) return "";
  choices_[choice].text += text;
  return event(choice, is_chat() ? Json{{"content", text}} : Json(text));
}

std::string ApiReply::Writer::add_text(std::size_t choice, std::string_view text) {
  std::optional<ToolCallReader>& reader = choices_.at(choice).reader;
  return reader ? show(choice, reader->add(text)) : show(choice, text);
}

std::string ApiReply::Writer::add_call(std::size_t choice, const ToolCall& call) {
  std::vector<ToolCall>& calls = choices_.at(choice).calls;
  if (!calls.empty() && !request_.allows_several_calls) return "";
  calls.push_back(call);
  Json object = call_object(choice, calls.size() - 1);
  object["index"] = calls.size() - 1;
  return event(choice, {{"tool_calls", Json::array({object})}});
}

std::string ApiReply::Writer::finish(std::size_t choice, bool ran_out_of_tokens, const TokenCounts& counts) {
  Choice& own = choices_.at(choice);
  std::string bytes;
  if (own.reader) {
    const ToolCallReader::Ending ending = own.reader->finish();
    bytes += show(choice, ending.text);
    for (const ToolCall& call : ending.calls) bytes += add_call(choice, call);
  }
  own.finish_reason = ran_out_of_tokens ? "length" : own.calls.empty() ? "stop" : "tool_calls";
  bytes += event(choice, is_chat() ? Json::object() : Json(""));
  counts_.generated += counts.generated;
  if (choice % request_.choices_per_prompt == 0) counts_.prompt += counts.prompt, counts_.cached += counts.cached;
  if (++finished_ < choices_.size()) return bytes;
  if (!request_.streams) return whole_body();
  if (request_.streams_usage) {
    Json last = envelope(Json::array());
    last["usage"] = usage();
    bytes += as_event(last);
  }
  return bytes + "data: [DONE]\n\n";
}

std::string ApiReply::Writer::whole_body() const {
  Json list = Json::array();
  for (std::size_t index = 0; index < choices_.size(); ++index) {
    const Choice& choice = choices_[index];
    Json content = choice.text;
    if (is_chat()) {
      const bool has_only_calls = choice.text.empty() && !choice.calls.empty();
      content = {{"role", "assistant"}, {"content", has_only_calls ? Json() : content}, {"refusal", nullptr}};
      for (std::size_t i = 0; i < choice.calls.size(); ++i) content["tool_calls"].push_back(call_object(index, i));
    }
    list.push_back({{"index", index},
                    {is_chat() ? "message" : "text", content},
                    {"logprobs", nullptr},
                    {"finish_reason", choice.finish_reason}});
  }
  Json object = envelope(list);
  object["usage"] = usage();
  return text_of(object);
}

ApiReply::ApiReply(ApiRequest request, std::string model, std::string id, std::int64_t created,
                   std::optional<ToolSyntax> syntax)
    : writer_(std::make_unique<Writer>(std::move(request), std::move(model), std::move(id), created, syntax)) {}

ApiReply::~ApiReply() = default;

std::string ApiReply::add_text(std::size_t choice, std::string_view text) { return writer_->add_text(choice, text); }

std::string ApiReply::add_call(std::size_t choice, const ToolCall& call) { return writer_->add_call(choice, call); }

std::string ApiReply::finish(std::size_t choice, bool ran_out_of_tokens, const TokenCounts& counts) {
  return writer_->finish(choice, ran_out_of_tokens, counts);
}

}  // namespace headrace::internal
