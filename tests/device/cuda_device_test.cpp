// CudaDevice, on a driver whose work is that of a FakeDevice.
#include "headrace/internal/cuda_device.h"

#include <list>
#include <map>

#include "headrace/internal/formats.h"
#include "support/device_rig.h"
#include "support/errors.h"
#include "support/ptx_machine.h"

namespace headrace::testing {
namespace {

using internal::CudaDriver;
using Handle = CudaDriver::Handle;
using Stream = Device::Stream;

constexpr std::uint64_t kBlockAddress = 0x7000'0000'0000;

// The driver's functions take no state, so there is one of these.
struct DriverState {
  std::shared_ptr<FakeDevice> device;
  int context_users = 0;
  int context_depth = 0;
  int streams = 0;
  std::map<Handle, Device::Event> events;
  std::map<void*, std::size_t> pinned;
  std::vector<std::unique_ptr<char>> event_names;
  std::list<PtxMachine> modules;
  int copy_result = 0;
  int load_result = 0;
  int loads = 0;
  int step_launches = 0;
} state;

Stream stream_of(Handle stream) { return stream == &state.streams ? Stream::kCopy : Stream::kCompute; }

// Runs `work` as the driver does: only inside a context.
int in_context(const std::function<void()>& work) {
  constexpr int kInvalidContext = 201;
  if (state.context_depth == 0) return kInvalidContext;
  work();
  return 0;
}

int launch(Handle function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
           Handle stream, void** parameters, void**) {
  EXPECT_EQ(stream_of(stream), Stream::kCompute);
  auto* const machine = static_cast<PtxMachine*>(function);
  const std::span<std::byte> memory = state.device->memory;
  std::vector<std::uint64_t> addresses(machine->parameter_count());
  for (std::size_t at = 0; at < addresses.size(); ++at) {
    addresses[at] = *static_cast<std::uint64_t*>(parameters[at]) - kBlockAddress + PtxMachine::address_of(memory);
  }
  return in_context([&] { state.device->launch(0, [=] { machine->run(blocks, threads, addresses, {&memory, 1}); }); });
}

const CudaDriver kDriver{
    .cuGetErrorString = [](int, const char** text) { return *text = "an illegal memory access", 0; },
    .cuDeviceGet = [](int* device, int index) { return *device = index, index < 2 ? 0 : 101; },
    .cuDevicePrimaryCtxRetain = [](Handle* context, int) { return *context = &state, ++state.context_users, 0; },
    .cuDevicePrimaryCtxRelease_v2 = [](int) { return --state.context_users, 0; },
    .cuCtxPushCurrent_v2 = [](Handle context) { return state.context_depth += context == &state ? 1 : 0, 0; },
    .cuCtxPopCurrent_v2 = [](Handle*) { return --state.context_depth, 0; },
    .cuCtxSynchronize = [] { return in_context([] { state.device->synchronize(); }); },
    .cuStreamCreate =
        [](Handle* stream, unsigned flags) {
          EXPECT_EQ(flags, 1) << "The stream would take turns with the default one.";
          return in_context([&] { *stream = &++state.streams; });
        },
    .cuStreamDestroy_v2 = [](Handle) { return in_context([] { --state.streams; }); },
    .cuStreamWaitEvent =
        [](Handle stream, Handle event, unsigned) {
          return in_context([&] { state.device->hold_back(stream_of(stream), state.events.at(event)); });
        },
    .cuEventCreate =
        [](Handle* event, unsigned) {
          return in_context([&] { state.events[*event = state.event_names.emplace_back(new char).get()]; });
        },
    .cuEventDestroy_v2 = [](Handle event) { return in_context([&] { EXPECT_EQ(state.events.erase(event), 1); }); },
    .cuEventRecord =
        [](Handle event, Handle stream) {
          return in_context([&] { state.events.at(event) = state.device->record(stream_of(stream)); });
        },
    .cuEventQuery = [](Handle event) { return state.device->is_done(state.events.at(event)) ? 0 : 600; },
    .cuEventSynchronize = [](Handle event) { return in_context([&] { state.device->wait(state.events.at(event)); }); },
    .cuMemHostRegister_v2 =
        [](void* host, std::size_t bytes, unsigned) {
          return state.device->pin({static_cast<std::byte*>(host), state.pinned[host] = bytes}) ? 0 : 2;
        },
    .cuMemHostUnregister =
        [](void* host) {
          return in_context([&] { state.device->unpin({static_cast<std::byte*>(host), state.pinned.at(host)}); });
        },
    .cuMemcpyHtoDAsync_v2 =
        [](std::uint64_t address, const void* host, std::size_t bytes, Handle stream) {
          EXPECT_EQ(stream_of(stream), Stream::kCopy);
          if (state.copy_result != 0) return state.copy_result;
          const std::span source(static_cast<const std::byte*>(host), bytes);
          return in_context([&] { state.device->start_copy(source, address - kBlockAddress); });
        },
    .cuModuleLoadData =
        [](Handle* module, const void* text) {
          if (++state.loads, state.load_result != 0) return state.load_result;
          return in_context([&] { *module = &state.modules.emplace_back(static_cast<const char*>(text)); });
        },
    .cuModuleUnload =
        [](Handle module) {
          return in_context([&] { state.modules.remove_if([&](const PtxMachine& each) { return &each == module; }); });
        },
    .cuModuleGetFunction = [](Handle* function, Handle module, const char*) { return *function = module, 0; },
    .cuLaunchKernel = launch,
};

class FrontEnd final : public internal::CudaDevice {
 public:
  explicit FrontEnd(int index) : CudaDevice(kDriver, index) {}

  void start_widening(const DeviceRows& source, std::uint64_t offset, DType dtype) override {
    state.device->start_widening(source, offset, dtype);
  }
  void start_steps(std::span<const DeviceStep> /*steps*/) override { ++state.step_launches; }

 private:
  std::uint64_t allocate_block(std::uint64_t bytes) override {
    state.device->allocate(bytes);
    return kBlockAddress;
  }
  Handle compute_stream() override { return nullptr; }
};

std::unique_ptr<Rig> rig_on_the_driver(unsigned seed) {
  state = {std::make_shared<FakeDevice>(seed)};
  return std::make_unique<Rig>(state.device, std::make_shared<FrontEnd>(1), 200 << 10, 100 << 10);
}

TEST(CudaDevice, StreamsRightAndGivesEverythingBack) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    auto rig = rig_on_the_driver(seed);
    rig->device->can_pin = seed != 3;
    rig->add(6);
    rig->add(6, {DType::kBF16});
    rig->passes(2);
    EXPECT_EQ(rig->wrong_results(), 0);
    EXPECT_EQ(rig->device->pinned.empty(), seed == 3);
    rig.reset();
    EXPECT_TRUE(state.events.empty() && state.device->pinned.empty());
    EXPECT_EQ(std::tuple(state.context_users, state.context_depth, state.streams), std::tuple(0, 0, 0));
  }
}

// Here steps write nothing, so only a fused kernel gives the values.
TEST(CudaDevice, AShapeThatComesOftenIsDecodedByOneKernelIfTheDriverTakesIt) {
  for (const bool is_taken : {true, false}) {
    auto rig = rig_on_the_driver(1);
    state.load_result = is_taken ? 0 : 218;
    rig->add(12, {}, WeightUse::kProduct, {8, 256});
    for (TestWeight& each : rig->weights) {
      WeightLayout layout = each.weight.layout();
      layout.format = format_named("Q8_0");
      each.weight = rig->host.add_converted(layout, each.weight, {}).weight;
      std::vector<float> values(each.stored.values.size());
      each.weight.read(0, std::ssize(values), values.data(), DType::kF32, {});
      each.stored.values.assign(values.begin(), values.end());
      rig->store.add(each.weight);
    }
    rig->passes(1);
    EXPECT_EQ(std::tuple(state.loads, state.step_launches, rig->wrong_results()),
              is_taken ? std::tuple(1, 7, 7) : std::tuple(1, 12, 12));
    rig.reset();
    EXPECT_TRUE(state.modules.empty());
  }
}

TEST(CudaDevice, TheDriversErrorsAreNamed) {
  const auto rig = rig_on_the_driver(1);
  rig->add(6);
  state.copy_result = 700;
  EXPECT_TRUE(throws<HeadraceError>([&] { rig->passes(1); },
                                    {"cuda:1 could not copy a weight", "illegal memory access (CUDA error 700)"}));
  EXPECT_TRUE(throws<HeadraceError>([] { FrontEnd absent(2); }, {"cuda:2 could not start"}));
  EXPECT_EQ(state.context_depth, 0);
}

}  // namespace
}  // namespace headrace::testing
