#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <random>

#include "base/arithmetic.h"
#include "base/memory_limits.h"
#include "base/parallel.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/machine.h"
#include "headrace/internal/records.h"
#include "headrace/memory.h"
#include "io/huge_pages.h"

namespace headrace::internal {
namespace {

// Well beyond a processor's caches.
constexpr std::uint64_t kMostSampleBytes = 256 * kMiB;
// As a store reads: panels, on several threads.
constexpr std::uint64_t kRequestBytes = 4 * kMiB;
constexpr int kReaders = 4;
constexpr int kMostRuns = 5;
constexpr double kEnoughSeconds = 0.25;
// A use of a weight in transformers takes as long as so many steps of `time_an_interpreters_step`. That is 1.6 times
// what a tiny model shows, since each product leaves the processor's caches full of weights.
constexpr double kStepsPerWeight = 800;

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::max(std::chrono::duration<double>(Clock::now() - start).count(), 1e-9);
}

// The median of a few runs of `work`, which returns how much it has done.
template <typename Work>
double rate_of(Work work) {
  std::vector<double> rates;
  for (const auto first = Clock::now();
       std::ssize(rates) < kMostRuns && (rates.size() < 2 || seconds_since(first) < kEnoughSeconds);) {
    const auto start = Clock::now();
    const auto amount = static_cast<double>(work());
    rates.push_back(amount / seconds_since(start));
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

std::shared_ptr<HugePages> touched_memory(std::uint64_t bytes) {
  auto pages = std::make_shared<HugePages>(bytes);
  std::ranges::fill(pages->bytes(), std::byte{0});
  return pages;
}

// Each run goes on where the last one ended, so that a cache in the disk serves as little as it can.
double read_rate(const File& file, std::uint64_t file_bytes) {
  const std::uint64_t request = std::min(kRequestBytes, round_up(file_bytes, kDirectAlignment));
  const std::uint64_t places = std::max<std::uint64_t>(file_bytes / request, 1);
  const auto buffers = touched_memory(kReaders * request);
  std::atomic<std::uint64_t> next = 0;
  return rate_of([&] {
    const auto start = Clock::now();
    const std::uint64_t end = next + std::min(places, kMostSampleBytes / kRequestBytes);
    const auto read = [&](int reader) {
      std::uint64_t bytes = 0;
      do {
        bytes += file.read_some(next++ % places * request, buffers->bytes().subspan(reader * request, request),
                                Transfer::kDirect);
      } while (next < end && seconds_since(start) < kEnoughSeconds / 2);
      return bytes;
    };
    std::vector<std::future<std::uint64_t>> readers(kReaders);
    for (int reader = 0; reader < kReaders; ++reader) readers[reader] = std::async(std::launch::async, read, reader);
    std::uint64_t bytes = 0;
    for (auto& reader : readers) bytes += reader.get();
    return bytes;
  });
}

double read_rate_in(const std::filesystem::path& folder, std::uint64_t most_bytes) {
  const std::shared_ptr<WritableFile> file = local_file_system().create_unnamed(folder);
  const HugePages noise(kRequestBytes);  // A file system may compress zeros, or leave them out.
  std::minstd_rand random(std::random_device{}());
  std::ranges::generate(noise.bytes(), [&] { return static_cast<std::byte>(random()); });
  std::uint64_t bytes = 0;
  for (const auto start = Clock::now(); bytes == 0 || (bytes < most_bytes && seconds_since(start) < kEnoughSeconds);
       bytes += kRequestBytes) {
    file->write(bytes, noise.bytes(), Transfer::kDirect);
  }
  return read_rate(*file, bytes);
}

// Small allocations, look-ups by name and branches, as an interpreter and a dispatcher make them.
double time_an_interpreters_step() {
  constexpr std::uint32_t kSteps = 20'000;
  std::map<std::string, std::shared_ptr<std::uint32_t>> table;
  return 1 / rate_of([&] {
           for (std::uint32_t step = 0; step < kSteps; ++step) {
             table["a name of some length " + std::to_string(step * 2654435761U % 509)] =
                 std::make_shared<std::uint32_t>(step);
           }
           return kSteps;
         });
}

int compute_threads() {
  const char* const chosen = std::getenv("OMP_NUM_THREADS");
  const long count = chosen == nullptr ? 0 : std::strtol(chosen, nullptr, 10);
  return count > 0 && count < usable_cores() ? static_cast<int>(count) : usable_cores();
}

}  // namespace

MeasuredMachine::MeasuredMachine(MeasuringOptions options)
    : options_(std::move(options)),
      threads_(compute_threads()),
      sample_bytes_(std::max(std::min({options_.model_bytes, kMostSampleBytes, available_memory().bytes / 4}), kMiB)) {}

double MeasuredMachine::disk_bytes_per_second() {
  if (!disk_) {
    disk_ = options_.file ? read_rate(*options_.file, options_.file->size_bytes())
                          : read_rate_in(options_.folder, sample_bytes_);
  }
  return *disk_;
}

double MeasuredMachine::memory_bytes_per_second() {
  if (memory_) return *memory_;
  const auto memory = touched_memory(sample_bytes_);
  const std::uint64_t share = sample_bytes_ / threads_;
  return memory_.emplace(rate_of([&] {
    std::atomic<std::uint64_t> bytes = 0;
    run_in_parallel(threads_, [&](int part) {
      if (std::memchr(memory->bytes().data() + part * share, 1, share) == nullptr) bytes += share;
    });
    return bytes.load();
  }));
}

double MeasuredMachine::product_bytes_per_second(const WeightLayout& weight, std::int64_t tokens) {
  for (const auto& [format, known_tokens, rate] : products_) {
    if (format == weight.format && known_tokens == tokens) return rate;
  }
  // Zeros are values in every format, and take as long as any others.
  const Encoding& encoding = encoding_of(weight.format);
  const std::int64_t columns = row_length(weight.format, weight.shape);
  const auto row_bytes =
      std::max<std::uint64_t>(stored_bytes(weight.format, weight.shape) / (element_count(weight.shape) / columns), 1);
  const auto rows = static_cast<std::int64_t>(
      round_up(divide_up(std::min(sample_bytes_, 16 * kMiB), row_bytes), encoding.row_step()));
  const WeightLayout layout{"", {rows, columns}, weight.format};
  const std::uint64_t bytes = stored_bytes(layout.format, layout.shape);
  const std::uint64_t copies = std::max<std::uint64_t>(sample_bytes_ / bytes, 1);
  const auto memory = touched_memory(copies * (bytes + kMostPlanes * kDirectAlignment));
  WeightStore store({.budget_bytes = 64 * kMiB, .exact = options_.is_exact});
  std::vector<Weight> weights;
  for (std::uint64_t at = 0; weights.size() < copies;) {
    StoredRows part{layout.format, rows, {}};
    for (const Plane& plane : encoding.planes) {
      const std::uint64_t size = plane.bytes_of(0, rows, columns).bytes;
      part.planes.push_back(memory_extent(memory->bytes().subspan(at, size), memory));
      at += round_up(size, 64);
    }
    weights.push_back(add_record(store, layout, {part}));
  }
  // Formats that sum rows in bands rest as [inputs, outputs].
  const View view =
      encoding.rows_together > 1 ? View{{rows, columns}, {columns, 1}} : View{{columns, rows}, {1, columns}};
  if (!weights.front().can_multiply(view)) return memory_bytes_per_second();
  const std::vector<float> x(tokens * view.sizes[0], 1);
  std::vector<float> y(tokens * view.sizes[1]);
  const double rate = rate_of([&] {
    for (const Weight& each : weights) {
      each.multiply({x.data(), DType::kF32, tokens, view.sizes[0]}, view, {},
                    {y.data(), DType::kF32, tokens, view.sizes[1]}, {.threads = threads_, .may_round = true});
    }
    return copies * bytes;
  });
  products_.emplace_back(weight.format, tokens, rate);
  return rate;
}

double MeasuredMachine::seconds_per_weight() {
  if (!overhead_) overhead_ = kStepsPerWeight * time_an_interpreters_step();
  return *overhead_;
}

std::uint64_t memory_for_weights() { return page_cache_room(); }

}  // namespace headrace::internal
