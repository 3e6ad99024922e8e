// A device whose two streams do their work as late as they may, and out of step with each other.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>

#include "headrace/device.h"

namespace headrace::testing {

// It has no thread. Work runs when someone must wait for it, and by chance whenever an event is asked about, so a
// missing wait shows as a wrong value and a seed repeats it.
class FakeDevice final : public Device {
 public:
  // With a seed of 0 nothing runs before it must.
  explicit FakeDevice(unsigned seed) : is_lazy_(seed == 0), random_(seed) {}

  void allocate(std::uint64_t bytes) override {
    EXPECT_TRUE(queues_[0].empty() && queues_[1].empty());
    memory.assign(bytes, std::byte{0xFF});
  }
  bool pin(std::span<std::byte> host) override {
    ++pin_calls;
    if (can_pin) pinned.push_back(host);
    return can_pin;
  }
  void unpin(std::span<std::byte> host) override {
    EXPECT_EQ(std::erase_if(pinned, [&](auto range) { return range.data() == host.data(); }), 1);
  }

  void start_copy(std::span<const std::byte> host, std::uint64_t offset) override {
    const auto holds = [&](auto range) { return range.data() <= host.data() && &host.back() <= &range.back(); };
    EXPECT_EQ(std::any_of(pinned.begin(), pinned.end(), holds), can_pin);
    ASSERT_LE(offset + host.size(), memory.size());
    copies_.push_back({offset, kernels_awaited_});
    queue(Stream::kCopy, [this, host, offset] { std::memcpy(&memory[offset], host.data(), host.size()); });
  }
  void start_widening(const DeviceRows& source, std::uint64_t offset, DType dtype) override {
    ASSERT_LE(offset + source.rows * source.columns * element_bytes(dtype), memory.size());
    queue(Stream::kCompute, [=, this] {
      convert_rows(stored_rows(&memory[source.offset], source.format, source.rows, source.columns), &memory[offset],
                   {dtype}, 1);
    });
  }
  // `offset` is where the kernel's weight begins.
  void launch(std::uint64_t offset, std::function<void()> kernel) {
    const auto copy =
        std::find_if(copies_.begin(), copies_.end(), [&](const Copy& each) { return each.offset == offset; });
    if (copy != copies_.end()) kernels_beside_copies.push_back(kernels_queued_ - copy->kernels_awaited);
    std::erase_if(copies_, [&](const Copy& each) { return each.offset == offset; });
    ++kernels_queued_;
    queue(Stream::kCompute, std::move(kernel));
  }

  Event record(Stream stream) override {
    const auto mark = std::make_shared<Mark>(Mark{stream, stream == Stream::kCompute ? kernels_queued_ : 0});
    queue(stream, [mark] { mark->is_done = true; });
    return mark;
  }
  void hold_back(Stream stream, const Event& until) override {
    if (stream == ignores_waits_on) return;
    if (stream == Stream::kCopy) kernels_awaited_ = std::max(kernels_awaited_, mark_of(until).kernels);
    queue(stream, [this, until] { run_until(until); });
  }
  bool is_done(const Event& event) override {
    for (unsigned steps = is_lazy_ ? 0 : random_() % 6; steps > 0; --steps) run_one(static_cast<Stream>(random_() % 2));
    return mark_of(event).is_done || claims_all_is_done;
  }
  void wait(const Event& event) override { run_until(event); }
  void synchronize() override {
    ++synchronizations;
    // Copies first: they are what would overwrite a slot too early.
    for (const Stream stream : {Stream::kCopy, Stream::kCompute}) {
      while (run_one(stream)) {
      }
    }
  }

  std::vector<std::byte> memory;
  // For each copy, the kernels that it did not wait for and that did not need it: those that may run beside it.
  std::vector<std::size_t> kernels_beside_copies;
  std::vector<std::span<std::byte>> pinned;
  bool can_pin = true;
  int pin_calls = 0;
  int synchronizations = 0;
  // Faults, to show that the tests would notice an engine that made them.
  std::optional<Stream> ignores_waits_on;
  bool claims_all_is_done = false;

 private:
  struct Copy {
    std::uint64_t offset;
    std::size_t kernels_awaited;
  };
  struct Mark {
    Stream stream;
    std::size_t kernels;
    bool is_done = false;
  };

  static const Mark& mark_of(const Event& event) { return *static_cast<const Mark*>(event.get()); }
  void queue(Stream stream, std::function<void()> work) {
    queues_[static_cast<int>(stream)].push_back(std::move(work));
  }
  bool run_one(Stream stream) {
    auto& queue = queues_[static_cast<int>(stream)];
    if (queue.empty()) return false;
    const std::function<void()> work = std::move(queue.front());
    queue.pop_front();
    work();
    return true;
  }
  void run_until(const Event& event) {
    while (!mark_of(event).is_done) ASSERT_TRUE(run_one(mark_of(event).stream));
  }

  bool is_lazy_;
  std::mt19937 random_;
  std::deque<std::function<void()>> queues_[2];
  std::vector<Copy> copies_;
  std::size_t kernels_queued_ = 0;
  std::size_t kernels_awaited_ = 0;
};

}  // namespace headrace::testing
