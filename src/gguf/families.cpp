#include "gguf/families.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "gguf/configurations.h"
#include "gguf/metadata.h"
#include "headrace/text.h"

namespace headrace::gguf {
namespace {

using Rules = std::vector<NameRule>;

// The first rule that holds for a stored name counts, so a family's own come before those that it shares.
Rules joined(Rules own, const Rules& shared) {
  own.insert(own.end(), shared.begin(), shared.end());
  return own;
}

Rules decoder(Rules own = {}) {
  return joined(std::move(own), {
                                    {"token_embd", "model.embed_tokens"},
                                    {"output_norm", "model.norm"},
                                    {"output", "lm_head"},
                                    {"blk.#.attn_norm", "model.layers.#.input_layernorm"},
                                    {"blk.#.attn_q", "model.layers.#.self_attn.q_proj"},
                                    {"blk.#.attn_k", "model.layers.#.self_attn.k_proj"},
                                    {"blk.#.attn_v", "model.layers.#.self_attn.v_proj"},
                                    {"blk.#.attn_output", "model.layers.#.self_attn.o_proj"},
                                    {"blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"},
                                    {"blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"},
                                    {"blk.#.ffn_up", "model.layers.#.mlp.up_proj"},
                                    {"blk.#.ffn_down", "model.layers.#.mlp.down_proj"},
                                });
}

Rules t5(bool has_decoder) {
  Rules encoder{
      {"token_embd", "shared"},
      {"enc.output_norm", "encoder.final_layer_norm"},
      {"enc.blk.#.attn_norm", "encoder.block.#.layer.0.layer_norm"},
      {"enc.blk.#.attn_q", "encoder.block.#.layer.0.SelfAttention.q"},
      {"enc.blk.#.attn_k", "encoder.block.#.layer.0.SelfAttention.k"},
      {"enc.blk.#.attn_v", "encoder.block.#.layer.0.SelfAttention.v"},
      {"enc.blk.#.attn_o", "encoder.block.#.layer.0.SelfAttention.o"},
      {"enc.blk.#.attn_rel_b", "encoder.block.#.layer.0.SelfAttention.relative_attention_bias"},
      {"enc.blk.#.ffn_norm", "encoder.block.#.layer.1.layer_norm"},
      {"enc.blk.#.ffn_gate", "encoder.block.#.layer.1.DenseReluDense.wi_0"},
      {"enc.blk.#.ffn_up", "encoder.block.#.layer.1.DenseReluDense.wi_1", "", "enc.blk.#.ffn_gate.weight"},
      {"enc.blk.#.ffn_up", "encoder.block.#.layer.1.DenseReluDense.wi"},
      {"enc.blk.#.ffn_down", "encoder.block.#.layer.1.DenseReluDense.wo"},
  };
  // An encoder's file may have an output layer, for which its model has no place.
  if (!has_decoder) return joined({{"output", ""}}, encoder);
  return joined(
      encoder, {
                   {"output", "lm_head"},
                   {"dec.output_norm", "decoder.final_layer_norm"},
                   {"dec.blk.#.attn_norm", "decoder.block.#.layer.0.layer_norm"},
                   {"dec.blk.#.attn_q", "decoder.block.#.layer.0.SelfAttention.q"},
                   {"dec.blk.#.attn_k", "decoder.block.#.layer.0.SelfAttention.k"},
                   {"dec.blk.#.attn_v", "decoder.block.#.layer.0.SelfAttention.v"},
                   {"dec.blk.#.attn_o", "decoder.block.#.layer.0.SelfAttention.o"},
                   {"dec.blk.#.attn_rel_b", "decoder.block.#.layer.0.SelfAttention.relative_attention_bias"},
                   {"dec.blk.#.cross_attn_norm", "decoder.block.#.layer.1.layer_norm"},
                   {"dec.blk.#.cross_attn_q", "decoder.block.#.layer.1.EncDecAttention.q"},
                   {"dec.blk.#.cross_attn_k", "decoder.block.#.layer.1.EncDecAttention.k"},
                   {"dec.blk.#.cross_attn_v", "decoder.block.#.layer.1.EncDecAttention.v"},
                   {"dec.blk.#.cross_attn_o", "decoder.block.#.layer.1.EncDecAttention.o"},
                   {"dec.blk.#.cross_attn_rel_b", ""},  // Old checkpoints have it, and no model uses it.
                   {"dec.blk.#.ffn_norm", "decoder.block.#.layer.2.layer_norm"},
                   {"dec.blk.#.ffn_gate", "decoder.block.#.layer.2.DenseReluDense.wi_0"},
                   {"dec.blk.#.ffn_up", "decoder.block.#.layer.2.DenseReluDense.wi_1", "", "dec.blk.#.ffn_gate.weight"},
                   {"dec.blk.#.ffn_up", "decoder.block.#.layer.2.DenseReluDense.wi"},
                   {"dec.blk.#.ffn_down", "decoder.block.#.layer.2.DenseReluDense.wo"},
               });
}

std::vector<Family> make_families() {
  const Rules head_norms{{"blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm"},
                         {"blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm"}};
  const Rules gemma{{"blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"},
                    {"blk.#.ffn_norm", "model.layers.#.pre_feedforward_layernorm"},
                    {"blk.#.post_ffw_norm", "model.layers.#.post_feedforward_layernorm"}};
  const NameRule qwen_router{"blk.#.ffn_gate_inp", "model.layers.#.mlp.gate"};
  constexpr std::string_view kGateAndUp = "model.layers.#.mlp.experts.gate_up_proj";
  constexpr std::string_view kDown = "model.layers.#.mlp.experts.down_proj";
  const ExpertNames qwen_experts{kGateAndUp, kDown, "model.layers.#.mlp.experts.*.gate_proj.weight",
                                 "model.layers.#.mlp.experts.*.up_proj.weight",
                                 "model.layers.#.mlp.experts.*.down_proj.weight"};
  return {
      {.architecture = "llama",
       .configure = llama_configuration,
       .names = decoder({{"blk.#.ffn_gate_inp", "model.layers.#.mlp.gate", "model.layers.#.block_sparse_moe.gate"}}),
       .experts = {kGateAndUp, kDown, "model.layers.#.block_sparse_moe.experts.*.w1.weight",
                   "model.layers.#.block_sparse_moe.experts.*.w3.weight",
                   "model.layers.#.block_sparse_moe.experts.*.w2.weight"},
       .pairs_rotary_rows = true},
      {"qwen2", qwen2_configuration, decoder()},
      {"qwen2moe", qwen2_moe_configuration,
       decoder({qwen_router,
                {"blk.#.ffn_gate_inp_shexp", "model.layers.#.mlp.shared_expert_gate"},
                {"blk.#.ffn_gate_shexp", "model.layers.#.mlp.shared_expert.gate_proj"},
                {"blk.#.ffn_up_shexp", "model.layers.#.mlp.shared_expert.up_proj"},
                {"blk.#.ffn_down_shexp", "model.layers.#.mlp.shared_expert.down_proj"}}),
       qwen_experts},
      {"qwen3", qwen3_configuration, decoder(head_norms)},
      {"qwen3moe", qwen3_moe_configuration, decoder(joined({qwen_router}, head_norms)), qwen_experts},
      {.architecture = "gemma2", .configure = gemma2_configuration, .names = decoder(gemma), .adds_one_to_norms = true},
      {.architecture = "gemma3",
       .configure = gemma3_configuration,
       .names = decoder(joined(gemma, head_norms)),
       .adds_one_to_norms = true},
      {.architecture = "phi3",
       .configure = phi3_configuration,
       .names = decoder({{"blk.#.attn_qkv", "model.layers.#.self_attn.qkv_proj"},
                         {"blk.#.attn_q", "model.layers.#.self_attn.qkv_proj"},
                         {"blk.#.attn_k", "model.layers.#.self_attn.qkv_proj"},
                         {"blk.#.attn_v", "model.layers.#.self_attn.qkv_proj"},
                         {"blk.#.ffn_up", "model.layers.#.mlp.gate_up_proj"}}),
       .joins_attention_inputs = true},
      {.architecture = "granite", .configure = granite_configuration, .names = decoder(), .pairs_rotary_rows = true},
      {.architecture = "granitemoe",
       .configure = granite_moe_configuration,
       .names = decoder({{"blk.#.ffn_gate_inp", "model.layers.#.block_sparse_moe.router",
                          "model.layers.#.block_sparse_moe.router.layer"},
                         {"blk.#.ffn_gate_shexp", "model.layers.#.shared_mlp.input_linear"},
                         {"blk.#.ffn_up_shexp", "model.layers.#.shared_mlp.input_linear"},
                         {"blk.#.ffn_down_shexp", "model.layers.#.shared_mlp.output_linear"}}),
       .experts = {"model.layers.#.block_sparse_moe.experts.gate_up_proj",
                   "model.layers.#.block_sparse_moe.experts.down_proj",
                   "model.layers.#.block_sparse_moe.input_linear.weight", "",
                   "model.layers.#.block_sparse_moe.output_linear.weight"},
       .pairs_rotary_rows = true},
      {.architecture = "gpt-oss",
       .configure = gpt_oss_configuration,
       .names = decoder({{"blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"},
                         {.stored = "blk.#.attn_sinks", .name = "model.layers.#.self_attn.sinks", .is_parameter = true},
                         {"blk.#.ffn_gate_inp", "model.layers.#.mlp.router"}}),
       .experts = {kGateAndUp, kDown, kGateAndUp, "", kDown},
       .alternates_gate_and_up = true},
      {.architecture = "gpt2",
       .configure = gpt2_configuration,
       .names = {{"token_embd", "transformer.wte"},
                 {"position_embd", "transformer.wpe"},
                 {"output_norm", "transformer.ln_f"},
                 {"output", "lm_head"},
                 {"blk.#.attn_norm", "transformer.h.#.ln_1"},
                 {"blk.#.attn_qkv", "transformer.h.#.attn.c_attn"},
                 {"blk.#.attn_output", "transformer.h.#.attn.c_proj"},
                 {"blk.#.ffn_norm", "transformer.h.#.ln_2"},
                 {"blk.#.ffn_up", "transformer.h.#.mlp.c_fc"},
                 {"blk.#.ffn_down", "transformer.h.#.mlp.c_proj"}},
       .joins_attention_inputs = true,
       .transposes_blocks = true},
      {"t5", t5_configuration, t5(true)},
      {"t5encoder", t5_configuration, t5(false)},
  };
}

const std::vector<Family>& families() {
  static const std::vector<Family> all = make_families();
  return all;
}

}  // namespace

const Family* find_family(std::string_view architecture) {
  const auto found = std::ranges::find(families(), architecture, &Family::architecture);
  return found == families().end() ? nullptr : &*found;
}

const Family& family_of(const Metadata& metadata) {
  if (const std::string type = metadata.text("general.type", "model"); type == "adapter" || type == "mmproj") {
    metadata.refuse_as_unsupported(type == "adapter" ? "it is only an adapter" : "it is only a multimodal projector");
  }
  if (const Family* const family = find_family(metadata.architecture())) return *family;
  if (metadata.architecture().empty()) metadata.refuse_value("general.architecture");
  std::vector<std::string_view> known;
  for (const Family& family : families()) known.push_back(family.architecture);
  metadata.refuse_as_unsupported(fmt::format("its architecture is {}, and the known ones are {}",
                                             in_quotes(metadata.architecture()), fmt::join(known, ", ")));
}

}  // namespace headrace::gguf
