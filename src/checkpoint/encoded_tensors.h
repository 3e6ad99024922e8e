// Tensors in headrace's own formats, scaled fp8 and quantized blocks. In a file each is a U8 matrix of its stored rows,
// and the metadata gives its true type and shape. Pure functions.
#pragma once

#include <string_view>

#include "checkpoint/json.h"

namespace headrace {

// Gives such tensors their true format and shape, and takes their entries out of the metadata. Throws CheckpointError.
void unveil_encoded_tensors(Header& header, std::string_view label);

// The reverse. Throws ArgumentError if the metadata has such entries already.
void veil_encoded_tensors(Header& header);

}  // namespace headrace
