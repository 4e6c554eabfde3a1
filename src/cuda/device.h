// What plain C++ may ask of the GPU side. Guard each call with `if constexpr (cuda::kBuilt)`.
#pragma once

#include "core/build.h"
#include "core/hardware.h"
#include "core/strided.h"

namespace sidelong::cuda {

inline constexpr bool kBuilt = SIDELONG_WITH_CUDA;

// A stream and the device that it belongs to.
struct Queue {
  int device = 0;
  void* stream = nullptr;
  int multiprocessors = 0;
};

// Makes a context of a device current for a scope. The caller's stays if it is one, such as a green context. Every
// launch needs one.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* replaced_ = nullptr;     // the CUcontext to restore
  void* set_context_ = nullptr;  // the driver's function for that, since finding it may throw
};

Hardware hardware_of(int device);

// The most blocks of a cluster that can run where the queue's work does. A MIG slice or a green context may have too
// few multiprocessors for the device's own limit. Only for a GPU with clusters; it takes some microseconds.
int largest_cluster(const Queue& queue);

void fill(const Strided<5>& tensor, float value, const Queue& queue);

}  // namespace sidelong::cuda
