#include "checkpoint/header.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <tuple>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "checkpoint/encoded_tensors.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/quantizing.h"
#include "headrace/text.h"

namespace headrace {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are used as they lie in the file");

const std::string kTiedVersionKey = "headrace.tied.version";
const std::string kTiedTensorKey = "headrace.tied.tensor.";

std::string_view impostor_message(std::string_view start) {
  if (start.empty()) return "is empty. Download it again";
  if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02\x8a\x0a")) {
    return "is a zip archive or pickle, as torch.save writes, and not safetensors. Give it the extension .bin and load "
           "it from Python";
  }
  if (start.starts_with("GGUF")) return "is a GGUF file, not safetensors. Give it the extension .gguf";
  if (start.starts_with("\x1f\x8b\x08") || start.starts_with("\x28\xb5\x2f\xfd")) return "is compressed. Unpack it";
  if (start.starts_with("\xEF\xBB\xBF")) start.remove_prefix(3);
  const std::string text = lower_case(trimmed(start.substr(0, 256)));
  if (text.starts_with("version https://git-lfs")) {
    return "is a Git LFS pointer, not the file that it points to. Run 'git lfs install' and 'git lfs pull' in its "
           "folder";
  }
  if (text.starts_with("<")) {
    return "is an HTML or XML page, probably an error saved by a download. Check the address and your access, and "
           "download it again";
  }
  if (start.size() >= 16 && start.find_first_not_of('\0') == std::string_view::npos) {
    return "starts with zeros, as an unfinished download does. Download it again";
  }
  return {};
}

void check_size(const TensorInfo& tensor, std::string_view label) {
  const auto needed = tensor_bytes(tensor.format, tensor.shape);
  if (needed == tensor.bytes) return;
  refuse_header(label, fmt::format("the tensor {} is {} of shape {}, which {}", in_quotes(tensor.name),
                                   header_name(tensor.format.dtype), format_shape(tensor.shape),
                                   needed ? fmt::format("takes {} bytes, but it is given {}", format_count(*needed),
                                                        format_count(tensor.bytes))
                                          : "is too large or does not fill whole bytes"));
}

void check_names(const std::vector<TensorInfo>& tensors, std::string_view label) {
  // Writers sort by name within a dtype, so most headers need no more than one pass.
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) names.push_back(tensor.name);
  if (!std::is_sorted(names.begin(), names.end())) std::sort(names.begin(), names.end());
  if (const auto twice = std::adjacent_find(names.begin(), names.end()); twice != names.end()) {
    refuse_header(label, fmt::format("two tensors have the name {}", in_quotes(*twice)));
  }
}

void check_tiling(const std::vector<TensorInfo>& tensors, std::uint64_t data_bytes, std::string_view label) {
  std::uint64_t end = 0;
  std::string_view previous;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.offset < end) {
      refuse_header(label, fmt::format("the tensors {} and {} overlap", in_quotes(previous), in_quotes(tensor.name)));
    }
    if (tensor.offset > end) {
      refuse_header(label, fmt::format("no tensor owns the {} bytes before {}", format_count(tensor.offset - end),
                                       in_quotes(tensor.name)));
    }
    end += tensor.bytes;
    previous = tensor.name;
  }
  if (end == data_bytes) return;
  throw CheckpointError(
      fmt::format("{} is {}: its header describes {} bytes of data, but {} are there. Download it again.", label,
                  end > data_bytes ? "truncated" : "too long", format_count(end), format_count(data_bytes)));
}

bool can_be_scaled(DType dtype, const Shape& shape) {
  return (dtype == DType::kF8E4M3 || dtype == DType::kF8E5M2) && shape.size() >= 2 && element_count(shape) > 0;
}

}  // namespace

void refuse_header(std::string_view label, std::string_view cause) {
  throw CheckpointError(fmt::format("{} has a broken header: {}. Download it again, or save it again.", label, cause));
}

bool extract_version(std::map<std::string, std::string>& metadata, const std::string& key, std::string_view label) {
  const auto version = metadata.extract(key);
  if (!version || version.mapped() == kFormatVersion) return !version.empty();
  throw CheckpointError(fmt::format("{} has {} {}, and this release reads version {}. Upgrade headrace.", label, key,
                                    in_quotes(version.mapped()), kFormatVersion));
}

void refuse_impostor(std::string_view start, std::string_view label) {
  const std::string_view message = impostor_message(start);
  if (!message.empty()) throw CheckpointError(fmt::format("{} {}.", label, message));
}

std::uint64_t header_length(std::string_view start, std::uint64_t file_bytes, std::string_view label) {
  std::uint64_t length = 0;
  if (start.size() >= kLengthBytes) std::memcpy(&length, start.data(), kLengthBytes);
  if (length == 0 || length > kLargestJsonBytes) refuse_impostor(start, label);
  if (length > kLargestJsonBytes) {
    if (printable(start.substr(0, kLengthBytes)) == start.substr(0, kLengthBytes) || start.starts_with("{\n") ||
        start.starts_with("{\r\n")) {
      throw CheckpointError(fmt::format(
          "{} is text, not safetensors: it starts with {}. Pass the weights or their folder, or download it again.",
          label, in_quotes(start.substr(0, 60))));
    }
    throw CheckpointError(fmt::format(
        "{} is not safetensors, or is damaged: it claims a header of {} bytes, and the limit is {}. Download it again.",
        label, format_count(length), format_count(kLargestJsonBytes)));
  }
  if (kLengthBytes + length > file_bytes) {
    throw CheckpointError(fmt::format("{} is truncated: it ends inside its header, after {} bytes. Download it again.",
                                      label, format_count(file_bytes)));
  }
  return length;
}

Header decode_header(std::string_view json, std::uint64_t data_bytes, std::string_view label) {
  Header header = parse_header_json(json, label);
  check_names(header.tensors, label);
  for (const TensorInfo& tensor : header.tensors) check_size(tensor, label);
  const auto earlier = [](const TensorInfo& a, const TensorInfo& b) {
    return std::tie(a.offset, a.bytes) < std::tie(b.offset, b.bytes);
  };
  if (!std::is_sorted(header.tensors.begin(), header.tensors.end(), earlier)) {
    std::stable_sort(header.tensors.begin(), header.tensors.end(), earlier);
  }
  check_tiling(header.tensors, data_bytes, label);
  unveil_encoded_tensors(header, label);
  return header;
}

std::string encode_header(Header header) {
  veil_encoded_tensors(header);
  std::string text = header_json(header);
  const std::uint64_t length = round_up(text.size(), kLengthBytes);
  if (length > kLargestJsonBytes) {
    throw ArgumentError(
        fmt::format("A shard of {} tensors needs a header of {}, and the limit is {}. Use smaller shards.",
                    format_count(header.tensors.size()), format_size(length), format_size(kLargestJsonBytes)));
  }
  text.resize(length, ' ');
  return text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
}

std::optional<std::uint64_t> tensor_bytes(StorageFormat format, const Shape& shape) {
  // The other dimensions of an empty tensor still make up its strides.
  constexpr std::int64_t kMostElements = std::int64_t{1} << 56;
  std::int64_t extent = 1;
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(extent, std::max<std::int64_t>(size, 1), &extent)) return std::nullopt;
  }
  const std::int64_t count = element_count(shape);
  if (count > kMostElements || shape.size() > kHighestRank || format.dtype == DType::kInt4) return std::nullopt;
  if (!is_plain(format)) {
    const bool fits = format.scaled ? can_be_scaled(format.dtype, shape) : fits_in_blocks(format, shape);
    return fits ? std::optional(stored_bytes(format, shape)) : std::nullopt;
  }
  const auto bits = static_cast<std::uint64_t>(count * element_bits(format.dtype));
  return bits % 8 == 0 ? std::optional(bits / 8) : std::nullopt;
}

std::uint64_t unit_bytes(StorageFormat format, const Shape& shape) {
  return stored_row_bytes(format, unit_values(format, shape));
}

void encode_ties(const std::map<std::string, std::string>& ties, std::map<std::string, std::string>& metadata) {
  for (const auto& [alias, name] : ties) {
    metadata[kTiedVersionKey] = kFormatVersion;
    metadata[kTiedTensorKey + alias] = name;
  }
}

std::map<std::string, std::string> extract_ties(std::map<std::string, std::string>& metadata, std::string_view label) {
  std::map<std::string, std::string> ties;
  if (!extract_version(metadata, kTiedVersionKey, label)) return ties;
  for (auto at = metadata.lower_bound(kTiedTensorKey); at != metadata.end() && at->first.starts_with(kTiedTensorKey);) {
    ties[at->first.substr(kTiedTensorKey.size())] = at->second;
    at = metadata.erase(at);
  }
  return ties;
}

}  // namespace headrace
