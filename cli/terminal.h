// What the commands share in writing their output.
#pragma once

#include <string>
#include <string_view>

#include "headrace/internal/progress_bar.h"

namespace headrace::cli {

// Throws if standard output cannot take it.
void print(std::string_view text);

// A line of a summary: a name, a figure and a remark.
std::string table_row(std::string_view label, std::string_view figure, std::string_view note);

// In ASCII, with quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(const std::string& text);

}  // namespace headrace::cli
