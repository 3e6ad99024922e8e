// Finding a model's calls of tools in the text that it generates.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::internal {

enum class ToolSyntax : std::uint8_t {
  kMarked,  // A marker, such as <tool_call>, and then JSON or tags.
  kBare,    // The whole answer is a JSON object with a name and parameters, as Llama 3 writes it.
};

// None if the template shows no syntax that is read here.
std::optional<ToolSyntax> tool_syntax_of(std::string_view chat_template);
// The texts that a reader needs to see, though a tokenizer may have them as special tokens.
std::vector<std::string> tool_markers();

// A JSON list of messages. If the template would leave their calls out, as Granite 3's does, those are written into
// their contents.
std::string with_calls_shown(const std::string& messages, std::string_view chat_template);

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.
};

// Not thread-safe.
class ToolCallReader {
 public:
  // `tools` is the request's JSON list.
  ToolCallReader(ToolSyntax syntax, std::string tools) : syntax_(syntax), tools_(std::move(tools)) {}

  // Takes more of the text, and returns what is now known to be no part of a call.
  std::string add(std::string_view text);

  struct Ending {
    std::string text;  // All that was held back, if it turns out not to be well-formed calls.
    std::vector<ToolCall> calls;
  };
  Ending finish() const;

 private:
  ToolSyntax syntax_;
  std::string tools_;
  std::string held_;
  bool has_shown_text_ = false;
  bool is_in_calls_ = false;
};

}  // namespace headrace::internal
