#include "ops/pair_attention/cuda/frame.h"

namespace sidelong::pair {

Frame plan_frame(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace) {
  Frame frame{pass};
  frame.has_dependent_launch = hardware.has_dependent_launch;
  Problem& p = frame.problem;
  Gradients& g = frame.gradients;
  for (Tensor* input : {&p.q, &p.k, &p.v, &p.gate, &g.out}) cuda::stage(*input, frame.inputs, workspace);
  cuda::stage(p.out, pass.is_backward ? frame.inputs : frame.outputs, workspace);
  for (Tensor* output : {&g.q, &g.k, &g.v, &g.gate}) cuda::stage(*output, frame.outputs, workspace);

  if (p.empty_is_mean && !p.stats) {  // the empty queries are found by their stats
    p.stats = {workspace.reserve<float>(p.batch * p.rows * p.heads * p.queries),
               DataType::kFloat32,
               {p.batch, p.rows, p.heads, p.queries, 1},
               {p.rows * p.heads * p.queries, p.heads * p.queries, p.queries, 1, 0}};
  }
  if (!pass.is_backward) return frame;
  frame.ungated_grad_out = g.out;
  if (p.gate) g.out = cuda::aligned_like(g.out, workspace);
  if (g.key_mask) frame.mask_sums = workspace.reserve<float>(p.batch * p.rows * p.heads * p.keys);
  frame.redone_flags = workspace.reserve<std::uint8_t>(kRedoneFlags);
  return frame;
}

KernelNames kernels_around(const Frame& frame, const KernelNames& own) {
  KernelNames names(frame.inputs.size(), "copy_in");
  names.insert(names.end(), own.begin(), own.end());
  if (frame.is_backward) names.emplace_back("pair_exact_backward");
  if (frame.gradients.key_mask) names.emplace_back("pair_sum_mask_gradient");
  if (frame.problem.empty_is_mean && (!frame.is_backward || frame.gradients.v))
    names.emplace_back("pair_empty_queries");
  names.insert(names.end(), frame.outputs.size(), "copy_out");
  return names;
}

void locate(Frame& frame, const Scratch& scratch) {
  Problem& p = frame.problem;
  Gradients& g = frame.gradients;
  scratch.locate(p.q, p.k, p.v, p.pair_bias, p.gate, p.out, p.stats, g.out, g.q, g.k, g.v, g.pair_bias, g.gate);
  scratch.locate(frame.ungated_grad_out, frame.mask_sums, frame.redone_flags);
  for (cuda::Staged& input : frame.inputs) scratch.locate(input.aligned);
  for (cuda::Staged& output : frame.outputs) scratch.locate(output.aligned);
}

}  // namespace sidelong::pair
