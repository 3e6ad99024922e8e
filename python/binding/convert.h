// Everything that crosses between Python objects and the engine's types.
#pragma once

#include <nanobind/ndarray.h>

#include <cstddef>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "binding.h"
#include "headrace/weight_store.h"

namespace headrace::binding {

// The memory of a contiguous CPU tensor, passed as a DLPack capsule (`headrace._native.buffer`). Its DLPack dtype is
// not looked at, since older PyTorch releases cannot export every type: a DType is passed beside it.
using Buffer = nb::ndarray<nb::c_contig, nb::device::cpu>;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline std::span<std::byte> bytes_of(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.nbytes()};
}

// The engine's memory as a memoryview. `owner` keeps it alive; without one it is good only during a callback.
inline nb::object memory_view(const void* data, std::size_t bytes, nb::handle owner = {}) {
  return nb::ndarray<nb::memview, std::uint8_t>(const_cast<void*>(data), {bytes}, owner).cast(nb::rv_policy::reference);
}

// A Python object that the engine may let go of without the GIL.
inline std::shared_ptr<nb::object> shared_object(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

// Runs Python's signal handlers, so that Ctrl-C stops a long call. Needs no GIL.
inline void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

inline Execution on(int threads, Gemm* gemm = nullptr) { return {threads, gemm, check_signals}; }

using Request = std::tuple<Weight, DType, std::int64_t, std::int64_t, bool>;

// They point into `wanted`.
inline std::vector<LeaseRequest> lease_requests(const std::vector<Request>& wanted) {
  std::vector<LeaseRequest> requests;
  requests.reserve(wanted.size());
  for (const auto& [weight, dtype, first, count, writable] : wanted)
    requests.push_back({&weight, dtype, first, count, writable});
  return requests;
}

// Checks for Ctrl-C and calls `callback(done, total)` unless it is None. Needs no GIL; `callback` must outlive it.
inline Progress progress_to(nb::handle callback) {
  return [callback](std::uint64_t done_bytes, std::uint64_t total_bytes) {
    const nb::gil_scoped_acquire gil;
    check_signals();
    if (!callback.is_none()) callback(done_bytes, total_bytes);
  };
}

}  // namespace headrace::binding
