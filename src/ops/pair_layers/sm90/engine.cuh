// The fused kernels on wgmma.
//
//   two or three consumer warpgroups   each owns 64 pairs of a tile, and runs at its own pace, so that one's loads and
//                                      epilogue overlap another's products
//   one producer thread                copies the blocks of weights into a ring, by the TMA
//
// If the ring holds all of a kernel's blocks, they are loaded once and stay. Otherwise they pass through for each tile.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "cuda/arch/wgmma.cuh"
#include "cuda/pipeline/ring.cuh"
#include "ops/pair_layers/fused/tiles.cuh"

namespace sidelong::layers::sm90 {

// Enough for each forward kernel of the triangle layers at width 128. The rest is left to L1, which the pairs go
// through.
inline constexpr int kSlots = 20;
inline constexpr int kBarrierBytes = 1024;  // they come first, and the swizzle needs this alignment after them
using Ring = cuda::Ring<kSlots>;
static_assert(kSlots * Ring::kPartBytes <= kBarrierBytes && kBarrierBytes + kSlots * kBlockBytes <= kHopperSharedBytes);

template <int Width, class Step>
struct Roles {
  static constexpr int kWarps = kTileShape<Family::kSm90, Width, Step>.warps;  // of the consumers
  static constexpr int kConsumers = kWarps * cuda::kWarpSize;
  static constexpr int kThreads = kConsumers + cuda::kGroupThreads;
  static constexpr bool kThreeGroups = kConsumers == 3 * cuda::kGroupThreads;
  static constexpr int kConsumerRegisters = kThreeGroups ? 160 : 240;
  static constexpr int kProducerRegisters = kThreeGroups ? 32 : 24;
};

template <class T>
class Engine {
 public:
  SIDELONG_DEVICE Engine(const Blocks& weights, cuda::SharedAddress memory)
      : ring_{memory}, blocks_(cuda::Operand::at(memory + kBarrierBytes)), streams_(weights.count > kSlots) {
#pragma unroll 1
    for (int slot = 0; !streams_ && slot < weights.count; ++slot) ring_.wait_until_full(slot);
  }

  SIDELONG_DEVICE void begin_tile() {
    if (!streams_) ring_.slot = 0;
  }

  template <int G>
  SIDELONG_DEVICE void multiply(GroupSums& sums, const GroupWords (&inputs)[G]) {
    wait_for_blocks<G>();
    cuda::pin(sums);
    cuda::mma_begin();
#pragma unroll
    for (int g = 0; g < G; ++g) issue(sums, inputs[g], g);
    end_products<G>();
    cuda::pin(sums);
  }

  template <int G>
  SIDELONG_DEVICE void spread(GroupSums (&sums)[G], const GroupWords& input) {
    wait_for_blocks<G>();
#pragma unroll
    for (GroupSums& each : sums) cuda::pin(each);
    cuda::mma_begin();
#pragma unroll
    for (int g = 0; g < G; ++g) issue(sums[g], input, g);
    end_products<G>();
#pragma unroll
    for (GroupSums& each : sums) cuda::pin(each);
  }

 private:
  // A call takes G blocks, and G divides the ring. So its blocks are adjacent.
  template <int G>
  SIDELONG_DEVICE void wait_for_blocks() const {
    static_assert(kSlots % G == 0);
    if (!streams_) return;
#pragma unroll
    for (int g = 0; g < G; ++g) ring_.wait_until_full(g);
  }

  SIDELONG_DEVICE void issue(GroupSums& sums, const GroupWords& input, int ahead) const {
    constexpr int kLineBytes = kGroup * sizeof(T);
    const cuda::Operand block = blocks_ + ring_.slot * kBlockBytes;
#pragma unroll
    for (int k = 0; k < kGroup / cuda::kWgmmaDepth; ++k) {
      const cuda::Operand lines = block + (ahead * kBlockBytes + k * cuda::kWgmmaDepth * kLineBytes);
      cuda::wgmma<T>(sums, true, input + 4 * k, lines.descriptor<8 * kLineBytes, kLineBytes>());
    }
  }

  template <int G>
  SIDELONG_DEVICE void end_products() {
    cuda::mma_commit();
    cuda::mma_wait();
#pragma unroll
    for (int g = 0; g < G; ++g) ring_.empty(g).arrive(streams_);
    ring_.advance(G);
  }

  Ring ring_;
  cuda::Operand blocks_;
  bool streams_;
};

SIDELONG_DEVICE void produce(const Blocks& weights, std::int64_t tiles, cuda::SharedAddress memory) {
  Ring ring{memory};
  for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
#pragma unroll 1
    for (int block = 0; block < weights.count; ++block, ring.advance()) {
      ring.wait_until_empty();
      ring.full().arrive_expecting(kBlockBytes);
      cuda::load_bytes(memory + kBarrierBytes + ring.slot * kBlockBytes, weights.data + block * kBlockBytes,
                       kBlockBytes, ring.full());
    }
    if (weights.count <= kSlots) return;
  }
}

template <class T, int Width, class Step>
__global__ void __launch_bounds__(Roles<Width, Step>::kThreads, 1) layer_kernel(const __grid_constant__ Step step) {
  using R = Roles<Width, Step>;
  extern __shared__ __align__(1024) std::byte shared[];
  const cuda::SharedAddress memory = cuda::shared_address(shared);
  if (threadIdx.x == 0) Ring{memory}.init(1, R::kConsumers);
  cuda::publish_shared();
  __syncthreads();

  const int warp = __shfl_sync(cuda::kFullWarp, static_cast<int>(threadIdx.x) / cuda::kWarpSize, 0);
  if (warp >= R::kWarps) {
    cuda::shrink_registers_to<R::kProducerRegisters>();
    const std::int64_t tiles = ceil_div(step.pairs.count(), R::kWarps * TileShape::kWarpPairs);
    if (warp == R::kWarps && cuda::is_elected()) produce(step.weights, tiles, memory);
  } else {
    cuda::grow_registers_to<R::kConsumerRegisters>();
    Engine<T> engine(step.weights, memory);
    run_tiles<T, Width, R::kWarps>(step, warp, engine);
  }
}

template <DataType Type, int Width>
void launch(const FusedStep& step, const cuda::Queue& queue) {
  with_grid<Family::kSm90, Type, Width>(step, queue, [&]<class Step>(const Step& each, std::int64_t blocks) {
    const int shared_bytes = kBarrierBytes + std::min(each.weights.count, kSlots) * kBlockBytes;
    cuda::launch(layer_kernel<ElementOf<Type>, Width, Step>, {blocks, Roles<Width, Step>::kThreads, shared_bytes},
                 queue, each);
  });
}

}  // namespace sidelong::layers::sm90
