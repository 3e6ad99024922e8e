#include <gtest/gtest.h>

#include <algorithm>

#include "headrace/internal/machine.h"
#include "support/scratch_folder.h"

namespace headrace::testing {
namespace {

// A stand-in for "/" on a machine with nothing wrong.
class Findings : public ::testing::Test {
 protected:
  Findings() {
    root.write("proc/meminfo", "MemAvailable: 9000000 kB\n");
    root.write("proc/self/cgroup", "3:cpu,cpuacct:/old\n0::/app\n");
    root.write("sys/fs/cgroup/app/cpu.max", "max 100000\n");
    root.write("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never\n");
    root.write("proc/self/mountinfo",
               "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 / /my\\040models rw shared:1 - nfs4 server:/x rw\n");
  }

  internal::Finding find(const std::string& name, const std::filesystem::path& folder = "/my models too") const {
    const auto findings = internal::examine_machine(folder, root.path());
    return findings.at(std::ranges::find(findings, name, &internal::Finding::name) - findings.begin());
  }

  ScratchFolder root;
};

TEST_F(Findings, ASoundMachineHasNoRemedies) {
  for (const char* name : {"cores", "free_memory", "huge_pages", "file_system"})
    EXPECT_EQ(find(name).remedy, "") << name;
  EXPECT_EQ(find("file_system").value, "ext4");
}

TEST_F(Findings, EachThingThatSlowsARunIsNamed) {
  EXPECT_EQ(find("file_system", "/my models/llama").value, "nfs4");
  EXPECT_NE(find("file_system", "/my models").remedy, "");
  root.write("sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]\n");
  EXPECT_NE(find("huge_pages").remedy, "");
  root.write("sys/fs/cgroup/memory.max", "2000000000\n");
  EXPECT_TRUE(find("free_memory").value.starts_with("2.00 GB"));
  EXPECT_NE(find("free_memory").remedy.find("memory.max"), std::string::npos);
  root.write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_TRUE(find("cores").value.ends_with("quota of 0.5"));
  root.write("sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "25000\n");
  root.write("sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "100000\n");
  EXPECT_TRUE(find("cores").value.ends_with("quota of 0.25"));
  EXPECT_EQ(find("direct_io", "/proc/sys/kernel/random").value, "no");
}

}  // namespace
}  // namespace headrace::testing
