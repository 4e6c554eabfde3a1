// The fused kernels on wgmma.
//
//   two or three consumer warpgroups   each owns 64 pairs of a tile, and runs at its own pace, so that one's loads and
//                                      epilogue overlap another's products
//   one producer thread                copies the sheets of weights into a ring, by the TMA
//
// If the ring holds all of a kernel's sheets, they are loaded once and stay. Otherwise they pass through for each tile.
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
static_assert(kSlots * Ring::kPartBytes <= kBarrierBytes && kBarrierBytes + kSlots * kSheetBytes <= kHopperSharedBytes);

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
  SIDELONG_DEVICE Engine(const Sheets& weights, cuda::SharedAddress memory)
      : ring_{memory}, sheets_(cuda::Operand::at(memory + kBarrierBytes)), streams_(weights.count > kSlots) {
#pragma unroll 1
    for (int slot = 0; !streams_ && slot < weights.count; ++slot) ring_.wait_until_full(slot);
  }

  SIDELONG_DEVICE void begin_tile() {
    if (!streams_) ring_.slot = 0;
  }

  template <int P>
  SIDELONG_DEVICE void multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
    wait_for_sheets<P>();
    cuda::pin(sums);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) issue(sums, inputs[p], p);
    end_products<P>();
    cuda::pin(sums);
  }

  template <int P>
  SIDELONG_DEVICE void spread(PanelSums (&sums)[P], const PanelWords& input) {
    wait_for_sheets<P>();
#pragma unroll
    for (PanelSums& each : sums) cuda::pin(each);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) issue(sums[p], input, p);
    end_products<P>();
#pragma unroll
    for (PanelSums& each : sums) cuda::pin(each);
  }

 private:
  // A call takes P sheets, and P divides the ring. So its sheets are adjacent.
  template <int P>
  SIDELONG_DEVICE void wait_for_sheets() const {
    static_assert(kSlots % P == 0);
    if (!streams_) return;
#pragma unroll
    for (int p = 0; p < P; ++p) ring_.wait_until_full(p);
  }

  SIDELONG_DEVICE void issue(PanelSums& sums, const PanelWords& input, int ahead) const {
    constexpr int kLineBytes = kPanel * sizeof(T);
    const cuda::Operand sheet = sheets_ + ring_.slot * kSheetBytes;
#pragma unroll
    for (int k = 0; k < kPanel / cuda::kWgmmaDepth; ++k) {
      const cuda::Operand lines = sheet + (ahead * kSheetBytes + k * cuda::kWgmmaDepth * kLineBytes);
      cuda::wgmma<T>(sums, true, input + 4 * k, lines.descriptor<8 * kLineBytes, kLineBytes>());
    }
  }

  template <int P>
  SIDELONG_DEVICE void end_products() {
    cuda::mma_commit();
    cuda::mma_wait();
#pragma unroll
    for (int p = 0; p < P; ++p) ring_.empty(p).arrive(streams_);
    ring_.advance(P);
  }

  Ring ring_;
  cuda::Operand sheets_;
  bool streams_;
};

SIDELONG_DEVICE void produce(const Sheets& weights, std::int64_t tiles, cuda::SharedAddress memory) {
  Ring ring{memory};
  for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
#pragma unroll 1
    for (int sheet = 0; sheet < weights.count; ++sheet, ring.advance()) {
      ring.wait_until_empty();
      ring.full().arrive_expecting(kSheetBytes);
      cuda::load_bytes(memory + kBarrierBytes + ring.slot * kSheetBytes, weights.data + sheet * kSheetBytes,
                       kSheetBytes, ring.full());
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
    const int shared_bytes = kBarrierBytes + std::min(each.weights.count, kSlots) * kSheetBytes;
    cuda::launch(layer_kernel<ElementOf<Type>, Width, Step>, {blocks, Roles<Width, Step>::kThreads, shared_bytes},
                 queue, each);
  });
}

}  // namespace sidelong::layers::sm90
