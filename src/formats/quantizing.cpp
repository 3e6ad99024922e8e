#include "headrace/internal/quantizing.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <string>

#include "base/ascii.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/formats.h"
#include "headrace/kernels.h"
#include "headrace/text.h"

namespace headrace {
namespace {

// How much a model suffers from errors in a tensor.
enum class Role : std::uint8_t {
  kOrdinary,
  kValueOrDown,  // The value projection of attention, and the last matrix of a feed-forward block.
  kTable,        // An embedding table or the output layer.
  kLeftAlone,    // It is small, and its errors reach every token or change a router's choice.
};

// A name in lower case with a dot at each end, and without a final "weight".
class Path {
 public:
  explicit Path(std::string_view name) : text_("." + lower_case(name) + ".") {
    if (text_.ends_with(".weight.")) text_.resize(text_.size() - 7);
  }

  bool has(std::initializer_list<std::string_view> words) const { return has_from(0, words); }
  bool last_part_has(std::initializer_list<std::string_view> words) const {
    return text_.size() > 1 && has_from(text_.rfind('.', text_.size() - 2), words);
  }
  bool ends_with(std::initializer_list<std::string_view> endings) const {
    return std::ranges::any_of(endings, [&](auto parts) { return text_.ends_with(fmt::format(".{}.", parts)); });
  }
  bool is(std::string_view name) const { return text_ == fmt::format(".{}.", name); }

 private:
  bool has_from(std::size_t start, std::initializer_list<std::string_view> words) const {
    return std::ranges::any_of(words, [&](auto word) { return text_.find(word, start) != std::string::npos; });
  }

  std::string text_;
};

bool is_left_alone(const Path& path, const Shape& shape) {
  const bool is_vector = std::ranges::count(shape, 1) + 1 >= std::ssize(shape);
  // A feed-forward block's "gate" has more outputs than inputs, and a router has fewer.
  const bool is_router =
      path.has({"router", ".ffn_gate_inp."}) || (path.ends_with({"gate", "gate.wg"}) && shape.front() < shape.back());
  // The T5 family has this among its _keep_in_fp32_modules, which a checkpoint does not tell.
  const bool is_kept_wide = path.ends_with({"densereludense.wo"});
  return is_vector || is_router || is_kept_wide || path.has({".lora_"}) ||
         path.last_part_has({"bias", "norm", "mask", "position", "pos_emb", ".wpe.", "token_type", "scale_shift",
                             ".a_log.", ".ssm_a."});
}

bool is_value_or_down(const Path& path) {
  const bool is_value = path.ends_with({"v", "v_proj", "to_v", "add_v_proj", "value", "v_lin", "wv", "attn_v"});
  const bool holds_value = path.last_part_has({"qkv", "kv_b", ".query_key_value.", ".c_attn.", ".in_proj_weight."});
  const bool is_down = path.last_part_has({".down.", "down_proj", "ffn_down"}) ||
                       path.ends_with({"w2", "fc2", "lin2", "linear2", "fc_out", "dense_4h_to_h", "output_linear",
                                       "mlp.c_proj", "net.2"});
  // These name the last matrix of attention too.
  const bool is_output = path.ends_with({"wo", "output.dense"}) && !path.has({"attention", "attn"});
  return is_value || holds_value || is_down || is_output;
}

Role role_of(std::string_view name, const Shape& shape, Sensitivity sensitivity) {
  const Path path(name);
  if (sensitivity == Sensitivity::kKeepWide || is_left_alone(path, shape)) return Role::kLeftAlone;
  // A checkpoint does not show whether a table is the output layer too, so every table is taken for one.
  const bool is_table = path.last_part_has({"embed", "_emb", ".emb.", ".wte.", ".shared.", "lm_head"}) ||
                        path.ends_with({"head", "classifier", "predictions.decoder"}) || path.is("output");
  if (is_table || sensitivity == Sensitivity::kOutputTable) return Role::kTable;
  return is_value_or_down(path) ? Role::kValueOrDown : Role::kOrdinary;
}

BlockType type_for(Role role, const Shape& shape, DType requested) {
  using enum BlockType;
  // An image model's first convolutions hold little of its size, and in 4 bits they ruin ResNet-50's results.
  constexpr std::int64_t kLargestSmallKernel = 1 << 18;
  if (requested == DType::kI8 || (shape.size() >= 4 && element_count(shape) <= kLargestSmallKernel)) return kQ80;
  // Rows are not joined for the sake of the larger blocks, so a stack gets the type that its matrices would.
  const bool large = row_length(block_format(kQ80), shape) % 256 == 0;
  if (role == Role::kTable) return large ? kQ6K : kQ80;
  if (role == Role::kValueOrDown) return large ? kQ5K : kQ51;
  return large ? kQ4K : kQ41;
}

}  // namespace

const BlockLayout* block_layout_of(StorageFormat format) {
  if (format.codec == nullptr) return nullptr;
  for (const BlockLayout& layout : kBlockLayouts) {
    if (block_format(layout.type) == format) return &layout;
  }
  return nullptr;
}

bool fits_in_blocks(StorageFormat format, const Shape& shape) {
  const BlockLayout* const layout = block_layout_of(format);
  return layout != nullptr && shape.size() >= 2 && element_count(shape) > 0 &&
         row_length(format, shape) % layout->values == 0;
}

StorageFormat choose_storage_by_name(std::string_view name, StorageFormat current, const Shape& shape,
                                     std::optional<DType> requested, Sensitivity sensitivity) {
  if (!requested || !quantizes(requested)) return choose_storage(current, shape, requested, sensitivity);
  if (!can_cast(current.dtype, DType::kF32) || shape.size() < 2 || element_count(shape) == 0) return current;
  const Role role = role_of(name, shape, sensitivity);
  const StorageFormat blocks = block_format(type_for(role, shape, *requested));
  if (role == Role::kLeftAlone || !fits_in_blocks(blocks, shape)) return current;
  // Rounding values a second time adds to their error, which is worth it only if it saves a fifth of the bytes.
  return stored_bytes(blocks, shape) <= stored_bytes(current, shape) / 5 * 4 ? blocks : current;
}

UnquantizableValue::UnquantizableValue(std::string_view name)
    : ArgumentError(fmt::format(
          "{} cannot be quantized: it holds NaN, an infinity or a magnitude over {}. Repair it, or keep it wide with "
          "the model's _keep_in_fp32_modules or with --keep-wide.",
          name.empty() ? "A weight" : in_quotes(name), kLargestQuantizedMagnitude)) {}

}  // namespace headrace
