// A file of prompts: one text a line, or JSON Lines. A pure function.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::internal {

struct PromptLine {
  std::int64_t number = 0;     // The first line is 1.
  std::string prompt;          // As JSON: a text, a list of messages or a list of token ids.
  std::string object_with_id;  // The line as it is, if it has an "id". Parsing would round a very large number.
  std::string problem;         // Why the line has no prompt, and the remedy.
};

// The file is JSON Lines if its name ends in ".jsonl", ".ndjson" or ".json", or if it begins with a JSON object's first
// key. Blank lines are left out. Throws ArgumentError if the file as a whole is not such a file, or is empty.
std::vector<PromptLine> parse_prompt_file(std::string_view bytes, std::string_view name);

}  // namespace headrace::internal
