// steps.h, snapshot.h, internal/snapshot_keys.h and internal/work_folder.h.
#include "headrace/steps.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "headrace/internal/snapshot_keys.h"
#include "headrace/internal/work_folder.h"
#include "headrace/snapshot.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

void bind_counters(nb::module_& module) {
  nb::enum_<Applied>(module, "Applied")
      .value("nothing", Applied::kNothing)
      .value("part", Applied::kPart)
      .value("all", Applied::kAll);
  nb::class_<Steps>(module, "Steps")
      .def(nb::init<std::shared_ptr<Ranks>, TrainingConfig, std::optional<Offload>>(), "ranks"_a, "config"_a,
           "offload"_a.none())
      .def_rw("micro_steps", &Steps::micro_steps)
      .def_rw("global_steps", &Steps::global_steps)
      .def_rw("global_samples", &Steps::global_samples)
      .def_rw("skipped_steps", &Steps::skipped_steps)
      .def_rw("has_partial_gradients", &Steps::has_partial_gradients)
      .def_rw("chosen_boundary", &Steps::chosen_boundary)
      .def_prop_ro("expects_repeats", &Steps::expects_repeats)
      .def_prop_ro("is_boundary", &Steps::is_boundary)
      .def_prop_ro("loss_scale", &Steps::loss_scale)
      .def_prop_ro("gradient_norm", &Steps::gradient_norm)
      .def_prop_ro("iteration", &Steps::iteration)
      .def(
          "step",
          [](Steps& steps, std::function<double()> own_squares, std::function<void(float)> apply,
             std::function<void()> publish, std::function<void()> discard, std::function<Applied()> applied) {
            const Update update{std::move(own_squares), std::move(apply), std::move(publish), std::move(discard),
                                std::move(applied)};
            const nb::gil_scoped_release released;
            return steps.step(update);
          },
          "own_squares"_a, "apply"_a, "publish"_a, "discard"_a, "applied"_a)
      .def("check_whole", &Steps::check_whole)
      .def("is_repeat", &Steps::is_repeat, "loss"_a, "is_begun_again"_a)
      .def("forget_gradients", &Steps::forget_gradients)
      .def("manifest_for_saving", &Steps::manifest_for_saving, "shapes"_a, "has_gradient"_a, "losses"_a,
           "is_interrupted"_a, WithoutGil())
      .def("factor_for_gradients", &Steps::factor_for_gradients, "manifest"_a)
      .def("begin_load", &Steps::begin_load)
      .def("end_load", &Steps::end_load, "manifest"_a, "with_gradients"_a)
      .def("restore_counters", &Steps::restore_counters, "manifest"_a)
      .def("restore_loss_scale", &Steps::restore_loss_scale, "manifest"_a);
}

void bind_snapshot_keys(nb::module_& module) {
  module.attr("SNAPSHOT_FILE_BYTES") = kSnapshotFileBytes;
  module.attr("OBJECTS_KEY") = kObjectsKey;
  module.def("weight_key", &weight_key, "parameter"_a);
  module.def("gradient_key", &gradient_key, "parameter"_a);
  module.def("buffer_key", &buffer_key, "buffer"_a);
  nb::class_<OptimizerEntry>(module, "OptimizerEntry")
      .def(nb::init<std::string, std::string, bool>(), "parameter"_a, "name"_a, "is_sliced"_a)
      .def_ro("parameter", &OptimizerEntry::parameter)
      .def_ro("name", &OptimizerEntry::name)
      .def_ro("is_sliced", &OptimizerEntry::is_sliced);
  module.def("optimizer_key", &optimizer_key, "entry"_a);
  module.def("parse_optimizer_key", &parse_optimizer_key, "key"_a);
}

void bind_snapshot(nb::module_& module) {
  nb::class_<SnapshotManifest>(module, "SnapshotManifest")
      .def_prop_ro("has_gradients", [](const SnapshotManifest& manifest) { return !manifest.progress.empty(); })
      .def_ro("shapes", &SnapshotManifest::shapes)
      .def_ro("accumulation_steps", &SnapshotManifest::accumulation_steps);
  module.def("check_readable", &check_readable, "name"_a, "values"_a, "dtype"_a, WithoutGil());
  module.def("replace_file", &replace_file, "path"_a, "write"_a);
  module.def(
      "save_snapshot",
      [](Ranks& ranks, const std::filesystem::path& root, const std::string& tag, bool make_latest,
         const SnapshotManifest& manifest, const nb::callable& write_own) {
        save_snapshot(ranks, root, tag, make_latest, manifest,
                      [&](const std::filesystem::path& folder) { write_own(folder); });
      },
      "ranks"_a, "root"_a, "tag"_a, "make_latest"_a, "manifest"_a, "write_own"_a);
  nb::class_<Snapshot>(module, "Snapshot")
      .def_static("open_any", &Snapshot::open_any, "ranks"_a, "root"_a, "tag"_a.none())
      .def("check_shapes", &Snapshot::check_shapes, "shapes"_a)
      .def_prop_ro("folder", &Snapshot::folder)
      .def_prop_ro("manifest", &Snapshot::manifest)
      .def_prop_ro("own", &Snapshot::own)
      .def("tensor", nb::overload_cast<const std::string&, const Shape&>(&Snapshot::tensor, nb::const_), "key"_a,
           "shape"_a)
      .def("slice", &Snapshot::slice, "key"_a, "shape"_a, "first"_a, "end"_a);
}

}  // namespace

void bind_steps(nb::module_& module) {
  bind_snapshot_keys(module);
  bind_snapshot(module);
  bind_counters(module);
}

}  // namespace headrace::binding
