// The fused kernels on Hopper.
//
//   two or three consumer warpgroups   each takes its own tiles at its own pace, so that one's epilogue overlaps
//                                      another's products
//   the summing warpgroup              only in a kernel that makes the output stack's sums; see output_sums.cuh
//   the producer warpgroup             one thread copies each consumer's inputs, and another the weights
#pragma once

#include "cuda/arch/dependent_launch.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "ops/pair_layers/fused/kernels.cuh"
#include "ops/pair_layers/sm90/engine.cuh"

namespace sidelong::layers::sm90 {

template <int Width, class Step, bool Sums>
struct Roles {
  static constexpr int kGroups = Sums || kNeedsMostRegisters<Width, Step> ? 2 : 3;  // of consumers
  static constexpr int kProducer = kGroups + (Sums ? 1 : 0);
  static constexpr int kThreads = (kProducer + 1) * cuda::kGroupThreads;
  static constexpr int kConsumerRegisters = kProducer == 3 ? 160 : 240, kSummerRegisters = 168;
  // Whether it has the registers to start a product before the last ones have ended.
  static constexpr bool kChains = kProducer == 2 && Width <= kWidestInRegisters;
  // Whether the sheets can be more than shared memory holds. `hidden` decides that, and the multiplication's is fixed.
  static constexpr bool kMayStream =
      !Sums && (Width > kWidestInRegisters || !Step::kName.starts_with("multiplication"));
  static constexpr int kPanelsAside = Width > kWidestInRegisters&& Step::kName.ends_with("transition") ? 2 : 0;
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : 24;
};

// Shared memory has the barriers, the weights' ring, each consumer's ring of inputs, what the consumers stage for the
// output stack's sums or set aside, and the biases.
struct Layout {
  int weight_slots, input_slots;
  int inputs_at, staged_at, biases_at;

  // The weights stay if that leaves each consumer three slots. Otherwise they leave five, so that a float32 z fits.
  Layout(const Fused& step, int panels, int groups, int staged_bytes) {
    static_assert(kSlotBytes == kSheetBytes);
    constexpr int kFewestInputs = 3, kStreamingInputs = 5, kMostInputs = 6;
    const auto bias_bytes = static_cast<int>((step.input_bias.shape[0] + step.output_bias.shape[0]) * sizeof(float));
    const int room = (kHopperSharedBytes - kBarrierBytes - staged_bytes - bias_bytes) / kSlotBytes;
    const bool stays = step.weights.count + groups * kFewestInputs <= room;
    weight_slots = (stays ? step.weights.count : room - groups * kStreamingInputs) / panels;
    input_slots = std::min(kMostInputs, (room - weight_slots * panels) / groups);
    inputs_at = kBarrierBytes + weight_slots * panels * kSheetBytes;
    staged_at = inputs_at + groups * input_slots * kSlotBytes;
    biases_at = staged_at + staged_bytes;
  }

  SIDELONG_DEVICE Slots weight_ring(cuda::SharedAddress memory) const { return {memory, weight_slots}; }
  SIDELONG_DEVICE Slots input_ring(cuda::SharedAddress memory, int group) const {
    return {memory + (weight_slots + group * input_slots) * Slots::kPartBytes, input_slots};
  }
  SIDELONG_DEVICE Slots turns(cuda::SharedAddress memory, int groups, int first = 0) const {
    return {input_ring(memory, groups).barriers, groups, first};
  }
  SIDELONG_DEVICE cuda::SharedAddress inputs(cuda::SharedAddress memory, int group) const {
    return memory + inputs_at + group * input_slots * kSlotBytes;
  }
};

// Calls visit(tile) for one of `takers` that take the block's tiles in turn, and returns the tile after its last.
template <class Visit>
SIDELONG_DEVICE int for_each_tile(const Tiling& tiles, int taker, int takers, const Visit& visit) {
  int tile = static_cast<int>(blockIdx.x + taker * gridDim.x);
#pragma unroll 1
  for (; tile < tiles.count(); tile += takers * gridDim.x) visit(tile);
  return tile;
}

template <int P, int Groups>
SIDELONG_DEVICE void produce(const Fused& step, const InputList& inputs, const Layout& layout,
                             cuda::SharedAddress memory, int warp) {
  if (warp < Groups) {
    Slots slots = layout.input_ring(memory, warp);
    for_each_tile(step.tiles, warp, Groups,
                  [&](int tile) { inputs.copy(step.tiles[tile], slots, layout.inputs(memory, warp)); });
  } else if (warp == Groups) {
    Slots slots = layout.weight_ring(memory);
    const auto copy = [&](int /*tile*/) { copy_sheets<P>(step.weights, slots, memory + kBarrierBytes); };
    if (layout.weight_slots * P == step.weights.count) return copy(0);
    for_each_tile(step.tiles, 0, Groups, copy);
  }
}

template <class T, int Width, class Step, bool Sums>
__global__ void __launch_bounds__(Roles<Width, Step, Sums>::kThreads, 1)
    layer_kernel(const __grid_constant__ Step step, const __grid_constant__ InputList inputs, const Layout layout) {
  using R = Roles<Width, Step, Sums>;
  constexpr int P = Width / kPanel;
  extern __shared__ __align__(1024) std::byte shared[];
  const cuda::SharedAddress memory = cuda::shared_address(shared);
  const int thread = static_cast<int>(threadIdx.x), warp = __shfl_sync(cuda::kFullWarp, thread / cuda::kWarpSize, 0);
  const int group = warp / kTileWarps;
  if (cuda::group_thread() == 0) {
    if (group < R::kGroups) layout.input_ring(memory, group).init(1, kTileWarps);
    if (Sums && group == R::kGroups) layout.turns(memory, R::kGroups).init(kTileWarps, kTileWarps);
    if (group == R::kProducer) layout.weight_ring(memory).init(1, R::kGroups * kTileWarps);
  }
  if constexpr (Sums) write_ones<T>(memory);
  cuda::launch_dependents();
  cuda::wait_for_previous_kernel();
  auto* biases = reinterpret_cast<float*>(shared + layout.biases_at);
  const int input_rows = static_cast<int>(step.input_bias.shape[0]);
  for (int i = thread; i < input_rows + step.output_bias.shape[0]; i += R::kThreads) {
    biases[i] = i < input_rows ? step.input_bias.template at<float>()[i]
                               : step.output_bias.template at<float>()[i - input_rows];
  }
  cuda::publish_shared();
  __syncthreads();

  if (group == R::kProducer) {
    cuda::shrink_registers_to<R::kProducerRegisters>();
    if (cuda::is_elected()) produce<P, R::kGroups>(step, inputs, layout, memory, warp % kTileWarps);
  } else if (!Sums || group < R::kGroups) {
    cuda::grow_registers_to<R::kConsumerRegisters>();
    const auto consume = [&](auto engine) {
      const int next = for_each_tile(step.tiles, group, R::kGroups, [&](int tile) {
        apply<P>(step, WarpTile<T>(step.tiles[tile], warp % kTileWarps), engine);
      });
      if (next - group * gridDim.x < step.tiles.count()) engine.skip(step.weights);  // the first consumer has one more
    };
    const Reader<T> reader(layout.input_ring(memory, group), layout.inputs(memory, group), warp % kTileWarps);
    const Engine<T, P, R> engine(reader, step, biases, layout.weight_ring(memory), memory + kBarrierBytes,
                                 memory + layout.staged_at + group * R::kPanelsAside * kSlotBytes);
    if constexpr (Sums) {
      consume(SummingEngine<T, P, R>(engine, {layout.turns(memory, R::kGroups, group), memory + layout.staged_at}));
    } else {
      consume(engine);
    }
  } else if constexpr (Sums) {
    cuda::grow_registers_to<R::kSummerRegisters>();
    OutputSums<T> sums(layout.turns(memory, R::kGroups), memory + layout.staged_at);
    sums.sum(step.output_sums, memory,
             [&](const auto& visit) { for_each_tile(step.tiles, 0, 1, [&](int /*tile*/) { visit(); }); });
  }
}

template <class T, int Width, bool Sums, class Step>
void launch_step(const Step& step, const cuda::Queue& queue) {
  using R = Roles<Width, Step, Sums>;
  InputList inputs;
  list_inputs(step, inputs);
  const Layout layout(step, Width / kPanel, R::kGroups,
                      Sums ? OutputSums<T>::kBytes : R::kGroups * R::kPanelsAside * kSlotBytes);
  std::int64_t blocks = std::min<std::int64_t>(step.tiles.count(), queue.multiprocessors);
  if constexpr (Sums) blocks = step.output_sums.count;
  const cuda::Grid grid{
      .blocks = blocks, .threads = R::kThreads, .shared_bytes = kHopperSharedBytes, .dependent = true};
  cuda::launch(layer_kernel<T, Width, Step, Sums>, grid, queue, step, inputs, layout);
}

template <DataType Type, int Width>
void launch(const FusedStep& step, const cuda::Queue& queue) {
  with_step<Type>(step, [&]<class Step>(const Step& each) {
    if constexpr (Width == kSummedWidth && requires { each.output_sums; }) {
      if (each.output_sums.first) return launch_step<ElementOf<Type>, Width, true>(each, queue);
    }
    launch_step<ElementOf<Type>, Width, false>(each, queue);
  });
}

}  // namespace sidelong::layers::sm90
