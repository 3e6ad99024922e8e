#include "headrace/internal/tool_calls.h"

#include <gtest/gtest.h>

namespace headrace::testing {
namespace {

using namespace internal;

constexpr const char* kTools = R"([{"type": "function", "function": {"name": "f", "parameters": {"properties": {
    "code": {"type": "string"}, "n": {"type": "integer"}, "on": {"type": "boolean"}}}}}])";

// The text, and then each call after a bar. It must be the same wherever the pieces are cut.
std::string read(std::string_view text, ToolSyntax syntax = ToolSyntax::kMarked) {
  std::string first;
  for (const std::size_t piece : {text.size(), std::size_t{1}, std::size_t{3}}) {
    ToolCallReader reader(syntax, kTools);
    std::string found;
    for (std::size_t at = 0; at < text.size(); at += piece) found += reader.add(text.substr(at, piece));
    const ToolCallReader::Ending ending = reader.finish();
    found += ending.text;
    for (const ToolCall& call : ending.calls) found += "|" + call.name + call.arguments;
    if (first.empty()) first = found;
    EXPECT_EQ(found, first);
  }
  return first;
}

TEST(ToolCalls, EachFamilysSyntax) {
  EXPECT_EQ(
      read(
          "So.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": \"}\\\"</tool_call>\", \"a\": 1}}\n</tool_call>\n"
          "<tool_call>{\"name\": \"g\"}</tool_call>"),
      R"(So.|f{"z":"}\"</tool_call>","a":1}|g{})");
  EXPECT_EQ(read(R"(<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "f", "arguments": "{\"n\": 2}"}])"),
            R"(|f{}|f{"n":2})");
  EXPECT_EQ(read(R"([TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[CALL_ID]abc[ARGS]{})"), R"(|f{"n":1}|g{})");
  EXPECT_EQ(read("<tool_call>\n<function=f>\n<parameter=code>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>\n"
                 "<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"),
            R"(|f{"code":"7","n":7,"on":true})");
  EXPECT_EQ(read("<tool_call>f\n<arg_key>code</arg_key>\n<arg_value>  x</arg_value>\n</tool_call>"),
            R"(|f{"code":"  x"})");
  EXPECT_EQ(read(R"( {"name": "f", "parameters": {"n": 1}}; {"name": "f", "parameters": {}})", ToolSyntax::kBare),
            R"(|f{"n":1}|f{})");
}

TEST(ToolCalls, WhatIsNoCallStaysTextAndNoneOfItIsLost) {
  for (const char* text :
       {"a < b <tool", "ends in spaces \n", "<tool_call>{\"name\": \"f\", \"argu", "x <tool_call>", "<tool_call> hello",
        "<tool_call>[1]", "<tool_call>{\"name\": \"f\"} and more", "<tool_call><function=f><parameter=n>1",
        "[TOOL_CALLS]f[ARGS]", "{\"name\": \"f\"}", "<tool_call>{\"\\"}) {
    EXPECT_EQ(read(text), text);
  }
  for (const char* text : {R"({"name": "Ann", "age": 7})", R"(Like {"name": "f"})"})
    EXPECT_EQ(read(text, ToolSyntax::kBare), text);
}

TEST(ToolCalls, TextIsShownAtOnceUnlessACallMayBegin) {
  ToolCallReader reader(ToolSyntax::kMarked, kTools);
  EXPECT_EQ(reader.add("one <to"), "one");
  EXPECT_EQ(reader.add("p>"), " <top>");
}

TEST(ToolCalls, EarlierCallsReachATemplateThatShowsOnlyContents) {
  const std::string messages = R"([{"content":"So.","tool_calls":[{"function":{"name":"f","arguments":{"n":1}}}]}])";
  EXPECT_TRUE(with_calls_shown(messages, "tools <|tool_call|>")
                  .starts_with(R"([{"content":"So.<|tool_call|>[{\"name\":\"f\",\"arguments\":{\"n\":1}}]")"));
  EXPECT_EQ(with_calls_shown(messages, "<tool_call> message.tool_calls"), messages);
}

TEST(ToolCalls, TheTemplateTellsTheSyntax) {
  EXPECT_EQ(tool_syntax_of("{% if tools %}<tool_call>"), ToolSyntax::kMarked);
  EXPECT_EQ(tool_syntax_of(R"({% if tools %}ipython <|python_tag|> '"parameters": ')"), ToolSyntax::kBare);
  EXPECT_EQ(tool_syntax_of("{% if tools %}call it"), std::nullopt);
  EXPECT_EQ(tool_syntax_of("{{ messages }}"), std::nullopt);
}

}  // namespace
}  // namespace headrace::testing
