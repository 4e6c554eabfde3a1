// A warpgroup for each of the block's panels of rows. One of their threads also starts the copies, since a warp for
// that would leave the others too few registers. A slot of the ring has 64 pairs: two panels of the input, and then one
// of the gradients for each warpgroup.
#include "cuda/arch/dependent_launch.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_layers/sm90/sums.cuh"
#include "ops/pair_layers/sm90/sums.h"

namespace sidelong::layers {
namespace {

using namespace sm90;  // NOLINT(google-build-using-namespace)

constexpr int kInputPanels = SumsShape::kColumns / kPanel;
constexpr int kMostStages = 8;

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

template <class T, bool WithTotals>
SIDELONG_DEVICE void add_up(const WeightSums& step, const Maps& maps, const Share& share, Slots slots, int warp) {
  const int parts = step.sums.count, group = warp / kTileWarps;
  const bool copies = warp == 0 && cuda::is_elected();
  for (Slots ahead = slots; copies && ahead.slot < slots.count; ++ahead.slot) {
    copy_tile(step, maps, share, ahead, share.part + ahead.slot * parts);
  }

  const cuda::Operand memory = cuda::Operand::at(slots.barriers);
  SumsTile<T, SumsShape::kColumns> products;
  Totals<T> totals;
  for (int tile = share.part; tile < share.tiles; tile += parts, slots.advance()) {
    __syncwarp();
    slots.wait_until_full();
    const cuda::Operand stage = memory + (kBarrierBytes + slots.slot * share.stage_bytes());
    const cuda::Operand grads = stage + (kInputPanels + group) * kSlotBytes;
    const auto issue = [&] {
      products.add(grads, stage);
      if constexpr (WithTotals) totals.add(grads, memory);
    };
    add_to_tiles(issue, products, totals);
    slots.empty().arrive(cuda::lane() == 0);
    if (copies) copy_tile(step, maps, share, slots.next_lap(), tile + slots.count * parts);
  }

  const int first_row = step.shape.panels[share.first_panel + group] * kPanel;
  const int rows = static_cast<int>(step.sums.first.shape[0]), width = static_cast<int>(step.input.shape[1]);
  write_part(step.sums, share.part, [&](const auto& put) {
    const auto put_before = [&](int end) {
      return [&, end](int row, int column, float2 x) {
        if (row < rows && column < end) put(row, column, x);
      };
    };
    products.write(put_before(width), first_row, share.first_column);
    if constexpr (WithTotals) totals.write(put_before(width + kOnesColumns), first_row, width);
  });
}

template <class T>
__global__ void __launch_bounds__(SumsShape::kMostRowPanels* cuda::kGroupThreads, 1)
    weight_sums_kernel(const __grid_constant__ WeightSums step, const __grid_constant__ Maps maps, int stages) {
  extern __shared__ __align__(1024) std::byte shared[];
  const Share share(step);
  const Slots slots{cuda::shared_address(shared), stages};
  if (threadIdx.x == 0) slots.init(1, share.panels * kTileWarps);
  write_ones<T>(slots.barriers);
  cuda::launch_dependents();
  cuda::wait_for_previous_kernel();
  cuda::publish_shared();
  __syncthreads();

  const int warp = __shfl_sync(cuda::kFullWarp, static_cast<int>(threadIdx.x) / cuda::kWarpSize, 0);
  if (warp / kTileWarps >= share.panels) return;
  share.first_column == 0 ? add_up<T, true>(step, maps, share, slots, warp)
                          : add_up<T, false>(step, maps, share, slots, warp);
}

}  // namespace

void launch(const WeightSums& step, const cuda::Queue& queue) {
  const SumsShape& shape = step.shape;
  const int groups = ceil_div(shape.panel_count, shape.row_groups), stage_bytes = (kInputPanels + groups) * kSlotBytes;
  const int stages = std::min(kMostStages, (kHopperSharedBytes - kBarrierBytes) / stage_bytes);
  const Maps maps{{map_of(step.grads[0]), step.grads[1] ? map_of(step.grads[1]) : CUtensorMap{}}, map_of(step.input)};
  const cuda::Grid grid{.blocks = std::int64_t{step.sums.count} * shape.blocks_in_part(),
                        .threads = groups * cuda::kGroupThreads,
                        .shared_bytes = kHopperSharedBytes,
                        .dependent = true};
  const bool is_half = step.input.type == DataType::kFloat16;
  cuda::launch(is_half ? weight_sums_kernel<cuda::Half> : weight_sums_kernel<cuda::BFloat16>, grid, queue, step, maps,
               stages);
}

}  // namespace sidelong::layers
