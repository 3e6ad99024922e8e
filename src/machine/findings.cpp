#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/arithmetic.h"
#include "base/memory_limits.h"
#include "base/parallel.h"
#include "headrace/internal/machine.h"
#include "headrace/internal/paths.h"
#include "headrace/kernels.h"
#include "headrace/text.h"
#include "io/descriptor.h"
#include "io/huge_pages.h"

namespace headrace::internal {
namespace {

namespace fs = std::filesystem;

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// The kernel writes a space in a mount's path as \040.
std::string unescaped(const std::string& path) {
  std::string text;
  for (std::size_t at = 0; at < path.size(); ++at) {
    const bool is_escape = path[at] == '\\' && at + 3 < path.size();
    text += is_escape ? static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)) : path[at];
    at += is_escape ? 3 : 0;
  }
  return text;
}

Finding file_system_of(const fs::path& folder, const fs::path& root) {
  std::string kind = "unknown";
  std::size_t longest = 0;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::string skipped, place;
    std::istringstream(line) >> skipped >> skipped >> skipped >> skipped >> place;
    place = (fs::path(unescaped(place)) / "").string();
    const std::size_t separator = line.find(" - ");
    if (separator == std::string::npos || place.size() < longest || !(folder / "").string().starts_with(place))
      continue;
    longest = place.size();
    std::istringstream(line.substr(separator + 3)) >> kind;
  }
  Finding found{"file_system", kind, ""};
  if (kind.starts_with("fuse.") || is_among(kind, {"nfs", "nfs4", "cifs", "smb3", "9p", "ceph", "lustre", "gpfs",
                                                   "beegfs", "afs", "virtiofs", "drvfs", "vboxsf", "fuse"})) {
    found.remedy =
        "Each read goes through a network or another program. Copy the model to a local disk, or set HF_HOME to one.";
  } else if (is_among(kind, {"tmpfs", "ramfs"})) {
    found.remedy = "Files here take up memory, beside the budget. Keep the model on a disk.";
  }
  return found;
}

// A file of its own tells best. In a folder that takes none, any file that is there does.
Finding direct_io_in(const fs::path& folder) {
  Descriptor file(::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  std::error_code error;
  for (fs::recursive_directory_iterator each(folder, fs::directory_options::skip_permission_denied, error), end;
       !file && !error && each != end; each.increment(error)) {
    if (each->is_regular_file(error)) file = Descriptor(::open(each->path().c_str(), O_RDONLY | O_CLOEXEC));
  }
  if (!file) return {"direct_io", "unknown, with no file to try it on", ""};
  const HugePages buffer(kDirectAlignment);
  if (::fcntl(file.get(), F_SETFL, O_DIRECT) == 0 &&
      ::pread(file.get(), buffer.bytes().data(), kDirectAlignment, 0) >= 0) {
    return {"direct_io", "yes", ""};
  }
  return {"direct_io", "no",
          "Every byte is copied through the page cache, which takes whole cores. Keep the model on ext4 or XFS."};
}

Finding huge_pages(const fs::path& root) {
  std::string mode = "absent";
  std::ifstream modes(root / "sys/kernel/mm/transparent_hugepage/enabled");
  for (std::string word; modes >> word;) {
    if (word.starts_with('[')) mode = word.substr(1, word.size() - 2);
  }
  if (mode == "always" || mode == "madvise") return {"huge_pages", mode, ""};
  return {"huge_pages", mode,
          "Direct reads into small pages are several times slower. As root, write 'madvise' to "
          "/sys/kernel/mm/transparent_hugepage/enabled."};
}

Finding free_memory(const fs::path& root) {
  const AvailableMemory free = available_memory(root);
  const std::string value =
      fmt::format("{}, so the default budget is {}", format_size(free.bytes), format_size(default_budget(root).bytes));
  if (free.origin.ends_with("meminfo") || free.origin == "sysconf") return {"free_memory", value, ""};
  return {"free_memory", value,
          fmt::format("The machine has more, but {} sets a limit, so fewer weights stay in memory. Raise it.",
                      printable(free.origin))};
}

Finding cores(const fs::path& root) {
  const std::optional<double> quota = processor_quota(root);
  if (!quota || *quota >= usable_cores()) return {"cores", std::to_string(usable_cores()), ""};
  return {"cores", fmt::format("{}, with a cgroup's quota of {:.3g}", usable_cores(), *quota),
          fmt::format("Threads that exceed the quota are paused. Raise it, or set OMP_NUM_THREADS={}.",
                      std::max(1, static_cast<int>(*quota)))};
}

Finding instruction_set() {
  const std::string_view target = simd_target();
  const bool is_slow = target.starts_with("SS") || is_among(target, {"SCALAR", "EMU128"});
  return {
      "instruction_set", std::string(target),
      is_slow
          ? "Without AVX2, products are several times slower. In a virtual machine, pass the host's processor through."
          : ""};
}

}  // namespace

fs::path download_folder() {
  fs::path folder = "~/.cache/huggingface/hub";
  for (const auto& [variable, inside] :
       {std::pair("XDG_CACHE_HOME", "huggingface/hub"), {"HF_HOME", "hub"}, {"HF_HUB_CACHE", ""}}) {
    if (const char* const value = std::getenv(variable); value != nullptr && *value != '\0')
      folder = fs::path(value) / inside;
  }
  std::error_code error;
  for (folder = fs::absolute(expand_home(folder)); folder.has_relative_path() && !fs::is_directory(folder, error);) {
    folder = folder.parent_path();
  }
  return fs::canonical(folder);
}

std::vector<Finding> examine_machine(const fs::path& folder, const fs::path& root) {
  return {instruction_set(),   cores(root), free_memory(root), huge_pages(root), file_system_of(folder, root),
          direct_io_in(folder)};
}

}  // namespace headrace::internal
