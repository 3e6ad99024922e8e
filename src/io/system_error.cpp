#include "io/system_error.h"

#include <fmt/format.h>

#include <cerrno>
#include <system_error>

#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {
namespace {

std::string_view remedy(int error_number) {
  switch (error_number) {
    case ENOENT:
    case ENOTDIR:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
      return "Check the path.";
    case EEXIST:
      return "Move what is there out of the way, or choose another path.";
    case EACCES:
    case EPERM:
      return "Check its permissions and those of its folders.";
    case EROFS:
      return "Choose a folder that can be written to.";
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return "Free some disk space, or choose a folder on another disk.";
    case EMFILE:
    case ENFILE:
      return "Close some files, or raise the limit with 'ulimit -n'.";
    default:
      return "Check the disk or the network mount, and try again.";
  }
}

}  // namespace

void throw_file_error(std::string_view action, const std::filesystem::path& path, int error_number) {
  throw CheckpointError(fmt::format("Cannot {} {}: {}. {}", action, printable(path.string()),
                                    std::generic_category().message(error_number), remedy(error_number)));
}

}  // namespace headrace
