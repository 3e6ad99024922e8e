#include "headrace/internal/cuda_device.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "headrace/error.h"

namespace headrace::internal {
namespace {

// From the driver's cuda.h.
constexpr int kSuccess = 0;
constexpr int kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kRegisterPortable = 1;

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

CudaDevice::CudaDevice(const CudaDriver& driver, int index)
    : driver_(driver), context_(std::make_shared<Context>(driver, index)) {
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
