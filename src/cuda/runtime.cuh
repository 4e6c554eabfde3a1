// Host-side use of the CUDA runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/device.h"
#include "cuda/grid.h"

namespace sidelong::cuda {

void check(cudaError_t status);

// Asked of the runtime, not linked, so that the library loads on a machine with no driver.
void* find_driver_function(const char* name);

// Enough blocks for a grid-stride loop over `count` elements.
inline Grid elementwise_grid(std::int64_t count, const Queue& queue) {
  constexpr int kThreads = 256;
  constexpr int kBlocksPerMultiprocessor = 32;
  return {std::min<std::int64_t>(ceil_div(count, kThreads), kBlocksPerMultiprocessor * queue.multiprocessors),
          kThreads};
}

// How many blocks along x can run at once, each with all its blocks along y. At least 1.
std::int64_t resident_blocks(const void* kernel, const Grid& grid, const Queue& queue);

void launch(const void* kernel, const Grid& grid, const Queue& queue, void** arguments);

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, const Queue& queue,
            const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  launch(reinterpret_cast<const void*>(kernel), grid, queue, addresses);
}

template <class T>
void zero(T* data, std::int64_t count, const Queue& queue) {
  check(cudaMemsetAsync(data, 0, count * sizeof(T), static_cast<cudaStream_t>(queue.stream)));
}

}  // namespace sidelong::cuda
