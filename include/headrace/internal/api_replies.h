// Replies in the form of OpenAI's API.
#pragma once

#include <cstdint>
#include <memory>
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
  ApiReply(const ApiReply&) = delete;
  ~ApiReply();

  std::string add_text(std::size_t choice, std::string_view text);
  // For calls that someone else has found.
  std::string add_call(std::size_t choice, const ToolCall& call);
  // The body is whole once every choice has finished.
  std::string finish(std::size_t choice, bool ran_out_of_tokens, const TokenCounts& counts);

 private:
  class Writer;
  std::unique_ptr<Writer> writer_;
};

}  // namespace headrace::internal
