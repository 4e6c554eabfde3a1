// The fused kernels on Hopper.
//
//   two or three consumer warpgroups   each takes its own tiles at its own pace, so that one's epilogue overlaps
//                                      another's products
//   the producer warpgroup             one thread copies each consumer's inputs, and another the weights
#pragma once

#include "cuda/arch/warpgroup.cuh"
#include "ops/pair_layers/fused/kernels.cuh"
#include "ops/pair_layers/sm90/engine.cuh"

namespace sidelong::layers::sm90 {

template <int Width, class Step>
struct Roles {
  static constexpr int kGroups = kNeedsMostRegisters<Width, Step> ? 2 : 3;  // of consumers
  static constexpr int kThreads = (kGroups + 1) * cuda::kGroupThreads;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : 240;
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : 24;
};

// Shared memory has the barriers, the weights' ring, each consumer's ring of inputs, and the biases.
struct Layout {
  int weight_slots, input_slots;
  int inputs_at, biases_at, bytes;

  // The weights stay if that leaves each consumer a few slots, and otherwise they take all but those.
  Layout(const Fused& step, int panels, int groups) {
    static_assert(kSlotBytes == kSheetBytes);
    constexpr int kFewestInputs = 3, kMostInputs = 6;
    const auto bias_bytes = static_cast<int>((step.input_bias.shape[0] + step.output_bias.shape[0]) * sizeof(float));
    const int room = (kHopperSharedBytes - kBarrierBytes - bias_bytes) / kSlotBytes;
    weight_slots = std::min(step.weights.count, room - groups * kFewestInputs) / panels;
    input_slots = std::min(kMostInputs, (room - weight_slots * panels) / groups);
    inputs_at = kBarrierBytes + weight_slots * panels * kSheetBytes;
    biases_at = inputs_at + groups * input_slots * kSlotBytes;
    bytes = biases_at + bias_bytes;
  }

  SIDELONG_DEVICE Slots weight_ring(cuda::SharedAddress memory) const { return {memory, weight_slots}; }
  SIDELONG_DEVICE Slots input_ring(cuda::SharedAddress memory, int group) const {
    return {memory + (weight_slots + group * input_slots) * Slots::kBytes, input_slots};
  }
  SIDELONG_DEVICE cuda::SharedAddress inputs(cuda::SharedAddress memory, int group) const {
    return memory + inputs_at + group * input_slots * kSlotBytes;
  }
};

// Calls visit(the block's first tile of a round). All of its consumers take every round, if need be with a tile that
// has no pairs, since each must release the weights.
template <int Groups, class Visit>
SIDELONG_DEVICE void for_each_round(const Tiling& tiles, const Visit& visit) {
#pragma unroll 1
  for (int first = blockIdx.x * Groups; first < tiles.count(); first += gridDim.x * Groups) visit(first);
}

template <int P, int Groups>
SIDELONG_DEVICE void produce(const Fused& step, const InputList& inputs, const Layout& layout,
                             cuda::SharedAddress memory, int warp) {
  if (warp < Groups) {
    Slots slots = layout.input_ring(memory, warp);
    for_each_round<Groups>(
        step.tiles, [&](int first) { inputs.copy(step.tiles[first + warp], slots, layout.inputs(memory, warp)); });
  } else if (warp == Groups) {
    Slots slots = layout.weight_ring(memory);
    const auto copy = [&](int /*first*/) { copy_sheets<P>(step.weights, slots, memory + kBarrierBytes); };
    slots.count* P < step.weights.count ? for_each_round<Groups>(step.tiles, copy) : copy(0);
  }
}

template <class T, int Width, class Step>
__global__ void __launch_bounds__(Roles<Width, Step>::kThreads, 1)
    layer_kernel(const __grid_constant__ Step step, const __grid_constant__ InputList inputs, const Layout layout) {
  using R = Roles<Width, Step>;
  constexpr int P = Width / kPanel;
  extern __shared__ __align__(1024) std::byte shared[];
  const cuda::SharedAddress memory = cuda::shared_address(shared);
  const int thread = static_cast<int>(threadIdx.x), warp = __shfl_sync(cuda::kFullWarp, thread / cuda::kWarpSize, 0);
  const int group = warp / kTileWarps;
  if (cuda::group_thread() == 0) {
    group < R::kGroups ? layout.input_ring(memory, group).init(kTileWarps)
                       : layout.weight_ring(memory).init(R::kGroups * kTileWarps);
  }
  auto* biases = reinterpret_cast<float*>(shared + layout.biases_at);
  const int input_rows = static_cast<int>(step.input_bias.shape[0]);
  for (int i = thread; i < input_rows + step.output_bias.shape[0]; i += R::kThreads) {
    biases[i] = i < input_rows ? step.input_bias.template at<float>()[i]
                               : step.output_bias.template at<float>()[i - input_rows];
  }
  cuda::publish_shared();
  __syncthreads();

  if (group == R::kGroups) {
    cuda::shrink_registers_to<R::kProducerRegisters>();
    if (cuda::is_elected()) produce<P, R::kGroups>(step, inputs, layout, memory, warp % kTileWarps);
  } else {
    cuda::grow_registers_to<R::kConsumerRegisters>();
    const Reader<T> reader(layout.input_ring(memory, group), layout.inputs(memory, group), warp % kTileWarps);
    Engine<T, P> engine(reader, step, biases, layout.weight_ring(memory), memory + kBarrierBytes);
    for_each_round<R::kGroups>(step.tiles, [&](int first) {
      apply<P>(step, WarpTile<T>(step.tiles[first + group], warp % kTileWarps), engine);
    });
  }
}

template <DataType Type, int Width>
void launch(const FusedStep& step, const cuda::Queue& queue) {
  with_step<Type>(step, [&]<class Step>(const Step& each) {
    using R = Roles<Width, Step>;
    InputList inputs;
    list_inputs(each, inputs);
    const Layout layout(each, Width / kPanel, R::kGroups);
    const std::int64_t blocks = std::min<std::int64_t>(ceil_div(each.tiles.count(), R::kGroups), queue.multiprocessors);
    cuda::launch(layer_kernel<ElementOf<Type>, Width, Step>, {blocks, R::kThreads, layout.bytes}, queue, each, inputs,
                 layout);
  });
}

}  // namespace sidelong::layers::sm90
