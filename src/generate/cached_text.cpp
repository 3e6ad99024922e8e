#include "generate/cached_text.h"

#include <algorithm>
#include <unordered_set>

#include "base/arithmetic.h"
#include "headrace/error.h"

namespace headrace::detail {
namespace {

constexpr std::size_t kMostKeptTexts = 32;

std::vector<Page*> pages_of(const CachedText& text) {
  std::vector<Page*> pages;
  for (const CachedLayer& layer : text.layers) {
    for (const auto& page : layer.pages) {
      if (page) pages.push_back(page.get());
    }
  }
  return pages;
}

bool has_memory_of_its_own(const CachedText& text) {
  return std::ranges::any_of(text.layers, [](const CachedLayer& layer) {
    return std::ranges::any_of(layer.pages,
                               [](const auto& page) { return page.use_count() == 1 && page->has_place(); });
  });
}

}  // namespace

std::int64_t CachedText::usable_for(std::span<const internal::Token> text) const {
  if (text.empty()) return 0;
  const std::int64_t length = std::ranges::mismatch(tokens, text.first(text.size() - 1)).in1 - tokens.begin();
  const auto has_all_that_is_seen = [&](const CachedLayer& layer) {
    const std::int64_t first = layer.window.first_seen_from(length);
    return first >= length || layer.pages[first / layer.page_tokens] != nullptr;
  };
  return std::ranges::all_of(layers, has_all_that_is_seen) ? length : 0;
}

void CachedText::cut_to(std::int64_t length) {
  tokens.resize(std::min(length, std::ssize(tokens)));
  for (CachedLayer& layer : layers) layer.pages.resize(divide_up(tokens.size(), layer.page_tokens));
}

void CachedText::drop_unseen() {
  const std::int64_t earliest = std::max<std::int64_t>(std::ssize(tokens) - internal::kMostDraftTokens - 1, 0);
  for (CachedLayer& layer : layers) {
    std::int64_t index = layer.window.first_seen_from(earliest) / layer.page_tokens;
    while (index > 0 && layer.pages[index - 1]) layer.pages[--index].reset();
  }
}

void KeptTexts::add(CachedText text) {
  if (text.tokens.empty()) return;
  texts_.remove_if([&](const CachedText& old) {
    return old.model == text.model && std::ranges::mismatch(old.tokens, text.tokens).in1 == old.tokens.end();
  });
  texts_.push_front(std::move(text));
  if (texts_.size() > kMostKeptTexts) texts_.pop_back();
}

void KeptTexts::forget(internal::KvStore::ModelId model) {
  texts_.remove_if([&](const CachedText& text) { return text.model == model; });
}

bool KeptTexts::free_some() {
  const auto oldest = std::find_if(texts_.rbegin(), texts_.rend(), has_memory_of_its_own);
  if (oldest == texts_.rend()) return false;
  texts_.erase(std::prev(oldest.base()));
  return true;
}

void KeptTexts::trim(PagePool& pool, std::uint64_t memory_bytes, std::uint64_t disk_bytes, Spilling spilling) {
  std::unordered_set<const Page*> counted;
  std::unordered_set<internal::KvStore::ModelId> models;
  std::uint64_t memory_pages = memory_bytes / pool.page_bytes();
  std::uint64_t disk_pages = disk_bytes / pool.page_bytes();
  const auto stays = [&](const CachedText& text) {
    std::vector<Page*> placed = pages_of(text);
    std::erase_if(placed, [&](const Page* page) { return counted.contains(page); });
    const std::uint64_t on_disk = std::erase_if(placed, [](const Page* page) { return !page->has_place(); });
    const bool is_newest = models.insert(text.model).second;
    const bool fits_in_memory = placed.size() <= memory_pages && on_disk <= disk_pages;
    const bool fits_on_disk = spilling == Spilling::kAll && placed.size() + on_disk <= disk_pages;
    if (!is_newest && !fits_in_memory && !fits_on_disk) return false;
    try {
      // Half in memory and half on the disk, it would be forgotten as soon as there is a newer one.
      for (std::size_t i = 0; spilling != Spilling::kNone && placed.size() > memory_pages && i < placed.size(); ++i)
        pool.spill(*placed[i]);
    } catch (const CheckpointError&) {  // Nothing needs the text yet, so a full disk only means forgetting it.
      return false;
    }
    for (const Page* page : pages_of(text)) {
      std::uint64_t& room = page->has_place() ? memory_pages : disk_pages;
      if (counted.insert(page).second) room = minus_or_zero(room, 1);
    }
    return true;
  };
  for (auto text = texts_.begin(); text != texts_.end();) text = stays(*text) ? std::next(text) : texts_.erase(text);
}

}  // namespace headrace::detail
