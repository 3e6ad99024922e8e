// Replies in the form of OpenAI's API.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/internal/api_requests.h"
#include "headrace/internal/tool_calls.h"

namespace headrace::internal {

// `created` is in seconds since 1970.
std::string model_reply(std::string_view name, std::int64_t created);
std::string model_list_reply(std::string_view name, std::int64_t created);

struct TokenCounts {
  std::int64_t prompt = 0;
  std::int64_t cached = 0;  // Those of the prompt that were not computed again.
  std::int64_t generated = 0;
};

// Each method returns the next bytes of the body: server-sent events if the request streams, and otherwise nothing
// until the end. Choices are numbered from 0, prompt by prompt. Not thread-safe.
class ApiReply {
 public:
  // `id` is unique to the request. With a `syntax`, the text is searched for calls of the request's tools.
  ApiReply(ApiRequest request, std::string model, std::string id, std::int64_t created,
           std::optional<ToolSyntax> syntax);

  std::string add_text(std::size_t choice, std::string_view text);
  // For calls that someone else has found.
  std::string add_call(std::size_t choice, const ToolCall& call);
  // The body is whole once every choice has finished.
  std::string finish(std::size_t choice, bool ran_out_of_tokens, const TokenCounts& counts);

 private:
  using Json = nlohmann::ordered_json;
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

}  // namespace headrace::internal
