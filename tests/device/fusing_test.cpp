// Fused kernels, run on an interpreter. The reference is the host's decoder, which shares no arithmetic with them.
#include "kernels/on_device/fusing.h"

#include <fmt/format.h>

#include <random>

#include "headrace/internal/formats.h"
#include "support/ptx_machine.h"

namespace headrace::testing {
namespace {

using on_device::DecodingShape;
using on_device::FusedKernel;

constexpr std::pair<std::int64_t, std::int64_t> kOneByAll{1, kWholeDimension};

std::vector<std::string> format_names() {
  std::vector<std::string> names{"8-bit E4M3 48 x 48 F32",
                                 "8-bit E5M2 all x all BF16",
                                 "8-bit E4M3 1 x 32 F8_E8M0",
                                 "8-bit INT 1 x all F32 over-127",
                                 "8-bit INT 4 x 64 BF16 zeros",
                                 "4-bit NF4 1 x 64 F32",
                                 "4-bit UINT 1 x all F16 packed-zeros scattered 4",
                                 "4-bit E2M1-down 32 x 1 F8_E8M0",
                                 "4-bit E2M1 1 x 16 F8_E4M3 divided",
                                 "4-bit GPTQ all F16 scattered 3",
                                 "4-bit AWQ 64 BF16",
                                 "4-bit GPTQ all F16 scattered 3 beside 4-bit GPTQ 64 F16",
                                 "Q4_K paired in heads of 16",
                                 "bfloat16 paired in heads of 8",
                                 "Q6_K alternating with MXFP4"};
  for (const BlockLayout& layout : kBlockLayouts) names.emplace_back(layout.name);
  for (int bits = 2; bits <= 8; ++bits) names.push_back(fmt::format("{}-bit UINT 1 x 64 BF16", bits));
  for (const int bits : {2, 4, 8}) names.push_back(fmt::format("{}-bit UINT 1 x 64 F16 packed-zeros", bits));
  for (const int bits : {2, 3, 4, 8}) names.push_back(fmt::format("{}-bit GPTQ 64 F16", bits));
  return names;
}

std::vector<float> as_floats(std::span<const std::byte> values, DType dtype) {
  std::vector<float> floats(values.size() / element_bytes(dtype));
  cast(values.data(), dtype, floats.data(), DType::kF32, floats.size(), 1);
  return floats;
}

// Decodes some rows of random bytes. Each plane has only the bytes that those rows need.
void expect_hosts_values(const DecodingShape& shape, const FusedKernel& kernel, std::int64_t first_row) {
  std::mt19937 random(1);
  std::vector<std::vector<std::byte>> arrays;
  EncodedRows rows{shape.codec, {}, shape.columns, first_row, shape.rows, 0, shape.columns};
  for (const Plane& plane : shape.codec->encoding().planes) {
    auto& bytes = arrays.emplace_back(plane.bytes_of(first_row, shape.rows, shape.columns).bytes);
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
    // Act-order has an int32 for each row or column. These name groups from 0 to 7, some of which do not exist.
    if (plane.block_bytes == 4 && std::minmax({plane.block_rows, plane.block_columns}) == kOneByAll) {
      for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] &= at % 4 == 0 ? std::byte{7} : std::byte{0};
    }
    rows.planes[arrays.size() - 1] = bytes.data();
  }
  std::vector<std::byte> expected(shape.rows * shape.columns * element_bytes(shape.dtype));
  shape.codec->convert(rows, expected.data(), {shape.dtype}, 1, Overflow::kAsPyTorch);
  arrays.emplace_back(expected.size());

  const std::vector<std::span<std::byte>> memory(arrays.begin(), arrays.end());
  std::vector<std::uint64_t> addresses(memory.size());
  std::ranges::transform(memory, addresses.begin(), PtxMachine::address_of);
  PtxMachine(kernel.ptx).run(kernel.blocks, FusedKernel::kThreadsPerBlock, addresses, memory);
  EXPECT_TRUE(std::ranges::equal(as_floats(arrays.back(), shape.dtype), as_floats(expected, shape.dtype),
                                 [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }));
}

DecodingShape shape_of(const std::string& name, std::int64_t columns, std::int64_t first_row, std::int64_t rows,
                       DType dtype) {
  return {{format_named(name).codec, {}, columns, first_row, rows}, dtype};
}

TEST(FusedDecoding, EveryFormatGivesTheHostsValues) {
  for (const std::string& name : format_names()) {
    // Only the grouped formats can end inside a block.
    const std::int64_t ragged = name.find(" x ") == std::string::npos ? 256 : 75;
    for (const auto& [columns, first_row, rows, dtype] :
         {std::tuple<std::int64_t, int, int, DType>{768, 192, 3, DType::kBF16},
          {ragged, 255, 4, DType::kF32},
          {ragged, 37, 1, DType::kF16}}) {
      SCOPED_TRACE(fmt::format("{}, {} rows from {}", name, rows, first_row));
      const DecodingShape shape = shape_of(name, columns, first_row, rows, dtype);
      const std::optional<FusedKernel> kernel = on_device::fuse_decoding(shape);
      if (!kernel) FAIL() << "There is no kernel.";
      expect_hosts_values(shape, *kernel, first_row);
    }
  }
}

TEST(FusedDecoding, EveryFormatHasAShortKernelForAModelsWeight) {
  for (const std::string& name : format_names()) {
    const auto kernel = on_device::fuse_decoding(shape_of(name, 14336, 0, 3072, DType::kBF16));
    if (!kernel) FAIL() << name;
    EXPECT_LT(std::ranges::count(kernel->ptx, '\n'), 1000) << name;
  }
}

TEST(FusedDecoding, RowsInTheSamePlaceOfEveryGridShareAKernel) {
  const auto from = [](std::int64_t row) { return shape_of("4-bit GPTQ 64 F16", 256, row, 64, DType::kF16); };
  EXPECT_EQ(from(8), from(8 + 640));
  EXPECT_NE(from(8), from(8 + 32));
}

TEST(FusedDecoding, TooManyValuesForItsIndicesAreLeftToTheSteps) {
  EXPECT_FALSE(on_device::fuse_decoding(shape_of("Q8_0", 1 << 14, 0, 1 << 14, DType::kF32)));
}

}  // namespace
}  // namespace headrace::testing
