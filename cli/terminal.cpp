#include "terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <nlohmann/json.hpp>

#include "headrace/error.h"

namespace headrace::cli {

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  throw HeadraceError(fmt::format("Cannot write the output: {}. Send it somewhere else.", std::strerror(errno)));
}

std::string table_row(std::string_view label, std::string_view figure, std::string_view note) {
  return fmt::format("{:<17}{:>9}  {}\n", label, figure, note);
}

std::string json_string(const std::string& text) {
  const bool plain =
      std::all_of(text.begin(), text.end(), [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
  return plain ? '"' + text + '"' : nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace headrace::cli
