#include "stream/pinned_pages.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>

#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::detail {
namespace {

// The home of a panel whose only copy stayed with the parent process.
class LeftBehind final : public WeightSource {
 public:
  explicit LeftBehind(std::string_view name) : name_(name) {}

  void read_at_least(std::uint64_t, std::span<std::byte>, std::size_t, Transfer) const override {
    throw HeadraceError(fmt::format(
        "{} was edited or converted in memory that is pinned for an accelerator, which a forked process does not "
        "inherit. Use the model in the first process, or start this one with the 'spawn' method.",
        in_quotes(name_)));
  }

 private:
  const std::string name_;
};

std::uint64_t overlap_bytes(std::span<const std::byte> a, std::span<const std::byte> b) {
  return std::max<std::ptrdiff_t>(0, std::min(a.data() + a.size(), b.data() + b.size()) - std::max(a.data(), b.data()));
}

// A forked child cannot use its parent's accelerator, and so has no use for that one's weights.
bool child_can_spare(const Panel& panel) {
  return panel.pins == panel.holds && (panel.home || panel.owner.feeds_device);
}

}  // namespace

void PinnedPages::remove(std::span<std::byte> range) {
  const auto found = std::ranges::find(pinned_, range.data(), &std::span<std::byte>::data);
  if (found != pinned_.end()) pinned_.erase(found);
}

void PinnedPages::before_fork() {
  if (pinned_.empty()) return;
  const std::vector<Panel*> panels = cache_.placed();
  for (const std::span<std::byte> range : pinned_) {
    std::uint64_t spared_bytes = 0;
    for (const Panel* panel : panels) spared_bytes += child_can_spare(*panel) ? overlap_bytes(panel->slot, range) : 0;
    // A driver may have asked for a hole in the child, which has a use for the addresses either way.
    ::madvise(range.data(), range.size(), MADV_DOFORK);
    if (spared_bytes == arena_.held_bytes(range) && ::madvise(range.data(), range.size(), MADV_WIPEONFORK) == 0) {
      blank_.push_back(range);
    }
  }
}

void PinnedPages::after_fork(bool in_child) {
  for (const std::span<std::byte> range : blank_) ::madvise(range.data(), range.size(), MADV_KEEPONFORK);
  for (Panel* panel : in_child && !blank_.empty() ? cache_.placed() : std::vector<Panel*>()) {
    if (std::ranges::any_of(blank_, [&](auto range) { return overlap_bytes(panel->slot, range) > 0; })) {
      cache_.lose(*panel, std::make_shared<LeftBehind>(panel->name));
    }
  }
  blank_.clear();
  if (in_child) pinned_.clear();
}

}  // namespace headrace::detail
