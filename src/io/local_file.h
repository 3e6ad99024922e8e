// Files of the machine's own file system.
#pragma once

#include <filesystem>
#include <memory>

#include "headrace/file_system.h"
#include "io/descriptor.h"

namespace headrace {

std::shared_ptr<File> open_local_file(const std::filesystem::path& path);

// Wraps a descriptor that is open for reading and writing. `path` is only for messages.
std::shared_ptr<WritableFile> adopt_writable_file(Descriptor descriptor, std::filesystem::path path);

// Opens another process's file for reading, by its WritableFile::shared_address. It may change.
std::shared_ptr<File> open_shared_file(const std::string& address);

}  // namespace headrace
