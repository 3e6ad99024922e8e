// A text that is shown while it is being generated, and that ends before the first of some stop strings.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace headrace::internal {

// Not thread-safe.
class TextStream {
 public:
  // Throws ArgumentError for an empty stop string.
  explicit TextStream(std::vector<std::string> stops);

  // Takes all the text so far, in UTF-8, and returns what can newly be shown. Until `is_whole`, it holds back the start
  // of a stop string, and replacement characters, which may be the first bytes of a letter.
  std::string update(std::string_view text, bool is_whole);

  bool has_stopped() const { return has_stopped_; }
  // The last that was given, up to the stop string.
  const std::string& text() const { return text_; }

 private:
  std::vector<std::string> stops_;
  std::string text_;
  std::size_t shown_bytes_ = 0;
  bool has_stopped_ = false;
};

}  // namespace headrace::internal
