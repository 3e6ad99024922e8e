// Making one weight of a model out of tensors of a file, whose rows it has in another order. Nothing is read.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "gguf/stored_tensor.h"
#include "headrace/internal/gguf.h"

namespace headrace::gguf {

// The values of `tensors`, one after another.
StoredWeight concatenated(std::string name, Shape shape, std::vector<StoredTensor> tensors);

// For each pair of `tensors`, whose shapes are equal, the entries of the two in turns.
StoredWeight alternated(std::string name, Shape shape, std::vector<StoredTensor> tensors);

// A matrix or a bias whose entries are stored as paired_rows_format describes. They are whole heads.
StoredWeight unpaired(std::string name, const StoredTensor& tensor, std::int64_t head_size);

StoredWeight less_one(std::string name, const StoredTensor& vector);

// The same weight, seen in a shape of as many values.
StoredWeight reshaped(StoredWeight weight, const Shape& shape);

}  // namespace headrace::gguf
