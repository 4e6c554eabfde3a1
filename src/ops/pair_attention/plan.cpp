#include "ops/pair_attention/plan.h"

#include <algorithm>
#include <string>

#include "core/check.h"
#include "cpu/convert.h"
#include "ops/pair_attention/check.h"

namespace sidelong::pair {
namespace {

std::vector<Fill> plan_fills(const Pass& pass) {
  const auto& [p, g, is_backward] = pass;
  std::vector<Fill> fills{{p.out, 0}, {p.stats, -kInfinity}, {p.lse, -kInfinity}};
  if (is_backward) fills = {{g.q, 0}, {g.k, 0}, {g.v, 0}, {g.pair_bias, 0}, {g.key_mask, 0}, {g.gate, 0}};
  std::erase_if(fills, [](const Fill& fill) { return !fill.tensor; });
  return fills;
}

KernelNames kernels_of(const std::vector<Fill>& fills) { return {fills.size(), "fill"}; }

}  // namespace

Family choose_family(const Problem& problem, const Hardware& hardware) {
  if (!is_gpu(hardware.family)) return hardware.family;
  if (const int largest = kPaddedDims.back(); problem.dim > largest) {
    reject(kOperation, "q", "have a dim of at most " + std::to_string(largest) + " on a GPU, for SIDELONG_GPU_DIMS",
           std::to_string(problem.dim));
  }
  // Blocks are numbered in 32 bits. Their scratch memory alone would pass 500 GB at this limit.
  constexpr double kMaxTiles = 1 << 29;
  const std::int64_t tiles = ceil_div(std::max(problem.queries, problem.keys), 64);
  double count = 1;
  for (const std::int64_t size : {problem.batch, problem.rows, problem.heads, tiles})
    count *= static_cast<double>(size);
  if (count > kMaxTiles) {
    reject(kOperation, "q and k", "have at most 2^29 tiles of 64 tokens on a GPU, over all batches, rows and heads",
           to_string(problem.q.shape) + " and " + to_string(problem.k.shape));
  }

  if (!hardware.has_wgmma) return Family::kSm80;
  if (problem.q.type == DataType::kFloat32 || padded_dim(problem.dim) > sm90::kMaxDim) {
    if (!hardware.is_forced) return Family::kSm80;
    reject(kOperation, "q", "be float16 or bfloat16 with a dim of at most 64 when sm90 is forced",
           to_string(problem.q.type) + " with " + std::to_string(problem.dim));
  }
  // Hopper's blocks take several rows that share a bias, which they repack. sm80 reads it in place.
  const bool bias_serves_one_row = problem.rows == 1 && (problem.batch == 1 || problem.bias_batch() > 1);
  return bias_serves_one_row && !hardware.is_forced ? Family::kSm80 : Family::kSm90;
}

Plan plan(const Pass& pass, const Hardware& hardware) {
  Plan plan{choose_family(pass.problem, hardware)};
  if (!pass.problem.q || !pass.problem.k) {
    plan.own = plan_fills(pass);
  } else if (plan.family == Family::kSm90) {
    plan.own = sm90::plan(pass, hardware, plan.workspace);
  } else if (plan.family == Family::kSm80) {
    plan.own = sm80::plan(pass, hardware, plan.workspace);
  } else {
    plan.own = plan_on_cpu(pass, hardware, plan.workspace);
  }
  return plan;
}

KernelNames kernels_of(const Plan& plan) {
  return std::visit([](const auto& own) { return kernels_of(own); }, plan.own);
}

void run_plan(Plan plan, const Scratch& scratch, const Target& target) {
  if (const auto* fills = std::get_if<std::vector<Fill>>(&plan.own)) {
    for (const Fill& fill : *fills) {
      target.run([&]<Family>() { cpu::fill(fill.tensor, fill.value); },
                 [&](const auto& queue) { cuda::fill(fill.tensor, fill.value, queue); });
    }
    return;
  }
  const auto on_cpu = [&]<Family Level>() {
    auto& own = std::get<CpuPlan>(plan.own);
    locate(own, scratch);
    (own.is_backward ? cpu_backward<Level> : cpu_forward<Level>)(own, target.context());
  };
  const auto on_gpu = [&](const auto& queue) {
    const auto run_family = [&](auto& own) { locate(own, scratch), run(own, queue); };
    plan.family == Family::kSm90 ? run_family(std::get<sm90::Plan>(plan.own))
                                 : run_family(std::get<sm80::Plan>(plan.own));
  };
  target.run(on_cpu, on_gpu);
}

}  // namespace sidelong::pair
