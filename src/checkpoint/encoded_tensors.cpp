#include "checkpoint/encoded_tensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <sstream>

#include "checkpoint/header.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/formats.h"
#include "headrace/text.h"

namespace headrace {
namespace {

struct Family {
  std::string_view adjective;
  std::string version_key;
  std::string tensor_key;  // The tensor's name follows it.
  StorageFormat (*format_of)(const std::string& type, std::string_view label);
};

StorageFormat scaled_format_of(const std::string& type, std::string_view /*label*/) {
  return {dtype_from_header_name(type).value_or(DType::kBool), true};
}

StorageFormat block_format_of(const std::string& type, std::string_view label) {
  for (const BlockLayout& layout : kBlockLayouts) {
    if (layout.name == type) return block_format(layout.type);
  }
  throw CheckpointError(fmt::format(
      "{} holds blocks of the type {}, which this release does not read. Upgrade headrace.", label, in_quotes(type)));
}

const Family kScaled{"scaled", "headrace.scaled.version", "headrace.scaled.tensor.", scaled_format_of};
const Family kBlocks{"quantized", "headrace.blocks.version", "headrace.blocks.tensor.", block_format_of};

// Releases that know no blocks ignore their entries, and would hand out the bytes as integers. But they refuse any
// version of scaled fp8 other than 1, so a file with blocks spells that version this way.
constexpr std::string_view kScaledVersionBesideBlocks = "1+blocks";

Shape shape_in_file(StorageFormat format, const Shape& shape) {
  const std::int64_t columns = row_length(format, shape);
  return {element_count(shape) / columns, static_cast<std::int64_t>(stored_row_bytes(format, columns))};
}

// `description` is such as "F8_E4M3 768 3072" or "Q4_K 768 3072".
void unveil(TensorInfo& tensor, const Family& family, const std::string& description, std::string_view label) {
  std::istringstream words(description);
  words.imbue(std::locale::classic());
  std::string type;
  words >> type;
  Shape shape;
  for (std::int64_t size = 0; shape.size() < kHighestRank && words >> size;) shape.push_back(size);
  const StorageFormat format = family.format_of(type, label);
  if (!words.eof() || tensor.format != StorageFormat{DType::kU8} || !tensor_bytes(format, shape) ||
      shape_in_file(format, shape) != tensor.shape) {
    refuse_header(label, fmt::format("the tensor {} is {} of shape {}, which cannot hold the {} {}",
                                     in_quotes(tensor.name), header_name(tensor.format.dtype),
                                     format_shape(tensor.shape), family.adjective, in_quotes(description)));
  }
  tensor.format = format;
  tensor.shape = std::move(shape);
}

// False if the header has no version of the family.
bool unveil_family(Header& header, const Family& family, std::string_view label) {
  const bool version = extract_version(header.metadata, family.version_key, label);
  for (std::size_t i = 0; version && i < header.tensors.size(); ++i) {
    const auto entry = header.metadata.extract(family.tensor_key + header.tensors[i].name);
    if (entry) unveil(header.tensors[i], family, entry.mapped(), label);
  }
  // A tool that renames tensors and copies the metadata would otherwise leave bytes that pass for integers.
  const auto stray = header.metadata.lower_bound(family.tensor_key);
  if (stray != header.metadata.end() && stray->first.starts_with(family.tensor_key)) {
    refuse_header(label, fmt::format("its metadata describes the {} tensor {}, but the {} is missing", family.adjective,
                                     in_quotes(stray->first.substr(family.tensor_key.size())),
                                     version ? "tensor" : "format's version"));
  }
  return version;
}

}  // namespace

void unveil_encoded_tensors(Header& header, std::string_view label) {
  if (unveil_family(header, kBlocks, label)) {
    const auto scaled = header.metadata.find(kScaled.version_key);
    if (scaled != header.metadata.end() && scaled->second == kScaledVersionBesideBlocks)
      scaled->second = kFormatVersion;
  }
  unveil_family(header, kScaled, label);
}

void veil_encoded_tensors(Header& header) {
  for (const auto& [key, value] : header.metadata) {
    for (const Family* const family : {&kScaled, &kBlocks}) {
      if (key != family->version_key && !key.starts_with(family->tensor_key)) continue;
      throw ArgumentError(fmt::format("The metadata key {} is reserved. Use another.", in_quotes(key)));
    }
  }
  for (TensorInfo& tensor : header.tensors) {
    const StorageFormat format = tensor.format;
    if (is_plain(format)) continue;
    const Family& family = format.scaled ? kScaled : kBlocks;
    const std::string_view type = format.scaled ? header_name(format.dtype) : encoding_of(format).name;
    header.metadata[family.version_key] = kFormatVersion;
    header.metadata[family.tensor_key + tensor.name] = fmt::format("{} {}", type, fmt::join(tensor.shape, " "));
    tensor.format = {DType::kU8};
    tensor.shape = shape_in_file(format, tensor.shape);
  }
  if (header.metadata.contains(kBlocks.version_key)) header.metadata[kScaled.version_key] = kScaledVersionBesideBlocks;
}

}  // namespace headrace
