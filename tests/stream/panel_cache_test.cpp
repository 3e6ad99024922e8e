// The panel cache and the memory budget below it, with panels that belong to no store.
#include "stream/panel_cache.h"

#include <deque>

#include "support/errors.h"
#include "support/test_weight.h"

namespace headrace::testing {
namespace {

using detail::Account;
using detail::MemoryBudget;
using detail::Panel;

constexpr std::uint64_t kBudgetBytes = 256 * kKiB;
constexpr std::uint64_t kPanelBytes = 8 * kKiB;

TEST(MemoryBudget, CountsEachAccountAndKeepsTheRingToItsPart) {
  MemoryBudget memory(kBudgetBytes);
  Account first;
  Account second;
  Block low = memory.take_low(first, 1000);
  while (!memory.take_from_ring(second, kPanelBytes).empty()) {
  }
  EXPECT_EQ(second.held_bytes, round_down(memory.split().ring_bytes, kPanelBytes));
  EXPECT_EQ(memory.arena().held_bytes(), second.held_bytes + 1024);
  memory.give_back(first, low);
  EXPECT_EQ(first.held_bytes, 0);
  EXPECT_EQ(first.peak_bytes, 1024);
  EXPECT_TRUE(throws<BudgetError>([&] { memory.refuse("w", 1000); }, {"'w'", "leases that are still alive"}));
  EXPECT_TRUE(throws<BudgetError>([&] { memory.refuse("w", kMiB); }, {"'w'", "smallest budget"}));
}

struct Rig {
  Rig() { residents.add(owner.model); }
  Rig(const Rig&) = delete;
  ~Rig() {
    for (Panel& panel : panels) cache.remove(lock, panel);
    lock.unlock();
  }

  // A panel that has been read, or else written.
  Panel& add(detail::PanelOwner& of, bool is_resident, bool has_home = true) {
    Panel& panel = panels.emplace_back(of);
    panel.rows = 1;
    panel.bytes = kPanelBytes;
    residents.add(owner.model, panel);
    if (is_resident) residents.offer(panel);
    const Block slot = cache.take_slot(panel);
    if (has_home) {
      panel.home = {{{}, 1, {{source, 0, kPanelBytes}}}, kPanelBytes / 4};
      cache.start_read(panel, slot);
      cache.await(lock, none, panel);
    } else {
      std::ranges::fill(slot, std::byte{9});
      cache.accept(lock, panel, slot, encoded_rows(slot.data(), {}, 1, kPanelBytes / 4));
    }
    return panel;
  }
  bool make_room_until(const std::function<bool()>& attempt) { return cache.make_room(lock, none, attempt); }

  std::shared_ptr<TestSource> source = std::make_shared<TestSource>(std::vector(kPanelBytes, std::byte{7}), 0);
  detail::Monitor monitor;
  MemoryBudget memory{kBudgetBytes};
  ForkedChildren children;
  ResidentSet residents{memory.split(), true};
  detail::PanelOwner owner{{}};
  detail::PanelOwner other{{}};
  std::deque<Panel> panels;
  detail::PanelCache cache{monitor, memory, residents, children};
  detail::Interrupts none;
  detail::Lock lock = monitor.lock();
};

TEST(PanelCache, MakesRoomFromTheRingsEndThenFromTheHighestResidentsAndNeverFromThePinned) {
  Rig rig;
  for (const bool is_resident : {true, true, true, false, false}) rig.add(rig.owner, is_resident);
  rig.panels[2].pins = 1;
  std::vector<std::size_t> dropped;
  EXPECT_FALSE(rig.make_room_until([&] {
    for (std::size_t i = 0; i < rig.panels.size(); ++i) {
      if (!rig.panels[i].has_place() && std::ranges::count(dropped, i) == 0) dropped.push_back(i);
    }
    return false;
  }));
  EXPECT_EQ(dropped, (std::vector<std::size_t>{4, 3, 1, 0}));
  EXPECT_EQ(rig.owner.account.held_bytes, kPanelBytes);
}

TEST(PanelCache, SpillsAPanelThatHasNoHomeOnceAndReadsItBack) {
  Rig rig;
  Panel& panel = rig.add(rig.owner, true, false);
  EXPECT_EQ(rig.owner.counters.bytes_written, 0);
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(rig.make_room_until([&] { return !panel.has_place(); }));
    rig.cache.start_read(panel, rig.cache.take_slot(panel));
    rig.cache.await(rig.lock, rig.none, panel);
    EXPECT_EQ(std::count(panel.contents.planes[0], panel.contents.planes[0] + kPanelBytes, std::byte{9}), kPanelBytes);
  }
  EXPECT_EQ(rig.owner.counters.bytes_written, kPanelBytes);
}

TEST(PanelCache, PruningKeepsWhatIsClaimedAndEachStreamingOwnersShareOfGuesses) {
  Rig rig;
  const std::uint64_t ring_bytes = rig.memory.split().ring_bytes;
  Panel& claimed = rig.add(rig.owner, false);
  Panel& near = rig.add(rig.owner, false);
  Panel& far = rig.add(rig.owner, false);
  const Panel& stale = rig.add(rig.owner, false);
  claimed.claims = 1;
  near.bytes_before = 0;
  far.bytes_before = ring_bytes * 3 / 4;
  const auto prune_after = [&](detail::PanelOwner& streaming, std::uint64_t bytes) {
    rig.cache.note_streaming(streaming, bytes);
    rig.cache.prune_ring(rig.lock);
    return std::vector{claimed.has_place(), near.has_place(), far.has_place(), stale.has_place()};
  };
  EXPECT_EQ(prune_after(rig.owner, 1), (std::vector{true, true, true, false}));
  EXPECT_EQ(prune_after(rig.other, 2 * ring_bytes), (std::vector{true, true, false, false}));
  EXPECT_EQ(prune_after(rig.other, 1), (std::vector{true, false, false, false}));
}

}  // namespace
}  // namespace headrace::testing
