// Ranks that are threads.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <tuple>

#include "headrace/ranks.h"

namespace headrace::testing {

struct Mail {
  std::mutex mutex;
  std::condition_variable arrived;
  // By the sender, the receiver, and whether the transfer is in the background.
  std::map<std::tuple<int, int, bool>, std::deque<std::vector<std::byte>>> boxes;
};

// What it receives in the background arrives as late as it may: in the wait.
class ThreadCollective final : public Collective {
 public:
  ThreadCollective(Mail& mail, int rank, int size, bool overlaps)
      : mail_(mail), rank_(rank), size_(size), overlaps_(overlaps) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::optional<Silence> exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    send(sends, false);
    return receive(receives, false);
  }
  std::function<std::optional<Silence>()> start_exchange(std::span<const Send> sends,
                                                         std::span<const Receive> receives) override {
    if (!overlaps_) return Collective::start_exchange(sends, receives);
    send(sends, true);
    for (const Receive& each : receives) begun.push_back(each.bytes.size());
    return [this, awaited = std::vector(receives.begin(), receives.end())] {
      ended += awaited.size();
      return silence ? silence : receive(awaited, true);
    };
  }

  // The sizes of the background's receives, and how many of them have been waited for.
  std::vector<std::size_t> begun;
  std::size_t ended = 0;
  std::optional<Silence> silence;  // If it is set, the background's waits fail with it.

 private:
  void send(std::span<const Send> sends, bool in_background) {
    const std::scoped_lock lock(mail_.mutex);
    for (const Send& each : sends) {
      mail_.boxes[{rank_, each.rank, in_background}].emplace_back(each.bytes.begin(), each.bytes.end());
    }
    mail_.arrived.notify_all();
  }
  std::optional<Silence> receive(std::span<const Receive> receives, bool in_background) {
    std::unique_lock lock(mail_.mutex);
    for (const Receive& each : receives) {
      auto& box = mail_.boxes[{each.rank, rank_, in_background}];
      if (!mail_.arrived.wait_for(lock, std::chrono::seconds(30), [&] { return !box.empty(); })) {
        return {{each.rank, true}};
      }
      EXPECT_EQ(box.front().size(), each.bytes.size());
      std::memcpy(each.bytes.data(), box.front().data(), std::min(box.front().size(), each.bytes.size()));
      box.pop_front();
    }
    return std::nullopt;
  }

  Mail& mail_;
  int rank_;
  int size_;
  bool overlaps_;
};

using RankWork = std::function<void(const std::shared_ptr<Ranks>&, ThreadCollective&)>;

inline void on_ranks(int size, bool overlaps, const RankWork& work) {
  Mail mail;
  std::vector<std::future<void>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      const auto collective = std::make_shared<ThreadCollective>(mail, rank, size, overlaps);
      work(std::make_shared<Ranks>(collective), *collective);
    });
  }
  for (auto& rank : ranks) rank.get();
}

// Runs the work twice: with rounds that block, and with rounds that overlap.
inline void on_ranks(int size, const std::function<void(const std::shared_ptr<Ranks>&)>& work) {
  for (const bool overlaps : {false, true}) {
    on_ranks(size, overlaps, [&](const std::shared_ptr<Ranks>& ranks, ThreadCollective&) { work(ranks); });
  }
}

}  // namespace headrace::testing
