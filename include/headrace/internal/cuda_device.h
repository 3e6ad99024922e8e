// A Device's copies, events and fused decoding, straight on NVIDIA's driver. A token takes thousands of them, and
// through a front end they would cost the host more time than the bus needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "headrace/internal/decoding_device.h"

namespace headrace::internal {

// The driver's functions, under the names that it exports. All return its CUresult, and `Handle` is any of its
// pointers.
struct CudaDriver {
  using Handle = void*;

  // Loads libcuda.so.1, so that headrace is built and runs without it. Throws HeadraceError.
  static const CudaDriver& of_system();

  int (*cuGetErrorString)(int result, const char** text);
  int (*cuDeviceGet)(int* device, int index);
  int (*cuDevicePrimaryCtxRetain)(Handle* context, int device);
  int (*cuDevicePrimaryCtxRelease_v2)(int device);
  int (*cuCtxPushCurrent_v2)(Handle context);
  int (*cuCtxPopCurrent_v2)(Handle* context);
  int (*cuCtxSynchronize)();
  int (*cuStreamCreate)(Handle* stream, unsigned flags);
  int (*cuStreamDestroy_v2)(Handle stream);
  int (*cuStreamWaitEvent)(Handle stream, Handle event, unsigned flags);
  int (*cuEventCreate)(Handle* event, unsigned flags);
  int (*cuEventDestroy_v2)(Handle event);
  int (*cuEventRecord)(Handle event, Handle stream);
  int (*cuEventQuery)(Handle event);
  int (*cuEventSynchronize)(Handle event);
  int (*cuMemHostRegister_v2)(void* host, std::size_t bytes, unsigned flags);
  int (*cuMemHostUnregister)(void* host);
  int (*cuMemcpyHtoDAsync_v2)(std::uint64_t address, const void* host, std::size_t bytes, Handle stream);
  int (*cuModuleLoadData)(Handle* module, const void* image);
  int (*cuModuleUnload)(Handle module);
  int (*cuModuleGetFunction)(Handle* function, Handle module, const char* name);
  int (*cuLaunchKernel)(Handle function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Handle stream, void** parameters,
                        void** extra);
};

// It works in the device's primary context, which is the CUDA runtime's too, and leaves the calling thread's current
// device as it is. The front end supplies the memory, its stream and the other kernels. A failure throws
// HeadraceError.
class CudaDevice : public DecodingDevice {
 public:
  // The front end has started the driver already.
  CudaDevice(const CudaDriver& driver, int index);
  CudaDevice(const CudaDevice&) = delete;
  ~CudaDevice() override;

  void allocate(std::uint64_t bytes) final;
  bool pin(std::span<std::byte> host) override;
  void unpin(std::span<std::byte> host) final;
  void start_copy(std::span<const std::byte> host, std::uint64_t offset) final;
  // Compiling takes as long as hundreds of steps, so a kernel is made only for a shape that has come several times.
  bool start_fused(const PlacedRows& rows, std::uint64_t offset, DType dtype) final;
  Event record(Stream stream) final;
  void hold_back(Stream stream, const Event& until) final;
  bool is_done(const Event& event) final;
  void wait(const Event& event) final;
  void synchronize() final;

 protected:
  // As `allocate`, and returns the block's address.
  virtual std::uint64_t allocate_block(std::uint64_t bytes) = 0;
  virtual CudaDriver::Handle compute_stream() = 0;

 private:
  class Context;
  class Kernels;

  CudaDriver::Handle handle_of(Stream stream) { return stream == Stream::kCopy ? copy_stream_ : compute_stream(); }

  const CudaDriver& driver_;
  const std::shared_ptr<const Context> context_;  // Events share it, and may outlive the device.
  const std::unique_ptr<Kernels> kernels_;
  CudaDriver::Handle copy_stream_ = nullptr;
  std::uint64_t block_address_ = 0;
};

}  // namespace headrace::internal
