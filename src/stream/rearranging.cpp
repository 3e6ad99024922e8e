#include "headrace/internal/rearranging.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <limits>
#include <mutex>

#include "base/arithmetic.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/tiles.h"
#include "kernels/strided_copy.h"

namespace headrace::internal {
namespace {

// Copying this many unwanted bytes from the page cache costs about as much as another system call.
constexpr std::int64_t kLargestSkippedBytes = 2 << 10;
// Copying a weight to a file and reading that costs about as much as this many passes over the weight.
constexpr std::uint64_t kPassesPerCopy = 4;
constexpr std::uint64_t kLeastScratchBytes = 256 * kKiB;

const ArrangedSource& source_of(const ArrangedSources& sources, std::int64_t number) {
  const auto found = sources.find(number);
  if (found == sources.end()) throw ArgumentError(fmt::format("An arrangement lacks its source {}. Pass it.", number));
  return found->second;
}

// The extents that hold a range of the bytes of `extents`.
std::vector<Extent> cut(const std::vector<Extent>& extents, std::uint64_t offset, std::uint64_t bytes) {
  std::vector<Extent> parts;
  for (const Extent& extent : extents) {
    const std::uint64_t skipped = std::min(offset, extent.bytes);
    const std::uint64_t taken = std::min(bytes, extent.bytes - skipped);
    if (taken > 0) parts.push_back({extent.source, extent.offset + skipped, taken});
    offset -= skipped;
    bytes -= taken;
  }
  if (bytes > 0) throw RangeError("An arrangement reaches beyond the extents of its source. Check the shapes.");
  return parts;
}

// Turns the sources that are weights into extents, from which parts of rows can be read.
void copy_weights_to_file(ArrangedSources& sources, DType dtype, const StoreOptions& options,
                          std::uint64_t buffer_bytes) {
  FileSystem& file_system = options.file_system != nullptr ? *options.file_system : local_file_system();
  const std::shared_ptr<WritableFile> file = file_system.create_unnamed(options.offload_dir);
  const int width = element_bytes(dtype);
  const std::int64_t step = static_cast<std::int64_t>(buffer_bytes) / width;
  std::vector<std::byte> buffer(buffer_bytes);
  std::uint64_t end = 0;
  for (auto& [number, source] : sources) {
    if (!source.weight) continue;
    const std::uint64_t start = end;
    const std::int64_t total = element_count(source.shape);
    for (std::int64_t first = 0; first < total; first += step) {
      const std::int64_t count = std::min(step, total - first);
      source.weight->read(first, count, buffer.data(), dtype, {});
      file->write(end, std::span(buffer).first(count * width), Transfer::kBuffered);
      end += count * width;
    }
    source = {source.shape, {dtype}, {file_extent(file, start, end - start)}};
  }
}

// Copies ranges of arrangements' blocks out of their sources.
class BlockReader {
 public:
  BlockReader(ArrangedSources sources, DType dtype, std::uint64_t scratch_bytes)
      : sources_(std::move(sources)),
        dtype_(dtype),
        width_(element_bytes(dtype)),
        scratch_values_(static_cast<std::int64_t>(scratch_bytes) / width_) {
    // A weight reads a whole panel for any part of it, so skipping values within one would only read it again.
    const bool skips = std::ranges::all_of(sources_, [&](const auto& entry) { return is_plain(entry.second); });
    largest_gap_ = skips ? kLargestSkippedBytes / width_ : std::numeric_limits<std::int64_t>::max();
  }

  // `depth` counts the calls above this one that are using a scratch buffer.
  void read(const Arrangement& block, std::int64_t first, std::int64_t count, std::byte* destination,
            std::size_t depth = 0) {
    if (const std::optional<std::int64_t> number = block.source()) {
      return read_source(source_of(sources_, *number), first, count, destination);
    }
    std::vector<Arrangement::Piece> pieces = block.pieces_within(first, first + count);
    if (pieces.empty()) std::memset(destination, 0, count * width_);
    for (Arrangement::Piece& piece : pieces) {
      piece.place.offset -= first;
      copy(piece.from, std::move(piece.place), destination, depth);
    }
  }

 private:
  bool is_plain(const ArrangedSource& source) const { return !source.weight && source.format == StorageFormat{dtype_}; }

  void read_source(const ArrangedSource& source, std::int64_t first, std::int64_t count, std::byte* destination) {
    if (source.weight) return source.weight->read(first, count, destination, dtype_, {});
    if (is_plain(source)) {
      for (const Extent& part : cut(source.extents, first * width_, count * width_)) {
        part.source->read_at_least(part.offset, {destination, part.bytes}, part.bytes, Transfer::kBuffered);
        destination += part.bytes;
      }
      return;
    }
    if (!casting_ || casting_->first != &source) {
      casting_.emplace(&source, standalone_weight(source.shape, source.format, source.extents));
    }
    casting_->second.read(first, count, destination, dtype_, {});
  }

  // Reads the runs that hold a tile of the view into scratch, one after another, and spreads their values from there.
  void copy(const Arrangement& values, View to, std::byte* destination, std::size_t depth) {
    View from = values.view();
    simplify(from, to);
    if (from.strides == Shape{1} && to.strides == Shape{1}) {
      return read(values, from.offset, from.sizes.front(), destination + to.offset * width_, depth);
    }
    Shape packed = from.strides;
    std::size_t outer_dims = 0;  // Those whose entries are read apart.
    std::int64_t span = 1;
    for (std::size_t dim = packed.size(); dim-- > 0;) {
      if (outer_dims == 0 && from.strides[dim] - span > largest_gap_) outer_dims = dim + 1;
      if (outer_dims > 0) packed[dim] = span;
      span += (from.sizes[dim] - 1) * packed[dim];
    }
    if (scratch_.size() <= depth) scratch_.resize(depth + 1);
    std::vector<std::byte>& scratch = scratch_[depth];
    if (scratch.empty()) scratch.reserve(scratch_values_ * width_);  // Growing would hold two buffers at once.
    scratch.resize(std::max<std::size_t>(scratch.size(), std::min(span, scratch_values_) * width_));
    for (const Box& box : tiles(from.sizes, {&packed, 1}, scratch_values_)) {
      const View tile = part_of(from, box);
      const View held{tile.sizes, packed};
      View run = tile;
      std::fill_n(run.sizes.begin(), outer_dims, 1);
      for_each_entry(tile, held, outer_dims, [&, length = span_of(run)](std::int64_t at, std::int64_t place) {
        read(values, at, length, scratch.data() + place * width_, depth + 1);
        return true;
      });
      const View target = part_of(to, box);
      strided_copy(tile.sizes, scratch.data(), packed, destination + target.offset * width_, target.strides, width_);
    }
  }

  ArrangedSources sources_;
  DType dtype_;
  int width_;
  std::int64_t scratch_values_;
  std::int64_t largest_gap_ = 0;
  std::deque<std::vector<std::byte>> scratch_;  // By depth.
  // The last source that needed a cast. Each has a store, so only one is kept open.
  std::optional<std::pair<const ArrangedSource*, Weight>> casting_;
};

// The most values up to `most` that are whole entries of some dimension, so that no window cuts a matrix that fits.
std::int64_t whole_entries(const Shape& shape, std::int64_t most) {
  std::int64_t entry = 1;
  for (std::size_t dim = shape.size(); dim > 0 && entry * shape[dim - 1] <= most; --dim) entry *= shape[dim - 1];
  return most / entry * entry;
}

// The bytes of an arrangement. It keeps the window of them that was asked for last.
class RearrangedBytes final : public WeightSource {
 public:
  RearrangedBytes(const Arrangement& arrangement, BlockReader reader, int width, std::uint64_t window_bytes)
      : block_(arrangement.contiguous()),
        width_(width),
        count_(element_count(block_.view().sizes)),
        window_values_(whole_entries(block_.view().sizes, static_cast<std::int64_t>(window_bytes) / width)),
        reader_(std::move(reader)) {}

  void read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                     Transfer /*transfer*/) const override {
    const std::scoped_lock lock(mutex_);
    for (std::size_t done = 0; done < needed_bytes;) {
      const auto at = static_cast<std::int64_t>(offset + done);
      const std::int64_t first = at / width_ / window_values_ * window_values_;
      if (window_first_ != first) fill_window(first);
      const auto rest = std::span(window_).subspan(at - first * width_);
      const std::size_t bytes = std::min(rest.size(), needed_bytes - done);
      std::memcpy(buffer.data() + done, rest.data(), bytes);
      done += bytes;
    }
  }

  // This keeps the store from reading ahead on several threads, which would ask for the windows out of order.
  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const override { return true; }

 private:
  void fill_window(std::int64_t first) const {
    const std::int64_t count = std::min(window_values_, count_ - first);
    window_first_.reset();
    window_.resize(count * width_);
    reader_.read(block_, first, count, window_.data());
    window_first_ = first;
  }

  Arrangement block_;
  int width_;
  std::int64_t count_;
  std::int64_t window_values_;
  mutable std::mutex mutex_;
  mutable BlockReader reader_;
  mutable std::vector<std::byte> window_;
  mutable std::optional<std::int64_t> window_first_;
};

}  // namespace

std::optional<std::vector<Extent>> extents_in_place(const Arrangement& arrangement, const ArrangedSources& sources) {
  if (sources.empty()) return std::nullopt;
  const Shape& shape = arrangement.view().sizes;
  const StorageFormat format = sources.begin()->second.format;
  const std::int64_t columns = row_length(format, shape);
  for (const auto& [number, source] : sources) {
    const bool keeps_scales = is_plain(format) || row_length(format, source.shape) == columns;
    if (source.weight || source.format != format || !keeps_scales) return std::nullopt;
  }
  if (element_bits(format.dtype) % 8 != 0 || !encoding_of(format).is_row_by_row()) return std::nullopt;
  const auto runs = arrangement.runs(std::max(sources.size(), stored_bytes(format, shape) / kLeastMeanRunBytes));
  if (!runs) return std::nullopt;
  const std::int64_t unit = unit_values(format, shape);
  const std::uint64_t unit_bytes = stored_row_bytes(format, unit);
  std::vector<Extent> extents;
  for (const Arrangement::Run& run : *runs) {
    if (run.first % unit != 0 || run.count % columns != 0) return std::nullopt;
    const std::vector<Extent>& whole = source_of(sources, run.source).extents;
    for (Extent& part : cut(whole, run.first / unit * unit_bytes, run.count / unit * unit_bytes)) {
      if (part.bytes % stored_row_bytes(format, columns) != 0) return std::nullopt;
      extents.push_back(std::move(part));
    }
  }
  return extents;
}

Weight rearranged(const Arrangement& arrangement, ArrangedSources sources, DType dtype, const WeightStore* store) {
  const Shape& shape = arrangement.view().sizes;
  if (dtype == DType::kF4) dtype = DType::kU8;  // Shapes count pairs of such values, which are bytes.
  if (element_count(shape) == 0) return standalone_weight(shape, {dtype}, {});
  const std::uint64_t budget_bytes = store != nullptr ? store->stats().budget_bytes : 0;
  // Scratch holds two panels of a store with this budget, so that few of them are read twice.
  const std::uint64_t scratch_bytes = std::clamp(budget_bytes / 16, kLeastScratchBytes, 8 * kMiB);
  // For a small result, the page faults of a store that streams would cost more than the values do.
  if (stored_bytes({dtype}, shape) <= kLeastScratchBytes) {
    const auto values = std::make_shared<std::vector<std::byte>>(stored_bytes({dtype}, shape));
    BlockReader(std::move(sources), dtype, scratch_bytes)
        .read(arrangement.contiguous(), 0, element_count(shape), values->data());
    return standalone_weight(shape, {dtype}, {memory_extent(*values, values)});
  }
  const std::uint64_t matrix_bytes = arrangement.transposed_values() * element_bytes(dtype);
  const std::uint64_t window_bytes =
      matrix_bytes > 0 ? std::clamp(budget_bytes / 4, 4 * kMiB, 64 * kMiB) : scratch_bytes;
  std::uint64_t weight_values = 0;
  for (const auto& [number, source] : sources) weight_values += source.weight ? element_count(source.shape) : 0;
  const std::uint64_t values_read = divide_up(matrix_bytes, window_bytes) * element_count(shape);
  if (store != nullptr && weight_values > 0 && values_read > kPassesPerCopy * weight_values) {
    copy_weights_to_file(sources, dtype, store->options(), scratch_bytes);
  }
  auto bytes = std::make_shared<RearrangedBytes>(arrangement, BlockReader(std::move(sources), dtype, scratch_bytes),
                                                 element_bytes(dtype), window_bytes);
  // Nothing is read ahead or twice, so the store needs room for little more than a row.
  WeightStore passing({kMiB + 2 * stored_row_bytes({dtype}, row_length(shape))});
  return passing.add({"", shape, {dtype}, WeightUse::kLookup, dtype},
                     {{std::move(bytes), 0, stored_bytes({dtype}, shape)}});
}

}  // namespace headrace::internal
