// A warpgroup for each of the block's panels of rows. One of their threads also starts the copies, since a warp for
// that would leave the others too few registers. A slot of the ring has 64 pairs: two panels of the input, and then one
// of the gradients for each warpgroup. Both operands are read transposed.
#include "ops/pair_layers/sm90/weight_sums.h"

#include "cuda/arch/warpgroup.cuh"
#include "cuda/arch/wgmma.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_layers/sm90/inputs.cuh"

namespace sidelong::layers {
namespace {

using namespace sm90;  // NOLINT(google-build-using-namespace)

constexpr int kInputPanels = SumsShape::kColumns / kPanel;
constexpr int kMostStages = 8;

// s is the product with a tile of ones, which lies after the barriers.
constexpr int kOnesColumns = 8, kOnesLineBytes = 2 * kOnesColumns;
constexpr int kOnesBytes = cuda::kWgmmaDepth * kOnesLineBytes, kOnesAt = kBarrierBytes / 2;

struct Maps {
  CUtensorMap grads[2], input;
};

// A block's share. The blocks of a part are adjacent, and take the same pairs at about the same time, so that all but
// one find them in L2.
struct Share {
  int part, first_column, first_panel, panels, tiles;

  SIDELONG_DEVICE explicit Share(const WeightSums& step) {
    const SumsShape& shape = step.shape;
    const int block = static_cast<int>(blockIdx.x), row_group = block % shape.row_groups;
    part = block / shape.row_groups / shape.column_groups;
    first_column = block / shape.row_groups % shape.column_groups * SumsShape::kColumns;
    first_panel = row_group * shape.panel_count / shape.row_groups;
    panels = (row_group + 1) * shape.panel_count / shape.row_groups - first_panel;
    tiles = static_cast<int>(ceil_div(step.input.shape[0], kTilePairs));
  }

  SIDELONG_DEVICE int stage_bytes() const { return (kInputPanels + panels) * kSlotBytes; }
};

// Into the slot, once all have released it.
SIDELONG_DEVICE void copy_tile(const WeightSums& step, const Maps& maps, const Share& share, const Slots& slots,
                               int tile) {
  if (tile >= share.tiles) return;
  slots.claim(share.stage_bytes());
  const cuda::SharedAddress to = slots.barriers + kBarrierBytes + slots.slot * share.stage_bytes();
  const int first_channels = static_cast<int>(step.grads[0].shape[1]);
#pragma unroll 1
  for (int p = 0; p < kInputPanels + share.panels; ++p) {
    const CUtensorMap* map = &maps.input;
    int channel = share.first_column + p * kPanel;
    if (p >= kInputPanels) {
      const int row = step.shape.panels[share.first_panel + p - kInputPanels] * kPanel;
      map = &maps.grads[row < first_channels ? 0 : 1];
      channel = row < first_channels ? row : row - first_channels;
    }
    cuda::load_box(to + p * kSlotBytes, *map, {0, 0, 0, tile * kTilePairs, channel}, slots.full());
  }
}

struct Sums {
  float products[SumsShape::kColumns / 2] = {};
  float totals[kOnesColumns / 2] = {};

  SIDELONG_DEVICE void pin() { cuda::pin(products), cuda::pin(totals); }
};

template <class T, bool WithTotals>
SIDELONG_DEVICE void add_up(Sums& sums, const WeightSums& step, const Maps& maps, const Share& share, Slots slots,
                            int warp) {
  const bool copies = warp == 0 && cuda::is_elected();
  for (Slots ahead = slots; copies && ahead.slot < slots.count; ++ahead.slot) {
    copy_tile(step, maps, share, ahead, share.part + ahead.slot * step.parts);
  }

  const cuda::Operand memory = cuda::Operand::at(slots.barriers);
  const std::uint64_t ones = (memory + kOnesAt).descriptor<8 * kOnesLineBytes, 0>();
  for (int tile = share.part; tile < share.tiles; tile += step.parts, slots.advance()) {
    __syncwarp();
    slots.wait_until_full();
    const cuda::Operand stage = memory + (kBarrierBytes + slots.slot * share.stage_bytes());
    sums.pin();
    cuda::mma_begin();
#pragma unroll
    for (int line = 0; line < kTilePairs; line += cuda::kWgmmaDepth) {
      const auto lines = [&](cuda::Operand panel) {
        return (panel + line * kLineBytes).descriptor<8 * kLineBytes, kLineBytes>();
      };
      const std::uint64_t grads = lines(stage + (kInputPanels + warp / kTileWarps) * kSlotBytes);
      cuda::wgmma_transposed<T>(sums.products, grads, lines(stage.with_column_step(kSlotBytes)));
      if constexpr (WithTotals) cuda::wgmma_transposed<T>(sums.totals, grads, ones);
    }
    cuda::mma_commit();
    cuda::mma_wait();
    sums.pin();
    slots.empty().arrive(cuda::lane() == 0);
    if (copies) copy_tile(step, maps, share, slots.next_lap(), tile + slots.count * step.parts);
  }
}

SIDELONG_DEVICE void write(const Sums& sums, const WeightSums& step, const Share& share, int group) {
  const int thread = cuda::group_thread(), width = static_cast<int>(step.input.shape[1]);
  const auto put = [&](float* at, float x, float y) {
    if (step.is_first) {
      *reinterpret_cast<float2*>(at) = {x, y};
    } else {
      atomicAdd(reinterpret_cast<float2*>(at), float2{x, y});  // no other thread adds here, and nothing waits for it
    }
  };
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = step.shape.panels[share.first_panel + group] * kPanel + cuda::token_of(thread, side);
    if (row >= step.sums.shape[0]) continue;
    float* own = step.sums.at<float>(share.part * step.sums.shape[0] + row);
#pragma unroll
    for (int i = 2 * side; i < SumsShape::kColumns / 2; i += 4) {
      const int column = share.first_column + cuda::column_of(thread, i);
      if (column < width) put(own + column, sums.products[i], sums.products[i + 1]);
    }
    if (share.first_column == 0) put(own + width + cuda::column_of(thread, 0), sums.totals[2 * side], 0);
  }
}

template <class T>
__global__ void __launch_bounds__(SumsShape::kMostRowPanels* cuda::kGroupThreads, 1)
    weight_sums_kernel(const __grid_constant__ WeightSums step, const __grid_constant__ Maps maps, int stages) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Share share(step);
  const Slots slots{cuda::shared_address(shared), stages};
  if (threadIdx.x == 0) slots.init(share.panels * kTileWarps);
  if (threadIdx.x < kOnesBytes / 4)
    reinterpret_cast<std::uint32_t*>(shared + kOnesAt)[threadIdx.x] = cuda::pack<T>(1, 1);
  cuda::publish_shared();
  __syncthreads();

  const int warp = __shfl_sync(cuda::kFullWarp, static_cast<int>(threadIdx.x) / cuda::kWarpSize, 0);
  if (warp / kTileWarps >= share.panels) return;
  Sums sums;
  share.first_column == 0 ? add_up<T, true>(sums, step, maps, share, slots, warp)
                          : add_up<T, false>(sums, step, maps, share, slots, warp);
  write(sums, step, share, warp / kTileWarps);
}

}  // namespace

void launch(const WeightSums& step, const cuda::Queue& queue) {
  const SumsShape& shape = step.shape;
  const int groups = ceil_div(shape.panel_count, shape.row_groups), stage_bytes = (kInputPanels + groups) * kSlotBytes;
  const int stages = std::min(kMostStages, (kHopperSharedBytes - kBarrierBytes) / stage_bytes);
  const Maps maps{{map_of(step.grads[0]), step.grads[1] ? map_of(step.grads[1]) : CUtensorMap{}}, map_of(step.input)};
  const cuda::Grid grid{std::int64_t{step.parts} * shape.row_groups * shape.column_groups, groups * cuda::kGroupThreads,
                        kBarrierBytes + stages * stage_bytes};
  const bool is_half = step.input.type == DataType::kFloat16;
  cuda::launch(is_half ? weight_sums_kernel<cuda::Half> : weight_sums_kernel<cuda::BFloat16>, grid, queue, step, maps,
               stages);
}

}  // namespace sidelong::layers
