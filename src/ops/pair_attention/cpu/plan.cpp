#include "ops/pair_attention/cpu/plan.h"

#include <algorithm>
#include <numeric>

#include "cpu/level.h"
#include "cpu/parallel.h"

namespace sidelong::pair {
namespace {

// Four vectors take fewer loads for each multiplication than two. They need AVX-512's registers, a block that leaves
// room in L1, and little more padding.
int choose_width(const Problem& p, Family level) {
  const int lanes = cpu::lanes_of(level);
  const bool fits = round_up(p.queries, 4 * lanes) * 10 <= round_up(p.queries, 2 * lanes) * 11;
  return level == Family::kAvx512 && fits && p.dim <= 64 ? 4 : 2;
}

void divide_forward(CpuPlan& plan, std::int64_t blocks, int threads) {
  constexpr int kTasksPerThread = 4;
  constexpr int kLongestSeries = 16;  // all but the first are prefetched; longer ones leave threads idle at the end
  const Problem& p = plan.problem;
  const std::int64_t heads = p.batch * p.rows * p.heads;
  const std::int64_t wanted = std::int64_t{kTasksPerThread} * cpu::count_workers(threads, heads * blocks);
  plan.shares = std::clamp<std::int64_t>(wanted / heads, 1, blocks);
  plan.series = std::clamp<std::int64_t>(heads / (kTasksPerThread * wanted), 1, kLongestSeries);
  plan.tasks = (heads + plan.series - 1) / plan.series * plan.shares;
}

void divide_backward(CpuPlan& plan, int all_threads) {
  const Problem& p = plan.problem;
  const bool sums_bias = static_cast<bool>(plan.gradients.pair_bias);
  const std::int64_t heads = p.batch * p.rows * p.heads;
  // Without a bias gradient nothing is shared, and the planes only keep a bias in the cache.
  plan.plane_heads = sums_bias ? p.bias_heads() : p.heads;
  const std::int64_t planes = plan.planes = (sums_bias ? p.bias_batch() : p.batch) * plan.plane_heads;
  const int threads = cpu::count_workers(all_threads, heads);
  // Enough slabs to give every thread the same number of tasks, or at least four each.
  const std::int64_t enough =
      std::min(threads / std::gcd<std::int64_t>(threads, planes), (4 * threads - 1) / planes + 1);
  // Slabs with no copy to add up are free, and more of them even out the threads.
  plan.slabs = std::min(heads / planes, sums_bias ? enough : (32 * threads - 1) / planes + 1);
  plan.tasks = planes * plan.slabs;
}

WorkerMemory reserve_worker(const CpuPlan& plan, WorkspaceLayout& workspace) {
  const std::int64_t keys = plan.problem.keys;
  const std::int64_t dim = round_up(plan.problem.dim, cpu::lanes_of(plan.level));
  const std::int64_t queries = std::int64_t{plan.width} * cpu::lanes_of(plan.level);
  const auto reserve = [&](std::int64_t count, auto&... buffers) {
    ((buffers = workspace.reserve<float>(count)), ...);
  };
  WorkerMemory memory{};
  reserve(keys * dim, memory.key_copy, memory.value_copy);
  reserve(keys, memory.mask);
  memory.positions = workspace.reserve<int>(keys);
  memory.chunks = workspace.reserve<Chunk>(ceil_div(keys, chunk_keys(plan.width)));
  reserve(queries * dim, memory.query_copy, memory.queries_across, memory.sums_across, memory.spare[0],
          memory.spare[1]);
  reserve(queries * chunk_keys(plan.width), memory.weights);
  if (!plan.is_backward) return memory;
  reserve(queries * chunk_keys(plan.width), memory.grad_scores);
  reserve(queries * dim, memory.grad_out, memory.grad_out_across);
  reserve(keys * dim, memory.grad_k, memory.grad_v);
  reserve(dim, memory.empty_grad);
  return memory;
}

}  // namespace

CpuPlan plan_on_cpu(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace) {
  const auto& [p, g, is_backward] = pass;
  CpuPlan plan{pass, hardware.family, choose_width(p, hardware.family)};
  const int block = plan.width * cpu::lanes_of(plan.level);
  is_backward ? divide_backward(plan, hardware.threads)
              : divide_forward(plan, ceil_div(p.queries, block), hardware.threads);

  const std::int64_t plane_size = round_up(p.queries, block) * p.keys;
  plan.packed_bias = workspace.reserve<float>(p.pair_bias ? p.bias_planes() * plane_size : block);
  plan.bias_offsets = workspace.reserve<float>(p.bias_planes() * p.queries);
  if (g.pair_bias) plan.bias_sums = workspace.reserve<float>(plan.tasks * plane_size);
  if (g.key_mask) plan.mask_sums = workspace.reserve<float>(p.batch * p.rows * p.heads * p.keys);
  plan.workers.resize(cpu::count_workers(hardware.threads, plan.tasks));
  for (WorkerMemory& memory : plan.workers) memory = reserve_worker(plan, workspace);
  return plan;
}

KernelNames kernels_of(const CpuPlan& plan) {
  const std::string block = std::to_string(plan.width * cpu::lanes_of(plan.level)) + " queries";
  return {kernel_name(plan.is_backward ? "pair_backward" : "pair_forward", {name_of(plan.level), block})};
}

void locate(CpuPlan& plan, const Scratch& scratch) {
  scratch.locate(plan.packed_bias, plan.bias_offsets, plan.bias_sums, plan.mask_sums);
  for (WorkerMemory& m : plan.workers) {
    scratch.locate(m.key_copy, m.value_copy, m.mask, m.positions, m.chunks, m.query_copy, m.queries_across, m.weights,
                   m.sums_across, m.spare[0], m.spare[1]);
    scratch.locate(m.grad_scores, m.grad_out, m.grad_out_across, m.grad_k, m.grad_v, m.empty_grad);
  }
}

}  // namespace sidelong::pair
