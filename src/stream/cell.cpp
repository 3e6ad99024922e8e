#include "headrace/internal/cell.h"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/heap.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/text.h"
#include "stream/interrupts.h"
#include "stream/weight_state.h"

namespace headrace::internal {
namespace {

// One mutex guards the contents of every cell, so that a fork can wait for it. Nothing else is locked under it, and so
// no weight may be destroyed under it. It is never destroyed, since cells may outlive static objects.
std::mutex& contents_mutex() {
  static std::mutex* const instance = [] {
    static auto* const made = new std::mutex;
    const auto unlock = [] { made->unlock(); };
    pthread_atfork([] { made->lock(); }, unlock, unlock);
    return made;
  }();
  return *instance;
}

CellId new_id() {
  static std::atomic<CellId> next = 0;
  return next++;
}

std::int64_t count_of(std::span<const std::byte> values, DType dtype) {
  return std::ssize(values) / element_bytes(dtype);
}

void check_range(const WeightLayout& layout, std::int64_t first, std::int64_t end) {
  if (first >= 0 && first <= end && end <= element_count(layout.shape)) return;
  throw RangeError(fmt::format("{} has {} values, so those from {} to {} cannot be edited. Check the range.",
                               in_quotes(layout.name), element_count(layout.shape), first, end));
}

}  // namespace

Cell::Cell(WeightStore store, const WeightLayout& layout, Contents contents)
    : store_(std::move(store)), layout_(layout), contents_(std::move(contents)), id_(new_id()) {}

Cell::Contents Cell::contents() const {
  const std::lock_guard lock(contents_mutex());
  return contents_;
}

Cell::Version Cell::version() const {
  const std::lock_guard lock(contents_mutex());
  return contents_.version;
}

Weight Cell::weight() const {
  if (std::optional<Weight> weight = contents().weight) return *std::move(weight);
  throw ArgumentError(
      fmt::format("The values of {} change where they rest, so its cell has no weight. Ask their owner for them.",
                  in_quotes(layout_.name)));
}

std::shared_ptr<Cell> Cell::fork() const { return std::make_shared<Cell>(store_, layout_, contents()); }

std::shared_ptr<Cell> Cell::successor(const Shape& shape, std::span<const std::byte> values, DType dtype,
                                      const Execution& execution) const {
  WeightLayout layout = layout_;
  layout.shape = shape;
  auto cell = std::make_shared<Cell>(store_, layout, contents());
  cell->commit(cell->holding(values, dtype, execution));
  return cell;
}

bool Cell::multiply(const ConstActivations& x, const View& view, const Bias& bias, const Activations& y,
                    const Execution& execution) const {
  const Weight matrix = weight();
  if (!matrix.can_multiply(view)) return false;
  std::vector<std::byte> row;
  if (bias.cell != nullptr) {
    row.resize(view.sizes[1] * element_bytes(x.dtype));
    bias.cell->weight().read(bias.first, view.sizes[1], row.data(), x.dtype, execution);
  }
  matrix.multiply(x, view, {bias.cell != nullptr ? row.data() : bias.data, x.dtype, 1, view.sizes[1]}, y, execution);
  return true;
}

bool Cell::multiply_groups(const ConstActivations& x, const View& stack, std::span<const std::int64_t> ends,
                           const Activations& y, const Execution& execution) const {
  if (stack.sizes.size() != 3 || std::ssize(ends) != stack.sizes[0] || ends.empty()) return false;
  if (ends.front() < 0 || ends.back() > x.rows || !std::ranges::is_sorted(ends)) return false;
  struct Group {
    View matrix;
    std::int64_t first_row;
    std::int64_t rows;
  };
  const Weight matrices = weight();
  std::vector<Group> groups;
  for (std::int64_t index = 0, row = 0; index < std::ssize(ends); row = ends[index++]) {
    if (ends[index] == row) continue;
    const View matrix{{stack.sizes[1], stack.sizes[2]},
                      {stack.strides[1], stack.strides[2]},
                      stack.offset + index * stack.strides[0]};
    if (!matrices.can_multiply(matrix)) return false;
    groups.push_back({matrix, row, ends[index] - row});
  }
  const std::int64_t span = (stack.sizes[1] - 1) * stack.strides[1] + (stack.sizes[2] - 1) * stack.strides[2] + 1;
  for (const Group& group : groups) matrices.prefetch(group.matrix.offset, group.matrix.offset + span);
  const auto* const inputs = static_cast<const std::byte*>(x.data);
  auto* const outputs = static_cast<std::byte*>(y.data);
  const std::int64_t input_bytes = x.columns * element_bytes(x.dtype);
  const std::int64_t output_bytes = y.columns * element_bytes(y.dtype);
  detail::Interrupts interrupts(execution.check_interrupt);
  for (const Group& group : groups) {
    matrices.multiply({inputs + group.first_row * input_bytes, x.dtype, group.rows, x.columns}, group.matrix, {},
                      {outputs + group.first_row * output_bytes, y.dtype, group.rows, y.columns}, execution);
    interrupts.poll();
  }
  std::fill(outputs + ends.back() * output_bytes, outputs + y.rows * output_bytes, std::byte{0});
  return true;
}

void Cell::edit(std::int64_t first, std::int64_t end, DType dtype, const WeightStore::Edit& change,
                const Execution& execution) {
  check_range(layout_, first, end);
  update(std::nullopt, execution,
         [&] { return store_.add_edited(edited_layout(dtype), weight(), first, end, change, execution); });
  trim_heap_after((end - first) * element_bytes(dtype));
}

void Cell::write(std::int64_t first, std::span<const std::byte> values, DType dtype, std::optional<Version> made_from,
                 const Execution& execution) {
  const std::int64_t end = first + count_of(values, dtype);
  check_range(layout_, first, end);
  const auto copy = [&](std::int64_t at, std::span<std::byte> part) {
    std::ranges::copy(values.subspan((at - first) * element_bytes(dtype), part.size()), part.begin());
  };
  update(made_from, execution, [&] {
    return end - first == element_count(layout_.shape)
               ? holding(values, dtype, execution)
               : store_.add_edited(edited_layout(dtype), weight(), first, end, copy, execution);
  });
}

void Cell::write_entries(std::span<const std::int64_t> entries, std::span<const std::byte> values, DType dtype,
                         std::optional<Version> made_from, const Execution& execution) {
  if (entries.empty() && values.empty()) return;
  const std::int64_t count = layout_.shape.empty() ? 0 : layout_.shape.front();
  const std::int64_t length = count == 0 ? 0 : element_count(layout_.shape) / count;
  if (std::ssize(values) != std::ssize(entries) * length * element_bytes(dtype) || length == 0 || entries.front() < 0 ||
      entries.back() >= count || std::ranges::adjacent_find(entries, std::greater_equal()) != entries.end()) {
    throw RangeError(fmt::format("{} bytes of {} cannot be {} entries of {}, in increasing order. Check their numbers.",
                                 values.size(), dtype_name(dtype), entries.size(), in_quotes(layout_.name)));
  }
  std::vector<detail::ValueRange> ranges;
  ranges.reserve(entries.size());
  for (const std::int64_t entry : entries) ranges.push_back({entry * length, (entry + 1) * length});
  const auto copy = [&](std::int64_t at, std::span<std::byte> part) {
    const std::int64_t place = std::ranges::lower_bound(entries, at / length) - entries.begin();
    std::ranges::copy(values.subspan((place * length + at % length) * element_bytes(dtype), part.size()), part.begin());
  };
  update(made_from, execution, [&] {
    return detail::add_edited(detail::StoreAccess::state(store_), edited_layout(dtype), weight(), ranges, copy,
                              execution);
  });
}

void Cell::replace(std::optional<Weight> weight, const Execution& execution) {
  if (weight && weight->layout().shape != layout_.shape) {
    throw ArgumentError(fmt::format("{} has the shape {}, and cannot take a weight of {}. Give it that shape.",
                                    in_quotes(layout_.name), format_shape(layout_.shape),
                                    format_shape(weight->layout().shape)));
  }
  const EditLock lock({id_}, execution);
  commit(std::move(weight));
}

void Cell::check_version(Version version) const {
  if (version == this->version()) return;
  throw ArgumentError(
      fmt::format("{} was edited in the middle of another edit of it, as by a signal handler. The inner edit stands, "
                  "and the outer one was not made. Edit the weight after the operation has returned.",
                  in_quotes(layout_.name)));
}

WeightLayout Cell::edited_layout(DType dtype) const {
  WeightLayout layout = layout_;
  layout.format = {dtype};
  layout.compute_dtype = dtype;
  return layout;
}

Weight Cell::holding(std::span<const std::byte> values, DType dtype, const Execution& execution) {
  if (std::ssize(values) != element_count(layout_.shape) * element_bytes(dtype)) {
    throw ArgumentError(fmt::format("{} bytes of {} cannot fill {} as {}. Check their shape.", values.size(),
                                    dtype_name(dtype), in_quotes(layout_.name), format_shape(layout_.shape)));
  }
  const std::int64_t row_bytes = row_length(layout_.shape) * element_bytes(dtype);
  return store_.add(edited_layout(dtype), [&](std::int64_t first_row, std::int64_t, std::span<std::byte> rows) {
    std::ranges::copy(values.subspan(first_row * row_bytes, rows.size()), rows.begin());
    if (first_row > 0 && execution.check_interrupt) execution.check_interrupt();
  });
}

void Cell::update(std::optional<Version> made_from, const Execution& execution, const std::function<Weight()>& make) {
  const EditLock lock({id_}, execution);
  const Version before = made_from.value_or(version());
  Weight made = make();
  check_version(before);
  commit(std::move(made));
}

// The old weight leaves in the parameter, after the mutex is free.
void Cell::commit(std::optional<Weight> weight) {
  const std::lock_guard lock(contents_mutex());
  contents_.lost_scales |= contents_.weight && !is_plain(contents_.weight->layout().format);
  std::swap(contents_.weight, weight);
  ++contents_.version;
}

}  // namespace headrace::internal
