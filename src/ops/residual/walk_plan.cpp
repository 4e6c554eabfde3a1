#include "ops/residual/walk_plan.h"

#include <algorithm>
#include <utility>

#include "core/axes.h"
#include "core/check.h"
#include "cpu/parallel.h"
#include "cuda/rows/alignment.h"
#include "cuda/rows/team_grid.h"

namespace sidelong::residual {
namespace {

using cuda::kOctet;

// Rows. A worker's sums are in float32, and longer ones would be less accurate than PyTorch's.
constexpr int kLongestChunk = 512;

// A leading axis of the total, with each slot's stride along it.
using Axis = MergedAxis<kSlots>;

std::vector<Axis> axes_of(const ModulatedBackward& p) {
  std::array<const TensorView*, kSlots> tensors{};
  std::ranges::transform(p.tensors, tensors.begin(), address_of);
  std::vector<Axis> axes;
  for_each_leading_axis(tensors, p.shape, [&axes](const Axis& axis) { axes.push_back(axis); });
  return axes;
}

bool is_summed_along(const ModulatedBackward& p, int slot, const Axis& axis) {
  return slot >= kFirstOutput && p.tensors.at(slot) && axis.size > 1 && axis.strides.at(slot) == 0;
}

// Removes and returns the axis whose sums spare the most writes, and among equals, the most reads of what is shared.
Axis take_run(const ModulatedBackward& p, std::vector<Axis>& axes) {
  const auto spared = [&p](const Axis& axis) {
    double writes = 0;
    double reads = 0;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!p.tensors.at(slot) || axis.strides.at(slot) != 0) continue;
      (slot >= kFirstOutput ? writes : reads) += 1 - 1 / static_cast<double>(axis.size);
    }
    return std::pair{writes, reads};
  };
  const auto best = std::ranges::max_element(axes, {}, spared);
  const Axis run = *best;
  axes.erase(best);
  return run;
}

// `axes` are those of the groups.
void set_steps(Operand& operand, int slot, const std::vector<Axis>& axes, const Axis& run) {
  const int size = size_of(operand.type);
  operand.run_step = run.strides.at(slot) * size;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    (i + 1 == axes.size() ? operand.outer_step : operand.inner_steps[i]) = axes[i].strides.at(slot) * size;
  }
}

// Builds a Rows, from the outermost axis in.
class RowsBuilder {
 public:
  void add(std::int64_t size, std::int64_t stride) {
    view_.shape.at(view_.rank) = size;
    view_.strides.at(view_.rank++) = stride;
    count_ *= size;
  }
  std::int64_t count() const { return count_; }

  Rows finish(void* data = nullptr, DataType type = DataType::kFloat32, std::int64_t column_stride = 1) {
    add(1, column_stride);
    view_.data = data;
    view_.type = type;
    return rows_of(view_, shape_of(view_));
  }

 private:
  TensorView view_;
  std::int64_t count_ = 1;
};

// If the walk leaves sums of this gradient undone, sends it to the workspace and adds the reductions that finish it.
void plan_reductions(WalkPlan& plan, int slot, std::vector<Axis> axes, const Axis& run) {
  const Walk& walk = plan.walk;
  Operand& operand = plan.walk.operands[slot];
  const Operand out = operand;
  axes.insert(axes.begin(), {out.sum >= 0 ? walk.chunks : walk.run, run.strides});
  const auto is_summed = [slot](const Axis& axis) { return axis.size > 1 && axis.strides.at(slot) == 0; };
  const bool sums_columns = walk.hidden > 1 && out.column_stride == 0;
  if (!sums_columns && std::ranges::none_of(axes, is_summed)) return;

  std::vector<Axis> dense = axes;
  std::int64_t size = round_up(walk.hidden, kOctet);
  for (Axis& axis : dense) axis.strides.at(slot) = std::exchange(size, size * axis.size);
  operand = {.data = plan.workspace.reserve<float>(size), .sum = out.sum, .column_stride = 1};
  set_steps(operand, slot, {dense.begin() + 1, dense.end()}, dense.front());

  RowsBuilder first;
  RowsBuilder addends;
  RowsBuilder written;
  for (std::size_t i = axes.size(); i-- > 0;) {
    (is_summed(axes[i]) ? addends : first).add(axes[i].size, dense[i].strides.at(slot));
    if (!is_summed(axes[i])) written.add(axes[i].size, axes[i].strides.at(slot));
  }
  const Reduction over_rows{first.finish(operand.data),
                            addends.finish(),
                            written.finish(out.data, out.type, out.column_stride),
                            first.count(),
                            addends.count(),
                            walk.hidden};
  if (!sums_columns) {
    plan.reductions.push_back(over_rows);
    return;
  }
  // The sums over rows then replace their first addends, and the columns are added up from there.
  if (over_rows.count > 1) plan.reductions.emplace_back(over_rows).out = over_rows.first;
  plan.reductions.push_back({over_rows.first, {.outer_stride = 1}, over_rows.out, over_rows.rows, walk.hidden, 1});
}

// A total with no elements may still have tensors that broadcast to it, and their gradients are empty sums.
void plan_zeros(WalkPlan& plan, const ModulatedBackward& p) {
  for (int slot = kFirstOutput; slot < kSlots; ++slot) {
    const auto& tensor = p.tensors.at(slot);
    if (!tensor || std::ranges::count(shape_of(*tensor), 0) != 0) continue;
    constexpr std::array<std::int64_t, 1> kOneElement = {1};
    const auto shape = tensor->rank == 0 ? kOneElement : shape_of(*tensor);
    plan.reductions.push_back(
        {.out = rows_of(*tensor, shape), .rows = count_rows(shape), .columns = static_cast<int>(shape.back())});
  }
}

void cut_for_cpu(WalkPlan& plan, const Hardware& hardware) {
  constexpr int kTasksPerThread = 4;
  Walk& walk = plan.walk;
  const std::int64_t tasks = std::clamp<std::int64_t>(walk.groups * walk.run * walk.hidden / cpu::kSmallestTask, 1,
                                                      std::int64_t{kTasksPerThread} * hardware.threads);
  walk.chunks = std::clamp(1 + (tasks - 1) / walk.groups, ceil_div(walk.run, kLongestChunk), walk.run);
  plan.sums = plan.workspace.reserve<float>(std::int64_t{hardware.threads} * walk.sums * padded_for_cpu(walk.hidden));
}

// narrow_walk.cu says what it takes.
bool is_usual(const Walk& walk) {
  const DataType type = stream_type(walk);
  const auto is_stream = [&](int slot) {
    const Operand& operand = walk.operands[slot];
    return !operand || (operand.type == type && operand.sum < 0 && operand.column_stride == 1);
  };
  for (int t = 0; t < walk.terms; ++t) {
    if ((t > 0 && walk.operands[kGate + t]) || !is_stream(kGradTerm + t)) return false;
  }
  return type != DataType::kFloat32 && std::ranges::all_of(std::array{kGradTotal, kGradNormed, kTerm}, is_stream);
}

// Where a thread takes one octet, a row may take several blocks: as many as let a multiprocessor hold the most octets.
cuda::Grid team_grid_for(const Walk& walk, Form form) {
  const int octets = ceil_div(walk.hidden, kOctet);
  cuda::Grid grid = cuda::team_grid(1, octets, form == Form::kGeneral ? 1 : octets);
  const auto octets_held = [&](const cuda::Grid& each) {
    return walk_resident_threads(form, walk.has_norm) / each.threads * std::int64_t{octets} / each.blocks_y;
  };
  for (int blocks = grid.blocks_y + 1; grid.blocks_y > 1 && blocks <= kPortableCluster; ++blocks) {
    const cuda::Grid other = cuda::team_grid(1, octets, blocks, round_up(ceil_div(octets, blocks), cuda::kWarpSize));
    if (octets_held(other) > octets_held(grid)) grid = other;
  }
  grid.clustered = grid.clustered && walk.has_norm;
  return grid;
}

// With sums there are as many teams as run at once, or one for each group. With none, a team takes just enough rows to
// pay for its start.
void cut_for_gpu(WalkPlan& plan, const Hardware& hardware) {
  constexpr int kChunkWithoutSums = 16;
  // Larger clusters leave some multiprocessors unused, so fewer teams run at once than are counted below. Short chunks
  // keep the second wave from doubling the time.
  constexpr int kChunkOfLargeCluster = 64;
  constexpr int kOwnSharedBytes = 2048;  // the kernel's, and what the system keeps for a block
  Walk& walk = plan.walk;
  cuda::Grid& grid = plan.grid = team_grid_for(walk, plan.form);
  const int octets = plan.form == Form::kGeneral ? ceil_div(walk.hidden, kOctet) : grid.threads;
  const std::int64_t block_sums =
      plan.form == Form::kNarrow ? 0 : std::int64_t{grid.threads_y} * walk.sums * octets * kOctet;
  const bool fit = block_sums * size_of(DataType::kFloat32) + kOwnSharedBytes <= hardware.shared_bytes;
  grid.shared_bytes = fit ? static_cast<int>(block_sums * sizeof(float)) : 0;
  const int resident_blocks =
      std::min(walk_resident_threads(plan.form, walk.has_norm) / (grid.threads * grid.threads_y),
               hardware.shared_bytes / (grid.shared_bytes + kOwnSharedBytes));
  const std::int64_t resident_teams =
      std::int64_t{resident_blocks} * grid.threads_y * hardware.multiprocessors / grid.blocks_y;
  const int chunk_with_sums = grid.clustered && grid.blocks_y > 2 ? kChunkOfLargeCluster : kLongestChunk;
  walk.chunks = std::clamp(resident_teams / walk.groups,
                           ceil_div(walk.run, walk.sums == 0 ? kChunkWithoutSums : chunk_with_sums), walk.run);
  grid.blocks = ceil_div(walk.groups * walk.chunks, grid.threads_y);
  grid.dependent = hardware.has_dependent_launch;
  if (!fit) plan.sums = plan.workspace.reserve<float>(grid.blocks * block_sums);
}

// Whether a plan can have its form, which is not the general one.
bool suits_its_form(const WalkPlan& plan, const Hardware& hardware) {
  constexpr int kMostBlocksInRow = 65'535;
  const Walk& walk = plan.walk;
  const int most_blocks = walk.has_norm ? std::min(hardware.largest_cluster, kPortableCluster) : kMostBlocksInRow;
  if (plan.form == Form::kNarrow && !is_usual(walk)) return false;  // a term's gradient has gone to the workspace
  std::int64_t factors = 4 * walk.run | walk.groups;  // of an address, which the kernel multiplies in 32 bits
  for (int slot = 0; slot < kSlots; ++slot) {
    const Operand& operand = walk.operands[slot];
    const std::int64_t steps = operand.run_step | operand.outer_step | operand.inner_steps[0];
    factors |= steps;
    // A gate that is the same along a row is read as one element, and so are the stats.
    if (!operand || slot == kStats || (slot >= kGate && slot < kTerm && operand.column_stride == 0)) continue;
    if (operand.column_stride != 1 || (reinterpret_cast<std::intptr_t>(operand.data) | steps) % 16 != 0) return false;
  }
  return factors >> 32 == 0 && walk.inner_axes <= 1 && walk.hidden % kOctet == 0 && plan.grid.blocks_y <= most_blocks &&
         plan.sums == nullptr;
}

}  // namespace

WalkPlan plan_walk(const ModulatedBackward& problem, const Hardware& hardware) {
  const ModulatedBackward& p = problem;
  WalkPlan plan{hardware.family, {p.formula}};
  if (std::ranges::count(p.shape, 0) != 0) {
    plan_zeros(plan, p);
    return plan;
  }
  std::vector<Axis> axes = axes_of(p);
  const Axis run = take_run(p, axes);
  Walk& walk = plan.walk;
  walk.hidden = static_cast<int>(p.shape.back());
  walk.run = run.size;
  walk.groups = count_rows(p.shape) / run.size;
  walk.inner_axes = std::max(0, static_cast<int>(axes.size()) - 1);
  for (int i = 0; i < walk.inner_axes; ++i) walk.inner_sizes[i] = Divisor(axes.at(i).size);
  for (int slot = 0; slot < kSlots; ++slot) {
    const auto& tensor = p.tensors.at(slot);
    if (!tensor) continue;
    const auto shape = slot == kStats ? shape_of(*tensor) : p.shape;
    walk.operands[slot] = {.data = tensor->data,
                           .type = tensor->type,
                           .sum = is_summed_along(p, slot, run) ? walk.sums++ : -1,
                           .column_stride = stride_along(*tensor, shape, static_cast<int>(shape.size()) - 1)};
    set_steps(walk.operands[slot], slot, axes, run);
  }
  const auto cut = [&](Form form) {
    WalkPlan whole = plan;
    whole.form = form;
    (is_gpu(plan.family) ? cut_for_gpu : cut_for_cpu)(whole, hardware);
    for (int slot = kFirstOutput; slot < kSlots; ++slot) {
      if (walk.operands[slot]) plan_reductions(whole, slot, axes, run);
    }
    return whole;
  };
  if (!is_gpu(plan.family)) return cut(Form::kGeneral);
  // Whether a form suits depends on where the gradients go, and so on how the form cuts the run.
  for (const Form form : {Form::kNarrow, Form::kAligned}) {
    if (form == Form::kNarrow && !is_usual(walk)) continue;
    if (WalkPlan whole = cut(form); suits_its_form(whole, hardware)) return whole;
  }
  return cut(Form::kGeneral);
}

KernelNames kernels_of(const WalkPlan& plan) {
  const std::string_view name =
      plan.walk.has_norm ? "residual_norm_modulated_backward" : "residual_add_modulated_backward";
  if (!is_gpu(plan.family)) return {kernel_name(name, {name_of(plan.family)})};
  KernelNames names;
  if (plan.walk.groups > 0) {
    const std::string cluster = plan.grid.clustered ? "cluster of " + std::to_string(plan.grid.blocks_y) : "";
    names.push_back(
        kernel_name(name, {name_of(plan.form), cluster, plan.sums != nullptr ? "sums in the workspace" : ""}));
  }
  names.insert(names.end(), plan.reductions.size(), "residual_reduction");
  return names;
}

void run_plan(WalkPlan plan, const Scratch& scratch, const Target& target) {
  scratch.locate(plan.sums);
  for (Operand& operand : plan.walk.operands) scratch.locate(operand);
  for (Reduction& reduction : plan.reductions) scratch.locate(reduction.first, reduction.out);
  target.run([&]<Family Level>() { cpu_walk<Level>(plan, target.context()); },
             [&](const auto& queue) { gpu_walk(plan, queue); });
}

}  // namespace sidelong::residual
