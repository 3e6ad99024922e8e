// Codec::decode_on_device for each family of formats.
#pragma once

#include "headrace/internal/block_types.h"
#include "headrace/internal/codec.h"
#include "headrace/internal/grouped_formats.h"

namespace headrace::on_device {

void decode_blocks(DeviceProgram& program, const BlockLayout& layout, const PlacedRows& rows,
                   const DeviceArray& values);
void decode_grouped(DeviceProgram& program, const GroupedLayout& layout, const PlacedRows& rows,
                    const DeviceArray& values);
void decode_transposed(DeviceProgram& program, const TransposedLayout& layout, const PlacedRows& rows,
                       const DeviceArray& values);

}  // namespace headrace::on_device
