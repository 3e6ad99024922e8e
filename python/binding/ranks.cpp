// ranks.h and shard.h.
#include "headrace/ranks.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "headrace/error.h"
#include "headrace/shard.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

// Each of its two connections is a function of the sends and the receives, as lists of (rank, memory). That begins
// them, and returns a function that waits for them and returns None, or (rank, timed_out).
class PythonCollective final : public Collective {
 public:
  using Wait = std::function<std::optional<Silence>()>;

  PythonCollective(int rank, int size, nb::callable foreground, nb::callable background)
      : rank_(rank),
        size_(size),
        foreground_(shared_object(std::move(foreground))),
        background_(shared_object(std::move(background))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::optional<Silence> exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    const nb::gil_scoped_acquire gil;
    return start(*foreground_, sends, receives)();
  }
  Wait start_exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    return start(*background_, sends, receives);
  }

 private:
  static Wait start(const nb::object& connection, std::span<const Send> sends, std::span<const Receive> receives) {
    const nb::gil_scoped_acquire gil;
    return [wait = shared_object(connection(listed(sends), listed(receives)))] {
      const nb::gil_scoped_acquire again;
      const auto silence = nb::cast<std::optional<std::pair<int, bool>>>((*wait)());
      return silence ? std::optional(Silence{silence->first, silence->second}) : std::nullopt;
    };
  }

  template <typename Transfer>
  static nb::list listed(std::span<const Transfer> transfers) {
    nb::list list;
    for (const Transfer& each : transfers)
      list.append(nb::make_tuple(each.rank, memory_view(each.bytes.data(), each.bytes.size())));
    return list;
  }

  int rank_;
  int size_;
  std::shared_ptr<nb::object> foreground_;
  std::shared_ptr<nb::object> background_;
};

// A unit whose memory the engine cannot reach, and which makes its own exchanges. The callbacks for a gather and for a
// reduction begin one, and return a function that ends it.
class ForeignUnit final : public Unit {
 public:
  explicit ForeignUnit(nb::tuple callbacks) : callbacks_(shared_object(std::move(callbacks))) {}

  void serve_gather(std::span<const int> ranks, Transfers& transfers) override { begin(0, ranks, transfers); }
  void serve_reduction(std::span<const int> ranks, Transfers& transfers) override { begin(1, ranks, transfers); }
  void release() override {
    const nb::gil_scoped_acquire gil;
    (*callbacks_)[2]();
  }
  bool overlaps() const override { return true; }

  std::size_t number = 0;

 private:
  void begin(int index, std::span<const int> ranks, Transfers& transfers) const {
    const nb::gil_scoped_acquire gil;
    transfers.afterwards.emplace_back(
        [end = shared_object((*callbacks_)[index](std::vector(ranks.begin(), ranks.end())))] {
          const nb::gil_scoped_acquire again;
          (*end)();
        });
  }

  std::shared_ptr<nb::object> callbacks_;
};

void bind_rounds(nb::module_& module) {
  module.def("owned_range", &owned_range, "shape"_a, "rank"_a, "world_size"_a);
  module.def("rank_timeout_seconds", &rank_timeout_seconds);
  nb::enum_<Waiting>(module, "Waiting")
      .value("forward", Waiting::kForward)
      .value("backward", Waiting::kBackward)
      .value("exit", Waiting::kExit);
  nb::class_<Ranks>(module, "Ranks")
      .def(
          "__init__",
          [](Ranks* self, int rank, int size, nb::callable foreground, nb::callable background) {
            new (self)
                Ranks(std::make_shared<PythonCollective>(rank, size, std::move(foreground), std::move(background)));
          },
          "rank"_a, "size"_a, "foreground"_a, "background"_a)
      .def_prop_ro("rank", &Ranks::rank)
      .def_prop_ro("size", &Ranks::size)
      .def_prop_ro("shares_memory", &Ranks::shares_memory)
      .def_prop_ro("is_broken", &Ranks::is_broken)
      .def_prop_ro("gathered_count", &Ranks::gathered_count)
      .def_prop_ro("store", &Ranks::store)
      .def(
          "broadcast",
          [](Ranks& ranks, const Buffer& memory, int source) { ranks.broadcast(bytes_of(memory), source); }, "memory"_a,
          "source"_a)
      .def("meet", &Ranks::meet, "call"_a, WithoutGil())
      .def("meet_urgently", &Ranks::meet_urgently, "call"_a, WithoutGil())
      .def("meet_or_give_way", &Ranks::meet_or_give_way, "call"_a, "give_way"_a, WithoutGil())
      .def("wait", &Ranks::wait, "waiting"_a, "call"_a = "", WithoutGil())
      .def("wait_before_backward", &Ranks::wait_before_backward, WithoutGil())
      .def_rw("gather_bucket", &Ranks::gather_bucket)
      .def_rw("reduce_bucket", &Ranks::reduce_bucket)
      .def("release", &Ranks::release)
      .def("note_backward", &Ranks::note_backward)
      .def("is_ready", &Ranks::is_ready, "unit"_a)
      .def("note_use", &Ranks::note_use, "unit"_a)
      .def("note_gathered", &Ranks::note_gathered, "unit"_a)
      .def("gather", &Ranks::gather, "unit"_a)
      .def("reduce", &Ranks::reduce, "unit"_a)
      .def("cancel_reduction", &Ranks::cancel_reduction, "unit"_a)
      .def_prop_ro("reduced_count", &Ranks::reduced_count)
      .def("flush", &Ranks::flush)
      .def(
          "together",
          [](Ranks& ranks, const nb::callable& action, const std::string& call) {
            ranks.together([&] { action(); }, call);
          },
          "action"_a, "call"_a = "");
}

void bind_shard(nb::module_& module) {
  nb::class_<ShardLayout>(module, "ShardLayout")
      .def(nb::init<std::string, Shape, DType, int, bool, bool, WeightUse>(), "name"_a, "shape"_a, "dtype"_a, "stage"_a,
           "stays_whole"_a, "is_trained"_a, "use"_a)
      .def_ro("name", &ShardLayout::name)
      .def_ro("shape", &ShardLayout::shape)
      .def_ro("dtype", &ShardLayout::dtype)
      .def_ro("stage", &ShardLayout::stage)
      .def_ro("stays_whole", &ShardLayout::stays_whole)
      .def_ro("is_trained", &ShardLayout::is_trained)
      .def_ro("use", &ShardLayout::use)
      .def("range", &ShardLayout::range, "rank"_a, "world_size"_a);
  module.def("stays_whole", &stays_whole, "config"_a, "shape"_a);
  module.def(
      "open_offload",
      [](Ranks& ranks, const TrainingConfig& config, const std::vector<ShardLayout>& layouts) {
        return open_offload(ranks, config, layouts);
      },
      "ranks"_a, "config"_a, "layouts"_a);

  module.def(
      "begin_training",
      [](Ranks& ranks, const TrainingConfig& config, const std::vector<ShardLayout>& layouts,
         const std::optional<Budget>& shared) { return begin_training(ranks, config, layouts, shared); },
      "ranks"_a, "config"_a, "layouts"_a, "shared"_a.none(), WithoutGil());

  nb::class_<ForeignUnit>(module, "ForeignUnit")
      .def_static(
          "create",
          [](Ranks& ranks, const ShardLayout& layout, const nb::callable& gather, const nb::callable& reduce,
             const nb::callable& release) {
            auto unit = std::make_shared<ForeignUnit>(nb::make_tuple(gather, reduce, release));
            unit->number = ranks.add(unit, element_count(layout.shape), layout.description());
            return unit;
          },
          "ranks"_a, "layout"_a, "gather"_a, "reduce"_a, "release"_a)
      .def_ro("number", &ForeignUnit::number);

  nb::class_<Shard>(module, "Shard")
      .def_static("create", &Shard::create, "ranks"_a, "layout"_a, "offload"_a.none())
      .def_prop_ro("unit", &Shard::unit)
      .def_prop_ro("state", &Shard::state)
      .def_prop_ro("whole", &Shard::whole, nb::rv_policy::copy)
      .def_prop_ro("store", &Shard::store, nb::rv_policy::copy)
      .def_prop_ro("is_gathered", &Shard::is_gathered)
      .def("discard_gradient", &Shard::discard_gradient)
      .def("gathered", &Shard::gathered)
      .def("scatter", &Shard::scatter, "values"_a.none(), "dtype"_a, "source"_a, "is_edit"_a, "threads"_a, WithoutGil())
      .def(
          "reduce",
          [](Shard& shard, const Buffer& gradient, int threads) {
            if (gradient.nbytes() != stored_bytes({shard.layout().dtype}, shard.layout().shape)) {
              throw ArgumentError("A gradient differs from its parameter in size or dtype. Check its hooks.");
            }
            SharedValues values{bytes_of(gradient).data(), std::make_shared<Buffer>(gradient)};
            const nb::gil_scoped_release released;
            shard.reduce(std::move(values), threads);
          },
          "gradient"_a, "threads"_a);
  module.def(
      "publish", [](Ranks& ranks, const std::vector<Shard*>& shards) { Shard::publish(ranks, shards); }, "ranks"_a,
      "shards"_a, WithoutGil());
}

}  // namespace

void bind_ranks(nb::module_& module) {
  bind_rounds(module);
  bind_shard(module);
}

}  // namespace headrace::binding
