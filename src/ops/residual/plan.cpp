#include "ops/residual/plan.h"

#include <algorithm>
#include <initializer_list>

#include "core/check.h"
#include "cpu/parallel.h"

namespace sidelong::residual {
namespace {

using cuda::kMaxTeamThreads, cuda::kOctet;

// Whether a row fits one block's team, and the total and those of `others` that exist have one 16-bit type.
bool is_narrow(const Problem& p, std::initializer_list<const Rows*> others) {
  return fits_team(p, kTeamOctets) && p.total.type != DataType::kFloat32 &&
         std::ranges::all_of(others, [&p](const Rows* tensor) { return !*tensor || tensor->type == p.total.type; });
}

// Whether a kernel may take Access::kAligned.
bool all_aligned(const Problem& p, const Terms& terms, std::initializer_list<const Rows*> others) {
  return p.hidden % kOctet == 0 && cuda::is_aligned(p.total) && cuda::is_aligned(p.weight) &&
         std::ranges::all_of(terms.all(), cuda::is_aligned, &Term::tensor) &&
         std::ranges::all_of(others, [](const Rows* tensor) { return cuda::is_aligned(*tensor); });
}

// Memory bounds the pass, so a few multiprocessors may idle if that leaves fewer idle in the last step.
int count_blocks(std::int64_t steps, int multiprocessors) {
  if (steps <= multiprocessors) return static_cast<int>(steps);
  int best = multiprocessors;
  for (int blocks = best - 1; blocks >= multiprocessors - multiprocessors / 32; --blocks) {
    if (round_up(steps, blocks) < round_up(steps, best)) best = blocks;
  }
  return best;
}

void plan_on_cpu(BackwardPlan& plan, const Hardware& hardware) {
  const Backward& p = plan.problem;
  plan.parts = cpu::count_workers(hardware.threads, std::min(p.rows, p.rows * p.hidden / cpu::kSmallestTask));
  plan.part_size = p.wants_sums() ? round_up(std::int64_t{kColumnSums} * p.hidden, cpu::lanes_of(plan.family)) : 0;
  plan.part_sums = plan.workspace.reserve<double>(plan.parts * plan.part_size);
}

// The narrow kernel keeps each sum over rows in shared memory, beside a little of its own.
constexpr int kNarrowSumBytes = kMaxTeamThreads * kTeamOctets * kOctet * sizeof(float);

bool suits_narrow_backward(const Backward& p, const Hardware& hardware) {
  return p.weight && p.rows > 0 && hardware.shared_bytes > kColumnSums * kNarrowSumBytes &&
         is_narrow(p, {&p.grad_total, &p.grad_normed}) &&
         std::ranges::all_of(p.full.all(), [&p](const Term& term) { return term.tensor.type == p.total.type; });
}

cuda::Grid narrow_grid(const Backward& p, const Hardware& hardware) {
  cuda::Grid grid = cuda::team_grid(p.rows, ceil_div(p.hidden / kOctet, kTeamOctets), 1);
  grid.threads_y = kMaxTeamThreads / grid.threads;
  grid.dependent = hardware.has_dependent_launch;
  grid.blocks = count_blocks(ceil_div(p.rows, grid.threads_y), hardware.multiprocessors);
  for (int which = 0; which < kColumnSums; ++which) grid.shared_bytes += p.wants(which) ? kNarrowSumBytes : 0;
  return grid;
}

cuda::Grid column_grid(const Backward& p, const Hardware& hardware) {
  // A row of several blocks takes half-size ones if a cluster can hold them: two rows then share a multiprocessor,
  // and one works while the other waits for its cluster.
  constexpr int kHalfBlock = kMaxTeamThreads / 2;
  const int octets = ceil_div(p.hidden, kOctet);
  const bool halves = octets > kMaxTeamThreads && octets <= kHalfBlock * kPortableCluster;
  cuda::Grid grid = cuda::team_grid(p.rows, octets, octets, halves ? kHalfBlock : kMaxTeamThreads);
  grid.clustered = grid.clustered && p.weight && grid.blocks_y <= std::min(hardware.largest_cluster, kPortableCluster);

  // The kernel's registers leave a multiprocessor at most this many threads.
  const int resident_threads = (p.weight ? 768 : 1280) * hardware.multiprocessors;
  grid.blocks = std::min<std::int64_t>(grid.blocks,
                                       std::max(1, resident_threads / (grid.threads * grid.threads_y) / grid.blocks_y));
  return grid;
}

void plan_on_gpu(BackwardPlan& plan, const Hardware& hardware) {
  const Backward& p = plan.problem;
  if (p.stats.inner_axes == 0 && all_aligned(p, p.full, {&p.grad_total, &p.grad_normed})) {
    plan.form = suits_narrow_backward(p, hardware) ? Form::kNarrow : Form::kAligned;
  }
  const bool narrow = plan.form == Form::kNarrow;
  const cuda::Grid& grid = plan.grid = narrow ? narrow_grid(p, hardware) : column_grid(p, hardware);
  const int sums = !p.wants_sums() ? 0 : p.weight ? kColumnSums : 1;
  plan.partials =
      plan.workspace.reserve<float>(sums * grid.blocks * (narrow ? 1 : grid.threads_y) * round_up(p.hidden, kOctet));
  if (p.weight && grid.blocks_y > 1 && !grid.clustered) plan.row_sums = plan.workspace.reserve<float>(2 * p.rows);
  plan.finish_grid = {.blocks = ceil_div(p.hidden, kFinishColumns),
                      .threads = cuda::kWarpSize,
                      .threads_y = kFinishWarps,
                      .blocks_y = kColumnSums,
                      .dependent = hardware.has_dependent_launch};
}

// The modulated kernels find a row however the rows are spaced, and take a gate that is the same along a row.
bool suits_aligned_modulated(const ModulatedForward& p) {
  const auto is_aligned = [](Rows tensor) {
    for (; tensor.inner_axes > 0; --tensor.inner_axes)
      tensor.outer_stride |= tensor.inner[tensor.inner_axes - 1].stride;
    return cuda::is_aligned(tensor);
  };
  return p.hidden % kOctet == 0 &&
         std::ranges::all_of(std::array{&p.total, &p.normed, &p.weight, &p.bias},
                             [&](const Rows* tensor) { return is_aligned(*tensor); }) &&
         std::ranges::all_of(p.terms.all(), is_aligned, &Term::tensor) &&
         std::ranges::all_of(
             p.gates, [&](const Gate& gate) { return gate.tensor.column_stride == 0 || is_aligned(gate.tensor); });
}

// A stream and an update, of which only the update has a gate, in the types that narrow_forward.cu takes. The stream
// and the update may have come in either order.
bool arrange_for_narrow(ModulatedForward& p) {
  auto& terms = p.terms.list;
  if (p.terms.count == 2 && p.gates[0].tensor && !p.gates[1].tensor) {
    std::swap(terms[0], terms[1]);
    std::swap(p.gates[0], p.gates[1]);
  }
  const std::initializer_list<const Rows*> streams = {&terms[0].tensor, &terms[1].tensor, &p.total, &p.normed};
  const Rows& gate = p.gates[1].tensor;
  const bool takes_wide_gate = gate.type == DataType::kFloat32 && !p.has_norm && fits_team(p, kGatedSumOctets);
  return p.terms.count <= 2 && !p.gates[0].tensor && is_narrow(p, streams) &&
         (takes_wide_gate || is_narrow(p, {&gate, &p.weight, &p.bias})) &&
         std::ranges::all_of(streams, [](const Rows* tensor) { return cuda::is_aligned(*tensor); });
}

void order_rows(ForwardPlan& plan) {
  constexpr int kShortestRun = 1 << 18;  // elements. What a shorter one shares stays in L2 until the next.
  const ModulatedForward& p = plan.problem;
  const auto [sharers, period] = p.sharing;
  if (p.rows == 0 || period * p.hidden < kShortestRun) return;
  const std::int64_t tiles = ceil_div(period, plan.grid.threads_y);
  plan.order = {static_cast<unsigned>(sharers), static_cast<unsigned>(tiles), period};
  plan.grid.blocks = p.rows / period * tiles;
}

// For each thread of a modulated call, unless the row would then not fit a block.
int most_octets(const ForwardPlan& plan) {
  constexpr int kShortRow = 128;  // its team would be too small to read whole cache lines at once
  if (!plan.problem.has_norm || plan.problem.hidden <= kShortRow) return kGatedSumOctets;
  return plan.form == Form::kNarrow ? kModulatedNormOctets : kTeamOctets;
}

// A thread spreads the cost of finding its rows over several octets, unless that would leave the GPU short of threads.
void plan_modulated_forward(ForwardPlan& plan, const Hardware& hardware) {
  ModulatedForward& p = plan.problem;
  const int octets = ceil_div(p.hidden, kOctet);
  const std::int64_t resident_threads = std::int64_t{2} * kMaxTeamThreads * hardware.multiprocessors;
  if (suits_aligned_modulated(p)) plan.form = arrange_for_narrow(p) ? Form::kNarrow : Form::kAligned;
  const auto each =
      static_cast<int>(std::clamp<std::int64_t>(p.rows * octets / resident_threads, 1, most_octets(plan)));
  cuda::Grid& grid = plan.grid = cuda::team_grid(p.rows, ceil_div(octets, each), 1);
  grid.dependent = hardware.has_dependent_launch;
  const int kept = p.has_norm && plan.form != Form::kNarrow ? std::min(kTeamOctets, ceil_div(octets, grid.threads)) : 0;
  grid.shared_bytes = grid.threads * grid.threads_y * kept * kOctet * size_of(p.total.type);
  order_rows(plan);
}

template <class P>
std::string name_of_main_kernel(const P& plan, bool has_norm, const std::string& pass) {
  const std::string name = (has_norm ? "residual_norm_" : "residual_add_") + pass;
  if (!is_gpu(plan.family)) return kernel_name(name, {name_of(plan.family)});
  const std::string cluster = plan.grid.clustered ? "cluster of " + std::to_string(plan.grid.blocks_y) : "";
  return kernel_name(name, {name_of(plan.form), cluster});
}

}  // namespace

std::string_view name_of(Form form) {
  constexpr std::array kNames = {"narrow", "aligned", "general"};
  return kNames.at(static_cast<std::size_t>(form));
}

ForwardPlan plan_forward(const ModulatedForward& problem, const Hardware& hardware) {
  const ModulatedForward& p = problem;
  ForwardPlan plan{hardware.family, p};
  if (!is_gpu(plan.family) || p.hidden == 0) return plan;
  if (p.is_modulated) {
    plan_modulated_forward(plan, hardware);
    return plan;
  }
  const int octets = ceil_div(p.hidden, kOctet);
  if (all_aligned(p, p.terms, {&p.bias, &p.normed})) {
    const auto& terms = p.terms.list;
    const bool narrow = p.weight && p.terms.count >= 2 && is_narrow(p, {&p.normed, &terms[0].tensor, &terms[1].tensor});
    plan.form = narrow ? Form::kNarrow : Form::kAligned;
  }
  cuda::Grid& grid = plan.grid = p.weight ? cuda::team_grid(p.rows, ceil_div(octets, kTeamOctets), 1)
                                          : cuda::Grid{ceil_div(p.rows * octets, kAddThreads), kAddThreads};
  grid.dependent = hardware.has_dependent_launch;
  if (p.weight && plan.form != Form::kNarrow) {
    grid.shared_bytes = grid.threads * grid.threads_y * kTeamOctets * kOctet * size_of(p.total.type);
  }
  return plan;
}

BackwardPlan plan_backward(const Backward& problem, const Hardware& hardware) {
  BackwardPlan plan{hardware.family, problem};
  if (problem.hidden > 0) (is_gpu(plan.family) ? plan_on_gpu : plan_on_cpu)(plan, hardware);
  return plan;
}

KernelNames kernels_of(const ForwardPlan& plan) {
  const ModulatedForward& p = plan.problem;
  if (p.rows == 0 || p.hidden == 0) return {};
  return {name_of_main_kernel(plan, p.has_norm, p.is_modulated ? "modulated_forward" : "forward")};
}

KernelNames kernels_of(const BackwardPlan& plan) {
  const Backward& p = plan.problem;
  if (p.hidden == 0) return {};
  const std::string main = name_of_main_kernel(plan, static_cast<bool>(p.weight), "backward");
  if (!is_gpu(plan.family)) return {main};
  KernelNames names;
  if (p.rows > 0 && plan.row_sums != nullptr) names.emplace_back("residual_row_sums");
  if (p.rows > 0) names.push_back(main);
  if (p.wants_sums()) names.emplace_back("residual_finish_sums");
  return names;
}

void run_plan(const ForwardPlan& plan, const Scratch& /*scratch*/, const Target& target) {
  if (plan.problem.rows == 0 || plan.problem.hidden == 0) return;
  target.run([&]<Family Level>() { cpu_forward<Level>(plan.problem, target.context()); },
             [&](const auto& queue) { gpu_forward(plan, queue); });
}

void run_plan(BackwardPlan plan, const Scratch& scratch, const Target& target) {
  if (plan.problem.hidden == 0) return;
  scratch.locate(plan.part_sums, plan.partials, plan.row_sums);
  target.run([&]<Family Level>() { cpu_backward<Level>(plan, target.context()); },
             [&](const auto& queue) { gpu_backward(plan, queue); });
}

}  // namespace sidelong::residual
