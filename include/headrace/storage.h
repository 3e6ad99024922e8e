// The forms that a weight can rest in. Everything here is a pure function.
#pragma once

#include <cstdint>
#include <optional>

#include "headrace/dtype.h"

namespace headrace {

inline constexpr std::int64_t kScaleBytes = 4;

class Codec;

// A scaled weight is fp8, and each of its rows (see row_length) is followed by the little-endian float32 that its
// values are multiplied by. A row thus brings its scale with it, wherever it is read from.
struct StorageFormat {
  DType dtype = DType::kF32;
  bool scaled = false;
  // Set by the engine for a format that the fields above cannot describe. `dtype` is then float32, which it decodes to.
  const Codec* codec = nullptr;

  friend bool operator==(const StorageFormat&, const StorageFormat&) = default;
};

// These two take no plain dtype that is narrower than a byte. Bytes that several rows share count in equal parts.
std::uint64_t stored_row_bytes(StorageFormat format, std::int64_t columns);
std::uint64_t stored_bytes(StorageFormat format, const Shape& shape);

// Whether values that rest in `format` lose nothing when they are shown as `dtype`.
bool holds_exactly(DType dtype, StorageFormat format);

// Throws ArgumentError unless `dtype` is one that a user may ask weights to rest in.
void check_storage_dtype(DType dtype);

enum class Sensitivity : std::uint8_t {
  kNone,
  // An embedding table that is the output layer too. In fp8 it nearly triples GPT-2's perplexity, so it keeps 16 bits.
  kOutputTable,
  kKeepWide,  // The model asks for it.
};

// What a tensor that is now in `current` rests in when the user asks for `requested`. Integers are left alone. Vectors
// (norms and biases), and tensors that the model wants kept wide, are never narrowed. fp8 is scaled. kI8 and kInt4
// give quantized blocks to a tensor whose rows fit them, unless it is about that narrow already. The functions that
// know a tensor's name, such as layout_of, give sensitive ones more bits.
StorageFormat choose_storage(StorageFormat current, const Shape& shape, std::optional<DType> requested,
                             Sensitivity sensitivity = Sensitivity::kNone);

}  // namespace headrace
