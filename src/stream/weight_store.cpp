// Making a store, and adding weights to it: cutting them into panels.
#include "headrace/weight_store.h"

#include <fmt/format.h>

#include <algorithm>

#include "headrace/error.h"
#include "headrace/internal/quantizing.h"
#include "headrace/text.h"
#include "stream/read_values.h"

namespace headrace {
namespace {

using detail::Panel;
using detail::RowSource;
using detail::StoreAccess;
using detail::WeightState;

std::int64_t rows_so_far(const WeightState& weight) {
  return weight.panels.empty() ? 0 : weight.panels.back()->end_row();
}

Panel& append_panel(WeightState& weight, StorageFormat format, std::int64_t end_row) {
  const auto panel = std::make_shared<Panel>(weight.store->owner);
  panel->format = format;
  panel->first_row = rows_so_far(weight);
  panel->rows = end_row - panel->first_row;
  panel->bytes = panel->rows * stored_row_bytes(format, weight.columns);
  return *weight.panels.emplace_back(panel);
}

// Appends a panel of the size that the budget gives, and no further than `end_row`.
Panel& cut_panel(WeightState& weight, StorageFormat format, std::int64_t end_row) {
  const BudgetSplit& split = weight.store->budget().memory.split();
  return append_panel(weight, format, end_of_panel(split, weight.layout, format, rows_so_far(weight), end_row));
}

void append_stored(WeightState& weight, const RowSource& source) {
  const std::int64_t first_row = rows_so_far(weight);
  const std::int64_t end_row = first_row + source.rows();
  if (const auto contents = source.in_place()) {
    Panel& panel = append_panel(weight, source.format(), end_row);
    panel.is_borrowed = panel.is_ready = true;
    panel.home = source;
    panel.contents = *contents;
  }
  const StorageFormat format =
      source.format() == weight.layout.format ? format_in_memory(weight.layout) : source.format();
  while (rows_so_far(weight) < end_row) {
    Panel& panel = cut_panel(weight, format, end_row);
    panel.home = source.part(panel.first_row - first_row, panel.rows);
    if (format == source.format()) panel.bytes = panel.home.memory_bytes();
  }
}

// For rows that are still to be written.
void append_blank(WeightState& weight, std::int64_t end_row) {
  while (rows_so_far(weight) < end_row) cut_panel(weight, weight.layout.format, end_row);
}

void check_row_by_row(const WeightLayout& layout) {
  if (encoding_of(layout.format).is_row_by_row()) return;
  throw ArgumentError(fmt::format("{} cannot be given row by row as {}. Choose a plain dtype.", in_quotes(layout.name),
                                  encoding_of(layout.format).name));
}

void check_record(const WeightState& weight, std::span<const StoredRows> parts) {
  std::int64_t rows = 0;
  bool fits = true;
  for (const StoredRows& part : parts) {
    rows += part.rows;
    const std::vector<Plane>& planes = encoding_of(part.format).planes;
    const bool converts =
        part.format == weight.layout.format || can_cast(part.format.dtype, weight.layout.format.dtype);
    fits = fits && converts && part.rows >= 0 && part.planes.size() == planes.size();
    for (std::size_t i = 0; fits && i < planes.size(); ++i) {
      fits = part.planes[i].source && part.planes[i].bytes == planes[i].bytes_of(0, part.rows, weight.columns).bytes;
    }
  }
  if (fits && rows == weight.rows) return;
  throw ArgumentError(fmt::format("The extents of {} are not those of {} rows of {} values as {}. Check their sizes.",
                                  in_quotes(weight.layout.name), weight.rows, weight.columns,
                                  encoding_of(weight.layout.format).name));
}

Weight add_stored(const std::shared_ptr<WeightState>& weight, std::vector<StoredRows> parts) {
  for (StoredRows& part : parts) {
    if (part.rows > 0) append_stored(*weight, {std::move(part), weight->columns});
  }
  weight->store->add(*weight, {});
  return StoreAccess::weight(weight);
}

}  // namespace

WeightStore::WeightStore(const StoreOptions& options) : state_(std::make_shared<detail::StoreState>(options)) {}

Weight add_record(WeightStore& store, WeightLayout layout, std::vector<StoredRows> parts) {
  const auto weight = std::make_shared<WeightState>(StoreAccess::state(store), std::move(layout));
  check_record(*weight, parts);
  return add_stored(weight, std::move(parts));
}

Weight WeightStore::add(WeightLayout layout, const std::vector<Extent>& extents) {
  const auto weight = std::make_shared<WeightState>(state_, std::move(layout));
  check_row_by_row(weight->layout);
  const std::uint64_t row_bytes = std::max<std::uint64_t>(weight->row_bytes, 1);
  std::uint64_t bytes = 0;
  bool whole_rows = true;
  for (const Extent& extent : extents) {
    bytes += extent.bytes;
    whole_rows = whole_rows && extent.source && extent.bytes % row_bytes == 0;
  }
  if (!whole_rows || bytes != weight->rows * weight->row_bytes) {
    throw ArgumentError(
        fmt::format("{} has {} rows of {} bytes, but its extents hold {} bytes. Give extents of whole rows.",
                    in_quotes(weight->layout.name), weight->rows, weight->row_bytes, bytes));
  }
  return add_stored(weight, record_of(weight->layout.shape, weight->layout.format, extents));
}

Weight WeightStore::add(const TensorInfo& tensor, WeightUse use) {
  return add({tensor.name, tensor.shape, tensor.format, use}, {extent_of(tensor)});
}

Weight WeightStore::add(WeightLayout layout, const RowWriter& write_rows) {
  const auto weight = std::make_shared<WeightState>(state_, std::move(layout));
  check_row_by_row(weight->layout);
  append_blank(*weight, weight->rows);
  state_->add(*weight, write_rows);
  return StoreAccess::weight(weight);
}

Conversion WeightStore::add_converted(WeightLayout layout, const Weight& source, const Execution& execution) {
  if (layout.shape != source.layout().shape) {
    throw ArgumentError(fmt::format("{} has the shape {}, and cannot take the values of {}. Give it that shape.",
                                    in_quotes(layout.name), format_shape(layout.shape),
                                    format_shape(source.layout().shape)));
  }
  const StorageFormat format = layout.format;
  detail::Interrupts interrupts(execution.check_interrupt);
  std::uint64_t clamped = 0;
  const std::string name = layout.name;
  Weight weight = add(std::move(layout), [&](std::int64_t first_row, std::int64_t rows, std::span<std::byte> target) {
    try {
      clamped += source.read_as(format, first_row * (target.size() / rows), target, execution);
    } catch (const UnquantizableValue&) {
      throw UnquantizableValue(name);
    }
    interrupts.poll();
  });
  return {std::move(weight), clamped};
}

Weight WeightStore::add_edited(WeightLayout layout, const Weight& source, std::int64_t first, std::int64_t end,
                               const Edit& edit, const Execution& execution) {
  const detail::ValueRange range{first, end};
  return detail::add_edited(state_, std::move(layout), source, {&range, first < end ? 1U : 0U}, edit, execution);
}

Weight detail::add_edited(const std::shared_ptr<StoreState>& store, WeightLayout layout, const Weight& source,
                          std::span<const ValueRange> ranges, const WeightStore::Edit& edit,
                          const Execution& execution) {
  if (layout.shape != source.layout().shape || !is_plain(layout.format)) {
    throw ArgumentError(
        fmt::format("An edit of {} keeps its shape and has no scales. Correct the layout.", in_quotes(layout.name)));
  }
  WeightState& original = *StoreAccess::state(source);
  const DType dtype = layout.format.dtype;
  const auto weight = std::make_shared<WeightState>(store, std::move(layout));
  const std::int64_t columns = weight->columns;
  if (weight->rows > 0) detail::check_values(original, 0, 0, dtype);

  const auto ranges_in = [&](std::int64_t first_row, std::int64_t end_row) {
    return std::span(std::ranges::upper_bound(ranges, first_row * columns, {}, &ValueRange::end),
                     std::ranges::lower_bound(ranges, end_row * columns, {}, &ValueRange::first));
  };
  // Borrowed memory may change when its owner is done with it, so an edited weight keeps none.
  const auto can_share = [&](const Panel& panel) {
    return ranges_in(panel.first_row, panel.end_row()).empty() && !panel.is_borrowed &&
           holds_exactly(dtype, panel.format);
  };
  std::vector<std::int64_t> run_ends;  // Of the runs of rows that are copied.
  const auto copy_until = [&](std::int64_t row) {
    if (rows_so_far(*weight) < row) run_ends.push_back(row);
    append_blank(*weight, row);
  };
  for (const auto& panel : original.panels) {
    if (original.store != store || original.columns != columns || !can_share(*panel)) continue;
    copy_until(panel->first_row);
    weight->panels.push_back(panel);
  }
  copy_until(weight->rows);

  // One walk serves a whole run, so that each of the original's panels is read once, and ahead of its use.
  std::optional<detail::Walk> walk;
  const auto end_of = [&](std::int64_t row) -> std::int64_t { return divide_up(row * columns, original.columns); };
  detail::Interrupts interrupts(execution.check_interrupt);
  store->add(*weight, [&](std::int64_t first_row, std::int64_t rows, std::span<std::byte> target) {
    const std::int64_t start = first_row * columns;
    const bool splits_rows = columns % original.columns != 0;
    const std::int64_t run_end = splits_rows ? first_row + rows : *std::ranges::upper_bound(run_ends, first_row);
    if (!walk)
      walk.emplace(original, start / original.columns, end_of(run_end), detail::WalkOptions{.in_chunks = true},
                   execution);
    walk->visit_until(end_of(first_row + rows), [&](const detail::Rows& stored) {
      detail::copy_values(stored, start, rows * columns, target.data(), dtype);
    });
    if (first_row + rows == run_end) walk.reset();
    const int width = element_bytes(dtype);
    for (const ValueRange& range : ranges_in(first_row, first_row + rows)) {
      const std::int64_t from = std::max(range.first, start);
      edit(from, target.subspan((from - start) * width, (std::min(range.end, start + rows * columns) - from) * width));
    }
    interrupts.poll();
  });
  return StoreAccess::weight(weight);
}

void WeightStore::load_resident(const Progress& progress) { state_->load_resident(progress); }

StoreStats WeightStore::stats() const { return state_->stats(); }

Budget WeightStore::budget() const { return StoreAccess::budget(state_->shared_budget()); }

const StoreOptions& WeightStore::options() const { return state_->options(); }

}  // namespace headrace
