#include "ops/softmax/plan.h"

#include "core/check.h"
#include "cuda/rows/alignment.h"
#include "cuda/rows/team_grid.h"

namespace sidelong::masked {
namespace {

using cuda::are_aligned_alike, cuda::kOctet;

// A team has at least kOctet threads: one for each key of an edge, and enough to move 128 adjacent bytes.
cuda::Grid grid_for(const Problem& p, const Hardware& hardware) {
  const int threads = std::max(kOctet, ceil_div(p.keys / kOctet, kOctets<true>));
  return cuda::team_grid(p.rows, threads, std::min(hardware.largest_cluster, kPortableCluster));
}

// Large clusters leave fewer multiprocessors half empty if their blocks are half the size.
cuda::Grid forward_grid(const Problem& p, const Hardware& hardware) {
  const cuda::Grid grid = grid_for(p, hardware);
  if (grid.blocks_y <= kPortableCluster / 2 || 2 * grid.blocks_y > hardware.largest_cluster) return grid;
  return cuda::team_grid(p.rows, grid.threads * grid.blocks_y, kLargestCluster, cuda::kMaxTeamThreads / 2);
}

bool fits_one_chunk(const Problem& p, const cuda::Grid& grid) {
  return p.keys / kOctet <= kOctets<true> * grid.threads * grid.blocks_y;
}

// Only two long rows share a multiprocessor, and memory idles while both reduce. So each asks L2 for a row that will
// start soon: one that is ahead by most of the keys that the GPU holds at once. A quarter more or less costs 5 to 10%.
int rows_to_prefetch_ahead(const Problem& p, const cuda::Grid& grid, const Hardware& hardware) {
  constexpr int kBlockKeys = cuda::kMaxTeamThreads * kOctets<true> * kOctet;
  const int sixteenths = grid.blocks_y > kPortableCluster ? 13 : 12;
  return p.keys > kBlockKeys / 2 ? hardware.multiprocessors * (2 * kBlockKeys * sixteenths / 16) / p.keys : 0;
}

}  // namespace

Plan plan_forward(const Problem& problem, const Hardware& hardware) {
  const Problem& p = problem;
  Plan plan{hardware.family, p};
  if (!is_gpu(plan.family)) return plan;
  plan.grid = forward_grid(p, hardware);
  plan.rows_ahead = rows_to_prefetch_ahead(p, plan.grid, hardware);
  if (fits_one_chunk(p, plan.grid) && are_aligned_alike(p.x, p.out) && (!p.mask || p.mask.column_stride == 1)) {
    const bool has_edges = p.keys % kOctet != 0 || !cuda::is_aligned(p.out);
    plan.form = p.keys <= kShortOctets * kOctet * kOctet && !has_edges ? Form::kShort : Form::kDirect;
  }
  return plan;
}

Plan plan_backward(const Problem& problem, const Gradients& gradients, const Hardware& hardware) {
  const Gradients& g = gradients;
  Plan plan{.family = hardware.family, .problem = problem, .gradients = g, .is_backward = true};
  if (!is_gpu(plan.family)) return plan;
  plan.grid = grid_for(problem, hardware);
  const bool only_x = g.x && !g.mask && !problem.x;
  if (only_x && fits_one_chunk(problem, plan.grid) && are_aligned_alike(problem.out, g.x) &&
      are_aligned_alike(g.out, g.x)) {
    plan.form = Form::kDirect;
  }
  return plan;
}

KernelNames kernels_of(const Plan& plan) {
  const std::string_view name = plan.is_backward ? "softmax_backward" : "softmax_forward";
  if (plan.problem.rows == 0) return {};
  if (!is_gpu(plan.family)) return {kernel_name(name, {name_of(plan.family)})};
  constexpr std::array kForms = {"short", "direct", "general"};
  const std::string cluster = plan.grid.clustered ? "cluster of " + std::to_string(plan.grid.blocks_y) : "";
  return {
      kernel_name(name, {to_string(plan.problem.out.type), kForms.at(static_cast<std::size_t>(plan.form)), cluster})};
}

void run_plan(const Plan& plan, const Scratch& /*scratch*/, const Target& target) {
  if (plan.problem.rows == 0) return;
  target.run(
      [&]<Family Level>() {
        plan.is_backward ? cpu_backward<Level>(plan.problem, plan.gradients, target.context())
                         : cpu_forward<Level>(plan.problem, target.context());
      },
      [&](const auto& queue) { plan.is_backward ? gpu_backward(plan, queue) : gpu_forward(plan, queue); });
}

}  // namespace sidelong::masked
