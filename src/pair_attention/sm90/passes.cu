#include "pair_attention/sm90/passes.h"

#include <algorithm>

#include "cuda/runtime.cuh"
#include "cuda/staging.cuh"
#include "pair_attention/cuda/empty_rows.cuh"
#include "pair_attention/sm90/bias.cuh"

namespace sidelong::pair::sm90 {
namespace {

using cuda::Queue, cuda::stage, cuda::Staged;

std::int64_t bias_tiles(const Problem& p) { return p.bias_planes() * tiles_of(p.queries) * tiles_of(p.keys); }

BlockShape shape_of(Sweep sweep, const Problem& p) { return block_shape(sweep, padded_dim(p.dim), p.rows == 1); }

std::int64_t padded_rows(Sweep sweep, const Problem& p) { return round_up(p.rows, shape_of(sweep, p).rows); }

void run_sweep(Sweep sweep, const SweepArguments& arguments, const Queue& queue) {
  with_padded_dim<kMaxDim>(arguments.problem.dim, [&]<int Dim>() {
    const bool half = arguments.problem.q.type == DataType::kFloat16;
    (half ? launch_sweep<cuda::Half, Dim> : launch_sweep<cuda::BFloat16, Dim>)(sweep, arguments, queue);
  });
}

PackedBias take_bias(Arena& arena, const Problem& p, bool wanted) {
  if (!p.pair_bias || !wanted) return {};
  const int tile_bytes = kTileScores * size_of(p.pair_bias.type);
  return {arena.take<std::byte>(bias_tiles(p) * tile_bytes), tile_bytes};
}

// For repeatable gradients: as many copies of the bias gradient as give each multiprocessor a strip of its
// own.
int count_slabs(const Problem& p, int multiprocessors) {
  const BlockShape shape = shape_of(Sweep::kQueries, p);
  const std::int64_t planes = p.bias_batch() * p.bias_heads();
  const std::int64_t strips = planes * ceil_div(tiles_of(p.queries), shape.groups);
  const std::int64_t sharers = ceil_div(p.rows, shape.rows) * p.batch * p.heads / planes;
  return static_cast<int>(std::clamp<std::int64_t>(multiprocessors / strips, 1, sharers));
}

}  // namespace

void forward(const Problem& problem, const Queue& queue, Arena& arena, bool run) {
  SweepArguments arguments{};
  Problem& p = arguments.problem = problem;
  const auto inputs = stage(arena, p.q, p.k, p.v, p.gate);
  const auto [out] = stage(arena, p.out);
  keep_stats_for_empty_queries(p, arena);
  arguments.offsets = Offsets(p, arena);
  arguments.streamed_terms = TermsArray::take(arena, p.batch, padded_rows(Sweep::kForward, p), 1, p.keys);
  arguments.bias = take_bias(arena, p, true);
  if (!run) return;

  const cuda::DeviceGuard guard(queue.device);
  for (const Staged& input : inputs) input.copy_in(queue);
  write_key_terms(p, arguments.streamed_terms, arguments.offsets, Encoder(p.scale), queue);
  if (p.pair_bias) pack_bias(p, arguments.offsets, arguments.bias, {}, queue);
  run_sweep(Sweep::kForward, arguments, queue);
  if (p.empty_is_mean) write_mean_to_empty_queries(p, queue);
  out.copy_out(queue);
}

void backward(const Problem& problem, const Gradients& gradients, bool deterministic, const Queue& queue, Arena& arena,
              bool run) {
  SweepArguments arguments{};
  Problem& p = arguments.problem = problem;
  Gradients& g = arguments.gradients = gradients;
  const bool sweep_queries = g.q || g.pair_bias;
  const bool sweep_keys = g.k || g.v || g.key_mask;
  const auto inputs = stage(arena, p.q, p.k, p.v, p.gate, p.out, g.out);
  const auto outputs = stage(arena, g.q, g.k, g.v, g.gate);
  const Strided gated = p.gate ? cuda::aligned_like(g.out, arena) : g.out;

  const std::int64_t rows = std::max(padded_rows(Sweep::kQueries, p), padded_rows(Sweep::kKeys, p));
  const TermsArray queries = TermsArray::take(arena, p.batch, rows, p.heads, p.queries);
  const TermsArray keys = TermsArray::take(arena, p.batch, rows, 1, p.keys);
  const Offsets offsets(p, arena);
  const PackedBias bias_for_queries = take_bias(arena, p, sweep_queries);
  const PackedBias bias_for_keys = take_bias(arena, p, sweep_keys);

  const int slabs = deterministic && g.pair_bias ? count_slabs(p, queue.multiprocessors) : 0;
  const std::int64_t bias_sum_count = std::max(slabs, 1) * bias_tiles(p) * kTileScores;
  const std::int64_t mask_sum_count = p.batch * p.rows * p.heads * p.keys;
  float* bias_sums = g.pair_bias ? arena.take<float>(bias_sum_count) : nullptr;
  float* mask_sums = g.key_mask ? arena.take<float>(mask_sum_count) : nullptr;
  if (!run) return;

  const cuda::DeviceGuard guard(queue.device);
  for (const Staged& input : inputs) input.copy_in(queue);
  write_query_terms(p, g, queries, gated, Encoder(p.scale), queue);
  g.out = gated;
  if (sweep_queries || sweep_keys) {
    write_key_terms(p, keys, offsets, Encoder(p.scale), queue);
    if (p.pair_bias) pack_bias(p, offsets, bias_for_queries, bias_for_keys, queue);
  }
  if (sweep_queries) {
    SweepArguments sweep = arguments;
    sweep.owned_terms = queries;
    sweep.streamed_terms = keys;
    sweep.bias = bias_for_queries;
    sweep.bias_sums = bias_sums;
    sweep.slabs = slabs;
    if (g.pair_bias) cuda::zero(bias_sums, bias_sum_count, queue);
    run_sweep(Sweep::kQueries, sweep, queue);
    if (g.pair_bias) unpack_bias_gradient(bias_sums, std::max(slabs, 1), g.pair_bias, queue);
  }
  if (sweep_keys) {
    SweepArguments sweep = arguments;
    sweep.owned_terms = keys;
    sweep.streamed_terms = queries;
    sweep.bias = bias_for_keys;
    sweep.mask_sums = mask_sums;
    if (g.key_mask) cuda::zero(mask_sums, mask_sum_count, queue);
    run_sweep(Sweep::kKeys, sweep, queue);
    if (g.key_mask) sum_mask_gradient(mask_sums, p.heads, g.key_mask, queue);
    if (g.v && p.empty_is_mean) add_empty_queries_to_grad_v(p, g, queue);
  }
  for (const Staged& output : outputs) output.copy_out(queue);
}

}  // namespace sidelong::pair::sm90
