#include "gguf/configurations.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "gguf/model_file.h"
#include "gguf/rope.h"

namespace headrace::gguf {
namespace {

using nlohmann::json;

json or_null(std::optional<double> value) { return value ? json(*value) : json(); }

json named(std::string_view model_type, std::string_view model_class) {
  return {{"model_type", model_type}, {"architectures", json::array({model_class})}};
}

double epsilon(const ModelFile& file, std::string_view key) {
  const std::optional<double> value = file.number(key);
  if (!value) file.refuse_value(key);
  return *value;
}

// Null for none.
json window(const ModelFile& file, std::int64_t otherwise = 0) {
  constexpr std::string_view kKey = ".attention.sliding_window";
  return file.integer(kKey).value_or(otherwise) == 0 ? json() : json(file.count(kKey, otherwise));
}

// By default, every block but the last of each `period` sees only a window.
json layer_types(const ModelFile& file, std::int64_t blocks, std::int64_t period) {
  constexpr std::string_view kKey = ".attention.sliding_window_pattern";
  const auto* const listed = std::get_if<std::vector<std::int64_t>>(file.find(kKey));
  if (listed != nullptr && std::ssize(*listed) != blocks) file.refuse_value(kKey);
  if (listed == nullptr) period = file.integer(kKey).value_or(period);
  json types = json::array();
  for (std::int64_t block = 0; block < blocks; ++block) {
    const bool slides = listed != nullptr ? (*listed)[block] != 0 : period <= 0 || (block + 1) % period != 0;
    types.push_back(slides ? "sliding_attention" : "full_attention");
  }
  return types;
}

json decoder(const ModelFile& file, std::string_view model_type, std::string_view model_class) {
  if (file.flag(".attention.causal") == false && model_type != "gemma3_text") {
    file.refuse_as_unsupported("its attention looks both ways");
  }
  if (file.find(".attention.rope_pattern") != nullptr && file.integer(".attention.rope_pattern") != 1) {
    file.refuse_as_unsupported("some of its blocks have no rotary embedding");
  }
  json config = named(model_type, model_class);
  config.update({{"vocab_size", file.rows("token_embd.weight")},
                 {"hidden_size", file.columns("token_embd.weight")},
                 {"num_hidden_layers", file.blocks("blk.", file.count(".block_count"))},
                 {"num_attention_heads", file.heads()},
                 {"num_key_value_heads", file.key_heads()},
                 {"head_dim", file.head_size()},
                 {"max_position_embeddings", file.count(".context_length")},
                 {"rms_norm_eps", epsilon(file, ".attention.layer_norm_rms_epsilon")},
                 {"rope_parameters", rope_parameters(file)},
                 {"tie_word_embeddings", !file.has("output.weight")}});
  if (config["rope_parameters"].contains("partial_rotary_factor") && model_type != "phi3") {
    file.refuse_as_unsupported("its rotary embedding covers only a part of each head");
  }
  return config;
}

json dense(const ModelFile& file, std::string_view model_type, std::string_view model_class) {
  json config = decoder(file, model_type, model_class);
  config["intermediate_size"] = file.columns("blk.0.ffn_down.weight");
  return config;
}

json with_biases(const ModelFile& file, json config) {
  config["attention_bias"] = file.has("blk.0.attn_q.bias");
  if (file.has("blk.0.ffn_down.bias")) config["mlp_bias"] = true;
  return config;
}

json mixture(const ModelFile& file, std::string_view model_type, std::string_view model_class, std::int64_t block = 0) {
  json config = decoder(file, model_type, model_class);
  const std::int64_t experts = file.rows(fmt::format("blk.{}.ffn_gate_inp.weight", block));
  if (file.count(".expert_used_count") > experts) file.refuse_value(".expert_used_count");
  config.update({{"num_local_experts", experts},
                 {"num_experts_per_tok", file.count(".expert_used_count")},
                 {"intermediate_size", file.columns(fmt::format("blk.{}.ffn_down.0.weight", block))}});
  return config;
}

// Some of Qwen's blocks may be dense.
json qwen_mixture(const ModelFile& file, std::string_view model_type, std::string_view model_class, bool normalises) {
  std::vector<std::int64_t> sparse_blocks, dense_blocks;
  for (std::int64_t block = 0, blocks = file.blocks("blk.", file.count(".block_count")); block < blocks; ++block) {
    (file.has(fmt::format("blk.{}.ffn_gate_inp.weight", block)) ? sparse_blocks : dense_blocks).push_back(block);
  }
  const std::int64_t sparse = sparse_blocks.empty() ? 0 : sparse_blocks.front();
  json config = mixture(file, model_type, model_class, sparse);
  config.update({{"num_experts", config["num_local_experts"]},
                 {"moe_intermediate_size", config["intermediate_size"]},
                 {"mlp_only_layers", dense_blocks},
                 {"norm_topk_prob", file.flag(".expert_weights_norm").value_or(normalises)}});
  config.erase("num_local_experts");
  config["intermediate_size"] = dense_blocks.empty()
                                    ? file.count(".feed_forward_length", config["moe_intermediate_size"])
                                    : file.columns(fmt::format("blk.{}.ffn_down.weight", dense_blocks.front()));
  if (model_type == "qwen2_moe") {
    config["shared_expert_intermediate_size"] = file.columns(fmt::format("blk.{}.ffn_down_shexp.weight", sparse));
    config["qkv_bias"] = file.has("blk.0.attn_q.bias");
  }
  return config;
}

// No file records what queries are scaled by. It is the head's size, except in the models of 27B parameters, which
// are known by their depth.
json gemma(const ModelFile& file, std::string_view model_type, std::string_view model_class,
           std::int64_t blocks_of_27b) {
  json config = with_biases(file, dense(file, model_type, model_class));
  const bool is_27b = config["num_hidden_layers"] == blocks_of_27b;
  config["query_pre_attn_scalar"] = is_27b ? file.columns("token_embd.weight") / file.heads() : file.head_size();
  return config;
}

json with_granite_scales(const ModelFile& file, json config) {
  if (file.flag(".rope.scaling.finetuned") == false) file.refuse_as_unsupported("it has no rotary embedding");
  const double usual_scale = 1 / std::sqrt(static_cast<double>(file.head_size()));
  config.update({{"attention_multiplier", file.positive(".attention.scale").value_or(usual_scale)},
                 {"embedding_multiplier", file.positive(".embedding_scale").value_or(1)},
                 {"residual_multiplier", file.positive(".residual_scale").value_or(1)},
                 {"logits_scaling", file.positive(".logit_scale").value_or(1)}});
  return with_biases(file, std::move(config));
}

}  // namespace

json llama_configuration(const ModelFile& file) {
  const bool has_experts = file.has("blk.0.ffn_gate_inp.weight");
  // Only its name tells Mistral from Llama, which computes the same but for the window.
  const bool is_mistral = lower_case(file.text("general.name")).find("mistral") != std::string::npos &&
                          !file.has("blk.0.attn_q.bias") && !file.has("blk.0.ffn_down.bias");
  if (!has_experts && !is_mistral) return with_biases(file, dense(file, "llama", "LlamaForCausalLM"));
  json config =
      has_experts ? mixture(file, "mixtral", "MixtralForCausalLM") : dense(file, "mistral", "MistralForCausalLM");
  config["sliding_window"] = window(file);
  return config;
}

json qwen2_configuration(const ModelFile& file) { return dense(file, "qwen2", "Qwen2ForCausalLM"); }

json qwen2_moe_configuration(const ModelFile& file) {
  return qwen_mixture(file, "qwen2_moe", "Qwen2MoeForCausalLM", false);
}

json qwen3_configuration(const ModelFile& file) { return with_biases(file, dense(file, "qwen3", "Qwen3ForCausalLM")); }

json qwen3_moe_configuration(const ModelFile& file) {
  return with_biases(file, qwen_mixture(file, "qwen3_moe", "Qwen3MoeForCausalLM", true));
}

json gemma2_configuration(const ModelFile& file) {
  json config = gemma(file, "gemma2", "Gemma2ForCausalLM", 46);
  config.update({{"sliding_window", file.count(".attention.sliding_window", 4096)},
                 {"layer_types", layer_types(file, config["num_hidden_layers"], 2)},
                 {"attn_logit_softcapping", file.positive(".attn_logit_softcapping").value_or(50)},
                 {"final_logit_softcapping", file.positive(".final_logit_softcapping").value_or(30)}});
  return config;
}

json gemma3_configuration(const ModelFile& file) {
  json config = gemma(file, "gemma3_text", "Gemma3ForCausalLM", 62);
  const json size = window(file);
  const json local{{"rope_type", "default"}, {"rope_theta", file.positive(".rope.freq_base_swa").value_or(10000)}};
  config.update({{"layer_types", layer_types(file, config["num_hidden_layers"], size.is_null() ? 1 : 6)},
                 {"rope_parameters", {{"full_attention", config["rope_parameters"]}, {"sliding_attention", local}}},
                 {"final_logit_softcapping", or_null(file.positive(".final_logit_softcapping"))},
                 {"use_bidirectional_attention", file.flag(".attention.causal") == false}});
  if (!size.is_null()) config["sliding_window"] = size;
  return config;
}

json phi3_configuration(const ModelFile& file) {
  json config = dense(file, "phi3", "Phi3ForCausalLM");
  config["sliding_window"] = window(file);
  config["original_max_position_embeddings"] = original_context(file);
  return config;
}

json granite_configuration(const ModelFile& file) {
  return with_granite_scales(file, dense(file, "granite", "GraniteForCausalLM"));
}

json granite_moe_configuration(const ModelFile& file) {
  constexpr std::string_view kShared = "blk.0.ffn_down_shexp.weight";
  if (!file.has(kShared)) return with_granite_scales(file, mixture(file, "granitemoe", "GraniteMoeForCausalLM"));
  json config = mixture(file, "granitemoeshared", "GraniteMoeSharedForCausalLM");
  config["shared_intermediate_size"] = file.columns(kShared);
  return with_granite_scales(file, std::move(config));
}

json gpt_oss_configuration(const ModelFile& file) {
  json config = with_biases(file, mixture(file, "gpt_oss", "GptOssForCausalLM"));
  config["sliding_window"] = file.count(".attention.sliding_window");
  config["layer_types"] = layer_types(file, config["num_hidden_layers"], 2);
  // The published models say so, and most of their files are older than the key.
  if (json& rope = config["rope_parameters"]; rope["rope_type"] == "yarn") rope.emplace("truncate", false);
  return config;
}

json gpt2_configuration(const ModelFile& file) {
  json config = named("gpt2", "GPT2LMHeadModel");
  config.update({{"vocab_size", file.rows("token_embd.weight")},
                 {"n_embd", file.columns("token_embd.weight")},
                 {"n_positions", file.rows("position_embd.weight")},
                 {"n_layer", file.blocks("blk.", file.count(".block_count"))},
                 {"n_head", file.heads()},
                 {"n_inner", file.columns("blk.0.ffn_down.weight")},
                 {"layer_norm_epsilon", epsilon(file, ".attention.layer_norm_epsilon")},
                 {"tie_word_embeddings", !file.has("output.weight")}});
  return config;
}

json t5_configuration(const ModelFile& file) {
  const bool has_decoder = file.architecture() == "t5";
  // Only the first of T5's blocks has a table of positions, and each of UMT5's has one.
  const bool is_umt5 = file.has("enc.blk.1.attn_rel_b.weight");
  json config = named(is_umt5 ? "umt5" : "t5", std::string(is_umt5 ? "UMT5" : "T5") +
                                                   (has_decoder ? "ForConditionalGeneration" : "EncoderModel"));
  const std::int64_t blocks = file.blocks("enc.blk.", file.count(".block_count"));
  const std::int64_t heads = file.columns("enc.blk.0.attn_rel_b.weight");
  config.update({{"vocab_size", file.rows("token_embd.weight")},
                 {"d_model", file.columns("token_embd.weight")},
                 {"d_kv", file.rows("enc.blk.0.attn_q.weight") / heads},
                 {"d_ff", file.columns("enc.blk.0.ffn_down.weight")},
                 {"num_layers", blocks},
                 {"num_heads", heads},
                 {"relative_attention_num_buckets", file.rows("enc.blk.0.attn_rel_b.weight")},
                 {"layer_norm_epsilon", epsilon(file, file.find(".attention.layer_norm_rms_epsilon") != nullptr
                                                          ? ".attention.layer_norm_rms_epsilon"
                                                          : ".attention.layer_norm_epsilon")},
                 {"feed_forward_proj", file.has("enc.blk.0.ffn_gate.weight") ? "gated-gelu" : "relu"},
                 {"is_encoder_decoder", has_decoder},
                 // transformers also takes this to mean that the decoder's outputs are scaled.
                 {"tie_word_embeddings", !file.has("output.weight")}});
  if (has_decoder) {
    config["num_decoder_layers"] = file.blocks("dec.blk.", file.count(".decoder_block_count", blocks));
    config["decoder_start_token_id"] = file.integer(".decoder_start_token_id").value_or(0);
  }
  return config;
}

}  // namespace headrace::gguf
