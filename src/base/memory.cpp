#include "headrace/memory.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/memory_limits.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// The names that differ between the two versions of cgroups.
struct CgroupVersion {
  bool unified;
  std::vector<std::string_view> limits;
  std::string_view usage;
  std::string_view stat_prefix;
};

std::optional<std::uint64_t> number_in(const fs::path& file) {
  std::uint64_t number = 0;
  if (std::ifstream(file) >> number) return number;
  return std::nullopt;  // Absent, or "max".
}

// The first number after `key` in a file of "key number" lines. A key may be several words.
std::optional<std::uint64_t> field_in(const fs::path& file, const std::string& key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (!line.starts_with(key + ' ') && !line.starts_with(key + '\t')) continue;
    std::uint64_t number = 0;
    if (std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

bool lists(const std::string& names, const std::string& controller) {
  return ("," + names + ",").find("," + controller + ",") != std::string::npos;
}

// This process's cgroup, from lines such as "4:memory:/a/b" (v1) and "0::/a/b" (v2).
std::optional<fs::path> own_cgroup(const fs::path& root, bool unified, const std::string& controller) {
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(stream, id, ':') && std::getline(stream, controllers, ':') && std::getline(stream, path);) {
    if (unified ? controllers.empty() : lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

struct Mount {
  fs::path cgroup;  // The cgroup that the mount shows at its top. In a container it is the container's own.
  fs::path folder;
};

Mount find_mount(const fs::path& root, bool unified, const std::string& controller) {
  std::ifstream stream(root / "proc/self/mountinfo");
  for (std::string line; std::getline(stream, line);) {
    const std::size_t separator = line.find(" - ");
    if (separator == std::string::npos) continue;
    std::string skipped, cgroup, folder, type, options;
    std::istringstream(line) >> skipped >> skipped >> skipped >> cgroup >> folder;
    std::istringstream(line.substr(separator + 3)) >> type >> skipped >> options;
    if (unified ? type == "cgroup2" : type == "cgroup" && lists(options, controller)) {
      return {cgroup, root / fs::path(folder).relative_path()};
    }
  }
  return {"/", unified ? root / "sys/fs/cgroup" : root / "sys/fs/cgroup" / controller};
}

void apply_limits(const fs::path& folder, const CgroupVersion& version, AvailableMemory& least) {
  for (const std::string_view name : version.limits) {
    const auto limit = number_in(folder / name);
    if (!limit) continue;
    const auto stat = [&](const char* key) {
      return field_in(folder / "memory.stat", std::string(version.stat_prefix) + key).value_or(0);
    };
    const std::uint64_t used =
        minus_or_zero(number_in(folder / version.usage).value_or(0), stat("inactive_file") + stat("active_file"));
    const std::uint64_t free = minus_or_zero(*limit, used);
    if (free < least.bytes) least = {free, (folder / name).string()};
  }
}

// From the top of the hierarchy down to this process's own.
std::vector<fs::path> cgroup_folders(const fs::path& root, bool unified, const std::string& controller) {
  const auto cgroup = own_cgroup(root, unified, controller);
  if (!cgroup) return {};
  const Mount mount = find_mount(root, unified, controller);
  std::vector<fs::path> folders{mount.folder};
  for (const fs::path& name : cgroup->lexically_relative(mount.cgroup)) {
    if (name == "." || name == "..") break;
    folders.push_back(folders.back() / name);
  }
  return folders;
}

void apply_hierarchy(const fs::path& root, const CgroupVersion& version, AvailableMemory& least) {
  for (const fs::path& folder : cgroup_folders(root, version.unified, "memory")) apply_limits(folder, version, least);
}

AvailableMemory machine_memory(const fs::path& root) {
  const fs::path file = root / "proc/meminfo";
  if (const auto kibibytes = field_in(file, "MemAvailable:")) return {*kibibytes * kKiB, file.string()};
  return {static_cast<std::uint64_t>(sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE)), "sysconf"};
}

AvailableMemory physical_memory(const fs::path& root) {
  AvailableMemory least = machine_memory(root);
  apply_hierarchy(root, {true, {"memory.max", "memory.high"}, "memory.current", ""}, least);
  apply_hierarchy(root, {false, {"memory.limit_in_bytes"}, "memory.usage_in_bytes", "total_"}, least);
  return least;
}

// With vm.overcommit_memory=2 the machine charges for a mapping when it is made, and not when it is touched.
std::optional<AvailableMemory> uncommitted_memory(const fs::path& root) {
  const fs::path mode = root / "proc/sys/vm/overcommit_memory";
  if (number_in(mode) != 2) return std::nullopt;
  const auto limit = field_in(root / "proc/meminfo", "CommitLimit:");
  if (!limit) return std::nullopt;
  return AvailableMemory{minus_or_zero(*limit, field_in(root / "proc/meminfo", "Committed_AS:").value_or(0)) * kKiB,
                         mode.string()};
}

void keep_least(AvailableMemory& least, const std::optional<AvailableMemory>& other) {
  if (other && other->bytes < least.bytes) least = *other;
}

AvailableMemory share_of_one_rank(AvailableMemory memory) {
  const std::uint64_t headroom = std::min(std::max(memory.bytes / 5, 1024 * kMiB), memory.bytes / 2);
  const char* const ranks = std::getenv("LOCAL_WORLD_SIZE");
  memory.bytes = (memory.bytes - headroom) / std::max(1L, ranks ? std::strtol(ranks, nullptr, 10) : 1);
  return memory;
}

}  // namespace

std::optional<AvailableMemory> mappable_memory(const fs::path& root) {
  std::optional<AvailableMemory> least;
  const auto apply = [&](const char* limit_key, const char* usage_key, const char* name) {
    const auto limit = field_in(root / "proc/self/limits", limit_key);
    if (!limit) return;
    const std::uint64_t left = minus_or_zero(*limit, field_in(root / "proc/self/status", usage_key).value_or(0) * kKiB);
    if (!least || left < least->bytes) least = {left, name};
  };
  apply("Max address space", "VmSize:", "ulimit -v");
  apply("Max data size", "VmData:", "ulimit -d");
  return least;
}

std::optional<double> processor_quota(const fs::path& root) {
  std::optional<double> least;
  for (const bool unified : {true, false}) {
    for (const fs::path& folder : cgroup_folders(root, unified, "cpu")) {
      double quota = 0;
      double period = 0;
      if (unified) {
        std::ifstream(folder / "cpu.max") >> quota >> period;
      } else {
        std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
        std::ifstream(folder / "cpu.cfs_period_us") >> period;
      }
      if (quota > 0 && period > 0) least = std::min(least.value_or(quota / period), quota / period);
    }
  }
  return least;
}

std::uint64_t page_cache_room(const fs::path& root) { return share_of_one_rank(physical_memory(root)).bytes; }

AvailableMemory available_memory(const fs::path& root) {
  AvailableMemory least = physical_memory(root);
  keep_least(least, uncommitted_memory(root));
  keep_least(least, mappable_memory(root));
  return least;
}

AvailableMemory default_budget(const fs::path& root) {
  AvailableMemory shared = physical_memory(root);
  keep_least(shared, uncommitted_memory(root));
  AvailableMemory budget = share_of_one_rank(shared);
  // Each rank has these limits to itself. Half is left, since threads' stacks and heaps map far more than they touch.
  if (const auto own = mappable_memory(root)) keep_least(budget, AvailableMemory{own->bytes / 2, own->origin});
  return budget;
}

std::uint64_t peak_process_bytes() { return field_in("/proc/self/status", "VmHWM:").value_or(0) * kKiB; }

}  // namespace headrace
