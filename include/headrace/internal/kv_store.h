// The keys and values of texts, inside a budget, and attention over them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "headrace/internal/segments.h"
#include "headrace/weight_store.h"

namespace headrace::internal {

// The queries, keys or values of a pass's rows. Each head's elements are contiguous, and strides count elements.
struct Heads {
  const void* data = nullptr;
  DType dtype = DType::kF32;  // float32, bfloat16 or float16.
  std::int64_t rows = 0;
  std::int64_t count = 0;
  std::int64_t size = 0;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
};

// A token sees the last `size` tokens, itself included. With no size it sees all before it.
struct Window {
  std::int64_t size = 0;

  std::int64_t first_seen_from(std::int64_t position) const {
    return size > 0 && position >= size ? position + 1 - size : 0;
  }
  friend bool operator==(const Window&, const Window&) = default;
};

struct AttentionOptions {
  float scale = 1;
  float softcap = 0;  // If it is set, a score s counts as softcap * tanh(s / softcap).
  Window window;
  std::span<const float> sinks;  // If there are any: for each query head, the score of a key with no value.
};

// Holds the caches of a model and its draft. They displace the budget's resident weights, and what still does not fit
// goes to a nameless file in the store's offload_dir. Texts that begin alike share the cache of that beginning.
// Not thread-safe. A forked child may only destroy it, and only if `rest` was the last call.
class KvStore {
 public:
  using ModelId = int;

  // The store's statistics count the cache's memory, reads and writes.
  explicit KvStore(WeightStore store);
  ~KvStore();

  // Says before a model's first pass what it will need, so that pages are large enough for the layer in which a token
  // takes most, and a small budget is refused early. If the pages have to grow, all texts are forgotten.
  void expect(ModelId model, std::int64_t layers, std::uint64_t largest_token_bytes);
  // Forgets a model's texts, and the shapes of its layers.
  void forget(ModelId model);
  // What one token takes in all the model's layers. Zero before its first pass.
  std::uint64_t token_bytes(ModelId model) const;

  // Returns how many of the text's first tokens the request has in the cache, which is never all of them. A new request
  // gets the longest beginning that the text shares with any that is held.
  std::int64_t resume(ModelId model, RequestId request, std::span<const Token> text);
  // Keeps the request's first `length` tokens for later requests, for as long as there is room.
  void close(ModelId model, RequestId request, std::int64_t length);
  // From now on any closed text that memory has no room for goes to the disk. Otherwise only the newest does.
  void expect_follow_ups();
  // Closes all that is open, gives back most of the memory, and ends the reading threads.
  void rest();

  // The segments' requests have been resumed. A pass that is not ended leaves each with the tokens before its segment.
  void begin_pass(ModelId model, std::vector<Segment> segments);
  // Stores the keys and values as the pass's next layer, and writes [rows, query heads, value size] to `output`, in the
  // queries' dtype. Throws BudgetError, and CheckpointError if the file cannot be written or read.
  void attend(const Heads& queries, const Heads& keys, const Heads& values, const AttentionOptions& options,
              void* output, const Execution& execution);
  // Returns the number of layers that attended.
  std::int64_t end_pass();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace::internal
