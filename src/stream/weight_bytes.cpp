// A weight's stored bytes, and where they come from.
#include <cstring>

#include "base/arithmetic.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/records.h"
#include "stream/walk.h"

namespace headrace {
namespace {

class WeightBytes final : public WeightSource {
 public:
  explicit WeightBytes(Weight weight) : weight_(std::move(weight)) {}

  void read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                     Transfer /*transfer*/) const override {
    const WeightLayout& layout = weight_.layout();
    const std::uint64_t unit = stored_row_bytes(layout.format, unit_values(layout.format, layout.shape));
    const std::uint64_t start = round_down(offset, unit);
    std::vector<std::byte> rows(round_up(offset + needed_bytes, unit) - start);
    weight_.read_as(layout.format, start, rows, {});
    std::memcpy(buffer.data(), rows.data() + (offset - start), needed_bytes);
  }

  // The weight's own store reads ahead, so one that reads these bytes should not.
  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const override { return true; }

 private:
  Weight weight_;
};

}  // namespace

Extent extent_of_weight(Weight weight) {
  const std::uint64_t bytes = stored_bytes(weight.layout().format, weight.layout().shape);
  return {std::make_shared<WeightBytes>(std::move(weight)), 0, bytes};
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
