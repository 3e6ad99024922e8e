// A weight's stored bytes, and where they come from.
#include "headrace/internal/gguf.h"
#include "headrace/internal/records.h"
#include "stream/computed_extent.h"
#include "stream/walk.h"

namespace headrace {

Extent extent_of_weight(Weight weight) {
  const StorageFormat format = weight.layout().format;
  const std::uint64_t unit_bytes = stored_row_bytes(format, unit_values(format, weight.layout().shape));
  const auto units = static_cast<std::int64_t>(stored_bytes(format, weight.layout().shape) / unit_bytes);
  const auto write = [weight = std::move(weight), format, unit_bytes](std::int64_t first, std::int64_t /*count*/,
                                                                      std::span<std::byte> destination) {
    weight.read_as(format, first * unit_bytes, destination, {});
  };
  // The weight's own store reads ahead, so one that reads these bytes should not.
  const auto is_cached = [](std::int64_t /*first*/, std::int64_t /*count*/) { return true; };
  return computed_extent({units, unit_bytes, units, write, is_cached});
}

bool rests_in_gguf_file(const Weight& weight) {
  const detail::WeightState& state = *detail::StoreAccess::state(weight);
  detail::Lock lock = state.store->budget().monitor.lock();
  if (state.panels.empty() || !state.panels.front()->home) return false;
  const std::shared_ptr<const File> file = state.panels.front()->home.file();
  lock.unlock();
  return file != nullptr && is_gguf_file(file->path());
}

}  // namespace headrace
