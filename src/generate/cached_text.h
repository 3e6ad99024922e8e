// Texts with their keys and values, and those that are kept after their requests have ended. Not thread-safe.
#pragma once

#include <list>
#include <memory>
#include <span>
#include <vector>

#include "generate/page_pool.h"
#include "headrace/internal/kv_store.h"

namespace headrace::detail {

struct CachedLayer {
  std::int64_t page_tokens = 1;
  internal::Window window;
  // Texts share pages, and copy one before they change it. Those that a window has left behind are null.
  std::vector<std::shared_ptr<Page>> pages;
};

struct CachedText {
  // How many of the first tokens of `text`, short of its last, can be taken from here.
  std::int64_t usable_for(std::span<const internal::Token> text) const;
  void cut_to(std::int64_t length);
  // Lets go of the pages that no later token sees, even after a draft is taken back.
  void drop_unseen();

  internal::KvStore::ModelId model = 0;
  std::vector<internal::Token> tokens;
  std::vector<CachedLayer> layers;
};

// Each byte that they keep in memory is a byte of weights that every pass may have to read. So they get little of it.
class KeptTexts {
 public:
  const std::list<CachedText>& newest_first() const { return texts_; }

  // It replaces the texts that it continues.
  void add(CachedText text);
  void forget(internal::KvStore::ModelId model);
  // Forgets the oldest text that would free memory. False if none would.
  bool free_some();
  enum class Spilling : std::uint8_t { kNone, kNewest, kAll };
  // Forgets texts that do not fit in so much memory, but for the newest. Those that `spilling` names go to
  // the disk instead, whole. Texts that are on the disk stay, up to a limit.
  void trim(PagePool& pool, std::uint64_t memory_bytes, std::uint64_t disk_bytes, Spilling spilling);

 private:
  std::list<CachedText> texts_;
};

}  // namespace headrace::detail
