#include "headrace/internal/cuda_device.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <map>

#include "headrace/error.h"
#include "kernels/on_device/fusing.h"

namespace headrace::internal {
namespace {

// From the driver's cuda.h.
constexpr int kSuccess = 0;
constexpr int kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kRegisterPortable = 1;

constexpr int kUsesBeforeFusing = 8;
// A model has a few dozen shapes. This bounds the memory and the compiling of a program that slices weights at random.
constexpr std::size_t kMostShapes = 1024;

[[noreturn]] void refuse_driver() {
  throw HeadraceError(
      fmt::format("NVIDIA's driver cannot be used: {}. Install it again, or use device='cpu'.", dlerror()));
}

CudaDriver load_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) refuse_driver();
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) refuse_driver();
  };
  CudaDriver driver{};
#define HEADRACE_FIND(name) find(driver.name, #name)
  HEADRACE_FIND(cuGetErrorString);
  HEADRACE_FIND(cuDeviceGet);
  HEADRACE_FIND(cuDevicePrimaryCtxRetain);
  HEADRACE_FIND(cuDevicePrimaryCtxRelease_v2);
  HEADRACE_FIND(cuCtxPushCurrent_v2);
  HEADRACE_FIND(cuCtxPopCurrent_v2);
  HEADRACE_FIND(cuCtxSynchronize);
  HEADRACE_FIND(cuStreamCreate);
  HEADRACE_FIND(cuStreamDestroy_v2);
  HEADRACE_FIND(cuStreamWaitEvent);
  HEADRACE_FIND(cuEventCreate);
  HEADRACE_FIND(cuEventDestroy_v2);
  HEADRACE_FIND(cuEventRecord);
  HEADRACE_FIND(cuEventQuery);
  HEADRACE_FIND(cuEventSynchronize);
  HEADRACE_FIND(cuMemHostRegister_v2);
  HEADRACE_FIND(cuMemHostUnregister);
  HEADRACE_FIND(cuMemcpyHtoDAsync_v2);
  HEADRACE_FIND(cuModuleLoadData);
  HEADRACE_FIND(cuModuleUnload);
  HEADRACE_FIND(cuModuleGetFunction);
  HEADRACE_FIND(cuLaunchKernel);
#undef HEADRACE_FIND
  return driver;
}

}  // namespace

const CudaDriver& CudaDriver::of_system() {
  static const CudaDriver driver = load_driver();
  return driver;
}

class CudaDevice::Context {
 public:
  Context(const CudaDriver& driver, int index) : driver_(driver), index_(index) {
    check(driver_.cuDeviceGet(&device_, index), "start");
    check(driver_.cuDevicePrimaryCtxRetain(&handle_, device_), "start");
  }
  Context(const Context&) = delete;
  ~Context() { driver_.cuDevicePrimaryCtxRelease_v2(device_); }

  // Calls one of the driver's functions in this context, and returns its result.
  template <typename... Parameters, typename... Arguments>
  int call(int (*function)(Parameters...), Arguments... arguments) const {
    if (const int result = driver_.cuCtxPushCurrent_v2(handle_); result != kSuccess) return result;
    const int result = function(arguments...);
    CudaDriver::Handle popped = nullptr;
    driver_.cuCtxPopCurrent_v2(&popped);
    return result;
  }

  void check(int result, const char* action) const {
    if (result == kSuccess) return;
    const char* text = nullptr;
    driver_.cuGetErrorString(result, &text);
    throw HeadraceError(fmt::format(
        "cuda:{} could not {}: {} (CUDA error {}). An earlier kernel may be the cause, which CUDA_LAUNCH_BLOCKING=1 "
        "shows. A forked process cannot use CUDA at all. 'headrace doctor' checks the device.",
        index_, action, text == nullptr ? "unknown error" : text, result));
  }

 private:
  const CudaDriver& driver_;
  const int index_;
  int device_ = 0;
  CudaDriver::Handle handle_ = nullptr;
};

// The fused kernels, and how often each shape has been asked for.
class CudaDevice::Kernels {
 public:
  struct Loaded {
    int uses = 0;
    CudaDriver::Handle module = nullptr;
    CudaDriver::Handle function = nullptr;
    unsigned blocks = 0;
  };

  Kernels(const CudaDriver& driver, const Context& context) : driver_(driver), context_(context) {}
  Kernels(const Kernels&) = delete;
  ~Kernels() {
    for (const auto& [shape, kernel] : by_shape_) {
      if (kernel.module != nullptr) context_.call(driver_.cuModuleUnload, kernel.module);
    }
  }

  // Counts a use. Null unless the shape has a kernel.
  const Loaded* find(const on_device::DecodingShape& shape) {
    if (by_shape_.size() == kMostShapes && !by_shape_.contains(shape)) return nullptr;
    Loaded& kernel = by_shape_[shape];
    if (kernel.uses < kUsesBeforeFusing && ++kernel.uses == kUsesBeforeFusing) load(shape, kernel);
    return kernel.function == nullptr ? nullptr : &kernel;
  }

 private:
  // The driver refuses a kernel if the GPU is too old for it, or if its compiler is turned off. The steps then go on.
  void load(const on_device::DecodingShape& shape, Loaded& kernel) {
    const std::optional<on_device::FusedKernel> fused = on_device::fuse_decoding(shape);
    CudaDriver::Handle module = nullptr;
    if (!fused || context_.call(driver_.cuModuleLoadData, &module, fused->ptx.c_str()) != kSuccess) return;
    kernel.module = module;
    kernel.blocks = fused->blocks;
    context_.check(context_.call(driver_.cuModuleGetFunction, &kernel.function, module, on_device::FusedKernel::kName),
                   "load a kernel");
  }

  const CudaDriver& driver_;
  const Context& context_;
  std::map<on_device::DecodingShape, Loaded> by_shape_;
};

CudaDevice::CudaDevice(const CudaDriver& driver, int index)
    : driver_(driver),
      context_(std::make_shared<Context>(driver, index)),
      kernels_(std::make_unique<Kernels>(driver, *context_)) {
  // A blocking stream would take turns with the default one, on which PyTorch computes.
  context_->check(context_->call(driver_.cuStreamCreate, &copy_stream_, kStreamNonBlocking), "make a stream");
}

CudaDevice::~CudaDevice() { context_->call(driver_.cuStreamDestroy_v2, copy_stream_); }

void CudaDevice::allocate(std::uint64_t bytes) {
  block_address_ = allocate_block(bytes);
  // A caching allocator hands out blocks that work on its own stream may still be using.
  synchronize();
}

bool CudaDevice::pin(std::span<std::byte> host) {
  return context_->call(driver_.cuMemHostRegister_v2, host.data(), host.size(), kRegisterPortable) == kSuccess;
}

void CudaDevice::unpin(std::span<std::byte> host) {
  context_->check(context_->call(driver_.cuMemHostUnregister, host.data()), "unpin memory");
}

void CudaDevice::start_copy(std::span<const std::byte> host, std::uint64_t offset) {
  context_->check(
      context_->call(driver_.cuMemcpyHtoDAsync_v2, block_address_ + offset, host.data(), host.size(), copy_stream_),
      "copy a weight");
}

bool CudaDevice::start_fused(const PlacedRows& rows, std::uint64_t offset, DType dtype) {
  const Kernels::Loaded* const kernel = kernels_->find({rows, dtype});
  if (kernel == nullptr) return false;
  const std::size_t planes = rows.codec->encoding().planes.size();
  std::array<std::uint64_t, kMostPlanes + 1> addresses{};
  std::array<void*, kMostPlanes + 1> parameters{};
  for (std::size_t at = 0; at <= planes; ++at) {
    addresses[at] = block_address_ + (at < planes ? rows.planes[at] : offset);
    parameters[at] = &addresses[at];
  }
  context_->check(context_->call(driver_.cuLaunchKernel, kernel->function, kernel->blocks, 1U, 1U,
                                 on_device::FusedKernel::kThreadsPerBlock, 1U, 1U, 0U, compute_stream(),
                                 parameters.data(), nullptr),
                  "decode a weight");
  return true;
}

Device::Event CudaDevice::record(Stream stream) {
  CudaDriver::Handle made = nullptr;
  context_->check(context_->call(driver_.cuEventCreate, &made, kEventDisableTiming), "make an event");
  Event event(made,
              [context = context_, destroy = driver_.cuEventDestroy_v2](void* each) { context->call(destroy, each); });
  context_->check(context_->call(driver_.cuEventRecord, made, handle_of(stream)), "record an event");
  return event;
}

void CudaDevice::hold_back(Stream stream, const Event& until) {
  context_->check(context_->call(driver_.cuStreamWaitEvent, handle_of(stream), until.get(), 0U), "order its streams");
}

bool CudaDevice::is_done(const Event& event) {
  const int result = context_->call(driver_.cuEventQuery, event.get());
  if (result != kNotReady) context_->check(result, "finish its work");
  return result == kSuccess;
}

void CudaDevice::wait(const Event& event) {
  context_->check(context_->call(driver_.cuEventSynchronize, event.get()), "finish its work");
}

void CudaDevice::synchronize() { context_->check(context_->call(driver_.cuCtxSynchronize), "finish its work"); }

}  // namespace headrace::internal
