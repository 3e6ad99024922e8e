// Small checkpoints in memory, and what quantized_weights makes of them.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "headrace/error.h"
#include "headrace/internal/quantized_weights.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {

inline constexpr std::uint8_t kFp8One = 0x38;  // In E4M3. The next power of two is 8 further on.

// Byte number `at` of a tensor of arbitrary codes.
inline std::uint8_t some_byte(std::int64_t at) { return static_cast<std::uint8_t>((at * 2654435761U) >> 13); }
inline float one_more(std::int64_t at) { return static_cast<float>(at + 1); }

class Tensors {
 public:
  // `declaration` is the `quantization_config` of a config.json, if there is one.
  explicit Tensors(const std::string& declaration = "", const std::string& model_type = "llama") {
    const ScratchFolder folder;
    if (declaration.empty()) return;
    folder.write("config.json",
                 R"({"model_type": ")" + model_type + R"(", "quantization_config": )" + declaration + "}");
    declared = declared_in_folder(folder.path());
  }

  // `element` gives each element from its position, in a type of the dtype's size.
  template <typename Element>
  Tensors& set(const std::string& name, DType dtype, const Shape& shape, Element element) {
    using Value = decltype(element(0));
    const auto values =
        std::make_shared<std::vector<Value>>(element_count(shape) * element_bytes(dtype) / sizeof(Value));
    for (std::size_t at = 0; at < values->size(); ++at) (*values)[at] = element(static_cast<std::int64_t>(at));
    by_name[name] = {name, {dtype}, shape, memory_extent(std::as_bytes(std::span(*values)), values)};
    return *this;
  }
  Tensors& fill(const std::string& name, DType dtype, const Shape& shape, std::uint8_t byte = 0) {
    return set(name, dtype, shape, [=](std::int64_t) { return byte; });
  }
  template <typename Value>
  Tensors& list(const std::string& name, DType dtype, const std::vector<Value>& values) {
    return set(name, dtype, {std::ssize(values)}, [&](std::int64_t at) { return values[at]; });
  }
  Tensors& text(const std::string& name, const std::string& contents) {
    return list(name, DType::kU8, std::vector<char>(contents.begin(), contents.end()));
  }
  Tensors without(const std::string& name) const {
    Tensors rest = *this;
    EXPECT_EQ(rest.by_name.erase(name), 1U) << name;
    return rest;
  }

  QuantizedWeights read() const {
    std::vector<RawTensor> tensors;
    tensors.reserve(by_name.size());
    for (const auto& entry : by_name) tensors.push_back(entry.second);
    return quantized_weights(tensors, declared, "the checkpoint");
  }
  // The one weight, which must stand for all the tensors.
  QuantizedWeight weight() const {
    const QuantizedWeights found = read();
    EXPECT_EQ(found.weights.size(), 1U);
    EXPECT_EQ(replaced_names(found).size(), by_name.size());
    return found.weights.at(0);
  }
  ::testing::AssertionResult is_refused(std::initializer_list<std::string_view> phrases) const {
    return throws<CheckpointError>([&] { read(); }, phrases);
  }

  std::map<std::string, RawTensor> by_name;
  std::optional<Quantization> declared;
};

// `expected` gives each value from its position in the shape that the model sees.
inline void expect_values(const QuantizedWeight& quantized, const Shape& shape,
                          const std::function<float(std::int64_t)>& expected) {
  ASSERT_EQ(quantized.weight.shown_shape(), shape);
  std::vector<float> values(element_count(shape));
  shown_values(quantized.weight).read(0, std::ssize(values), values.data(), DType::kF32, {});
  for (std::int64_t at = 0; at < std::ssize(values); ++at) ASSERT_FLOAT_EQ(values[at], expected(at)) << "at " << at;
}

// Value number `at` of pairs of E2M1 in some_byte, with the low half first.
inline float e2m1_at(std::int64_t at) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int code = some_byte(at / 2) >> (at % 2 * 4) & 15;
  return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
}

}  // namespace headrace::testing
