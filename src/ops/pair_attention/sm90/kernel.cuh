// The Hopper attention kernel: forward, dQ or dK/dV, as its hooks decide. Blocks are persistent, one to a
// multiprocessor.
//
//   two or three consumer warpgroups   mainloop.cuh    each owns 64 tokens in a few rows, and does all the arithmetic
//   one producer warpgroup, whose
//     warp 0                           scheduler.cuh   lists the work tiles, and stores their results (epilogue.cuh)
//     warp 1                           loaders.cuh     loads the owned tokens
//     warp 2                                           loads the streamed tokens into the stages
//     warp 3                                           loads the bias
//
// They meet only in shared memory, which layout.h divides, and whose barriers are in shared_memory.cuh.
#pragma once

#include "ops/pair_attention/sm90/loaders.cuh"
#include "ops/pair_attention/sm90/mainloop.cuh"
#include "ops/pair_attention/sm90/scheduler.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
SIDELONG_DEVICE void prepare_shared_memory(const SharedMemory<L>& shared) {
  if (threadIdx.x == 0) {
    // Every reader arrives, not one for each warp: racecheck can then see that the reads have finished.
    constexpr int kConsumers = L::kGroups * kGroupThreads;
    shared.work_tiles.init(kWarpSize, kConsumers + kLoaders);
    shared.owned.init(1, kConsumers);
    shared.stages.init(2, kConsumers);  // the loaders of the stages and of the bias
    shared.bias.init(1, kGroupThreads);
    shared.results.init(kWarpSize, kConsumers);
    if (L::kKernel == Kernel::kDq) shared.outputs.init(1, 1);
    if (!L::kBackward) RedoMarks<T, L>(shared).init();
  }
  if (threadIdx.x < 8) {
    record_at<Addends>(shared.base + shared.kConstantAddendsAt + threadIdx.x * sizeof(Addends)) =
        L::kBackward ? selector_addends() : mask_selector_addends();
  }
  // With no bias, the main loop adds these zeros.
  for (unsigned at = threadIdx.x * sizeof(uint4);
       shared.p.bias.tile_bytes == 0 && at < L::kBiasSlots * L::kBiasTileBytes; at += L::kThreads * sizeof(uint4)) {
    store_shared(shared.base + L::kBiasAt + at, {});
  }
  publish_shared();
  __syncthreads();
}

template <class T, int Attempts, class L>
SIDELONG_DEVICE void produce(SharedMemory<L> shared) {
  const int warp = __shfl_sync(kFullWarp, group_thread() / kWarpSize, 0);
  if (warp == 0) return Scheduler<T, Attempts, L>(shared).run();
  if (!is_elected()) return;
  const auto in_each_attempt = [&](auto load) {
#pragma unroll 1
    for (int attempt = 0; attempt < Attempts; ++attempt) load();
  };
  if (warp == 1) return in_each_attempt([&] { load_owned(shared); });
  if (warp == 2) return in_each_attempt([&] { load_stages(shared); });
  in_each_attempt([&] { load_bias(shared); });
}

template <AttentionHooks Hooks, class L>
SIDELONG_DEVICE void consume(const SharedMemory<L>& shared, int group) {
  Consumer<typename Hooks::T, L> consumer(shared, group);
  consumer.template run<Hooks>();
  if constexpr (!std::is_void_v<typename Hooks::Retry>) {
    if (!consumer.next_attempt()) return;
    consumer.template run<typename Hooks::Retry>();
  }
  if constexpr (!L::kBackward) RedoMarks<typename Hooks::T, L>(shared).redo();
}

template <AttentionHooks Hooks>
__global__ __launch_bounds__(Hooks::L::kThreads, 1) void attention_kernel(const __grid_constant__ Parameters p) {
  using L = typename Hooks::L;
  constexpr int kAttempts = std::is_void_v<typename Hooks::Retry> ? 1 : 2;
  extern __shared__ __align__(1024) std::byte memory[];
  const SharedMemory<L> shared{p, shared_address(memory)};
  prepare_shared_memory<typename Hooks::T>(shared);

  const int group = __shfl_sync(kFullWarp, static_cast<int>(threadIdx.x / kGroupThreads), 0);
  if (group == L::kGroups) {
    shrink_registers_to<L::kProducerRegisters>();
    produce<typename Hooks::T, kAttempts>(shared);
  } else {
    grow_registers_to<L::kConsumerRegisters>();
    consume<Hooks>(shared, group);
  }
}

}  // namespace sidelong::pair::sm90
