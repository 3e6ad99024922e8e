// Sizes as people write and read them, and text that is safe to show. Everything here is a pure function.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

// Reads a number of bytes: "1048576", "200MB", "1.5 GiB", "2e9". Units are decimal or binary, up to TB, in any letter
// case, and always mean bytes. "50%" is accepted when `whole_bytes` says what it is a part of. Throws ArgumentError.
std::uint64_t parse_size(std::string_view text, std::optional<std::uint64_t> whole_bytes = std::nullopt);

// Three significant digits and a decimal unit: "498 MB", "2.20 GB".
std::string format_size(std::uint64_t bytes);
// As format_size, but never less than `bytes`, so that the text can be passed back as a sufficient budget.
std::string format_size_rounded_up(std::uint64_t bytes);
// "498,113,536".
std::string format_count(std::uint64_t count);

// Writes control characters, bidirectional overrides and invalid UTF-8 as escapes, so that text from a file cannot
// drive the terminal.
std::string printable(std::string_view text);
// A name for use in a message: printable, in single quotes, and shortened if it is absurdly long.
std::string in_quotes(std::string_view name);

}  // namespace headrace
