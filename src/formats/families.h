// The encodings that StorageFormat names without a codec. Each family has one for every dtype.
#pragma once

#include <array>

#include "headrace/internal/encoding.h"

namespace headrace {

const Encoding& dense_encoding(DType dtype);
const Encoding& row_scaled_encoding(DType dtype);

// What `make(dtype)` returns for each dtype. The table is never destroyed, since stores may outlive static objects.
template <typename Make>
const auto& table_by_dtype(const Make& make) {
  constexpr int kCount = static_cast<int>(DType::kInt4) + 1;
  auto* const table = new std::array<decltype(make(DType())), kCount>;
  for (int index = 0; index < kCount; ++index) (*table)[index] = make(static_cast<DType>(index));
  return *table;
}

}  // namespace headrace
