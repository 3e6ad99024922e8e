#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/model_config.h"
#include "headrace/internal/estimate.h"

namespace headrace::internal {
namespace {

using Json = nlohmann::json;

// The first of these that is a plausible count, or else zero. Families have their own names for the same thing.
std::int64_t count_in(const Json& config, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const Json& value = member(config, key);
    if (value.is_number_unsigned() && value > 0 && value < 1 << 30) return value.get<std::int64_t>();
  }
  return 0;
}

bool generates_text(const Json& config) {
  const Json& classes = member(config, "architectures");
  return std::any_of(classes.begin(), classes.end(), [](const Json& each) {
    const std::string name = each.is_string() ? each.get<std::string>() : "";
    return name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") || name.ends_with("ForConditionalGeneration");
  });
}

std::int64_t token_values_of(const Json& config) {
  const auto capped = [](std::int64_t count) { return std::min<std::int64_t>(count, 1 << 20); };
  const std::int64_t heads =
      capped(count_in(config, {"decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads"}));
  if (heads == 0) return 0;
  // Latent attention is kept as the keys and values that it expands to.
  if (const std::int64_t values = count_in(config, {"v_head_dim"});
      values > 0 && count_in(config, {"kv_lora_rank"}) > 0) {
    return heads * (values + count_in(config, {"qk_nope_head_dim"}) + count_in(config, {"qk_rope_head_dim"}));
  }
  const bool shares_one = member(config, "multi_query") == true && member(config, "new_decoder_architecture") != true;
  const std::int64_t kv_heads = shares_one ? 1 : capped(count_in(config, {"num_key_value_heads", "num_kv_heads"}));
  const std::int64_t size = count_in(config, {"head_dim", "d_kv"});
  return 2 * (kv_heads > 0 ? kv_heads : heads) *
         (size > 0 ? size : count_in(config, {"hidden_size", "n_embd", "d_model"}) / heads);
}

std::vector<ModelShape::CacheLayers> cache_of(const Json& config) {
  const std::int64_t values = token_values_of(config);
  const std::int64_t window = member(config, "use_sliding_window") == false ? 0 : count_in(config, {"sliding_window"});
  std::int64_t layers = count_in(
      config, {"num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers"});
  std::int64_t sliding = window > 0 ? layers : 0;
  if (const Json& kinds = member(config, "layer_types"); kinds.is_array()) {
    sliding = std::count(kinds.begin(), kinds.end(), "sliding_attention");
    layers = std::count_if(kinds.begin(), kinds.end(), [](const Json& kind) {
      return kind != "linear_attention" && kind != "mamba" && kind != "conv";
    });
  } else if (const std::int64_t period = count_in(config, {"full_attention_interval", "attn_layer_period"})) {
    layers /= period, sliding = 0;
  } else if (const std::int64_t pattern = count_in(config, {"sliding_window_pattern"})) {
    sliding -= sliding / pattern;
  } else if (member(config, "model_type") == "gemma2") {
    sliding /= 2;
  }
  return {{layers - sliding, values, 0}, {sliding, values, window}};
}

}  // namespace

std::uint64_t ModelShape::cache_bytes(std::int64_t tokens, DType dtype) const {
  double values = 0;
  for (const CacheLayers& layers : cache) {
    const auto kept = static_cast<double>(layers.window > 0 ? std::min(tokens, layers.window) : tokens);
    values += kept * static_cast<double>(layers.count) * static_cast<double>(layers.token_values);
  }
  return static_cast<std::uint64_t>(std::min(values, 0x1p58)) * element_bytes(dtype);
}

void ModelShape::mark_experts(std::vector<WeightLayout>& weights) const {
  for (WeightLayout& weight : weights) {
    if (experts > 1 && weight.shape.size() == 3 && weight.shape[0] == experts) weight.use = WeightUse::kRouted;
  }
}

std::optional<ModelShape> model_shape_of(std::string_view config) {
  const Json whole = parse_json_object(config);
  if (!generates_text(whole)) return std::nullopt;
  const Json& text = member(whole, "text_config").is_object() ? member(whole, "text_config") : whole;
  // T5's configuration has an n_positions too, which is no limit.
  const std::string_view positions =
      member(whole, "is_encoder_decoder") == true ? "max_target_positions" : "n_positions";
  return ModelShape{cache_of(text), count_in(text, {"max_position_embeddings", "max_seq_len", positions}),
                    count_in(text, {"num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"}),
                    count_in(text, {"num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"})};
}

}  // namespace headrace::internal
