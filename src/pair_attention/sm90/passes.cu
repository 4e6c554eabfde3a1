#include "pair_attention/sm90/passes.h"

#include <algorithm>

#include "cuda/runtime.cuh"
#include "cuda/staging.cuh"
#include "pair_attention/cuda/empty_rows.cuh"
#include "pair_attention/cuda/exact_backward.cuh"
#include "pair_attention/sm90/bias.cuh"

namespace sidelong::pair::sm90 {
namespace {

using cuda::Queue, cuda::stage, cuda::Staged;

// An item of the sweep over the queries must stream this many tiles to last while the next one's terms are written.
constexpr int kTilesToWriteTerms = 8;

std::int64_t bias_tiles(const Problem& p) { return p.bias_planes() * tiles_of(p.queries) * tiles_of(p.keys); }

BlockShape shape_of(Sweep sweep, const Problem& p) { return block_shape(sweep, padded_dim(p.dim)); }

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

// For repeatable gradients: as many copies of the bias gradient as give each multiprocessor a strip of its own. Copies
// push each other out of L2, so where a sweep over the keys follows, nearly half the multiprocessors are left to that.
int count_slabs(const Problem& p, int multiprocessors, bool sweep_keys) {
  if (sweep_keys) multiprocessors = multiprocessors * 6 / 11;
  const BlockShape shape = shape_of(Sweep::kQueries, p);
  const std::int64_t planes = p.bias_batch() * p.bias_heads();
  const std::int64_t strips = planes * ceil_div(tiles_of(p.queries), shape.groups);
  const std::int64_t sharers = ceil_div(p.rows, shape.rows) * p.batch * p.heads / planes;
  return static_cast<int>(std::clamp<std::int64_t>(multiprocessors / strips, 1, sharers));
}

// Blocks work on several rows. A batch of single rows that share their bias is the same problem as one batch of rows.
void make_batch_rows(Problem& p, Gradients& g) {
  if (p.rows > 1 || p.bias_batch() > 1) return;
  std::swap(p.batch, p.rows);
  for (Strided* tensor : {&p.q, &p.k, &p.v, &p.key_mask, &p.gate, &p.out, &p.stats, &p.lse, &g.out, &g.lse, &g.q, &g.k,
                          &g.v, &g.key_mask, &g.gate}) {
    std::swap(tensor->shape[0], tensor->shape[1]);
    std::swap(tensor->stride[0], tensor->stride[1]);
  }
}

KeyTermsJob<Terms, Encoder> plan_key_terms(SweepArguments& arguments, std::int64_t rows, Arena& arena) {
  const Problem& p = arguments.problem;
  arguments.offsets = Offsets(p, arena);
  arguments.keys = TermsArray::take(arena, p.batch, rows, 1, p.keys);
  arguments.ranges = arena.take<TileRange>(p.batch * rows);
  arguments.encoder = {1 / logit_scale(p.scale)};
  return {arguments.keys, arguments.offsets.mask, arguments.ranges, arguments.encoder};
}

}  // namespace

void forward(const Problem& problem, const Queue& queue, Arena& arena, bool run) {
  SweepArguments arguments{};
  Problem& p = arguments.problem = problem;
  make_batch_rows(p, arguments.gradients);
  const auto inputs = stage(arena, p.q, p.k, p.v, p.gate);
  const auto [out] = stage(arena, p.out);
  keep_stats_for_empty_queries(p, arena);
  const auto key_terms = plan_key_terms(arguments, padded_rows(Sweep::kForward, p), arena);
  arguments.bias = take_bias(arena, p, true);
  const BlockShape shape = shape_of(Sweep::kForward, p);
  const std::int64_t sets = p.batch * p.heads * ceil_div(p.rows, shape.rows);
  const std::int64_t most_items = sets * ceil_div(tiles_of(p.queries), shape.groups) + 2 * queue.multiprocessors;
  arguments.redo_entries =
      arena.take<RedoEntry>(most_items * shape.groups * shape.rows * kTileTokens / cuda::kWarpSize);
  if (!run) return;

  const cuda::DeviceGuard guard(queue.device);
  for (const Staged& input : inputs) input.copy_in(queue);
  run_jobs(p, queue, key_terms, PackBiasJob{.offsets = arguments.offsets.bias, .for_queries = arguments.bias});
  arguments.most_blocks = queue.multiprocessors;
  run_sweep(Sweep::kForward, arguments, queue);
  if (p.empty_is_mean) write_mean_to_empty_queries(p, queue);
  out.copy_out(queue);
}

void backward(const Problem& problem, const Gradients& gradients, bool deterministic, const Queue& queue, Arena& arena,
              bool run) {
  SweepArguments arguments{};
  Problem& p = arguments.problem = problem;
  Gradients& g = arguments.gradients = gradients;
  make_batch_rows(p, g);
  const bool sweep_queries = g.q || g.pair_bias;
  const bool sweep_keys = g.k || g.v || g.key_mask;
  const auto inputs = stage(arena, p.q, p.k, p.v, p.gate, p.out, g.out);
  const auto outputs = stage(arena, g.q, g.k, g.v, g.gate);
  const Strided gated = p.gate ? cuda::aligned_like(g.out, arena) : g.out;

  const std::int64_t rows = std::max(padded_rows(Sweep::kQueries, p), padded_rows(Sweep::kKeys, p));
  arguments.queries = TermsArray::take(arena, p.batch, rows, p.heads, p.queries);
  const auto key_terms = plan_key_terms(arguments, rows, arena);
  const int slabs = deterministic && g.pair_bias ? count_slabs(p, queue.multiprocessors, sweep_keys) : 0;
  const int copies = g.pair_bias ? std::max(slabs, 1) : 0;
  const PackBiasJob pack{arguments.offsets.bias, take_bias(arena, p, sweep_queries), take_bias(arena, p, sweep_keys),
                         arena.take<float>(copies * bias_tiles(p) * kTileScores), copies};
  const std::int64_t mask_sum_count = p.batch * p.rows * p.heads * p.keys;
  float* mask_sums = g.key_mask ? arena.take<float>(mask_sum_count) : nullptr;
  const FindRedoneJob find_redone{arena.take<std::uint8_t>(FindRedoneJob::kMostBlocks)};
  if (!run) return;

  const cuda::DeviceGuard guard(queue.device);
  for (const Staged& input : inputs) input.copy_in(queue);
  if (g.key_mask) cuda::zero(mask_sums, mask_sum_count, queue);
  // With slabs, the sweep over the keys runs beside the one that would write its terms.
  const bool in_sweep = sweep_queries && slabs == 0 && !p.gate && tiles_of(p.keys) >= kTilesToWriteTerms;
  const auto prepare = [&]<class T>() {
    const TermsArray terms = in_sweep ? TermsArray{} : arguments.queries;
    run_jobs(p, queue, key_terms, pack, find_redone,
             QueryTermsJob<T, Terms, Encoder>{g, terms, gated, arguments.encoder});
  };
  p.q.type == DataType::kFloat16 ? prepare.operator()<cuda::Half>() : prepare.operator()<cuda::BFloat16>();
  g.out = gated;
  if (sweep_queries) {
    SweepArguments sweep = arguments;
    sweep.bias = pack.for_queries;
    sweep.bias_sums = g.pair_bias ? pack.sums : nullptr;
    sweep.slabs = slabs;
    sweep.writes_terms = in_sweep;
    sweep.most_blocks = queue.multiprocessors;
    run_sweep(Sweep::kQueries, sweep, queue);
  }
  if (sweep_keys) {
    SweepArguments sweep = arguments;
    sweep.bias = pack.for_keys;
    sweep.mask_sums = mask_sums;
    sweep.second_sweep = sweep_queries;
    // Beside a sweep with slabs, short blocks take each multiprocessor as it comes free.
    sweep.most_blocks = queue.multiprocessors * (slabs > 0 ? 8 : 1);
    run_sweep(Sweep::kKeys, sweep, queue);
  }
  if (g.pair_bias) unpack_bias_gradient(pack.sums, copies, g.pair_bias, queue);
  add_redone_gradients(p, g, mask_sums, find_redone, queue);
  if (g.key_mask) sum_mask_gradient(mask_sums, p.heads, g.key_mask, queue);
  if (g.v && p.empty_is_mean) add_empty_queries_to_grad_v(p, g, queue);
  for (const Staged& output : outputs) output.copy_out(queue);
}

}  // namespace sidelong::pair::sm90
