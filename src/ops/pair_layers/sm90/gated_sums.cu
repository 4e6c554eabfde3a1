// The blocks of a part are adjacent, one for each slice. They take the same tiles at about the same time, so that all
// but one find them in L2.
//
//   two projecting warpgroups   take the tiles in turn. Each makes the slice's projections and then their gradients,
//                               which it stages in shared memory
//   the summing warpgroup       multiplies those by the tile's inputs, and holds the sums
//   the producer warpgroup      one thread copies the inputs
//
// A stage of the inputs' ring has the normed z and two more slots. The products read it where it lies, so here channels
// and pairs are in their plain order.
#include "cuda/arch/dependent_launch.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_layers/fused/swiglu.cuh"
#include "ops/pair_layers/sm90/sums.cuh"
#include "ops/pair_layers/sm90/sums.h"

namespace sidelong::layers {
namespace {

using namespace sm90;  // NOLINT(google-build-using-namespace)

constexpr int kProjectors = 2, kThreads = (kProjectors + 2) * cuda::kGroupThreads;
constexpr int kSummerRegisters = 232, kProducerRegisters = 24;  // the projectors keep their 128
constexpr int kPanels = kSummedWidth / kPanel;
constexpr int kStageBytes = (kPanels + 2) * kSlotBytes, kMoreAt = kPanels * kSlotBytes;

struct Maps {
  CUtensorMap normed, more[3];
};

using Projected = float[2 * 2 * kUnitFloats];  // a panel of values, and then their gates
constexpr int kGatesFrom = 2 * kUnitFloats;

// Issues sums += the stage's two slots at `input` times the sheets, which have a line for each of the sums' columns.
template <class T, int N>
SIDELONG_DEVICE void multiply(float (&sums)[N], bool accumulate, cuda::Operand input, cuda::Operand sheets) {
  const auto descriptor = [](cuda::Operand at) { return at.descriptor<8 * kLineBytes, kLineBytes>(); };
#pragma unroll
  for (int k = 0; k < kSummedWidth; k += cuda::kWgmmaDepth) {
    const int panel = k / kPanel, along = k % kPanel * sizeof(T);
    cuda::wgmma<T>(sums, accumulate || k > 0, descriptor(input + (panel * kSlotBytes + along)),
                   descriptor(sheets + (panel * 2 * N * kLineBytes + along)));
  }
}

// What both layers' slices sum: the gradients of the values and the gates, which are staged first, by the normed z.
template <class T>
struct GatedTiles {
  SumsTile<T, kSummedWidth> values, gates;
  Totals<T> value_totals, gate_totals;

  template <class Issue, class... More>
  SIDELONG_DEVICE void add(cuda::Operand staged, cuda::Operand stage, cuda::Operand memory, const Issue& issue_more,
                           More&... more) {
    const auto issue = [&] {
      values.add(staged, stage), value_totals.add(staged, memory);
      gates.add(staged + kSlotBytes, stage), gate_totals.add(staged + kSlotBytes, memory);
      issue_more();
    };
    add_to_tiles(issue, values, gates, value_totals, gate_totals, more...);
  }

  template <class Put>
  SIDELONG_DEVICE void write(const Put& put, int2 rows) const {
    values.write(put, rows.x, 0), value_totals.write(put, rows.x, kSummedWidth);
    gates.write(put, rows.y, 0), gate_totals.write(put, rows.y, kSummedWidth);
  }
};

// A stage's other slots are the update's gradient. The activations are staged third, for the output stack.
template <class Type>
class SwigluSlice {
 public:
  using T = Type;
  using Step = SwigluSums;
  static constexpr int kSheets = 3 * kPanels, kStaged = 3, kStages = 4;

  SIDELONG_DEVICE SwigluSlice(const Step& step, int index) : step_(step), first_(index * kPanel) {}

  // Of the values and of the gates, in the input stack.
  SIDELONG_DEVICE int2 rows() const { return {first_, step_.hidden + first_}; }

  SIDELONG_DEVICE void copy_more(cuda::SharedAddress to, const Maps& maps, int pair, cuda::Barrier done) const {
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      cuda::load_box(to + p * kSlotBytes, maps.more[0], {0, 0, 0, pair, p * kPanel}, done);
  }

  // From the start of a tile's products to its gradients.
  struct Tile {
    PanelSums grad;  // of the activations

    SIDELONG_DEVICE Tile(const SwigluSlice& /*slice*/, int /*pair*/) {}

    SIDELONG_DEVICE void issue(cuda::Operand more, cuda::Operand sheets) { multiply<T>(grad, false, more, sheets); }

    SIDELONG_DEVICE void after_wait() { cuda::pin(grad); }

    // What is staged, for the k-th 16 channels.
    SIDELONG_DEVICE void finish(float (&made)[kStaged][kOctet], const Projected& x, int k,
                                cuda::SharedAddress /*more*/) const {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const int at = k * kOctet + i;
        const Swiglu swiglu(x[at], x[kGatesFrom + at]);
        made[0][i] = swiglu.grad_value(grad[at]);
        made[1][i] = swiglu.grad_gate(grad[at]);
        made[2][i] = swiglu.activated();
      }
    }
  };

  struct Sums {
    GatedTiles<T> input;
    SumsTile<T, kSummedWidth> output;  // transposed

    SIDELONG_DEVICE void add(const SwigluSlice& /*slice*/, cuda::Operand staged, cuda::Operand stage,
                             cuda::Operand memory) {
      input.add(staged, stage, memory, [&] { output.add(staged + 2 * kSlotBytes, stage + kMoreAt); }, output);
    }

    SIDELONG_DEVICE void write(const SwigluSlice& slice, int part) const {
      write_part(slice.step_.input_sums, part, [&](const auto& put) { input.write(put, slice.rows()); });
      write_part(slice.step_.output_sums, part, [&](const auto& put) {
        output.for_each([&](int hidden, int row, float2 x) {
          put(row, slice.first_ + hidden, x.x), put(row + 1, slice.first_ + hidden, x.y);
        });
      });
    }
  };

 private:
  const Step& step_;
  int first_;  // of the hidden channels
};

// A stage's other slots are the planes of the gradient of a or b, and a panel of that of the output gate. Each of the
// four slices takes a quarter of that gate's sums.
class MultiplicationSlice {
 public:
  using T = cuda::BFloat16;
  using Step = MultiplicationSums;
  static constexpr int kSheets = 2 * kPanels, kStaged = 2, kStages = 5;

  SIDELONG_DEVICE MultiplicationSlice(const Step& step, int index)
      : step_(step), which_(index / kPanels), first_(index % kPanels * kPanel) {}

  SIDELONG_DEVICE int2 rows() const {
    return {(which_ == 0 ? kA : kB) * kSummedWidth + first_, (which_ == 0 ? kAGate : kBGate) * kSummedWidth + first_};
  }

  SIDELONG_DEVICE void copy_more(cuda::SharedAddress to, const Maps& maps, int pair, cuda::Barrier done) const {
    cuda::load_box(to, maps.more[which_], {0, 0, 0, first_, pair}, done);
    cuda::load_box(to + kSlotBytes, maps.more[2], {0, 0, 0, pair, first_}, done);
  }

  struct Tile {
    float mask[2];

    SIDELONG_DEVICE Tile(const MultiplicationSlice& slice, int first) {
      const Line& line = slice.step_.mask;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int pair = first + cuda::token_of(cuda::group_thread(), side);
        mask[side] = pair < line.shape[0] ? line.at<float>()[pair] : 0;
      }
    }

    SIDELONG_DEVICE void issue(cuda::Operand /*more*/, cuda::Operand /*sheets*/) {}
    SIDELONG_DEVICE void after_wait() {}

    SIDELONG_DEVICE void finish(float (&made)[kStaged][kOctet], const Projected& x, int k,
                                cuda::SharedAddress planes) const {
      const int lane = cuda::lane(), chunk = cuda::group_thread() / cuda::kWarpSize * 2 + lane / 8 % 2;
      const int line = k * cuda::kWgmmaDepth + lane / 16 * 8 + lane % 8;
      std::uint32_t grad[4];
      cuda::load_matrices<true>(grad, planes + line * kLineBytes + (chunk ^ lane % 8) * cuda::kChunk);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float open = cuda::sigmoid(x[kGatesFrom + k * kOctet + i]);
        made[0][i] = widened<T>(grad, i) * open * mask[side_of(i)];
        made[1][i] = fmaf(-open, made[0][i], made[0][i]) * x[k * kOctet + i];
      }
    }
  };

  struct Sums {
    GatedTiles<T> input;
    SumsTile<T, kPanel> gate;
    Totals<T> gate_totals;

    SIDELONG_DEVICE void add(const MultiplicationSlice& slice, cuda::Operand staged, cuda::Operand stage,
                             cuda::Operand memory) {
      const cuda::Operand grad = stage + (kMoreAt + kSlotBytes);
      const auto issue = [&] { gate.add(grad, stage + slice.which_ * kSlotBytes), gate_totals.add(grad, memory); };
      input.add(staged, stage, memory, issue, gate, gate_totals);
    }

    SIDELONG_DEVICE void write(const MultiplicationSlice& slice, int part) const {
      write_part(slice.step_.input_sums, part, [&](const auto& put) {
        const int first = kOutputGate * kSummedWidth + slice.first_;
        input.write(put, slice.rows());
        gate.write(put, first, slice.which_ * kPanel);
        if (slice.which_ == 0) gate_totals.write(put, first, kSummedWidth);
      });
    }
  };

 private:
  const Step& step_;
  int which_;  // a or b
  int first_;  // of its channels
};

// Shared memory has the barriers, the slice's sheets, what each projector stages, the inputs' ring, and the bias.
template <class Slice>
struct Block {
  static constexpr int kStagedAt = kBarrierBytes + Slice::kSheets * kSheetBytes;
  static constexpr int kStagedBytes = Slice::kStaged * kSlotBytes;
  static constexpr int kStagesAt = kStagedAt + kProjectors * kStagedBytes;
  static constexpr int kBiasAt = kStagesAt + Slice::kStages * kStageBytes;
  static_assert(kBiasAt + 2 * kPanel * sizeof(float) <= kHopperSharedBytes);

  cuda::SharedAddress memory;
  int part, parts, tiles;

  SIDELONG_DEVICE Slots stages() const { return {memory, Slice::kStages}; }
  SIDELONG_DEVICE Slots staged() const { return {memory + Slice::kStages * Slots::kPartBytes, kProjectors}; }
  SIDELONG_DEVICE Slots sheets() const { return {staged().barriers + kProjectors * Slots::kPartBytes, 1}; }

  SIDELONG_DEVICE void produce(const Slice& slice, const Maps& maps, const Sheets& weights) const {
    sheets().claim(Slice::kSheets * kSheetBytes);
    cuda::load_bytes(memory + kBarrierBytes, weights.data, Slice::kSheets * kSheetBytes, sheets().full());
    Slots ring = stages();
#pragma unroll 1
    for (int tile = part; tile < tiles; tile += parts, ring.advance()) {
      const cuda::SharedAddress to = memory + kStagesAt + ring.slot * kStageBytes;
      ring.claim(kStageBytes);
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        cuda::load_box(to + p * kSlotBytes, maps.normed, {0, 0, 0, tile * kTilePairs, p * kPanel}, ring.full());
      }
      slice.copy_more(to + kMoreAt, maps, tile * kTilePairs, ring.full());
    }
  }

  SIDELONG_DEVICE void project(const Slice& slice, int group) const {
    using T = typename Slice::T;
    const cuda::Operand start = cuda::Operand::at(memory);
    Slots ring = stages(), own = staged();
    ring.slot = own.slot = group;
    sheets().wait_until_full();
#pragma unroll 1
    for (int index = part + group * parts; index < tiles; index += kProjectors * parts) {
      typename Slice::Tile tile(slice, index * kTilePairs);
      Projected x;
#pragma unroll
      for (int i = 0; i < 2 * kGatesFrom; i += 4) {
        const int column = cuda::column_of(cuda::group_thread(), i);
        const float2 bias = cuda::record_at<float2>(memory + kBiasAt + column * sizeof(float));
        x[i] = x[i + 2] = bias.x, x[i + 1] = x[i + 3] = bias.y;
      }
      const int stage = kStagesAt + ring.slot * kStageBytes;
      ring.wait_until_full();
      cuda::pin(x);
      cuda::mma_begin();
      multiply<T>(x, true, start + stage, start + kBarrierBytes);
      tile.issue(start + (stage + kMoreAt), start + (kBarrierBytes + 2 * kPanels * kSheetBytes));
      cuda::mma_commit();
      cuda::mma_wait();
      cuda::pin(x);
      tile.after_wait();

      const cuda::SharedAddress staged = memory + kStagedAt + group * kStagedBytes;
      own.wait_until_empty();
#pragma unroll
      for (int k = 0; k < kPanel / cuda::kWgmmaDepth; ++k) {
        float made[Slice::kStaged][kOctet];
        tile.finish(made, x, k, memory + stage + kMoreAt);
#pragma unroll
        for (int i = 0; i < Slice::kStaged; ++i) {
          const auto word = [&](int w) { return cuda::pack<T>(made[i][2 * w], made[i][2 * w + 1]); };
          stage_columns(staged + i * kSlotBytes, k, {word(0), word(1), word(2), word(3)});
        }
      }
      hand_over(own.full());
      own = own.next_lap();
      for (int i = 0; i < kProjectors; ++i) ring.advance();
    }
  }

  SIDELONG_DEVICE void sum(const Slice& slice) const {
    const cuda::Operand start = cuda::Operand::at(memory);
    Slots ring = stages(), turn = staged();
    typename Slice::Sums sums;
#pragma unroll 1
    for (int tile = part; tile < tiles; tile += parts, ring.advance(), turn.advance()) {
      turn.wait_until_full();
      sums.add(slice, start + (kStagedAt + turn.slot * kStagedBytes), start + (kStagesAt + ring.slot * kStageBytes),
               start);
      turn.empty().arrive(cuda::is_elected());
      ring.empty().arrive(cuda::is_elected());
    }
    sums.write(slice, part);
  }
};

template <class Slice>
__global__ void __launch_bounds__(kThreads, 1)
    gated_sums_kernel(const __grid_constant__ typename Slice::Step step, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) std::byte shared[];
  const int slices = step.weights.count / Slice::kSheets, index = static_cast<int>(blockIdx.x) % slices;
  const Slice slice(step, index);
  const Block<Slice> block{cuda::shared_address(shared), static_cast<int>(blockIdx.x) / slices, step.input_sums.count,
                           static_cast<int>(ceil_div(step.normed.shape[0], kTilePairs))};
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) {
    block.stages().init(1, kTileWarps), block.staged().init(kTileWarps, kTileWarps), block.sheets().init(1, 1);
  }
  write_ones<typename Slice::T>(block.memory);
  cuda::launch_dependents();
  cuda::wait_for_previous_kernel();
  if (thread < 2 * kPanel) {
    const int row = (thread < kPanel ? slice.rows().x : slice.rows().y) + thread % kPanel;
    reinterpret_cast<float*>(shared + block.kBiasAt)[thread] = step.bias.template at<float>()[row];
  }
  cuda::publish_shared();
  __syncthreads();

  const int warp = __shfl_sync(cuda::kFullWarp, thread / cuda::kWarpSize, 0), group = warp / kTileWarps;
  if (group < kProjectors) {
    block.project(slice, group);
  } else if (group == kProjectors) {
    cuda::grow_registers_to<kSummerRegisters>();
    block.sum(slice);
  } else {
    cuda::shrink_registers_to<kProducerRegisters>();
    if (warp % kTileWarps == 0 && cuda::is_elected()) {
      block.produce(slice, maps, step.weights.part(index * Slice::kSheets, Slice::kSheets));
    }
  }
}

template <class Slice>
void launch_slices(const typename Slice::Step& step, const Maps& maps, const cuda::Queue& queue) {
  const cuda::Grid grid{.blocks = std::int64_t{step.input_sums.count} * (step.weights.count / Slice::kSheets),
                        .threads = kThreads,
                        .shared_bytes = kHopperSharedBytes,
                        .dependent = true};
  cuda::launch(gated_sums_kernel<Slice>, grid, queue, step, maps);
}

}  // namespace

void launch(const SwigluSums& step, const cuda::Queue& queue) {
  const bool is_half = step.normed.type == DataType::kFloat16;
  (is_half
       ? launch_slices<SwigluSlice<cuda::Half>>
       : launch_slices<SwigluSlice<cuda::BFloat16>>)(step, {map_of(step.normed), {map_of(step.grad_update)}}, queue);
}

void launch(const MultiplicationSums& step, const cuda::Queue& queue) {
  const Maps maps{map_of(step.normed),
                  {map_of(step.grad_planes[0]), map_of(step.grad_planes[1]), map_of(step.grad_output_gate)}};
  launch_slices<MultiplicationSlice>(step, maps, queue);
}

}  // namespace sidelong::layers
