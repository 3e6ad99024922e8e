// Tensors as a tree of their dotted names, with runs of equal numbered blocks folded into one.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "headrace/checkpoint.h"

namespace headrace::cli {

struct TreeLine {
  std::string label;                   // With its indentation. Printable.
  const TensorInfo* tensor = nullptr;  // If the line stands for a tensor, or for equal ones.
  // Summed over everything that the line stands for, folded copies included.
  std::uint64_t bytes = 0;
  std::uint64_t marked_bytes = 0;
};

// `marked_bytes` is a second figure for each tensor, or empty. The result has `describe`'s text beside each label.
std::string draw_tree(std::span<const TensorInfo> tensors, std::span<const std::uint64_t> marked_bytes,
                      const std::function<std::string(const TreeLine&)>& describe);

}  // namespace headrace::cli
