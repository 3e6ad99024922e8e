#pragma once

#include <list>

#include "support/fake_device.h"
#include "support/test_weight.h"

namespace headrace::testing {

// A host store, a device, and results that are checked only once everything has run.
struct Rig {
  Rig(unsigned seed, std::uint64_t budget, std::uint64_t host_budget)
      : host({host_budget}), device(std::make_shared<FakeDevice>(seed)), store(device, budget) {}
  // The store reaches `fake` through `front`.
  Rig(std::shared_ptr<FakeDevice> fake, std::shared_ptr<Device> front, std::uint64_t budget, std::uint64_t host_budget)
      : host({host_budget}), device(std::move(fake)), store(std::move(front), budget) {}

  void add(int count, StorageFormat format = {}, WeightUse use = WeightUse::kProduct, const Shape& shape = {96, 128}) {
    for (int i = 0; i < count; ++i) {
      store.add(
          weights.emplace_back(host, WeightLayout{"w" + std::to_string(weights.size()), shape, format, use}).weight);
    }
  }

  void multiply(const TestWeight& weight, bool backward = false) {
    const View view = backward ? View{{weight.rows, weight.columns}, {weight.columns, 1}} : weight.as_linear();
    const std::vector<float> x = random_floats(view.sizes[0], 5);
    auto& [y, expected] =
        results.emplace_back(std::vector<float>(view.sizes[1]),
                             reference_product(x, weight.stored.values, view.sizes[0], view.sizes[1], view.strides, 0));
    store.multiply(weight.weight, view, DType::kF32, {}, [&, sums = y.data()](const DevicePart& part) {
      device->launch(part.offset, [this, part, x, sums] {
        const bool out_in = part.orientation == Orientation::kOutIn;
        const std::int64_t inputs = out_in ? part.columns : part.rows;
        const std::int64_t outputs = out_in ? part.rows : part.columns;
        multiply_add({x.data() + (out_in ? 0 : part.first), 1, inputs, inputs},
                     {&device->memory[part.offset], DType::kF32, part.rows, part.columns, part.row_stride},
                     part.orientation, {sums + (out_in ? part.first : 0), 1, outputs, outputs}, 1);
      });
    });
  }

  // The kernel spoils a writable lease afterwards.
  void lease(const TestWeight& weight, std::int64_t first, std::int64_t count, bool writable = false) {
    const auto values = weight.stored.values.begin() + first;
    float* const copy =
        results.emplace_back(std::vector<float>(count), std::vector<double>(values, values + count)).first.data();
    const LeaseRequest request{&weight.weight, DType::kF32, first, count, writable};
    store.with_leases({&request, 1}, {}, [&](const std::vector<std::uint64_t>& offsets) {
      device->launch(offsets[0], [=, this] {
        std::memcpy(copy, &device->memory[offsets[0]], count * sizeof(float));
        if (writable) std::memset(&device->memory[offsets[0]], 0, count * sizeof(float));
      });
    });
  }

  void passes(int count) {
    for (int pass = 0; pass < count; ++pass) {
      for (const TestWeight& weight : weights) multiply(weight);
    }
  }

  int wrong_results() {
    device->synchronize();
    return static_cast<int>(std::count_if(results.begin(), results.end(), [](const auto& result) {
      return !std::equal(result.first.begin(), result.first.end(), result.second.begin(),
                         [](double a, double b) { return std::abs(a - b) < 1e-3; });
    }));
  }

  std::list<std::pair<std::vector<float>, std::vector<double>>> results;
  WeightStore host;
  std::shared_ptr<FakeDevice> device;
  DeviceStore store;
  std::deque<TestWeight> weights;
};

}  // namespace headrace::testing
