// Walks the Hopper kernels' schedules as their scheduler warps do.
#include <map>
#include <random>
#include <tuple>

#include "pair_problems.h"

namespace sidelong::pair::sm90 {
namespace {

using Tile = std::tuple<int, int, int, int>;  // batch, head, first row, tile

struct Visit {
  Tile tile;
  unsigned block;
};

template <class L>
std::vector<Visit> walk(const KernelPlan& plan) {
  std::vector<Visit> visits;
  for (unsigned work_tile = 0; work_tile < plan.schedule.work_tiles; ++work_tile) {
    const cuda::DealtTile first = plan.schedule.deal<L>(work_tile, 0, plan.blocks);
    EXPECT_THAT(first.groups, testing::AllOf(testing::Ge(1), testing::Le(L::kGroups)));
    for (int group = 0; group < first.groups; ++group) {
      const cuda::DealtTile dealt = plan.schedule.deal<L>(work_tile, group, plan.blocks);
      // A group streams the first set's tiles, or from the split on those of the next.
      EXPECT_EQ(dealt.set, first.set + (first.split > 0 && group >= first.split ? 1 : 0));
      const TileCoord at = plan.schedule.coord_of<L>(dealt);
      visits.push_back({{at.batch, at.head, at.row, at.tile}, work_tile % plan.blocks});
    }
  }
  return visits;
}

void expect_each_tile_once(const std::vector<Visit>& visits, const Problem& p, int tiles, int rows_at_once) {
  std::vector<Tile> expected;
  for (int plane = 0; plane < p.batch * p.heads; ++plane) {
    for (int row = 0; row < p.rows; row += rows_at_once) {
      for (int tile = 0; tile < tiles; ++tile) expected.emplace_back(plane / p.heads, plane % p.heads, row, tile);
    }
  }
  std::vector<Tile> listed(visits.size());
  std::ranges::transform(visits, listed.begin(), &Visit::tile);
  std::ranges::sort(listed);
  EXPECT_EQ(listed, expected);
}

// Otherwise the order of the additions would vary from run to run.
void expect_one_block_adds_to_each_strip(const std::vector<Visit>& visits, const Problem& p, const KernelPlan& plan) {
  std::map<std::tuple<unsigned, std::int64_t, int>, unsigned> block_of_strip;
  for (const auto& [tile, block] : visits) {
    const auto [batch, head, row, strip] = tile;
    const auto known = block_of_strip.try_emplace({block / plan.slab_blocks, p.bias_plane(batch, head), strip}, block);
    ASSERT_EQ(known.first->second, block);
  }
}

void check_schedules(const Pass& pass, const Hardware& hardware) {
  WorkspaceLayout workspace;
  const Plan planned = plan(pass, hardware, workspace);
  const Problem& p = planned.frame.problem;
  ASSERT_EQ(planned.kernels.size(), pass.is_backward ? 2 : 1);
  for (const KernelPlan& kernel : planned.kernels) {
    SCOPED_TRACE(name_of(kernel.kernel));
    EXPECT_LE(kernel.blocks, kernel.schedule.work_tiles) << "a block must have a work tile";
    with_layout(kernel.kernel, p.dim, kernel.has_wide_bias(), [&]<class L>() {
      const std::vector<Visit> visits = walk<L>(kernel);
      expect_each_tile_once(visits, p, tiles_of(kernel.kernel == Kernel::kDkv ? p.keys : p.queries), L::kRows);
      if (kernel.slabs > 0) expect_one_block_adds_to_each_strip(visits, p, kernel);
    });
  }
}

TEST(HopperSchedule, ListsEveryTileExactlyOnce) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases every run
  const auto up_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  const auto coin = [&] { return up_to(2) == 1; };
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    SCOPED_TRACE(testing::Message() << "trial " << trial);
    const auto length = [&] { return up_to(coin() ? 300 : 1700); };
    Problem p =
        problem(DataType::kBFloat16, {up_to(3), up_to(coin() ? 5 : 40), up_to(5), length(), length(), 8 * up_to(8)});
    p.deterministic = coin();
    if (coin()) p.pair_bias.type = DataType::kFloat32;
    if (coin()) p.pair_bias.shape[0] = 1;
    if (coin()) p.pair_bias.shape[2] = 1;
    if (up_to(8) == 1) p.pair_bias = {};
    Hardware hardware = describe_gpu(90);
    if (coin()) hardware.multiprocessors = up_to(144);
    check_schedules({p}, hardware);
    check_schedules(backward_of(p), hardware);
  }
}

}  // namespace
}  // namespace sidelong::pair::sm90
