#pragma once

#include <cstdint>

namespace headrace {

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kCacheLineBytes = 64;

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t step) { return divide_up(value, step) * step; }
constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t step) { return value / step * step; }
constexpr std::uint64_t minus_or_zero(std::uint64_t value, std::uint64_t less) {
  return value > less ? value - less : 0;
}

}  // namespace headrace
