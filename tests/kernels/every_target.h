// What the tests of the SIMD kernels share.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "headrace/kernels.h"

namespace headrace::testing {

// Runs each test once for each instruction set that this build and this processor have.
class OnEveryTarget : public ::testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

inline std::vector<std::int64_t> distinct_targets() {
  std::vector<std::int64_t> targets;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    if (simd_target() == hwy::TargetName(target)) targets.push_back(target);
  }
  hwy::SetSupportedTargetsForTest(0);
  return targets;
}

// A copy of some bytes that ends at an unreadable page, so that reading past it faults.
class Guarded {
 public:
  explicit Guarded(const std::vector<std::byte>& bytes) : size_((bytes.size() / page() + 2) * page()) {
    start_ = static_cast<std::byte*>(mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start_ + size_ - page(), page(), PROT_NONE);
    data = std::memcpy(start_ + size_ - page() - bytes.size(), bytes.data(), bytes.size());
  }
  ~Guarded() { munmap(start_, size_); }

  const void* data;

 private:
  static std::size_t page() { return static_cast<std::size_t>(getpagesize()); }
  std::size_t size_;
  std::byte* start_;
};

}  // namespace headrace::testing
