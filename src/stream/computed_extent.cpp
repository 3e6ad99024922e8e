#include "stream/computed_extent.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/arithmetic.h"

namespace headrace {
namespace {

class ComputedSource final : public WeightSource {
 public:
  explicit ComputedSource(Computation computation) : computation_(std::move(computation)) {}

  void read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                     Transfer /*transfer*/) const override {
    const std::uint64_t unit_bytes = computation_.unit_bytes;
    std::vector<std::byte> made;
    for (std::size_t done = 0; done < needed_bytes;) {
      const auto first = static_cast<std::int64_t>((offset + done) / unit_bytes);
      const std::int64_t count = std::min(end_unit(offset + needed_bytes) - first, computation_.most_units);
      made.resize(count * unit_bytes);
      computation_.write(first, count, made);
      const auto rest = std::span(made).subspan((offset + done) % unit_bytes);
      const std::size_t bytes = std::min(rest.size(), needed_bytes - done);
      std::memcpy(&buffer[done], rest.data(), bytes);
      done += bytes;
    }
  }

  bool is_cached(std::uint64_t offset, std::uint64_t bytes) const override {
    if (!computation_.is_cached) return false;
    const auto first = static_cast<std::int64_t>(offset / computation_.unit_bytes);
    return bytes == 0 || computation_.is_cached(first, end_unit(offset + bytes) - first);
  }

 private:
  std::int64_t end_unit(std::uint64_t end) const {
    return static_cast<std::int64_t>(divide_up(end, computation_.unit_bytes));
  }

  Computation computation_;
};

}  // namespace

Extent computed_extent(Computation computation) {
  const std::uint64_t bytes = computation.units * computation.unit_bytes;
  return {std::make_shared<ComputedSource>(std::move(computation)), 0, bytes};
}

}  // namespace headrace
