// weight_store.h.
#include "headrace/weight_store.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "gemm.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "headrace/internal/records.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

// The engine trusts its pointers, so their sizes are checked here.
void* data_for(const Buffer& buffer, std::int64_t count, DType dtype) {
  if (buffer.nbytes() == static_cast<std::size_t>(count * element_bytes(dtype))) return buffer.data();
  throw ArgumentError("A tensor's size does not match the weight that it is used with. Check its shape.");
}

void multiply(const Weight& weight, const Buffer& x, const View& view, const std::optional<Buffer>& bias,
              const Buffer& y, DType dtype, int threads, nb::handle blas) {
  const std::int64_t inputs = view.sizes.at(0);
  const std::int64_t outputs = view.sizes.at(1);
  const auto rows = static_cast<std::int64_t>(y.size()) / std::max<std::int64_t>(outputs, 1);
  PythonGemm gemm(blas);
  const nb::gil_scoped_release released;
  weight.multiply({data_for(x, rows * inputs, dtype), dtype, rows, inputs}, view,
                  {bias ? data_for(*bias, outputs, dtype) : nullptr, dtype, 1, outputs},
                  {data_for(y, rows * outputs, dtype), dtype, rows, outputs}, on(threads, &gemm));
}

void gather(const Weight& weight, const Buffer& indices, const Buffer& destination, DType dtype, int threads) {
  const Shape& shape = weight.layout().shape;
  const std::int64_t entry_values = element_count(Shape(shape.begin() + (shape.empty() ? 0 : 1), shape.end()));
  const auto count = static_cast<std::int64_t>(indices.size());
  const nb::gil_scoped_release released;
  weight.gather({static_cast<const std::int64_t*>(data_for(indices, count, DType::kI64)), indices.size()},
                data_for(destination, count * entry_values, dtype), dtype, on(threads));
}

nb::object with_leases(WeightStore& store, const std::vector<Request>& wanted, int threads, const nb::callable& use) {
  nb::object result;
  const nb::gil_scoped_release released;
  store.with_leases(lease_requests(wanted), on(threads), [&](const std::vector<Lease>& leases) {
    const nb::gil_scoped_acquire gil;
    nb::list views;
    for (const Lease& lease : leases) {
      const nb::capsule owner(new Lease(lease), [](void* held) noexcept { delete static_cast<Lease*>(held); });
      views.append(memory_view(lease.bytes().data(), lease.bytes().size(), owner));
    }
    result = use(views);
  });
  return result;
}

}  // namespace

void bind_weight_store(nb::module_& module) {
  nb::class_<Extent>(module, "Extent")
      .def_ro("offset", &Extent::offset)
      .def_ro("bytes", &Extent::bytes)
      .def_prop_ro("file", [](const Extent& extent) { return std::optional(extent.source->file()); });
  nb::class_<File>(module, "File")
      .def_static(
          "open", [](const std::filesystem::path& path) { return local_file_system().open(path); }, "path"_a)
      .def_prop_ro("path", &File::path)
      .def("is_replaced", &File::is_replaced)
      .def("check_unchanged", &File::check_unchanged)
      .def_prop_ro("size_bytes", &File::size_bytes);
  module.def("file_extent", &file_extent, "file"_a, "offset"_a, "bytes"_a);
  module.def("extent_of", &extent_of, "tensor"_a);
  module.def(
      "memory_extent",
      [](const Buffer& memory) { return memory_extent(bytes_of(memory), std::make_shared<Buffer>(memory)); },
      "memory"_a);

  nb::class_<StoredRows>(module, "StoredRows")
      .def(nb::init<StorageFormat, std::int64_t, std::vector<Extent>>(), "format"_a, "rows"_a, "planes"_a)
      .def_ro("format", &StoredRows::format, nb::rv_policy::copy)
      .def_ro("rows", &StoredRows::rows)
      .def_ro("planes", &StoredRows::planes, nb::rv_policy::copy);
  module.def("record_of", &record_of, "shape"_a, "format"_a, "extents"_a);
  module.def(
      "extents_of",
      [](const std::vector<StoredRows>& parts, StorageFormat format) { return extents_of(parts, format); }, "record"_a,
      "format"_a);

  nb::class_<StoreStats>(module, "StoreStats")
      .def_ro("budget_bytes", &StoreStats::budget_bytes)
      .def_ro("held_bytes", &StoreStats::held_bytes)
      .def_ro("peak_bytes", &StoreStats::peak_bytes)
      .def_ro("bytes_read", &StoreStats::bytes_read)
      .def_ro("bytes_written", &StoreStats::bytes_written)
      .def_ro("stall_seconds", &StoreStats::stall_seconds)
      .def_ro("prefetch_hits", &StoreStats::prefetch_hits)
      .def_ro("prefetch_misses", &StoreStats::prefetch_misses);

  module.def("total_stats", [](const std::vector<WeightStore>& stores) { return total_stats(stores); }, "stores"_a);

  nb::class_<Budget>(module, "Budget", nb::is_weak_referenceable())
      .def(nb::init<std::uint64_t>(), "bytes"_a)
      .def_static("by_default", &Budget::by_default)
      .def_prop_ro("bytes", &Budget::bytes)
      .def("stats", &Budget::stats)
      .def(
          "__eq__",
          [](const Budget& budget, nb::handle other) {
            return nb::isinstance<Budget>(other) && budget == nb::cast<const Budget&>(other);
          },
          "other"_a.none())
      .def("__hash__", &Budget::bytes);

  nb::class_<View>(module, "View").def(nb::init<Shape, Shape, std::int64_t>(), "sizes"_a, "strides"_a, "offset"_a);

  nb::class_<Weight>(module, "Weight")
      .def_prop_ro("layout", &Weight::layout, nb::rv_policy::copy)
      .def("can_multiply", &Weight::can_multiply, "view"_a)
      .def("multiply", &multiply, "x"_a, "view"_a, "bias"_a.none(), "y"_a, "dtype"_a, "threads"_a, "blas"_a)
      .def("gather", &gather, "indices"_a, "destination"_a, "dtype"_a, "threads"_a)
      .def(
          "read",
          [](const Weight& weight, std::int64_t first, const Buffer& destination, DType dtype, int threads) {
            const auto count = static_cast<std::int64_t>(destination.nbytes()) / element_bytes(dtype);
            weight.read(first, count, destination.data(), dtype, on(threads));
          },
          "first"_a, "destination"_a, "dtype"_a, "threads"_a, WithoutGil());

  module.def("standalone_weight", &standalone_weight, "shape"_a, "format"_a, "extents"_a);
  module.def("standalone_record", &standalone_record, "shape"_a, "format"_a, "record"_a);

  nb::class_<WeightStore>(module, "WeightStore")
      .def(
          "__init__",
          [](WeightStore* self, const std::variant<std::uint64_t, Budget>& budget, IoMode io,
             const std::optional<std::filesystem::path>& offload_dir, bool exact) {
            StoreOptions options{.io = io, .offload_dir = offload_dir.value_or(""), .exact = exact};
            if (const auto* const shared = std::get_if<Budget>(&budget)) {
              options.budget = *shared;
            } else {
              options.budget_bytes = std::get<std::uint64_t>(budget);
            }
            new (self) WeightStore(options);
          },
          "budget"_a, "io"_a = IoMode::kAuto, "offload_dir"_a = nb::none(), "exact"_a = false)
      .def("add", &add_record, "layout"_a, "record"_a)
      .def(
          "add_converted",
          [](WeightStore& store, const WeightLayout& layout, const Weight& source, int threads) {
            const Conversion conversion = store.add_converted(layout, source, on(threads));
            return std::pair(conversion.weight, conversion.clamped);
          },
          "layout"_a, "source"_a, "threads"_a, WithoutGil())
      .def(
          "add_edited",
          [](WeightStore& store, const WeightLayout& layout, const Weight& source, std::int64_t first, std::int64_t end,
             const nb::callable& edit, int threads) {
            const auto call = [&](std::int64_t from, std::span<std::byte> values) {
              const nb::gil_scoped_acquire gil;
              edit(from, memory_view(values.data(), values.size()));
            };
            return store.add_edited(layout, source, first, end, call, on(threads));
          },
          "layout"_a, "source"_a, "first"_a, "end"_a, "edit"_a, "threads"_a, WithoutGil())
      .def(
          "load_resident", [](WeightStore& store, nb::handle progress) { store.load_resident(progress_to(progress)); },
          "progress"_a = nb::none(), WithoutGil())
      .def("with_leases", &with_leases, "requests"_a, "threads"_a, "use"_a)
      .def_prop_ro("budget", &WeightStore::budget)
      .def_prop_ro("shared_budget", [](const WeightStore& store) { return store.options().budget; })
      .def_prop_ro("io", [](const WeightStore& store) { return store.options().io; })
      .def_prop_ro("offload_dir", [](const WeightStore& store) { return store.options().offload_dir; })
      .def_prop_ro("exact", [](const WeightStore& store) { return store.options().exact; })
      .def("stats", &WeightStore::stats);
}

}  // namespace headrace::binding
