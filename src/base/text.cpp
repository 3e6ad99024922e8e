#include "headrace/text.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "headrace/error.h"

namespace headrace {
namespace {

std::optional<std::uint64_t> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") return 1;
  const std::size_t position = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  const bool binary = rest == "ib" || rest == "i";
  if (position == std::string_view::npos || !(binary || rest == "b" || rest.empty())) return std::nullopt;
  std::uint64_t bytes = 1;
  for (std::size_t i = 0; i <= position; ++i) bytes *= binary ? 1024 : 1000;
  return bytes;
}

std::string format_three_digits(std::uint64_t bytes, bool upwards) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  int exponent = 0;
  std::uint64_t step = 1;
  const auto digits = [&] { return bytes / step + (bytes % step >= (upwards ? 1 : divide_up(step, 2)) ? 1 : 0); };
  for (; digits() >= 1000; step *= 10) ++exponent;
  constexpr std::array<std::string_view, 7> kUnits{"B", "KB", "MB", "GB", "TB", "PB", "EB"};
  const int decimals = 2 - (exponent + 2) % 3;
  return fmt::format("{:.{}f} {}", static_cast<double>(digits()) / std::pow(10.0, decimals), decimals,
                     kUnits.at((exponent + 2) / 3));
}

struct Character {
  char32_t code = 0;
  std::size_t bytes = 0;  // 0 if the text does not start with valid UTF-8.
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, 1};
  const std::size_t bytes = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || text.size() < bytes) return {};
  char32_t code = lead & (0x7FU >> bytes);
  for (std::size_t i = 1; i < bytes; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xC0) != 0x80) return {};
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array<char32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  if (code < kSmallest.at(bytes) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return {};
  return {code, bytes};
}

bool drives_terminal(char32_t code) {
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::uint64_t parse_size(std::string_view text, std::optional<std::uint64_t> whole_bytes) {
  const auto refuse = [&](std::string_view cause) {
    return ArgumentError(
        fmt::format("{} is not a size: {}. Write a number of bytes, or text such as '200MB' or '1.5 GiB'{}.",
                    in_quotes(text), cause, whole_bytes ? ", or a share such as '50%'" : ""));
  };
  const std::string lowered = lower_case(trimmed(text));
  const char* const end = lowered.data() + lowered.size();
  double number = 0;
  const auto [after_number, error] = std::from_chars(lowered.data(), end, number);
  if (error != std::errc() || !std::isfinite(number)) throw refuse("it does not start with a number");
  if (number < 0) throw refuse("it is negative");

  const std::string_view unit = trimmed({after_number, end});
  double bytes = 0;
  if (unit == "%") {
    if (!whole_bytes) throw refuse("a percentage has no meaning here");
    bytes = number * static_cast<double>(*whole_bytes) / 100;
  } else if (const auto factor = unit_bytes(unit)) {
    bytes = number * static_cast<double>(*factor);
  } else {
    throw refuse(fmt::format("{} is not a unit", in_quotes(unit)));
  }
  if (bytes >= 0x1p62) throw refuse("it is too large");
  // "4.35KB" is 4349.999… in binary floating point, and means 4350.
  const double nearest = std::round(bytes);
  return static_cast<std::uint64_t>(std::abs(bytes - nearest) <= bytes * 0x1p-50 ? nearest : bytes);
}

std::string format_size(std::uint64_t bytes) { return format_three_digits(bytes, false); }
std::string format_size_rounded_up(std::uint64_t bytes) { return format_three_digits(bytes, true); }

std::string format_count(std::uint64_t count) {
  std::string text = std::to_string(count);
  for (std::size_t position = text.size(); position > 3;) text.insert(position -= 3, 1, ',');
  return text;
}

std::string printable(std::string_view text) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    const Character character = first_character(text);
    if (character.bytes == 0 || (character.bytes == 1 && drives_terminal(character.code))) {
      shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text.front()));
    } else if (drives_terminal(character.code)) {
      shown += fmt::format("\\u{:04x}", static_cast<std::uint32_t>(character.code));
    } else {
      shown += text.substr(0, character.bytes);
    }
    text.remove_prefix(std::max<std::size_t>(character.bytes, 1));
  }
  return shown;
}

std::string in_quotes(std::string_view name) {
  constexpr std::size_t kLongest = 300;
  return fmt::format("'{}{}'", printable(name.substr(0, kLongest)), name.size() > kLongest ? "..." : "");
}

}  // namespace headrace
