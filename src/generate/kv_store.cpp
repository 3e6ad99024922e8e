#include "headrace/internal/kv_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "base/heap.h"
#include "generate/cached_text.h"
#include "generate/layer_attention.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "headrace/text.h"
#include "io/timeline_span.h"

namespace headrace::internal {
namespace {

using detail::CachedLayer;
using detail::CachedText;
using detail::LayerShape;
using detail::Page;
using detail::PagePool;
using detail::SeenPage;
using Spilling = detail::KeptTexts::Spilling;

// Each text leaves half a page unused in each layer, and smaller pages than this are slow to read.
constexpr std::uint64_t kUsualPageBytes = 256 * kKiB;
constexpr std::int64_t kLeastValuesToTrim = 1 << 17;
constexpr std::uint64_t kMostKeptBytes = 2048 * kMiB;
constexpr const char* kLayersDiffer =
    "The model's attention layers differ from one pass to the next. Use its own generate method.";

std::uint64_t choose_page_bytes(std::uint64_t token_bytes, std::uint64_t room_bytes) {
  const std::uint64_t usual = std::min({kUsualPageBytes, std::bit_floor(room_bytes / 256), 64 * token_bytes});
  return std::bit_ceil(std::max(usual, 32 * token_bytes <= room_bytes ? 4 * token_bytes : token_bytes));
}

void check_heads(const Heads& queries, const Heads& keys, const Heads& values, std::int64_t rows,
                 const AttentionOptions& options) {
  const bool rows_fit = queries.rows == rows && keys.rows == rows && values.rows == rows;
  const bool heads_fit = keys.count > 0 && values.count == keys.count && queries.count % keys.count == 0;
  const bool sinks_fit = options.sinks.empty() || std::ssize(options.sinks) == queries.count;
  if (rows_fit && heads_fit && sinks_fit && queries.size == keys.size && keys.dtype == values.dtype) return;
  throw ArgumentError(
      fmt::format("A pass of {} tokens cannot attend with queries of [{}, {}, {}], keys of [{}, {}, {}] and values of "
                  "[{}, {}, {}].",
                  rows, queries.rows, queries.count, queries.size, keys.rows, keys.count, keys.size, values.rows,
                  values.count, values.size));
}

}  // namespace

class KvStore::State {
 public:
  struct Model {
    std::int64_t expected_layers = 1;
    std::vector<LayerShape> layers;
    bool has_all_layers = false;
  };

  struct Pass {
    Model* model = nullptr;
    std::vector<Segment> segments;
    std::vector<CachedText*> texts;
    std::int64_t rows = 0;
    std::size_t layer = 0;  // The next to attend.
  };

  explicit State(WeightStore weights) : store(std::move(weights)) {}

  const LayerShape& next_layer(const LayerShape& shape);
  void append(const LayerShape& shape, const Heads& keys, const Heads& values);
  void visit_pages(const std::function<void(std::span<const SeenPage>)>& visit);
  void trim_kept(Spilling spilling);

  // Pages must go before their pool, which the order of these sees to.
  WeightStore store;
  std::optional<PagePool> pool;
  std::map<ModelId, Model> models;
  std::map<std::pair<ModelId, RequestId>, CachedText> open;
  detail::KeptTexts kept;
  std::optional<Pass> pass;
  std::uint64_t largest_token_bytes = 0;
  bool keeps_all_texts = false;

 private:
  void open_pool(std::uint64_t token_bytes);
  void list_pages(std::size_t layer, std::vector<Page*>& pages, std::vector<SeenPage>* seen) const;
};

void KvStore::State::open_pool(std::uint64_t token_bytes) {
  const std::uint64_t room_bytes = budget_room(store).free_bytes;
  const std::uint64_t largest_bytes = std::max(token_bytes, largest_token_bytes);
  const std::uint64_t needed_bytes = std::max(token_bytes * pass->model->expected_layers, std::bit_ceil(largest_bytes));
  if (needed_bytes > room_bytes) {
    throw BudgetError(
        fmt::format("A budget of {} has no room for one token's KV cache, which takes {}: the cache may have {} of it. "
                    "Use a budget of {} or more.",
                    format_size(store.stats().budget_bytes), format_size(needed_bytes), format_size(room_bytes),
                    format_size_rounded_up(budget_with_room_for(store, needed_bytes))));
  }
  pool.emplace(store, choose_page_bytes(largest_bytes, room_bytes),
               [this] { return !keeps_all_texts && kept.free_some(); });
}

const LayerShape& KvStore::State::next_layer(const LayerShape& shape) {
  Model& model = *pass->model;
  if (!pool) open_pool(shape.token_bytes());
  if (shape.token_bytes() > pool->page_bytes()) {
    throw BudgetError(fmt::format("A budget of {} is too small for a KV cache with {} a token in one layer. Double it.",
                                  format_size(store.stats().budget_bytes), format_size(shape.token_bytes())));
  }
  if (pass->layer == model.layers.size() && !model.has_all_layers) model.layers.push_back(shape);
  if (pass->layer >= model.layers.size() || model.layers[pass->layer] != shape) {
    throw HeadraceError(kLayersDiffer);
  }
  return model.layers[pass->layer];
}

void KvStore::State::append(const LayerShape& shape, const Heads& keys, const Heads& values) {
  const std::int64_t tokens = shape.tokens_in(pool->page_bytes());
  std::int64_t row = 0;
  for (std::size_t i = 0; i < pass->segments.size(); ++i) {
    std::vector<CachedLayer>& layers = pass->texts[i]->layers;
    if (layers.size() == pass->layer) layers.push_back({tokens, shape.window});
    auto& pages = layers[pass->layer].pages;
    const Segment& segment = pass->segments[i];
    const std::int64_t end = segment.start + std::ssize(segment.tokens);
    for (std::int64_t position = segment.start; position < end;) {
      const std::int64_t first = position % tokens;
      const std::int64_t count = std::min(tokens - first, end - position);
      if (first == 0) pages.push_back(nullptr);
      if (!pages.back()) pages.back() = pool->make();
      if (pages.back().use_count() > 1) pages.back() = pool->copy(*pages.back());
      const PagePool::Pin pin = pool->pin(*pages.back());
      shape.write(keys, values, row, count, {pin.data(), pool->page_bytes()}, first);
      pool->note_change(*pages.back(), first + count == tokens);
      position += count;
      row += count;
    }
    row += std::ssize(segment.alternatives);
  }
}

// Appends the layer's pages that the pass sees, of those that exist so far.
void KvStore::State::list_pages(std::size_t layer, std::vector<Page*>& pages, std::vector<SeenPage>* seen) const {
  for (std::size_t i = 0; i < pass->segments.size(); ++i) {
    if (layer >= pass->texts[i]->layers.size()) continue;
    const CachedLayer& cached = pass->texts[i]->layers[layer];
    const Segment& segment = pass->segments[i];
    const std::int64_t end = segment.start + std::ssize(segment.tokens);
    const std::int64_t tokens = cached.page_tokens;
    for (auto index = cached.window.first_seen_from(segment.start) / tokens; index < std::ssize(cached.pages);
         ++index) {
      if (!cached.pages[index]) continue;
      pages.push_back(cached.pages[index].get());
      if (seen != nullptr) seen->push_back({i, index * tokens, std::min(tokens, end - index * tokens)});
    }
  }
}

// Passes the current layer's pages to `visit` in groups, and meanwhile reads those that follow, the next layer's too.
void KvStore::State::visit_pages(const std::function<void(std::span<const SeenPage>)>& visit) {
  std::vector<Page*> pages;
  std::vector<SeenPage> seen;
  list_pages(pass->layer, pages, &seen);
  if (pool->uses_file()) list_pages(pass->layer + 1, pages, nullptr);
  std::vector<bool> was_read(pages.size());
  std::size_t ahead = 0;
  const auto read_ahead = [&] {
    for (; pool->uses_file() && ahead < pages.size(); ++ahead) {
      if (pages[ahead]->has_place()) continue;
      if (!pool->read_ahead(*pages[ahead])) return;
      was_read[ahead] = true;
    }
  };
  for (std::size_t first = 0; first < seen.size();) {
    ahead = first;
    read_ahead();
    std::vector<PagePool::Pin> pins;
    std::size_t end = first;
    for (std::size_t reads = 0; end < seen.size(); reads += was_read[end++] ? 1 : 0) {
      if (end > first && (!pages[end]->has_place() || 2 * reads > pool->most_ahead())) break;
      seen[end].bytes = {pins.emplace_back(pool->pin(*pages[end])).data(), pool->page_bytes()};
    }
    visit(std::span(seen).subspan(first, end - first));
    first = end;
  }
  ahead = seen.size();
  read_ahead();
}

void KvStore::State::trim_kept(Spilling spilling) {
  if (!pool) return;
  const BudgetRoom room = budget_room(store);
  const std::uint64_t budget_bytes = store.stats().budget_bytes;
  kept.trim(*pool, std::min(std::max(room.beside_weights_bytes, budget_bytes / 32), kMostKeptBytes),
            std::max(budget_bytes, kMostKeptBytes), keeps_all_texts ? Spilling::kAll : spilling);
}

KvStore::KvStore(WeightStore store) : state_(std::make_unique<State>(std::move(store))) {}

KvStore::~KvStore() = default;

void KvStore::expect(ModelId model, std::int64_t layers, std::uint64_t largest_token_bytes) {
  state_->models[model].expected_layers = layers;
  state_->largest_token_bytes = std::max(state_->largest_token_bytes, largest_token_bytes);
  if (!state_->pool || largest_token_bytes <= state_->pool->page_bytes()) return;
  state_->pass.reset();
  state_->open.clear();
  state_->kept = {};
  state_->pool.reset();
}

void KvStore::forget(ModelId model) {
  state_->pass.reset();
  std::erase_if(state_->open, [&](const auto& each) { return each.first.first == model; });
  state_->kept.forget(model);
  state_->models.erase(model);
}

std::uint64_t KvStore::token_bytes(ModelId model) const {
  std::uint64_t bytes = 0;
  for (const LayerShape& layer : state_->models[model].layers) bytes += layer.token_bytes();
  return bytes;
}

std::int64_t KvStore::resume(ModelId model, RequestId request, std::span<const Token> text) {
  state_->pass.reset();
  CachedText& own = state_->open[{model, request}];
  own.model = model;
  if (own.tokens.empty()) {
    const CachedText* best = &own;
    std::int64_t longest = 0;
    const auto consider = [&](const CachedText& other) {
      const std::int64_t length = other.model == model ? other.usable_for(text) : 0;
      if (length > std::exchange(longest, std::max(longest, length))) best = &other;
    };
    for (const CachedText& other : state_->kept.newest_first()) consider(other);
    for (const auto& other : state_->open) consider(other.second);
    own = *best;
  }
  own.cut_to(own.usable_for(text));
  return std::ssize(own.tokens);
}

void KvStore::close(ModelId model, RequestId request, std::int64_t length) {
  state_->pass.reset();
  auto closed = state_->open.extract({model, request});
  if (!closed) return;
  closed.mapped().cut_to(length);
  state_->kept.add(std::move(closed.mapped()));
  state_->trim_kept(Spilling::kNone);
}

void KvStore::expect_follow_ups() { state_->keeps_all_texts = true; }

void KvStore::rest() {
  state_->pass.reset();
  state_->open.clear();
  state_->trim_kept(Spilling::kNewest);
  if (state_->pool) state_->pool->rest();
}

void KvStore::begin_pass(ModelId model, std::vector<Segment> segments) {
  state_->pass.reset();
  State::Pass pass{&state_->models[model], std::move(segments)};
  for (const Segment& segment : pass.segments) {
    const auto text = state_->open.find({model, segment.request});
    if (text == state_->open.end() || segment.start > std::ssize(text->second.tokens) || segment.tokens.empty()) {
      throw ArgumentError("A segment does not continue a text that is in the KV cache. Resume its request first.");
    }
    text->second.cut_to(segment.start);
    pass.texts.push_back(&text->second);
    pass.rows += segment.rows();
    for (const Alternative& each : segment.alternatives) {
      if (each.position >= segment.start && each.position < segment.start + std::ssize(segment.tokens)) continue;
      throw ArgumentError("An alternative stands for none of its segment's tokens. Correct its position.");
    }
  }
  const bool grows_fast = std::ranges::any_of(pass.segments, &Segment::is_prompt);
  if (state_->pool && !grows_fast) state_->pool->shrink(true);
  state_->pass = std::move(pass);
}

void KvStore::attend(const Heads& queries, const Heads& keys, const Heads& values, const AttentionOptions& options,
                     void* output, const Execution& execution) {
  if (!state_->pass) throw ArgumentError("The KV cache was asked to attend outside a pass. Begin one first.");
  check_heads(queries, keys, values, state_->pass->rows, options);
  const LayerShape& shape = state_->next_layer({keys, values, options.window});
  const TimelineSpan span("compute", "attention");
  state_->append(shape, keys, values);
  detail::LayerAttention attention(queries, keys, values, shape, state_->pass->segments, options, execution.threads);
  state_->visit_pages([&](std::span<const SeenPage> pages) { attention.add(pages, execution); });
  attention.write(output, queries.dtype, execution.threads);
  ++state_->pass->layer;
  // Each layer of a long prompt would leave freed tensors in glibc's heap, between small blocks that stay.
  if (queries.rows * queries.count * queries.size >= kLeastValuesToTrim) trim_heap();
}

std::int64_t KvStore::end_pass() {
  const State::Pass pass = std::exchange(state_->pass, std::nullopt).value();
  if (pass.layer < pass.model->layers.size()) {
    throw HeadraceError(kLayersDiffer);
  }
  if (pass.layer == 0) return 0;
  pass.model->has_all_layers = true;
  for (std::size_t i = 0; i < pass.segments.size(); ++i) {
    const std::vector<Token>& tokens = pass.segments[i].tokens;
    pass.texts[i]->tokens.insert(pass.texts[i]->tokens.end(), tokens.begin(), tokens.end());
    pass.texts[i]->drop_unseen();
  }
  return static_cast<std::int64_t>(pass.layer);
}

}  // namespace headrace::internal
