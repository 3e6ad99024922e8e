// What must hold for any input to the parsers of headers and indexes. The fuzzer and the ordinary tests both call it.
#pragma once

#include <stdexcept>
#include <string_view>

#include "checkpoint/gguf_header.h"
#include "checkpoint/header.h"
#include "checkpoint/naming.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::testing {

inline void require(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

inline void check_header(std::string_view json) {
  // The size of the data is the one that the header claims, since a fuzzer would seldom guess it.
  std::uint64_t data_bytes = 0;
  for (const TensorInfo& tensor : parse_header_json(json, "file").tensors) {
    data_bytes = std::max(data_bytes, tensor.offset + tensor.bytes);
  }
  Header header = decode_header(json, data_bytes, "file");
  std::uint64_t end = 0;
  for (const TensorInfo& tensor : header.tensors) {
    require(tensor.offset == end && tensor_bytes(tensor.format, tensor.shape) == tensor.bytes, "a range is wrong");
    end += tensor.bytes;
    require(end >= tensor.bytes && unit_bytes(tensor.format, tensor.shape) > 0, "a size overflows");
  }
  extract_ties(header.metadata, "file");
  const std::string written = encode_header(header);
  const Header again = decode_header(std::string_view(written).substr(kLengthBytes), data_bytes, "file");
  require(encode_header(again) == written, "a header changes when it is written and read");
}

inline void check_index(std::string_view json) {
  for (const IndexedShard& shard : parse_index_json(json, "file")) {
    const std::string& name = shard.file_name;
    require(!name.empty() && name != ".." && name.find_first_of({"/\0", 2}) == std::string::npos,
            "a shard leaves its folder");
  }
}

inline void check_gguf(std::string_view file) {
  const auto start = [&](std::uint64_t bytes) {
    require(bytes <= file.size(), "bytes beyond the file are asked for");
    return file.substr(0, bytes);
  };
  const GgufHeader header = parse_gguf_header(start, file.size(), "file");
  for (const auto& entry : header.metadata) summary_of(entry.second);
  std::uint64_t end = 0;
  for (const GgufTensor& tensor : header.tensors) {
    const std::int64_t count = element_count(tensor.shape);
    const std::uint64_t bytes = tensor.blocks != nullptr ? count / tensor.blocks->values * tensor.blocks->bytes
                                                         : count * element_bytes(tensor.dtype);
    require(tensor.bytes == bytes && tensor.offset >= end && tensor.offset <= file.size(), "a range is wrong");
    end = tensor.offset + tensor.bytes;
    require(end >= tensor.offset && end <= file.size(), "a tensor ends outside the file");
  }
}

// Returns how many of the parsers accepted the input.
inline int check_parsers(std::string_view input) {
  parse_weights_name(input);
  int accepted = 0;
  const auto check_start = [](std::string_view start) { header_length(start, start.size(), "file"); };
  for (void (*check)(std::string_view) : {check_header, check_index, check_gguf, +check_start}) {
    try {
      check(input);
      ++accepted;
    } catch (const CheckpointError& error) {
      require(printable(error.what()) == error.what(), "a message could drive the terminal");
    }
  }
  return accepted;
}

}  // namespace headrace::testing
