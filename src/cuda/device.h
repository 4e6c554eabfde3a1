// What plain C++ may ask of the GPU side. Guard each call with `if constexpr (cuda::kBuilt)`.
#pragma once

#include "common/build.h"
#include "common/hardware.h"
#include "common/strided.h"

namespace sidelong::cuda {

inline constexpr bool kBuilt = SIDELONG_WITH_CUDA;

// A stream and the device that it belongs to.
struct Queue {
  int device = 0;
  void* stream = nullptr;
  int multiprocessors = 0;
  bool has_dependent_launch = false;
};

Hardware hardware_of(int device);

// The most blocks of a cluster that can run where the queue's work does. A MIG slice or a green context may have too
// few multiprocessors for the device's own limit. Only for a GPU with clusters; it takes some microseconds.
int largest_cluster(const Queue& queue);

void fill(const Strided& tensor, float value, const Queue& queue);

}  // namespace sidelong::cuda
