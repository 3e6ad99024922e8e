// GPTQ and AWQ, which pack integers into words and store a layer as [inputs, outputs]. A layer's width and groups are
// those among the declared ones that its tensors fit, so GPTQModel's patterns for layers need no matching.
#include <fmt/format.h>

#include <algorithm>

#include "headrace/error.h"
#include "headrace/text.h"
#include "quantized/makers.h"

namespace headrace::quantized {
namespace {

struct GptqScheme {
  int bits = 4;
  std::int64_t group = 128;

  friend bool operator==(const GptqScheme&, const GptqScheme&) = default;
};

struct Declared {
  Packing packing = Packing::kGptq;
  std::vector<GptqScheme> schemes;  // Empty if nothing is declared.
  bool needs_group_indexes = false;
};

// AutoAWQ's own file has other names for the settings.
GptqScheme scheme_of(const Json& settings, Packing packing, GptqScheme otherwise) {
  const std::string_view bits_key = settings.contains("w_bit") ? "w_bit" : "bits";
  const std::int64_t bits = number(settings, bits_key, otherwise.bits);
  if (bits != 4 && (packing == Packing::kAwq || (bits != 2 && bits != 3 && bits != 8)))
    refuse_setting(settings, bits_key);
  return {static_cast<int>(bits),
          group_size(settings, settings.contains("q_group_size") ? "q_group_size" : "group_size", otherwise.group)};
}

Declared declared_in(const Json& settings, Packing packing) {
  choice(settings, "pack_dtype", {"int32", "torch.int32"});
  refuse_if_set(settings, "rotation");
  Declared declared{packing, {scheme_of(settings, packing, {})}, member(settings, "desc_act") == true};
  for (const Json& overrides : member(settings, "dynamic")) {
    const GptqScheme scheme = scheme_of(overrides, packing, declared.schemes.front());
    if (std::ranges::find(declared.schemes, scheme) == declared.schemes.end()) declared.schemes.push_back(scheme);
    if (member(overrides, "desc_act") == false) declared.needs_group_indexes = false;
  }
  return declared;
}

// The shape that a layer rests in.
Matrices matrix_of(const Layer& layer, Packing packing, int bits) {
  Shape shape = layer.codes().shape;
  std::int64_t& packed = shape[packing == Packing::kAwq ? 1 : 0];
  packed = packed * 32 / bits;
  return {shape, false};
}

// The schemes that the tensors fit. Throws Unreadable with what the likeliest one would need, if there is none.
std::vector<GptqScheme> fitting_schemes(const Layer& layer, const Declared& declared, const RawTensor& scales,
                                        const RawTensor& zeros) {
  const auto shapes_for = [&](GptqScheme scheme) {
    const Matrices matrix = matrix_of(layer, declared.packing, scheme.bits);
    const std::int64_t groups = group_count(matrix.rows, scheme.group);
    return std::pair<Shape, Shape>({groups, matrix.columns}, {groups, group_count(matrix.columns * scheme.bits, 32)});
  };
  std::vector<GptqScheme> fitting;
  GptqScheme likeliest = declared.schemes.front();
  for (const GptqScheme& scheme : declared.schemes) {
    const auto [of_scales, of_zeros] = shapes_for(scheme);
    if (of_scales == scales.shape && of_zeros == zeros.shape) fitting.push_back(scheme);
    if (of_scales == scales.shape || of_zeros == zeros.shape) likeliest = scheme;
  }
  if (fitting.empty()) {
    layer.expect_shape(scales, shapes_for(likeliest).first);
    layer.expect_shape(zeros, shapes_for(likeliest).second);
  }
  return fitting;
}

std::string describe(const TransposedLayout& layout) {
  const std::string_view maker = layout.packing == Packing::kAwq    ? "AWQ"
                                 : layout.packing == Packing::kGptq ? "GPTQ"
                                                                    : "GPTQ v2";
  const std::string groups = layout.scattered_groups > 0            ? "groups in act-order"
                             : layout.group_rows == kWholeDimension ? "a scale for each row"
                                                                    : fmt::format("groups of {}", layout.group_rows);
  return fmt::format("{}, {} bits, {}", maker, layout.bits, groups);
}

QuantizedWeight read_layer(Layer& layer, const Declared& declared) {
  const RawTensor& codes = layer.codes();
  const RawTensor& scales = layer.need({layer.beside("scales")});
  const RawTensor& zeros = layer.need({layer.beside("qzeros")});
  layer.expect_dtype(codes, {DType::kI32});
  layer.expect_dtype(zeros, {DType::kI32});
  layer.expect_dtype(scales, {DType::kF16, DType::kBF16, DType::kF32});
  if (codes.shape.size() != 2)
    refuse(fmt::format("{} has the shape {}", in_quotes(codes.name), format_shape(codes.shape)));

  const std::vector<GptqScheme> schemes = fitting_schemes(layer, declared, scales, zeros);
  const int bits = schemes.front().bits;
  const Matrices matrix = matrix_of(layer, declared.packing, bits);
  const std::int64_t groups = scales.shape[0];
  const bool fills_words = matrix.columns * bits % 32 == 0 && (bits != 3 || codes.shape[0] % 3 == 0);
  if (!fills_words) refuse(fmt::format("{} has a shape that does not fill whole words", in_quotes(layer.name())));

  TransposedLayout layout{declared.packing, bits, scale_dtype(layer, scales), schemes.front().group};
  layout.has_rows_in_32s = matrix.rows % 32 == 0;
  std::vector<Extent> planes{codes.extent, scales.extent, zeros.extent};
  const std::string order_name = layer.beside("g_idx");
  const RawTensor* const order = declared.packing == Packing::kAwq ? nullptr
                                 : declared.needs_group_indexes    ? &layer.need({order_name})
                                                                   : layer.take({order_name});
  const auto is_another = [&](GptqScheme each) {
    return each.bits != bits || (order == nullptr && groups > 1 && each.group != layout.group_rows);
  };
  if (std::ranges::any_of(schemes, is_another))
    refuse(fmt::format("{} fits several of its 'dynamic' settings", in_quotes(layer.name())));
  if (order != nullptr) {
    const std::vector<std::int32_t> indexes = group_indexes(layer, *order, matrix.rows, groups);
    const auto ordered =
        std::ranges::find_if(schemes, [&](GptqScheme each) { return are_in_order(indexes, each.group); });
    layout.group_rows = ordered == schemes.end() ? kWholeDimension : ordered->group;
    if (ordered == schemes.end()) {
      layout.scattered_groups = groups;
      planes.push_back(order->extent);
    }
  }
  try {
    return {transposed(weight_of(layer, matrix, transposed_format(layout), planes)), describe(layout)};
  } catch (const ArgumentError&) {
    refuse(fmt::format("{} has the layout '{}'", in_quotes(layer.name()), describe(layout)));
  }
}

bool has_qweight(const Layer& layer) { return leaf_of(layer.codes().name) == "qweight"; }

Reader reader_of(Declared declared) {
  return [declared = std::move(declared)](Layer& layer) -> std::optional<QuantizedWeight> {
    if (!has_qweight(layer)) return std::nullopt;
    return read_layer(layer, declared);
  };
}

// Only AWQ can be read with no settings: nothing in GPTQ's tensors says how its zeros are stored.
std::optional<QuantizedWeight> read_undeclared_awq(Layer& layer) {
  const RawTensor* const scales = layer.index().find(layer.beside("scales"));
  const Shape& shape = layer.codes().shape;
  if (!has_qweight(layer) || scales == nullptr || scales->shape.size() != 2 || scales->shape[1] != 8 * shape[1]) {
    return std::nullopt;
  }
  const Group group = group_of(layer, *scales, matrix_of(layer, Packing::kAwq, 4), {});
  return read_layer(layer, {Packing::kAwq, {{4, group.rows}}});
}

}  // namespace

Reader gptq_reader(const Json& settings) {
  refuse_if_set(settings, "is_marlin_format");
  const std::string format = choice(settings, "format", {"gptq", "gptq_v2"}, "gptq");
  const bool is_v2 = choice(settings, "checkpoint_format", {"gptq", "gptq_v2"}, format) == "gptq_v2";
  return reader_of(declared_in(settings, is_v2 ? Packing::kGptqV2 : Packing::kGptq));
}

Reader awq_reader(const Json& settings) {
  if (settings.is_null()) return read_undeclared_awq;
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) choice(settings, key, {"gemm"});
  if (member(settings, "backend") == "llm-awq") refuse_setting(settings, "backend");
  if (member(settings, "zero_point") == false) refuse_setting(settings, "zero_point");
  return reader_of(declared_in(settings, Packing::kAwq));
}

}  // namespace headrace::quantized
