// Requests in the form of OpenAI's API: who may make them, and what they ask for. Everything here is pure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace headrace::internal {

// An answer with an HTTP status of 400 or more.
struct Refusal {
  int status = 400;
  std::string message;
  std::string parameter{};  // Empty if none is to blame.
  std::string code{};

  // OpenAI's error object.
  std::string body() const;
};

// The headers that say where a request comes from. Those that it lacks are empty.
struct Caller {
  std::string host;
  std::optional<std::string> origin;
  std::string fetch_site;  // Sec-Fetch-Site.
  std::string authorization;
};

struct Access {
  std::string key;          // Empty if none is needed.
  std::string own_host;     // The name or address that the server listens on.
  bool is_loopback = true;  // Only this machine can reach it.

  // Refuses what a browser sends for a web page. If `needs_key`, also any request without the key, in a time that does
  // not depend on how much of a guess is right.
  std::optional<Refusal> check(const Caller& caller, bool needs_key) const;
};

enum class Endpoint : std::uint8_t { kChat, kCompletions };

struct ApiRequest {
  Endpoint endpoint = Endpoint::kChat;
  // Each is JSON: a text, a list of token ids, or a list of messages in the form that chat templates take.
  std::vector<std::string> prompts;
  std::string tools;  // A JSON list. Empty if the model is to call none.
  bool allows_several_calls = true;
  std::int64_t choices_per_prompt = 1;
  std::optional<std::int64_t> most_new_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<std::int64_t> top_k;
  std::optional<std::int64_t> seed;
  std::optional<std::vector<std::string>> stops;
  bool streams = false;
  bool streams_usage = false;
};

// None if `name` is the served model's, or the last part of that.
std::optional<Refusal> check_model_name(std::string_view name, std::string_view served);

// Refuses any parameter that it does not know, or whose value would change the result and is not supported.
std::variant<ApiRequest, Refusal> parse_api_request(std::string_view body, Endpoint endpoint, std::string_view served);

// None if the prompt and the tokens that were asked for fit. Without those, there must be room for one.
std::optional<Refusal> check_context(const ApiRequest& request, std::int64_t prompt_tokens,
                                     std::int64_t context_tokens);

}  // namespace headrace::internal
