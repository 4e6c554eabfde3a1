// Host-side use of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "cuda/device.h"

namespace sidelong::cuda {

void check(cudaError_t status);

// Makes a device current for a scope, and its context current on this thread.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// Enough blocks for a grid-stride loop over `count` elements.
inline Grid elementwise_grid(std::int64_t count, const Queue& queue) {
  constexpr int kThreads = 256;
  constexpr int kBlocksPerMultiprocessor = 32;
  return {std::min<std::int64_t>(ceil_div(count, kThreads), kBlocksPerMultiprocessor * queue.multiprocessors),
          kThreads};
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Queue& queue, const Arguments&... arguments) {
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(queue.stream),
                                  .attrs = nullptr,
                                  .numAttrs = 0};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
void zero(T* data, std::int64_t count, const Queue& queue) {
  check(cudaMemsetAsync(data, 0, count * sizeof(T), static_cast<cudaStream_t>(queue.stream)));
}

}  // namespace sidelong::cuda
