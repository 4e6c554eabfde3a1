// The fused kernels on mma.sync. All the threads of a block copy the weights through a ring in shared memory, several
// sheets ahead, and meet at one barrier for each sheet.
#pragma once

#include "cuda/arch/async_copy.cuh"
#include "ops/pair_layers/fused/tiles.cuh"

namespace sidelong::layers::sm80 {

inline constexpr int kSlots = 6;
inline constexpr int kSharedBytes = kSlots * kSheetBytes;
static_assert(2 * kSharedBytes + 1024 <= kLeastSharedBytes);  // two blocks fit, with the second one's reserved 1 KB

template <int Width, class Step>
inline constexpr TileShape kShape = kTileShape<Family::kSm80, Width, Step>;
template <int Width, class Step>
inline constexpr int kThreads = kShape<Width, Step>.warps * cuda::kWarpSize;

template <class T, int Threads>
class Engine {
 public:
  SIDELONG_DEVICE Engine(const Sheets& weights, std::byte* ring) : weights_(weights), ring_(ring) {
#pragma unroll 1
    for (int slot = 0; slot < kSlots - 1; ++slot) fill(slot);
  }
  SIDELONG_DEVICE ~Engine() { cuda::wait_for_copies<0>(); }

  SIDELONG_DEVICE void begin_tile() const {}

  template <int P>
  SIDELONG_DEVICE void multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
#pragma unroll
    for (const PanelWords& input : inputs) take_sheet(sums, input);
  }

  template <int P>
  SIDELONG_DEVICE void spread(PanelSums (&sums)[P], const PanelWords& input) {
#pragma unroll
    for (PanelSums& each : sums) take_sheet(each, input);
  }

 private:
  // The stream starts again after its last sheet, for the next tile.
  SIDELONG_DEVICE void fill(int slot) {
    const std::byte* from = weights_.data + next_sheet_ * kSheetBytes;
#pragma unroll
    for (int round = 0; round < ceil_div(kSheetBytes, Threads * cuda::kChunk); ++round) {
      const int at = (round * Threads + static_cast<int>(threadIdx.x)) * cuda::kChunk;
      cuda::copy_chunk(ring_ + slot * kSheetBytes + at, from + at, true, at < kSheetBytes && weights_.count != 0);
    }
    cuda::commit_copies();
    next_sheet_ = next_sheet_ + 1 >= weights_.count ? 0 : next_sheet_ + 1;
  }

  SIDELONG_DEVICE void take_sheet(PanelSums& sums, const PanelWords& input) {
    // The barrier shows every thread's copies of this sheet. It also says that all have read the sheet before, whose
    // slot can then be filled again.
    cuda::wait_for_copies<kSlots - 2>();
    __syncthreads();
    fill(slot_ == 0 ? kSlots - 1 : slot_ - 1);

    constexpr int kLineBytes = kPanel * sizeof(T), kDepth = 16;
    const int line = cuda::lane() % kDepth;
    const cuda::SharedAddress lines = cuda::shared_address(ring_) + slot_ * kSheetBytes + line * kLineBytes;
#pragma unroll
    for (int k = 0; k < kPanel / kDepth; ++k) {
      const cuda::Fragment a = {input[4 * k], input[4 * k + 1], input[4 * k + 2], input[4 * k + 3]};
#pragma unroll
      for (int chunk = 0; chunk < kPanel / kOctet; chunk += 2) {
        const int swizzled = (chunk + cuda::lane() / kDepth) ^ line % 8;
        std::uint32_t b[4];
        cuda::load_matrices<true>(b, lines + k * kDepth * kLineBytes + swizzled * cuda::kChunk);
        cuda::multiply_add<T>(sums + 4 * chunk, a, b[0], b[1]);
        cuda::multiply_add<T>(sums + 4 * chunk + 4, a, b[2], b[3]);
      }
    }
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
  }

  const Sheets& weights_;
  std::byte* ring_;
  int slot_ = 0;
  int next_sheet_ = 0;
};

template <class T, int Width, class Step>
__global__ void __launch_bounds__(kThreads<Width, Step>, kShape<Width, Step>.blocks_together)
    layer_kernel(const __grid_constant__ Step step) {
  extern __shared__ __align__(128) std::byte ring[];
  Engine<T, kThreads<Width, Step>> engine(step.weights, ring);
  run_tiles<T, Width, kShape<Width, Step>.warps>(step, static_cast<int>(threadIdx.x) / cuda::kWarpSize, engine);
}

template <DataType Type, int Width>
void launch(const FusedStep& step, const cuda::Queue& queue) {
  with_grid<Family::kSm80, Type, Width>(step, queue, [&]<class Step>(const Step& each, std::int64_t blocks) {
    cuda::launch(layer_kernel<ElementOf<Type>, Width, Step>, {blocks, kThreads<Width, Step>, kSharedBytes}, queue,
                 each);
  });
}

}  // namespace sidelong::layers::sm80
