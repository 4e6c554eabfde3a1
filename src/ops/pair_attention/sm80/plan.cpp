#include "ops/pair_attention/sm80/plan.h"

#include <bit>
#include <climits>

namespace sidelong::pair::sm80 {
namespace {

// For a tile of `lines` lines of `elements` each. The next step's tile lies further down the lines, or along them.
Copy plan_copy(const Tensor& tensor, const Block& block, int lines, int elements, int pitch, bool along_lines) {
  constexpr int kChunkBytes = 16;
  const int size = size_of(tensor.type);
  const int chunks_shift = std::countr_zero<unsigned>(elements * size / kChunkBytes);
  const int round_lines = block.warps * cuda::kWarpSize >> chunks_shift;
  const std::int64_t line_bytes = tensor.stride[3] * size;
  return {.chunks_shift = chunks_shift,
          .lines = lines,
          .pitch = pitch,
          .rounds = tensor ? ceil_div(lines, round_lines) : 0,
          .round_lines = round_lines,
          .round_pitch = round_lines * pitch,
          .line_bytes = line_bytes,
          .round_bytes = round_lines * line_bytes,
          .step_bytes = kStepTokens * (along_lines ? size : line_bytes),
          .row_bytes = tensor.stride[1] * size};
}

// There are as many slabs as sharers, so a block takes a single work tile.
KernelPlan plan_kernel(Kernel kernel, const Frame& frame) {
  const Problem& p = frame.problem;
  const bool owns_keys = kernel == Kernel::kDkv;
  KernelPlan plan{kernel, block_of(kernel, p)};
  const Block& block = plan.block;
  Schedule& s = plan.schedule;
  s.token_blocks = ceil_div(owns_keys ? p.keys : p.queries, block.tokens());
  s.planes = std::max<std::int64_t>(p.bias_planes(), 1);
  s.row_groups = ceil_div(p.rows, block.rows);
  s.slabs = s.sharers = p.batch * p.heads / s.planes * s.row_groups;
  s.plane_heads = p.pair_bias ? p.bias_heads() : 1;
  s.shared_heads = p.heads / s.plane_heads;
  s.steps = static_cast<int>(ceil_div(owns_keys ? p.queries : p.keys, kStepTokens));

  const int dim = padded_dim(p.dim);
  const int pitch = token_pitch(dim, size_of(p.q.type));
  plan.streamed[0] = plan_copy(owns_keys ? p.q : p.k, block, kStepTokens, dim, pitch, false);
  plan.streamed[1] = plan_copy(owns_keys ? frame.gradients.out : p.v, block, kStepTokens, dim, pitch, false);
  plan.bias = owns_keys ? plan_copy(p.pair_bias, block, kStepTokens, block.tokens(), block.bias_pitch, false)
                        : plan_copy(p.pair_bias, block, block.tokens(), kStepTokens, block.bias_pitch, true);
  return plan;
}

// That kernel counts the step from one token to the next in 32 bits.
bool fits_one_row_kernel(const Problem& p) {
  const auto is_near = [](const Tensor& tensor) { return tensor.shape[3] == 1 || tensor.stride[3] <= UINT_MAX; };
  return takes_one_row_form(p) && is_near(p.q) && is_near(p.k) && is_near(p.v) && is_near(p.pair_bias);
}

// `schedule` is the dQ kernel's.
void plan_bias_gradient(Plan& plan, Schedule& schedule, const Hardware& hardware, WorkspaceLayout& workspace) {
  const Problem& p = plan.frame.problem;
  Tensor& gradient = plan.frame.gradients.pair_bias;
  if (schedule.sharers == 1 && (gradient.type == p.q.type || gradient.type == DataType::kFloat32)) {
    return cuda::stage(gradient, plan.frame.outputs, workspace);
  }
  plan.bias_tiles = std::int64_t{schedule.planes} * schedule.steps * ceil_div(p.queries, kWarpTokens);
  if (p.deterministic) {  // each block alone adds to its strip of a copy, and two blocks fill a multiprocessor
    const std::int64_t strips = std::int64_t{schedule.planes} * schedule.token_blocks;
    plan.bias_copies =
        static_cast<int>(std::clamp<std::int64_t>(2 * hardware.multiprocessors / strips, 1, schedule.sharers));
    schedule.slabs = plan.bias_copies;
    plan.buffers.slab_floats = plan.bias_tiles * kStepScores;
  }
  plan.buffers.bias_sums = workspace.reserve<float>(plan.bias_copies * plan.bias_tiles * kStepScores);
}

}  // namespace

Plan plan(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace) {
  Plan plan{plan_frame(pass, hardware, workspace)};
  Problem& p = plan.frame.problem;
  // The kernels read the bias in place. One that is broadcast over queries or keys is written out by its copy.
  p.pair_bias.shape[3] = p.queries;
  p.pair_bias.shape[4] = p.keys;
  cuda::stage(p.pair_bias, plan.frame.inputs, workspace);
  if (!pass.is_backward && fits_one_row_kernel(p)) {
    // A warp with a single step would spend as long on its part of the merge.
    plan.one_row_warps = p.keys > kOneRowWarps * kStepTokens ? kOneRowWarps : kOneRowWarps / 2;
    return plan;
  }

  Buffers& buffers = plan.buffers;
  buffers.offsets = Offsets::reserve(workspace, p);
  buffers.key_addends = AddendsArray<float>::reserve(workspace, p.batch, p.rows, 1, p.keys);
  if (pass.is_backward)
    buffers.query_addends = AddendsArray<QueryAddends>::reserve(workspace, p.batch, p.rows, p.heads, p.queries);
  for (const Kernel kernel : kernels_for(pass)) plan.kernels.push_back(plan_kernel(kernel, plan.frame));
  if (pass.gradients.pair_bias) plan_bias_gradient(plan, plan.kernels.front().schedule, hardware, workspace);
  return plan;
}

KernelNames kernels_of(const Plan& plan) {
  const Problem& p = plan.frame.problem;
  constexpr std::array kArithmetics = {"float16", "bfloat16", "tf32", "float32"};
  const char* arithmetic = kArithmetics.at(static_cast<std::size_t>(arithmetic_of(p)));
  if (plan.one_row_warps > 0) return kernels_around(plan.frame, {kernel_name("pair_one_row_forward", {arithmetic})});

  KernelNames names{"pair_preprocess"};
  for (const KernelPlan& each : plan.kernels) {
    const bool writes_bias =
        each.kernel == Kernel::kDq && plan.frame.gradients.pair_bias && plan.buffers.bias_sums == nullptr;
    names.push_back(kernel_name("pair_sm80_" + name_of(each.kernel),
                                {arithmetic, std::to_string(padded_dim(p.dim)), each.block.one_row ? "one row" : "",
                                 writes_bias ? "writes dbias" : ""}));
  }
  if (plan.buffers.bias_sums != nullptr) names.emplace_back("pair_sum_bias_gradient");
  return kernels_around(plan.frame, names);
}

void locate(Plan& plan, const Scratch& scratch) {
  Buffers& b = plan.buffers;
  locate(plan.frame, scratch);
  scratch.locate(b.offsets.bias, b.offsets.mask, b.key_addends, b.query_addends, b.bias_sums);
}

}  // namespace sidelong::pair::sm80
