#include "headrace/internal/text_stream.h"

#include <algorithm>

#include "headrace/error.h"

namespace headrace::internal {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

bool continues_a_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

}  // namespace

TextStream::TextStream(std::vector<std::string> stops) : stops_(std::move(stops)) {
  if (std::ranges::any_of(stops_, &std::string::empty)) {
    throw ArgumentError("A stop string is empty, and would end every text at once. Leave it out.");
  }
}

std::string TextStream::update(std::string_view text, bool is_whole) {
  while (!is_whole && text.ends_with(kReplacement)) text.remove_suffix(kReplacement.size());
  std::size_t end = text.size();
  for (const std::string& stop : stops_) end = std::min(end, text.find(stop));
  has_stopped_ = end < text.size();
  text_ = text.substr(0, end);
  for (const std::string_view stop : stops_) {
    for (std::size_t length = 1; !is_whole && !has_stopped_ && length < stop.size(); ++length) {
      if (text.ends_with(stop.substr(0, length))) end = std::min(end, text.size() - length);
    }
  }
  // A tokenizer may have changed its mind about bytes that were shown.
  std::size_t first = std::min(shown_bytes_, end);
  while (first < end && continues_a_character(text[first])) ++first;
  shown_bytes_ = std::max(shown_bytes_, end);
  return std::string(text.substr(first, end - first));
}

}  // namespace headrace::internal
