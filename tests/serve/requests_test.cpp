#include <gtest/gtest.h>

#include "headrace/internal/api_requests.h"

namespace headrace::testing {
namespace {

using namespace internal;

int status_of(const Access& access, const Caller& caller) {
  return access.check(caller, true).value_or(Refusal{200, ""}).status;
}

TEST(Access, APageIsRefusedWhateverItsTrick) {
  const Access open{"", "box", true};
  for (const char* host : {"localhost:8000", "LocalHost", "127.0.0.1:1", "[::1]:8000", "box:80", ""}) {
    EXPECT_EQ(status_of(open, {host, {}, "none", ""}), 200) << host;
  }
  for (const char* host : {"page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "[::1x]"}) {
    EXPECT_EQ(status_of(open, {host, {}, "", ""}), 403) << host;
  }
  for (const char* origin : {"http://localhost:8000", "null", ""})
    EXPECT_EQ(status_of(open, {"localhost", origin, "", ""}), 403);
  EXPECT_EQ(status_of(open, {"localhost", {}, "cross-site", ""}), 403);
  EXPECT_EQ(status_of({"", "0.0.0.0", false}, {"box.example", {}, "", ""}), 200);
}

TEST(Access, OnlyTheWholeKeyPasses) {
  const Access locked{"abc", "localhost", true};
  EXPECT_EQ(status_of(locked, {"proxy.example", {}, "", "Bearer abc"}), 200);
  EXPECT_EQ(status_of(locked, {"", {}, "", "bearer abc"}), 200);
  for (const char* given : {"", "abc", "Bearer ", "Bearer ab", "Bearer abcabc", "Bearer abC", "Basic  abc"}) {
    EXPECT_EQ(status_of(locked, {"", {}, "", given}), 401) << given;
  }
  EXPECT_FALSE(locked.check({}, false));
}

TEST(ApiRequests, MessagesTakeTheFormThatTemplatesExpect) {
  const auto parsed =
      parse_api_request(R"({"model": "m", "max_completion_tokens": 5, "stop": "x", "logprobs": null, "other": null,
      "presence_penalty": 0.0, "messages": [
      {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "assistant", "content": null, "refusal": null,
       "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{\"z\": 1, \"a\": 2}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "3"}]})",
                        Endpoint::kChat, "owner/m");
  const auto& request = std::get<ApiRequest>(parsed);
  EXPECT_EQ(
      request.prompts.at(0),
      R"([{"role":"system","content":"a\nb"},{"role":"assistant","content":"","tool_calls":[{"id":"1","type":"function",)"
      R"("function":{"name":"f","arguments":{"z":1,"a":2}}}]},{"role":"tool","content":"3","tool_call_id":"1"}])");
  EXPECT_EQ(request.stops, std::vector<std::string>{"x"});
  EXPECT_FALSE(check_context(request, 5, 10));
  EXPECT_TRUE(check_context(request, 6, 10));
}

TEST(ApiRequests, JsonThatWouldCostTooMuchIsRefusedUnread) {
  std::string wide = R"({"model": "m", "prompt": "a", "user": {"k": 0)";
  for (int key = 0; key < 1024; ++key) wide += ",\"" + std::to_string(key) + "\":0";
  const std::string deep =
      R"({"model": "m", "prompt": "a", "user": )" + std::string(100'000, '[') + std::string(100'000, ']');
  for (const std::string& body :
       {wide + "}}", deep + "}", std::string(R"({"model": "m", "prompt": "a"})") + '\0' + "x"}) {
    EXPECT_EQ(std::get<Refusal>(parse_api_request(body, Endpoint::kCompletions, "m")).code, "invalid_json");
  }
  const std::string quoted =
      R"({"model": "m", "prompt": "\")" + std::string(2000, '[') + std::string(2000, ':') + "\"}";
  EXPECT_TRUE(std::holds_alternative<ApiRequest>(parse_api_request(quoted, Endpoint::kCompletions, "m")));
}

}  // namespace
}  // namespace headrace::testing
