// Codecs that have parameters. There is one of each name, which lasts as long as the process.
#pragma once

#include <algorithm>
#include <atomic>
#include <charconv>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "headrace/internal/codec.h"

namespace headrace {

// The one codec of this name, which is made from the arguments at its first use. The list takes no lock, so that a
// process may fork at any moment.
template <typename Made, typename... Arguments>
StorageFormat interned(const std::string& name, Arguments... arguments) {
  struct Entry {
    Made codec;
    Entry* next;
  };
  static std::atomic<Entry*> newest = nullptr;
  for (Entry* first = newest;;) {
    for (const Entry* entry = first; entry != nullptr; entry = entry->next) {
      if (entry->codec.encoding().name == name) return entry->codec.format();
    }
    auto* const entry = new Entry{Made(name, arguments...), first};
    if (newest.compare_exchange_strong(first, entry)) return entry->codec.format();
    delete entry;
  }
}

// Each family's formats by their names, for format_named. They give none for a name of another family.
std::optional<StorageFormat> grouped_format_named(std::string_view name);
std::optional<StorageFormat> transposed_format_named(std::string_view name);

// In a name, a size is a number or "all".
inline std::string size_in_name(std::int64_t size) { return size == kWholeDimension ? "all" : std::to_string(size); }

// 0 if it is neither.
inline std::int64_t size_named(std::string_view word) {
  std::int64_t size = word == "all" ? kWholeDimension : 0;
  std::from_chars(word.data(), word.data() + word.size(), size);
  return size;
}

// The enumerator whose word this is, or else the first.
template <typename Enum>
Enum enumerator_named(std::span<const std::string_view> words, std::string_view word) {
  return static_cast<Enum>((std::ranges::find(words, word) - words.begin()) % std::ssize(words));
}

}  // namespace headrace
