// A tensor that may hold codes, and the tensors around it that could belong to the same weight.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/naming.h"
#include "headrace/internal/quantized_weights.h"

namespace headrace::quantized {

// Why a checkpoint cannot be read, and the remedy. The text continues "... is quantized as 'x', but ".
class Unreadable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// For a sound checkpoint in a form that has no codec, or that would give wrong results.
[[noreturn]] void refuse(std::string_view what);
// For a checkpoint that contradicts itself.
[[noreturn]] void fail(std::string_view what);

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts);
bool is_fp8(DType dtype);

class TensorIndex {
 public:
  explicit TensorIndex(std::span<const RawTensor> tensors);

  // Null if there is none.
  const RawTensor* find(std::string_view name) const;
  std::span<const RawTensor* const> starting_with(std::string_view prefix) const;

 private:
  std::vector<const RawTensor*> by_name_;
};

// It remembers which tensors were asked for, since the weight then stands for them.
class Layer {
 public:
  Layer(const TensorIndex& index, const RawTensor& codes);

  const RawTensor& codes() const { return *codes_; }
  DType dtype() const { return codes_->format.dtype; }
  // The name of the weight that the codes stand for.
  const std::string& name() const { return name_; }
  // Whether its name is that of a layer's weight or of a stack of experts, as that of a mask or an index is not.
  bool is_named_as_weight() const;
  // The name of another tensor of the layer: "a.scales" beside "a.weight", or "a.up_proj_scales" beside "a.up_proj".
  std::string beside(std::string_view leaf) const { return prefix_ + std::string(leaf); }
  const TensorIndex& index() const { return *index_; }

  bool has(std::string_view name) const { return index_->find(name) != nullptr; }
  // The first of these that exists, or null.
  const RawTensor* take(std::initializer_list<std::string> names);
  // Throws Unreadable, with the first name, if none exists.
  const RawTensor& need(std::initializer_list<std::string> names);

  // These throw Unreadable.
  void expect_shape(const RawTensor& tensor, const Shape& shape) const;
  void expect_dtype(const RawTensor& tensor, std::initializer_list<DType> dtypes) const;

  // Whether the model applies the scales itself.
  bool is_taken() const;
  // The tensors that were asked for, and the scales of activations. Throws Unreadable if the layer has another tensor
  // that may change its results.
  std::vector<std::string> stored_names() const;

  std::optional<DType> original_dtype;  // A reader sets it if the tensors show it.

 private:
  std::vector<const RawTensor*> neighbours() const;

  const TensorIndex* index_;
  const RawTensor* codes_;
  std::string name_;
  std::string prefix_;
  std::vector<const RawTensor*> used_;
};

// Some of an extent's elements.
template <typename Element>
std::vector<Element> read_elements(const Extent& extent, std::int64_t first, std::int64_t count) {
  std::vector<Element> elements(count);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(elements));
  if (count > 0) {
    extent.source->read_at_least(extent.offset + first * sizeof(Element), bytes, bytes.size(), Transfer::kBuffered);
  }
  return elements;
}

// All of a small tensor whose dtype has been checked.
template <typename Element>
std::vector<Element> read_elements(const RawTensor& tensor) {
  return read_elements<Element>(tensor.extent, 0, static_cast<std::int64_t>(tensor.extent.bytes / sizeof(Element)));
}

}  // namespace headrace::quantized
