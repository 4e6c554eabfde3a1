#include "pair_attention/sm80/passes.h"

#include <bit>

#include "cuda/ampere.cuh"
#include "cuda/staging.cuh"
#include "pair_attention/cuda/empty_rows.cuh"
#include "pair_attention/cuda/exact_backward.cuh"
#include "pair_attention/sm80/one_row.h"
#include "pair_attention/sm80/small_backward.cuh"

namespace sidelong::pair::sm80 {
namespace {

using cuda::Queue, cuda::stage, cuda::Staged;

Copy plan_copy(const Strided& tensor, const Block& block, int lines, int elements, int pitch, bool along_lines) {
  const int size = size_of(tensor.type);
  const int shift = std::countr_zero<unsigned>(elements * size / cuda::ampere::kChunk);
  const int pass = block.warps * cuda::kWarpSize >> shift;
  const std::int64_t line = tensor.stride[3] * size;
  return {shift,        lines, pitch,       tensor ? ceil_div(lines, pass) : 0,        pass,
          pass * pitch, line,  pass * line, kStepTokens * (along_lines ? size : line), tensor.stride[1] * size};
}

// Every sharer gets a block of its own.
void plan(Sweep sweep, Parameters& parameters) {
  const Problem& p = parameters.problem;
  const bool owns_keys = sweep == Sweep::kKeys;
  const Block& block = parameters.block = block_of(sweep, p);
  Schedule& s = parameters.schedule;
  s.token_blocks = ceil_div(owns_keys ? p.keys : p.queries, block.tokens());
  s.planes = std::max<std::int64_t>(p.bias_planes(), 1);
  s.row_groups = ceil_div(p.rows, block.rows);
  s.slabs = s.sharers = p.batch * p.heads / s.planes * s.row_groups;
  s.plane_heads = p.pair_bias ? p.bias_heads() : 1;
  s.shared_heads = p.heads / s.plane_heads;
  s.steps = static_cast<int>(ceil_div(owns_keys ? p.queries : p.keys, kStepTokens));

  const int dim = padded_dim(p.dim);
  const int pitch = token_pitch(dim, size_of(p.q.type));
  parameters.streamed[0] = plan_copy(owns_keys ? p.q : p.k, block, kStepTokens, dim, pitch, false);
  parameters.streamed[1] = plan_copy(owns_keys ? parameters.gradients.out : p.v, block, kStepTokens, dim, pitch, false);
  parameters.bias = owns_keys ? plan_copy(p.pair_bias, block, kStepTokens, block.tokens(), block.bias_pitch, false)
                              : plan_copy(p.pair_bias, block, block.tokens(), kStepTokens, block.bias_pitch, true);
}

void run_sweep(Sweep sweep, const Parameters& parameters, const Queue& queue) {
  with_padded_dim<kPaddedDims.back()>(parameters.problem.dim, [&]<int Dim>() {
    constexpr std::array kLaunchers = {launch_sweep<Arithmetic::kHalf, Dim>, launch_sweep<Arithmetic::kBFloat16, Dim>,
                                       launch_sweep<Arithmetic::kTf32, Dim>, launch_sweep<Arithmetic::kSplit, Dim>};
    kLaunchers[static_cast<int>(arithmetic_of(parameters.problem))](sweep, parameters, queue);
  });
}

void run_backward_sweeps(const Parameters& queries, const Queue& queue) {
  const Gradients& g = queries.gradients;
  const bool for_queries = g.q || g.pair_bias;
  const bool for_keys = g.k || g.v || g.key_mask;
  Parameters keys = queries;
  plan(Sweep::kKeys, keys);
  if (for_queries && for_keys && fit_one_launch(queries, keys, queue)) return sweep_in_one_launch(queries, keys, queue);
  if (for_queries) run_sweep(Sweep::kQueries, queries, queue);
  if (for_keys) run_sweep(Sweep::kKeys, keys, queue);
}

// A bias that is broadcast over queries or keys is written out by its staging.
Strided& spread_bias(Problem& p) {
  p.pair_bias.shape[3] = p.queries;
  p.pair_bias.shape[4] = p.keys;
  return p.pair_bias;
}

Parameters parameters_for(const Problem& p) {
  Parameters parameters{.problem = p};
  parameters.encoder = {arithmetic_of(p) == Arithmetic::kSplit, 1 / logit_scale(p.scale)};
  parameters.scale_log2e = logit_scale(p.scale) * kLog2e;
  return parameters;
}

// A thread takes a line of the bias.
struct BiasOffsetsJob {
  float* offsets;

  static std::int64_t blocks(const Problem& p) { return ceil_div(p.bias_planes() * p.queries, kJobThreads); }

  SIDELONG_DEVICE void run(const Problem& p, unsigned block) const {
    const std::int64_t line = std::int64_t{block} * kJobThreads + threadIdx.x;
    const bool inside = line < p.bias_planes() * p.queries;
    const std::int64_t start = plane_offset(p.pair_bias, line / p.queries) + line % p.queries * p.pair_bias.stride[3];
    const float offset = find_own_bias_offset(p, start, inside);
    if (inside) offsets[line] = offset;
  }
};

template <class... Jobs>
void prepare(const Parameters& parameters, const Queue& queue, const Jobs&... more) {
  run_jobs(parameters.problem, queue, BiasOffsetsJob{parameters.offsets.bias},
           KeyTermsJob<float, Encoder>{parameters.key_terms, parameters.offsets.mask, nullptr, parameters.encoder},
           more...);
}

// A block takes one warp's scores of one step, and adds up their copies in order.
__global__ void sum_bias_kernel(const __grid_constant__ Parameters p, const int copies) {
  const auto warps = static_cast<unsigned>(ceil_div(p.problem.queries, kWarpTokens));
  const auto lane = static_cast<int>(threadIdx.x % cuda::kWarpSize);
  const auto i = static_cast<int>(threadIdx.x / cuda::kWarpSize);
  const unsigned steps = blockIdx.x / warps;
  float total = 0;
  for (int copy = 0; copy < copies; ++copy) total += p.bias_sums[copy * p.slab_floats + cuda::grid_thread()];
  const Strided& gradient = p.gradients.pair_bias;
  const int query = static_cast<int>(blockIdx.x % warps) * kWarpTokens + owned_token_of(lane, i);
  const int key = static_cast<int>(steps % p.schedule.steps) * kStepTokens + streamed_token_of(lane, i);
  if (query >= p.problem.queries || key >= p.problem.keys) return;
  cuda::store(gradient, plane_offset(gradient, steps / p.schedule.steps) + gradient.offset(0, 0, 0, query, key), total);
}

}  // namespace

void forward(const Problem& problem, const Queue& queue, Arena& arena, bool run) {
  Parameters parameters = parameters_for(problem);
  Problem& p = parameters.problem;
  const auto inputs = stage(arena, p.q, p.k, p.v, p.gate, spread_bias(p));
  const auto [out] = stage(arena, p.out);
  keep_stats_for_empty_queries(p, arena);
  const bool one_row = fits_one_row_kernel(p);
  if (!one_row) {
    parameters.offsets = Offsets(p, arena);
    parameters.key_terms = TermsArray<float>::take(arena, p.batch, p.rows, 1, p.keys);
  }
  if (!run) return;

  const cuda::DeviceGuard guard(queue.device);
  for (const Staged& input : inputs) input.copy_in(queue);
  if (one_row) {
    forward_one_row(p, queue);
  } else {
    prepare(parameters, queue);
    plan(Sweep::kForward, parameters);
    run_sweep(Sweep::kForward, parameters, queue);
  }
  if (p.empty_is_mean) write_mean_to_empty_queries(p, queue);
  out.copy_out(queue);
}

void backward(const Problem& problem, const Gradients& gradients, bool deterministic, const Queue& queue, Arena& arena,
              bool run) {
  Parameters parameters = parameters_for(problem);
  Problem& p = parameters.problem;
  Gradients& g = parameters.gradients = gradients;
  const auto inputs = stage(arena, p.q, p.k, p.v, p.gate, spread_bias(p), p.out, g.out);
  const auto outputs = stage(arena, g.q, g.k, g.v, g.gate);
  const Strided gated = p.gate ? cuda::aligned_like(g.out, arena) : g.out;
  parameters.offsets = Offsets(p, arena);
  parameters.key_terms = TermsArray<float>::take(arena, p.batch, p.rows, 1, p.keys);
  parameters.query_terms = TermsArray<QueryTerms>::take(arena, p.batch, p.rows, p.heads, p.queries);
  if (g.key_mask) parameters.mask_sums = arena.take<float>(p.batch * p.rows * p.heads * p.keys);
  const FindRedoneJob find_redone{arena.take<std::uint8_t>(FindRedoneJob::kMostBlocks)};

  const Gradients given = g;
  g.out = gated;
  plan(Sweep::kQueries, parameters);
  Schedule& s = parameters.schedule;
  const std::int64_t bias_tiles = std::int64_t{s.planes} * s.steps * ceil_div(p.queries, kWarpTokens);
  int copies = 1;
  Staged grad_bias;
  if (s.sharers == 1 && (g.pair_bias.type == p.q.type || g.pair_bias.type == DataType::kFloat32)) {
    grad_bias = stage(arena, g.pair_bias)[0];
  } else if (g.pair_bias) {
    if (deterministic) {  // each block alone adds to its strip of a copy, and two blocks fill a multiprocessor
      const std::int64_t strips = std::int64_t{s.planes} * s.token_blocks;
      s.slabs = copies = static_cast<int>(std::clamp<std::int64_t>(2 * queue.multiprocessors / strips, 1, s.sharers));
      parameters.slab_floats = bias_tiles * kStepScores;
    }
    parameters.bias_sums = arena.take<float>(copies * bias_tiles * kStepScores);
  }
  if (!run) return;

  const cuda::DeviceGuard guard(queue.device);
  for (const Staged& input : inputs) input.copy_in(queue);
  cuda::with_float_type(p.q.type, [&]<class T>() {
    prepare(parameters, queue, find_redone,
            QueryTermsJob<T, QueryTerms, Encoder>{given, parameters.query_terms, gated, parameters.encoder});
  });
  if (parameters.bias_sums != nullptr) cuda::zero(parameters.bias_sums, copies * bias_tiles * kStepScores, queue);
  run_backward_sweeps(parameters, queue);
  if (parameters.bias_sums != nullptr)
    cuda::launch(sum_bias_kernel, {bias_tiles, kStepScores}, queue, parameters, copies);
  add_redone_gradients(p, g, parameters.mask_sums, find_redone, queue);
  if (g.key_mask) sum_mask_gradient(parameters.mask_sums, p.heads, g.key_mask, queue);
  if (g.v && p.empty_is_mean) add_empty_queries_to_grad_v(p, g, queue);
  for (const Staged& output : outputs) output.copy_out(queue);
  grad_bias.copy_out(queue);
}

}  // namespace sidelong::pair::sm80
