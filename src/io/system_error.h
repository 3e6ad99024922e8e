#pragma once

#include <filesystem>
#include <string_view>

namespace headrace {

// Throws a CheckpointError such as "Cannot write /a/b: No space left on device. Free some disk space…".
[[noreturn]] void throw_file_error(std::string_view action, const std::filesystem::path& path, int error_number);

}  // namespace headrace
