// What an exported region takes. Compiled code trusts its arguments, so they are checked against this first.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/dtype.h"

namespace headrace {

// The entry of an AOTInductor package's metadata that holds the signature.
inline constexpr std::string_view kRegionKey = "headrace.region";

struct RegionArgument {
  DType dtype = DType::kF32;
  Shape shape;
};

// Immutable and thread-safe.
class RegionSignature {
 public:
  // `label` names the file in messages. Throws CheckpointError.
  RegionSignature(std::string_view json, std::string label);

  // The names, within a block, of the tensors that come before the inputs.
  const std::vector<std::string>& weights() const { return weights_; }
  // Whether the region edits this one of its weights and inputs in place.
  bool writes(std::size_t argument) const { return argument < arguments_.size() && arguments_[argument].is_written; }
  // Takes the weights, then the inputs. Throws ArgumentError, naming the first that does not fit.
  void check(std::span<const RegionArgument> arguments) const;

 private:
  // factor * symbol + addend, or with no symbol the addend.
  struct Dimension {
    std::string symbol;
    std::int64_t factor = 1;
    std::int64_t addend = 0;
  };
  struct Expected {
    DType dtype;
    std::vector<Dimension> shape;
    bool is_written = false;
  };
  struct Bounds {
    std::int64_t least = 1;
    std::optional<std::int64_t> most;
  };
  using Values = std::map<std::string, std::int64_t>;

  bool fits(const Dimension& dimension, std::int64_t size, Values& values) const;
  std::string describe(const Expected& expected, const Values& values) const;

  std::string label_;
  std::vector<std::string> weights_;
  std::map<std::string, Bounds> symbols_;
  std::vector<Expected> arguments_;
};

}  // namespace headrace
