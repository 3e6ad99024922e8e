// The start of a safetensors file: everything that is checked before its data is trusted. Pure functions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/json.h"

namespace headrace {

inline constexpr std::uint64_t kLengthBytes = 8;

// Of each of headrace's own entries in the metadata.
inline constexpr std::string_view kFormatVersion = "1";

[[noreturn]] void refuse_header(std::string_view label, std::string_view cause);
// Takes a version out of `metadata`. False if there is none. Throws CheckpointError if it is another.
bool extract_version(std::map<std::string, std::string>& metadata, const std::string& key, std::string_view label);

// Throws a CheckpointError if `start` shows a file to be something that often stands in for a failed download or for a
// checkpoint: nothing, a Git LFS pointer, a web page, another format.
void refuse_impostor(std::string_view start, std::string_view label);

// The length of the JSON, known to be within the limit and the file. `start` is the file's first bytes: all, or at
// least 64. Throws CheckpointError.
std::uint64_t header_length(std::string_view start, std::uint64_t file_bytes, std::string_view label);

// The tensors come in the order of their bytes, and tile the data exactly. Encoded ones have their true format and
// shape. Throws CheckpointError.
Header decode_header(std::string_view json, std::uint64_t data_bytes, std::string_view label);

// The bytes before the data, the length included. Throws ArgumentError.
std::string encode_header(Header header);

// Empty if the shape is impossible, or the values do not fill whole bytes.
std::optional<std::uint64_t> tensor_bytes(StorageFormat format, const Shape& shape);

// The least that can be converted alone: a row with its scales, or else an element.
std::uint64_t unit_bytes(StorageFormat format, const Shape& shape);

// In the metadata of weights that were saved along with changed companions.
inline const std::string kCompanionsKey = "headrace.companions.v1";

void encode_ties(const std::map<std::string, std::string>& ties, std::map<std::string, std::string>& metadata);
// Takes the entries that describe ties out of `metadata`. Throws CheckpointError.
std::map<std::string, std::string> extract_ties(std::map<std::string, std::string>& metadata, std::string_view label);

}  // namespace headrace
