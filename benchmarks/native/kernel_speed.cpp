// The fused product on weights far larger than the caches, beside the fastest plain read of the same memory.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "headrace/internal/formats.h"
#include "headrace/internal/grouped_formats.h"
#include "headrace/kernels.h"
#include "io/huge_pages.h"
#include "kernels/rounded_matrix.h"

namespace {

using namespace headrace;

constexpr std::size_t kBytes = std::size_t{1} << 30;
constexpr std::int64_t kColumns = 2048;
constexpr std::size_t kPanelBytes = std::size_t{4} << 20;
// A safetensors file aligns its tensors to no more than this, and a direct read keeps their alignment.
constexpr std::size_t kFileAlignment = 8;

const std::byte* weights() {
  static const HugePages pages(kBytes);
  // An ordinary number in every dtype.
  static const void* const filled = std::memset(pages.bytes().data(), 0x3C, kBytes);
  return static_cast<const std::byte*>(filled);
}

// Touches each cache line once, in several streams at a time, and does no arithmetic to speak of.
std::uint64_t touch(const std::byte* data, std::size_t bytes, std::size_t streams, std::size_t prefetch_bytes) {
  const std::size_t run = bytes / streams;
  std::uint64_t sum = 0;
  for (std::size_t at = 0; at < run; at += 64) {
    for (std::size_t stream = 0; stream < streams; ++stream) {
      const std::byte* const line = data + stream * run + at;
      if (prefetch_bytes > 0 && at + prefetch_bytes < run) __builtin_prefetch(line + prefetch_bytes, 0, 2);
      sum += static_cast<std::uint64_t>(*line);
    }
  }
  return sum;
}

void memory(benchmark::State& state) {
  const std::byte* const data = weights();
  const int threads = usable_cores();
  const std::size_t share = kBytes / threads;
  while (state.KeepRunning()) {
    run_in_parallel(threads, [&](int part) {
      benchmark::DoNotOptimize(touch(data + part * share, share, state.range(0), state.range(1)));
    });
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
}
BENCHMARK(memory)->ArgsProduct({{1, 4, 8}, {0, 2048}})->ArgNames({"streams", "prefetch"})->UseRealTime();

// A panel a call, as the store does it.
void product(benchmark::State& state, DType dtype, Orientation orientation) {
  const std::byte* const data = weights();
  const std::int64_t x_rows = state.range(0);
  const auto rows = static_cast<std::int64_t>(kPanelBytes) / (kColumns * element_bytes(dtype));
  const std::int64_t inputs = orientation == Orientation::kOutIn ? kColumns : rows;
  const std::int64_t outputs = rows + kColumns - inputs;
  const std::vector<float> x(x_rows * inputs, 1.0F);
  std::vector<float> y(x_rows * outputs);
  while (state.KeepRunning()) {
    for (std::size_t at = 0; at < kBytes; at += kPanelBytes) {
      multiply_add({x.data(), x_rows, inputs, inputs}, stored_rows(data + at, {dtype}, rows, kColumns), orientation,
                   {y.data(), x_rows, outputs, outputs}, usable_cores());
    }
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
}
BENCHMARK_CAPTURE(product, bf16, DType::kBF16, Orientation::kOutIn)->Arg(1)->UseRealTime();
BENCHMARK_CAPTURE(product, bf16_in_out, DType::kBF16, Orientation::kInOut)->Arg(1)->UseRealTime();
BENCHMARK_CAPTURE(product, fp32, DType::kF32, Orientation::kOutIn)->Arg(1)->UseRealTime();
BENCHMARK_CAPTURE(product, fp16, DType::kF16, Orientation::kOutIn)->Arg(1)->UseRealTime();
BENCHMARK_CAPTURE(product, e4m3, DType::kF8E4M3, Orientation::kOutIn)->Arg(1)->UseRealTime();
BENCHMARK_CAPTURE(product, e5m2, DType::kF8E5M2, Orientation::kOutIn)->Arg(1)->UseRealTime();

// One row, rounded anew for each panel.
void integer(benchmark::State& state, BlockType type) {
  const std::byte* const data = weights();
  const std::size_t row_bytes = stored_row_bytes(block_format(type), kColumns);
  const auto rows = static_cast<std::int64_t>(kPanelBytes / row_bytes / 64 * 64);
  const std::size_t panels = kBytes / (rows * row_bytes);
  const std::vector<float> x(kColumns, 1.0F);
  std::vector<float> y(rows);
  while (state.KeepRunning()) {
    for (std::size_t panel = 0; panel < panels; ++panel) {
      const EncodedRows part = encoded_rows(data + panel * rows * row_bytes, block_format(type), rows, kColumns);
      multiply_add(RoundedMatrix({x.data(), 1, kColumns, kColumns}, 1), {&part, 1}, {y.data(), 1, rows, rows},
                   usable_cores());
    }
  }
  state.SetBytesProcessed(state.iterations() * panels * rows * row_bytes);
}
BENCHMARK_CAPTURE(integer, Q4_K, BlockType::kQ4K)->UseRealTime();
BENCHMARK_CAPTURE(integer, Q6_K, BlockType::kQ6K)->UseRealTime();

// A matrix a call, as for a resident model. The arguments are the rows of x and the weight's inputs and outputs.
void layout(benchmark::State& state, const std::function<StorageFormat(std::int64_t inputs)>& format_for,
            Orientation orientation) {
  const std::int64_t x_rows = state.range(0);
  const std::int64_t inputs = state.range(1);
  const std::int64_t outputs = state.range(2);
  const StorageFormat format = format_for(inputs);
  const std::int64_t rows = orientation == Orientation::kOutIn ? outputs : inputs;
  const std::int64_t columns = inputs + outputs - rows;
  const std::uint64_t bytes = stored_bytes(format, {rows, columns});
  const std::uint64_t matrices = (kBytes - kFileAlignment) / bytes / (x_rows > 16 ? 16 : 1);
  const std::vector<Plane>& planes = encoding_of(format).planes;
  const bool is_scattered = encoding_of(format).name.find("scattered") != std::string::npos;
  std::vector<std::int32_t> groups(inputs);
  for (std::int64_t input = 0; input < inputs; ++input) groups[input] = static_cast<std::int32_t>(input / 128);
  std::shuffle(groups.begin(), groups.end(), std::mt19937());
  const std::vector<std::byte> symmetric_zeros(inputs / 128 * outputs, std::byte{0x77});
  const std::vector<float> values(x_rows * inputs, 1.0F);
  std::vector<float> sums(x_rows * outputs);
  const ConstMatrix x{values.data(), x_rows, inputs, inputs};
  const Matrix y{sums.data(), x_rows, outputs, outputs};
  while (state.KeepRunning()) {
    const std::byte* data = weights() + kFileAlignment;
    for (std::uint64_t matrix = 0; matrix < matrices; ++matrix) {
      EncodedRows all{format.codec, {}, columns, 0, rows, 0, columns};
      for (std::size_t plane = 0; plane < planes.size(); ++plane) {
        all.planes[plane] = std::exchange(data, data + planes[plane].bytes_of(0, rows, columns).bytes);
      }
      if (is_scattered) all.planes[planes.size() - 1] = reinterpret_cast<const std::byte*>(groups.data());
      if (orientation == Orientation::kInOut) {
        all.planes[2] = symmetric_zeros.data();
        multiply_add_rounding(x, {&all, 1}, y, usable_cores());
      } else if (takes_rounded(*format.codec)) {
        multiply_add(RoundedMatrix(x, usable_cores(), format.codec->integer_inputs().evens_first), {&all, 1}, y,
                     usable_cores());
      } else {
        multiply_add(x, {&all, 1}, orientation, y, usable_cores());
      }
    }
  }
  state.SetBytesProcessed(state.iterations() * matrices * bytes);
  state.counters["products"] = {static_cast<double>(matrices * x_rows * inputs * outputs),
                                benchmark::Counter::kIsIterationInvariantRate};
}

const bool kHasLayouts = [] {
  using enum Codes;
  using enum DType;
  const auto add_for = [](const char* name, const auto& format_for, Orientation orientation) {
    benchmark::RegisterBenchmark(name, layout, format_for, orientation)
        ->Args({1, 2048, 2048})
        ->Args({1, 2048, 8192})
        ->Args({1, 8192, 2048})
        ->Args({128, 2048, 8192})
        ->UseRealTime();
  };
  const auto add = [&](const char* name, StorageFormat format, Orientation orientation = Orientation::kOutIn) {
    add_for(name, [format](std::int64_t /*inputs*/) { return format; }, orientation);
  };
  add("layout/Q4_K", block_format(BlockType::kQ4K));
  add("layout/Q8_0", block_format(BlockType::kQ80));
  add("layout/block_fp8", grouped_format({kFloat8E4M3, 8, kF32, 128, 128}));
  add("layout/row_fp8", grouped_format({kFloat8E4M3, 8, kBF16}));
  add("layout/int8", grouped_format({kInt8, 8, kBF16}));
  add("layout/packed", grouped_format({kPacked, 4, kBF16, 1, 128}));
  add("layout/MXFP4", grouped_format({kE2M1, 4, kF8E8M0, 1, 32}));
  add("layout/NVFP4", grouped_format({kE2M1, 4, kF8E4M3, 1, 16, Zeros::kNone, Factor::kDivisor}));
  add("layout/NF4", grouped_format({kNormalFloat4, 4, kF32, 1, 64}));
  add("layout/GPTQ", transposed_format({}), Orientation::kInOut);
  add("layout/8_bit_GPTQ", transposed_format({Packing::kGptq, 8}), Orientation::kInOut);
  const auto in_act_order = [](std::int64_t inputs) {
    return transposed_format({Packing::kGptq, 4, kF16, kWholeDimension, inputs / 128});
  };
  const auto packed_in_act_order = [](std::int64_t inputs) {
    return grouped_format({kPacked, 4, kBF16, 1, kWholeDimension, Zeros::kNone, Factor::kNone, inputs / 128});
  };
  add_for("layout/packed_act_order", packed_in_act_order, Orientation::kOutIn);
  add_for("layout/act_order", in_act_order, Orientation::kInOut);
  add("layout/AWQ", transposed_format({Packing::kAwq}), Orientation::kInOut);
  return true;
}();

}  // namespace

BENCHMARK_MAIN();
