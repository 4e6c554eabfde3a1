// A team is the threads that share a row: part of a warp, some warps of a block, or a cluster of blocks.
// Its threads lie along x, a block's teams along y, and the blocks of a cluster along the grid's y.
#pragma once

#include <cuda/ptx>

#include "cuda/arch/dependent_launch.cuh"
#include "cuda/numeric.cuh"
#include "cuda/rows/team_grid.h"
#include "cuda/runtime.cuh"

namespace sidelong::cuda {

// Passes each block's Value to every block of its cluster. The cluster's own barrier would do, but it waits for
// all of a thread's earlier loads and stores; these copies signal a barrier in the receiver's shared memory.
template <class Value>
struct ClusterExchange {
  // Two of each, used in turn: no block can be more than one exchange ahead of another.
  std::uint64_t barriers[2];
  alignas(Value) std::byte received[2][kLargestCluster * sizeof(Value)];

#if __CUDA_ARCH__ >= 900
  SIDELONG_DEVICE void start() {
    if (threadIdx.x < 2) {
      ::cuda::ptx::mbarrier_init(&barriers[threadIdx.x], 1);
      ::cuda::ptx::fence_mbarrier_init(::cuda::ptx::sem_release, ::cuda::ptx::scope_cluster);
    }
    __cluster_barrier_arrive_relaxed();
  }

  // Returns the values of all blocks. The block must have passed a barrier since it read the last ones.
  SIDELONG_DEVICE const Value* run(const Value& value, unsigned round) {
    namespace ptx = ::cuda::ptx;
    std::uint64_t* barrier = &barriers[round % 2];
    auto* values = reinterpret_cast<Value*>(received[round % 2]);
    if (round == 0) __cluster_barrier_wait();  // for every block to have started
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                     gridDim.y * sizeof(Value));
    }
    if (threadIdx.x < gridDim.y) {
      auto* to = static_cast<float*>(__cluster_map_shared_rank(values + blockIdx.y, threadIdx.x));
      auto* signal = static_cast<std::uint64_t*>(__cluster_map_shared_rank(barrier, threadIdx.x));
#pragma unroll
      for (unsigned i = 0; i < sizeof(Value) / sizeof(float); ++i) {
        ptx::st_async(to + i, reinterpret_cast<const float*>(&value)[i], signal);
      }
    }
    while (!ptx::mbarrier_try_wait_parity(barrier, round / 2 % 2)) {
    }
    return values;
  }
#endif
};

struct Team {
  SIDELONG_DEVICE static int rank() { return static_cast<int>(blockIdx.y * blockDim.x + threadIdx.x); }
  SIDELONG_DEVICE static int size() { return static_cast<int>(gridDim.y * blockDim.x); }
  SIDELONG_DEVICE static std::int64_t index() { return std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
  SIDELONG_DEVICE static std::int64_t count() { return std::int64_t{gridDim.x} * blockDim.y; }
};

// Gives every thread of a team the total of their Values, which are made of floats. value.across(lanes) totals each
// group of that many lanes, and a default Value adds nothing.
template <class Value>
class TeamReducer {
 public:
  // Every thread of the block must make each call; with `clustered`, there must be at least one.
  SIDELONG_DEVICE explicit TeamReducer(bool clustered = gridDim.y > 1) : clustered_(clustered) {
#if __CUDA_ARCH__ >= 900
    if (clustered) exchange().start();
#endif
  }

  SIDELONG_DEVICE Value operator()(Value value) {
    // Two, used in turn, so that one barrier a call is enough.
    __shared__ __align__(16) std::byte storage[2][kMaxTeamThreads / kWarpSize * sizeof(Value)];
    value = value.across(static_cast<int>(blockDim.x));
    if (blockDim.x <= kWarpSize) return value;

    const unsigned warps = blockDim.x / kWarpSize;
    Value* partials = reinterpret_cast<Value*>(storage[calls_ % 2]) + threadIdx.y * warps;
    if (threadIdx.x % kWarpSize == 0) partials[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = total_of(partials, warps);
#if __CUDA_ARCH__ >= 900
    if (clustered_) value = total_of(exchange().run(value, calls_), gridDim.y);
#endif
    ++calls_;
    return value;
  }

 private:
  SIDELONG_DEVICE static ClusterExchange<Value>& exchange() {
    __shared__ ClusterExchange<Value> shared;
    return shared;
  }

  SIDELONG_DEVICE static Value total_of(const Value* values, unsigned count) {
    const int lanes = 1 << (32 - __clz(static_cast<int>(count) - 1));
    const unsigned lane = threadIdx.x & (lanes - 1);
    return (lane < count ? values[lane] : Value{}).across(lanes);
  }

  bool clustered_;
  unsigned calls_ = 0;
};

}  // namespace sidelong::cuda
