// Arrangements of encoded weights that are stored weights themselves, so that nothing has to be decoded for them.
#include <algorithm>
#include <utility>

#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/grouped_formats.h"
#include "headrace/internal/rearranging.h"

namespace headrace::internal {
namespace {

using Parts = std::vector<StoredRows>;
using Runs = std::vector<Arrangement::Run>;

bool is_same(const View& a, const View& b) {
  return a.sizes == b.sizes && a.strides == b.strides && a.offset == b.offset;
}

bool is_transposed(const StoredWeight& weight) {
  return weight.view && weight.shape.size() > 1 && is_same(*weight.view, transposed(row_major(weight.shape)));
}

// None if a block of some plane spans either end of the rows.
std::optional<StoredRows> rows_of(StoredRows part, std::int64_t first, std::int64_t rows, std::int64_t columns) {
  const auto can_cut = [&](std::int64_t step) {
    return first % step == 0 && (rows % step == 0 || first + rows == part.rows);
  };
  const Encoding& encoding = encoding_of(part.format);
  if (!can_cut(encoding.row_step())) return std::nullopt;
  const std::vector<Plane>& planes = encoding.planes;
  for (std::size_t i = 0; i < planes.size(); ++i) {
    if (planes[i].block_rows == kWholeDimension) continue;
    if (!can_cut(planes[i].block_rows)) return std::nullopt;
    const ByteRange range = planes[i].bytes_of(first, rows, columns);
    part.planes[i].offset += range.offset;
    part.planes[i].bytes = range.bytes;
  }
  part.rows = rows;
  return part;
}

// Appends the parts that hold `count` stored values of a weight from `first` on, which must be whole rows.
bool append_rows(const StoredWeight& weight, std::int64_t first, std::int64_t count, Parts& parts) {
  const std::int64_t columns = weight.shape.back();
  if (row_length(weight.format, weight.shape) != columns || first % columns != 0 || count % columns != 0) return false;
  std::int64_t skipped = first / columns;
  std::int64_t wanted = count / columns;
  for (const StoredRows& part : weight.parts) {
    const std::int64_t start = std::min(skipped, part.rows);
    const std::int64_t taken = std::min(wanted, part.rows - start);
    skipped -= start;
    wanted -= taken;
    if (taken == 0) continue;
    std::optional<StoredRows> rows = rows_of(part, start, taken, columns);
    if (!rows) return false;
    parts.push_back(*std::move(rows));
  }
  return wanted == 0;
}

std::optional<StoredRows> side_by_side(const Parts& halves) {
  if (halves.size() != 2) return std::nullopt;
  StoredRows both = halves.front();
  try {
    both.format = side_by_side_format(halves.front().format, halves.back().format);
  } catch (const ArgumentError&) {  // Only the codecs know which formats can be joined.
    return std::nullopt;
  }
  both.planes.insert(both.planes.end(), halves.back().planes.begin(), halves.back().planes.end());
  return both;
}

std::optional<Parts> parts_of_rows(const Runs& runs, const StoredSources& sources) {
  Parts parts;
  for (const Arrangement::Run& run : runs) {
    const StoredWeight& source = sources.at(run.source);
    if (source.view || !append_rows(source, run.first, run.count, parts)) return std::nullopt;
  }
  return parts;
}

// The shown rows of a transposed source are its stored columns, so only whole matrices can be taken from it. Each
// matrix of the result, which shows `rows`, is one of those, or two side by side.
std::optional<Parts> parts_of_transposes(const Runs& runs, const StoredSources& sources, std::int64_t rows) {
  Parts parts;
  Parts halves;
  for (const Arrangement::Run& run : runs) {
    const StoredWeight& source = sources.at(run.source);
    if (!is_transposed(source)) return std::nullopt;
    const std::int64_t own_rows = source.shape.back();
    const std::int64_t values = own_rows * source.shape.end()[-2];
    if (run.first % values != 0 || run.count % values != 0) return std::nullopt;
    for (std::int64_t first = run.first; first < run.first + run.count; first += values) {
      const bool is_left = halves.empty();
      if (own_rows == rows && is_left) {
        if (!append_rows(source, first, values, parts)) return std::nullopt;
        continue;
      }
      if (2 * own_rows != rows || !append_rows(source, first, values, halves)) return std::nullopt;
      if (is_left) continue;
      std::optional<StoredRows> both = side_by_side(std::exchange(halves, {}));
      if (!both) return std::nullopt;
      parts.push_back(*std::move(both));
    }
  }
  return parts;
}

std::optional<StoredWeight> weight_of(Shape shape, Parts parts) {
  const auto row_bytes = [&](const StoredRows& part) { return stored_row_bytes(part.format, shape.back()); };
  StorageFormat widest = std::ranges::max_element(parts, {}, row_bytes)->format;
  if (widest.codec == nullptr) widest = {DType::kF32};
  const auto converts = [](const StoredRows& part) { return can_cast(part.format.dtype, DType::kF32); };
  if (row_length(widest, shape) != shape.back() || !std::ranges::all_of(parts, converts)) return std::nullopt;
  return StoredWeight{"", std::move(shape), widest, std::move(parts)};
}

// For an arrangement whose rows are rows that the sources show.
std::optional<StoredWeight> of_shown_rows(const Arrangement& arrangement, const StoredSources& sources) {
  const Shape& shape = arrangement.view().sizes;
  const std::uint64_t bytes = stored_bytes(sources.begin()->second.format, shape);
  const std::optional<Runs> runs = arrangement.runs(std::max(sources.size(), bytes / kLeastMeanRunBytes));
  const auto has_such_rows = [&](const Arrangement::Run& run) {
    const Shape& shown = sources.at(run.source).shown_shape();
    return shown.size() > 1 && shown.back() == shape.back();
  };
  if (!runs || !std::ranges::all_of(*runs, has_such_rows)) return std::nullopt;
  if (std::optional<Parts> parts = parts_of_rows(*runs, sources)) return weight_of(shape, *std::move(parts));
  std::optional<Parts> parts = parts_of_transposes(*runs, sources, shape.end()[-2]);
  if (!parts) return std::nullopt;
  std::optional<StoredWeight> weight = weight_of(transposed(row_major(shape)).sizes, *std::move(parts));
  return weight ? std::optional(transposed(*std::move(weight))) : std::nullopt;
}

// What a contiguous copy was made of. Transposing the copy back would otherwise look like a run for every value.
Arrangement uncopied(const Arrangement& arrangement) {
  const Shape& shape = arrangement.view().sizes;
  if (!is_same(arrangement.view(), row_major(shape))) return arrangement;
  const std::vector<Arrangement::Piece> pieces = arrangement.pieces_within(0, element_count(shape));
  return pieces.size() == 1 && is_same(pieces.front().place, arrangement.view()) ? uncopied(pieces.front().from)
                                                                                 : arrangement;
}

}  // namespace

std::optional<StoredWeight> stored_in_place(const Arrangement& arrangement, const StoredSources& sources) {
  const Shape& shape = arrangement.view().sizes;
  const auto is_encoded = [](const auto& entry) { return entry.second.format.codec != nullptr; };
  if (shape.size() < 2 || element_count(shape) == 0 || std::ranges::none_of(sources, is_encoded)) return std::nullopt;
  if (std::optional<StoredWeight> weight = of_shown_rows(arrangement, sources)) return weight;
  const Arrangement original = uncopied(arrangement);
  std::optional<StoredWeight> weight = of_shown_rows(original.viewed(transposed(original.view())), sources);
  if (!weight) return std::nullopt;
  if (!weight->view) return transposed(*std::move(weight));
  return StoredWeight{"", std::move(weight->shape), weight->format, std::move(weight->parts)};
}

}  // namespace headrace::internal
