// The KV store and its attention, against sums in double precision.
#include "headrace/internal/kv_store.h"

#include <numeric>

#include "headrace/internal/budgets.h"
#include "kernels/every_target.h"
#include "support/errors.h"
#include "support/test_weight.h"
#include "support/watched_file_system.h"

namespace headrace::testing {
namespace {

using namespace internal;
using Text = std::vector<Token>;

Text text_of(std::int64_t length, Token first = 0) {
  Text text(length);
  std::iota(text.begin(), text.end(), first);
  return text;
}

// A model whose queries, keys and values depend only on the layer, the token and its position.
struct Model {
  explicit Model(const StoreOptions& store_options) : store(store_options) { kv.expect(0, layers, 0); }

  // The values survive a round trip through any of the dtypes.
  static float element(int kind, std::int64_t layer, Token token, std::int64_t position, std::int64_t index) {
    std::uint64_t bits = (((kind * 7 + layer) * 100'003 + token) * 100'019 + position) * 1009 + index;
    bits = (bits ^ bits >> 13) * 0x9E3779B97F4A7C15U;
    return static_cast<float>(static_cast<int>((bits ^ bits >> 29) * 0xBF58476D1CE4E5B9U >> 58) - 32) / 16;
  }

  std::vector<double> expected(std::int64_t layer, const Text& text, std::int64_t position, std::int64_t head) const {
    const std::int64_t own = head / (heads / key_heads);
    const std::int64_t window = options.window.size;
    double total = options.sinks.empty() ? 0 : std::exp(options.sinks[head]);
    std::vector<double> sums(value_size);
    for (std::int64_t seen = 0; seen <= position; ++seen) {
      if (window > 0 && position - seen >= window) continue;
      double score = 0;
      for (std::int64_t i = 0; i < key_size; ++i) {
        score += options.scale * element(0, layer, text[position], position, head * key_size + i) *
                 element(1, layer, text[seen], seen, own * key_size + i);
      }
      const double weight =
          std::exp(options.softcap > 0 ? options.softcap * std::tanh(score / options.softcap) : score);
      total += weight;
      for (std::int64_t i = 0; i < value_size; ++i) {
        sums[i] += weight * element(2, layer, text[seen], seen, own * value_size + i);
      }
    }
    for (double& sum : sums) sum /= total;
    return sums;
  }

  // Passes the tokens that each request lacks of its text, and checks the last three of each. Returns how many it
  // passed. `alternative` is the last request's text up to a token that differs.
  std::int64_t pass(const std::vector<std::pair<RequestId, Text>>& texts, bool is_prompt = true,
                    const Text& alternative = {}) {
    std::vector<Segment> segments;
    std::vector<std::pair<const Text*, std::int64_t>> rows;
    for (const auto& [request, text] : texts) {
      const std::int64_t start = kv.resume(0, request, text);
      segments.push_back({request, start, {text.begin() + start, text.end()}, 0, is_prompt});
      for (std::int64_t position = start; position < std::ssize(text); ++position) rows.emplace_back(&text, position);
    }
    if (!alternative.empty()) {
      segments.back().alternatives.push_back({std::ssize(alternative) - 1, alternative.back()});
      rows.emplace_back(&alternative, alternative.size() - 1);
    }
    kv.begin_pass(0, segments);
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      std::vector<std::byte> stored[3];
      const auto heads_of = [&](int kind, std::int64_t count, std::int64_t size) {
        std::vector<float> values;
        for (const auto& [text, position] : rows) {
          for (std::int64_t i = 0; i < count * size; ++i)
            values.push_back(element(kind, layer, (*text)[position], position, i));
        }
        stored[kind].resize(values.size() * element_bytes(dtype));
        cast(values.data(), DType::kF32, stored[kind].data(), dtype, values.size(), 1);
        return Heads{stored[kind].data(), dtype, std::ssize(rows), count, size, count * size, size};
      };
      output.resize(rows.size() * heads * value_size * element_bytes(dtype));
      kv.attend(heads_of(0, heads, key_size), heads_of(1, key_heads, key_size), heads_of(2, key_heads, value_size),
                options, output.data(), {.threads = 2});
      for (std::int64_t index = 0; const auto& [text, position] : rows) {
        const bool is_checked = position + 3 >= std::ssize(*text) || position % 41 == 0;
        for (std::int64_t head = 0; head < heads; ++head, index += value_size) {
          if (!is_checked) continue;
          double error = 0;
          for (std::int64_t i = index; const double wanted : expected(layer, *text, position, head)) {
            error += std::abs(value_at(output.data(), dtype, i++) - wanted) / static_cast<double>(value_size);
          }
          EXPECT_LT(error, dtype == DType::kF32 ? 1e-5 : 1e-2) << "position " << position << ", head " << head;
        }
      }
    }
    EXPECT_EQ(kv.end_pass(), layers);
    return std::ssize(rows);
  }

  std::int64_t layers = 2;
  std::int64_t heads = 2;
  std::int64_t key_heads = 1;
  std::int64_t key_size = 16;
  std::int64_t value_size = 16;
  DType dtype = DType::kF32;
  AttentionOptions options{.scale = 0.2F};
  WeightStore store;
  KvStore kv{store};
  std::vector<std::byte> output;  // The last layer's.
};

class Attention : public OnEveryTarget {};
INSTANTIATE_TEST_SUITE_P(Every, Attention, ::testing::ValuesIn(distinct_targets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

TEST_P(Attention, EachShapeAndOptionInAPromptAndInDecoding) {
  const std::vector<float> sinks{0.5, -1, 3};
  const std::vector<std::function<void(Model&)>> variants{
      [](Model&) {},
      [](Model& model) { model.key_size = 24, model.value_size = 8, model.key_heads = 2; },
      [](Model& model) { model.value_size = 144; },
      [](Model& model) { model.dtype = DType::kBF16; },
      [](Model& model) { model.dtype = DType::kF16, model.options.window = {5}; },
      [](Model& model) { model.options.window = {37}, model.options.softcap = 2; },
      [&](Model& model) { model.heads = 3, model.options.sinks = sinks; }};
  for (const auto& change : variants) {
    Model model({4 << 20});
    model.layers = 1;
    change(model);
    model.pass({{0, text_of(70)}, {1, text_of(1, 500)}});
    model.pass({{0, text_of(109)}, {1, text_of(4, 500)}});
    model.pass({{0, text_of(110)}, {1, text_of(9, 500)}}, false, {500, 501, 502, 503, 504, 7});
  }
}

TEST_P(Attention, ATokenHasTheSameBitsAloneAtTheEndOfADraftAndAsAnAlternative) {
  Model drafting({4 << 20});
  Model plain({4 << 20});
  for (Model* model : {&drafting, &plain}) model->pass({{0, text_of(60)}});
  drafting.pass({{0, text_of(69)}}, false);
  for (int length = 61; length <= 69; ++length) plain.pass({{0, text_of(length)}}, false);
  EXPECT_TRUE(std::ranges::equal(std::span(drafting.output).last(plain.output.size()), plain.output));

  Text other = text_of(72);
  other.back() = 5;
  drafting.pass({{0, text_of(75)}}, false, other);
  plain.pass({{0, other}}, false);
  const std::size_t row_bytes = plain.output.size() / 3;
  EXPECT_TRUE(std::ranges::equal(std::span(drafting.output).last(row_bytes), std::span(plain.output).last(row_bytes)));
}

TEST(KvStore, TextsShareTheirBeginningAndNeverSeeEachOthersEnds) {
  Model model({4 << 20});
  Text other = text_of(150);
  other[100] = 999;
  EXPECT_EQ(model.pass({{0, text_of(130)}}), 130);
  EXPECT_EQ(model.pass({{1, other}, {0, text_of(131)}}), 50 + 1);
  // A rejected draft.
  other.back() = 777;
  EXPECT_EQ(model.pass({{1, other}, {0, text_of(132)}}, false), 2);
  model.kv.close(0, 0, 120);
  model.kv.close(0, 1, 0);
  model.kv.rest();
  EXPECT_EQ(model.pass({{5, text_of(140)}}), 20);
  model.kv.forget(0);
  EXPECT_EQ(model.pass({{5, text_of(140)}}), 140);
}

TEST(KvStore, AWindowFreesWhatItHasPassedAndThatIsThenComputedAgain) {
  Model model({1 << 20});
  model.options.window = {8};
  for (int length = 100; length <= 3000; length += 100) model.pass({{0, text_of(length)}});
  EXPECT_LE(model.store.stats().peak_bytes, 3000 * model.kv.token_bytes(0) / 8);
  EXPECT_EQ(model.pass({{0, text_of(3000 - kMostDraftTokens)}}, false), 1);
  EXPECT_EQ(model.pass({{1, text_of(200)}}), 200);
}

TEST(KvStore, WhatExceedsTheBudgetIsWrittenOnceAndReadOnceAPass) {
  for (const auto& [budget_bytes, size] : {std::pair(64 << 10, 16), std::pair(1 << 20, 256)}) {
    Model model({budget_bytes});
    model.key_size = model.value_size = size;
    for (int length = 50; length <= 400; length += 50) model.pass({{0, text_of(length)}});
    const std::uint64_t cache_bytes = 400 * model.kv.token_bytes(0);
    const StoreStats before = model.store.stats();
    EXPECT_GT(before.bytes_written, cache_bytes / 2);
    EXPECT_LE(before.bytes_written, cache_bytes);
    model.pass({{0, text_of(401)}}, false);
    EXPECT_GT(model.store.stats().bytes_read - before.bytes_read, cache_bytes / 2);
    EXPECT_LE(model.store.stats().bytes_read - before.bytes_read, cache_bytes);

    model.kv.close(0, 0, 401);
    model.kv.rest();
    EXPECT_EQ(model.pass({{1, text_of(403)}, {2, text_of(333)}}), 2 + 1);
  }
}

TEST(KvStore, ItDisplacesResidentsLeavesTheRingAloneAndGivesTheMemoryBack) {
  Model model({4 << 20, IoMode::kDirect});
  model.key_size = model.value_size = 256;
  const std::vector<TestWeight> blocks = equal_blocks(model.store, 48, {200, 128});
  // The mean of many passes, since up to a ring of one pass's bytes may be read during the pass before.
  const auto read_by_weights = [&] {
    constexpr int kCountedPasses = 16;
    std::uint64_t before = 0;
    for (int pass = 0; pass <= kCountedPasses; ++pass) {
      if (pass == 1) before = model.store.stats().bytes_read;
      for (const TestWeight& block : blocks) EXPECT_TRUE(block.multiplies());
    }
    return static_cast<double>(model.store.stats().bytes_read - before) / kCountedPasses;
  };
  const double usual = read_by_weights();
  model.pass({{0, text_of(300)}});
  const StoreStats before = model.store.stats();
  EXPECT_NEAR(read_by_weights() - usual, 300 * 4096, 500'000);
  EXPECT_EQ(before.bytes_written, 0);
  EXPECT_LE(model.store.stats().prefetch_misses - before.prefetch_misses, 8);
  model.kv.close(0, 0, 0);
  model.kv.rest();
  EXPECT_NEAR(read_by_weights(), usual, 400'000);
}

TEST(KvStore, AFullOrBrokenDiskFailsOnePassAndLosesNothing) {
  WatchedFileSystem disk;
  std::atomic<bool> is_broken = false;
  disk.before_change = [&](std::string_view) { is_broken ? throw CheckpointError("The disk is full.") : void(); };
  disk.before_read = [&](std::uint64_t) { is_broken ? throw CheckpointError("The disk is broken.") : void(); };
  Model model({.budget_bytes = 64 << 10, .file_system = &disk});
  model.pass({{0, text_of(40)}});
  is_broken = true;
  EXPECT_TRUE(throws<CheckpointError>([&] { model.pass({{0, text_of(400)}}); }, {"KV cache", "full"}));
  EXPECT_EQ(model.pass({{0, text_of(41)}}), 1);
  is_broken = false;
  EXPECT_EQ(model.pass({{0, text_of(400)}}), 359);
  is_broken = true;
  EXPECT_TRUE(throws<CheckpointError>([&] { model.pass({{0, text_of(401)}}); }, {"The disk is"}));
  is_broken = false;
  EXPECT_EQ(model.pass({{0, text_of(401)}}), 1);
}

TEST(KvStore, ABudgetWithNoRoomForOneTokenNamesOneThatHas) {
  std::string message;
  const auto works_in = [&](std::uint64_t budget_bytes) {
    Model model({budget_bytes});
    model.kv.expect(0, model.layers = 40, 0);
    model.key_size = model.value_size = 256;
    try {
      return model.pass({{0, text_of(3)}}) == 3;
    } catch (const BudgetError& error) {
      message = error.what();
      return false;
    }
  };
  ASSERT_FALSE(works_in(100'000));
  EXPECT_NE(message.find("one token's KV cache, which takes 81.9 KB"), std::string::npos) << message;
  const std::size_t at = message.find("Use a budget of ") + 16;
  EXPECT_TRUE(works_in(std::stoi(message.substr(at)) * 1000)) << message;
}

}  // namespace
}  // namespace headrace::testing
