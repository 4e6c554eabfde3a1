// The backward pass on a CPU, in one sweep: a head of a row is done whole by one thread.
//
// The heads that share a plane of the bias are dealt into slabs. A task is one slab of one plane, with a copy
// of that plane's gradient to itself, and the copies are added in order at the end. So the gradients depend
// on the number of threads, and not on their timing.
#include <numeric>
#include <vector>

#include "pair_attention/cpu/blocks.h"
#include "pair_attention/cpu/passes.h"

namespace sidelong::pair::SIDELONG_LEVEL {
namespace {

class alignas(64) Worker {
 public:
  Worker(const Problem& problem, const Gradients& gradients, const PackedBias& bias, Arena& arena)
      : p_(problem),
        g_(gradients),
        head_(problem, bias, arena),
        weights_(arena.take<float>(std::int64_t{kChunk} * kBlock)),
        grad_scores_(arena.take<float>(std::int64_t{kChunk} * kBlock)),
        grad_out_(head_.take_block(arena)),
        grad_out_across_(head_.take_block(arena)),
        grad_q_across_(head_.take_block(arena)),
        spare_{head_.take_block(arena), head_.take_block(arena)},
        grad_k_(arena.take<float>(p_.keys * head_.dim())),
        grad_v_(arena.take<float>(p_.keys * head_.dim())),
        empty_grad_(arena.take<float>(head_.dim())) {}

  // Adds to `grad_bias`, a packed plane, and writes `grad_mask`, [keys]. Either may be null.
  void run(std::int64_t batch, std::int64_t row, std::int64_t head, float* grad_bias, float* grad_mask) {
    const int dim = head_.dim();
    head_.load_head(batch, row, head);
    std::fill_n(grad_k_, p_.keys * dim, 0.0F);
    std::fill_n(grad_v_, p_.keys * dim, 0.0F);
    std::fill_n(empty_grad_, dim, 0.0F);
    if (grad_mask != nullptr) std::fill_n(grad_mask, p_.keys, 0.0F);
    const bool needs_grad_scores = g_.q || g_.k || g_.pair_bias || g_.key_mask;

    for (std::int64_t block = 0; block < blocks_of(p_); ++block) {
      head_.load_block(block);
      prepare_block();
      for (std::int64_t key = 0; key < p_.keys && (needs_grad_scores || g_.v); key += kChunk) {
        const int count = static_cast<int>(std::min<std::int64_t>(kChunk, p_.keys - key));
        recompute_weights(key, count);
        if (g_.v) add_to_keys(grad_v_ + key * dim, weights_, grad_out_, count);
        if (!needs_grad_scores) continue;
        compute_grad_scores(key, count);
        if (g_.k) add_to_keys(grad_k_ + key * dim, grad_scores_, head_.queries(), count);
        if (g_.q) add_to_queries(key, count);
        if (grad_bias != nullptr) add_to_bias(grad_bias + (block * p_.keys + key) * kBlock, count);
        if (grad_mask != nullptr) add_to_mask(grad_mask + key, count);
      }
      if (g_.q) {
        transpose(grad_q_across_, spare_[0], dim, kBlock);
        write(head_.block_of(g_.q), spare_[0], dim, p_.scale);
      }
    }
    if (g_.k) write(head_.all_keys(g_.k), grad_k_, dim, p_.scale);
    if (g_.v) {
      if (p_.empty_is_mean) share_empty_queries_among_keys();
      write(head_.all_keys(g_.v), grad_v_, dim);
    }
  }

 private:
  // Loads the block's stats and gated output gradient, computes its delta, and writes the gate's gradient.
  void prepare_block() {
    const int dim = head_.dim();
    float* out = spare_[0];
    float* other = spare_[1];
    head_.read_block(g_.out, grad_out_);
    head_.read_block(p_.out, out);
    for (int i = 0; i < kBlock * dim; i += kLanes) store(out + i, load(out + i) * load(grad_out_ + i));
    transpose(out, other, kBlock, dim);
    for (int v = 0; v < kWidth; ++v) {
      delta_[v] = Vector{};
      for (int channel = 0; channel < p_.dim; ++channel) delta_[v] += load(other + channel * kBlock + v * kLanes);
    }
    if (p_.gate) {
      head_.read_block(p_.gate, other);
      for (int i = 0; i < kBlock * dim; i += kLanes) {
        store(grad_out_ + i, load(grad_out_ + i) * sigmoid(load(other + i)));
        if (g_.gate) store(out + i, load(out + i) * sigmoid(-load(other + i)));
      }
      if (g_.gate) write(head_.block_of(g_.gate), out, dim);
    }
    transpose(grad_out_, grad_out_across_, kBlock, dim);
    std::fill_n(grad_q_across_, kBlock * dim, 0.0F);
    load_stats();
  }

  // A query that is empty, or past the end, gets an infinite shift and so weights of zero.
  void load_stats() {
    std::fill_n(shift_, kWidth, splat(kInfinity));
    std::fill_n(log_sum_, kWidth, Vector{});
    for (int query = 0; query < head_.query_count(); ++query) {
      const int v = query / kLanes;
      const int lane = query % kLanes;
      const float* stats = head_.of_query(p_.stats, query);
      if (stats[0] == -kInfinity) {
        delta_[v][lane] = 0;
        for (int c = 0; c < p_.dim; ++c) empty_grad_[c] += grad_out_[query * head_.dim() + c];
        continue;
      }
      shift_[v][lane] = stats[0];
      if (p_.stats.shape[4] > 1) log_sum_[v][lane] = stats[p_.stats.stride[4]];
      if (g_.lse) delta_[v][lane] -= *head_.of_query(g_.lse, query);
    }
  }

  void recompute_weights(std::int64_t first, int count) const {
    float* const weights = weights_;
    head_.write_logits(first, count, weights);
    const Vector shift[kWidth] = {shift_[0], shift_[1]};
    const Vector log_sum[kWidth] = {log_sum_[0], log_sum_[1]};
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < kWidth; ++v) {
        float* at = weights + key * kBlock + v * kLanes;
        store(at, exp(load(at) - shift[v] - log_sum[v]));
      }
    }
  }

  void compute_grad_scores(std::int64_t first, int count) const {
    multiply<kWidth>({head_.values(first), head_.dim(), 1}, {grad_out_across_, kBlock}, p_.dim, count,
                     [this, weights = weights_, to = grad_scores_](int key, int v, Vector dot) {
                       const int at = key * kBlock + v * kLanes;
                       store(to + at, load(weights + at) * (dot - delta_[v]));
                     });
  }

  // sums[key] += the sum over queries of factors[key][query] * block[query]
  [[gnu::noinline]] void add_to_keys(float* sums, const float* factors, const float* block, int count) const {
    add_product(sums, {factors, kBlock, 1}, block, head_.query_count(), count, head_.dim());
  }

  void add_to_queries(std::int64_t first, int count) const {
    add_product(grad_q_across_, {head_.keys(first), 1, head_.dim()}, grad_scores_, count, p_.dim, kBlock);
  }

  void add_to_bias(float* sums, int count) const {
    const float* const from = grad_scores_;
    for (int i = 0; i < count * kBlock; i += kLanes) store(sums + i, load(sums + i) + load(from + i));
  }

  void add_to_mask(float* sums, int count) const {
    for (int key = 0; key < count; ++key) {
      const float* line = grad_scores_ + key * kBlock;
      sums[key] += sum_lanes(load(line) + load(line + kLanes));
    }
  }

  void share_empty_queries_among_keys() const {
    const int dim = head_.dim();
    for (int channel = 0; channel < dim; channel += kLanes) {
      const Vector share = load(empty_grad_ + channel) / static_cast<float>(p_.keys);
      for (float* at = grad_v_ + channel; at < grad_v_ + p_.keys * dim; at += dim) store(at, load(at) + share);
    }
  }

  Vector shift_[kWidth] = {};
  Vector log_sum_[kWidth] = {};
  Vector delta_[kWidth] = {};
  const Problem& p_;
  const Gradients& g_;
  Head head_;
  float* weights_;
  float* grad_scores_;
  float* grad_out_;
  float* grad_out_across_;
  float* grad_q_across_;
  float* spare_[2];
  float* grad_k_;
  float* grad_v_;
  float* empty_grad_;  // the sum of the empty queries' output gradients
};

// Adds `count` arrays of `size` floats, `step` apart, into the first.
void add_in_order(float* first, std::int64_t size, std::int64_t count, std::int64_t step) {
  for (std::int64_t part = 1; part < count; ++part) {
    for (std::int64_t i = 0; i < size; ++i) first[i] += first[part * step + i];
  }
}

void backward(const Problem& p, const Gradients& g, const Context& context, Arena& arena, bool run) {
  const std::int64_t heads = p.batch * p.rows * p.heads;
  // Without a bias gradient nothing is shared, and the planes only keep a bias in the cache.
  const std::int64_t plane_batch = g.pair_bias ? p.bias_batch() : p.batch;
  const std::int64_t plane_heads = g.pair_bias ? p.bias_heads() : p.heads;
  const std::int64_t planes = plane_batch * plane_heads;
  const std::int64_t sharers = heads / planes;
  const int threads = cpu::count_workers(context, heads);
  // Enough slabs to give every thread the same number of tasks, or at least four each.
  const std::int64_t enough =
      std::min(threads / std::gcd<std::int64_t>(threads, planes), (4 * threads - 1) / planes + 1);
  const std::int64_t slabs = g.pair_bias ? std::min(sharers, enough) : sharers;

  const PackedBias bias(p, arena);
  float* bias_sums = g.pair_bias ? arena.take<float>(planes * slabs * bias.plane_size()) : nullptr;
  float* mask_sums = g.key_mask ? arena.take<float>(heads * p.keys) : nullptr;
  std::vector<Worker> workers;
  for (int i = cpu::count_workers(context, planes * slabs); i > 0; --i) workers.emplace_back(p, g, bias, arena);
  if (!run) return;

  bias.pack(context);
  cpu::for_each_task(context, planes * slabs, [&](std::int64_t task, int worker) {
    const std::int64_t plane = task / slabs;
    float* grad_bias = g.pair_bias ? bias_sums + task * bias.plane_size() : nullptr;
    if (g.pair_bias) std::fill_n(grad_bias, bias.plane_size(), 0.0F);
    for (std::int64_t sharer = task % slabs; sharer < sharers; sharer += slabs) {
      // Of batch and head, the plane gives those that it has, and the sharer the others.
      const std::int64_t shared_heads = p.heads / plane_heads;
      const std::int64_t row = sharer % p.rows;
      const std::int64_t head = plane % plane_heads + sharer / p.rows % shared_heads;
      const std::int64_t batch = plane / plane_heads + sharer / p.rows / shared_heads;
      float* grad_mask = g.key_mask ? mask_sums + ((batch * p.rows + row) * p.heads + head) * p.keys : nullptr;
      workers[worker].run(batch, row, head, grad_bias, grad_mask);
    }
  });

  cpu::for_each_task(context, g.pair_bias ? planes * blocks_of(p) : 0, [&](std::int64_t task, int /*worker*/) {
    const std::int64_t plane = task / blocks_of(p);
    const std::int64_t block = task % blocks_of(p);
    float* sums = bias_sums + plane * slabs * bias.plane_size() + block * p.keys * kBlock;
    add_in_order(sums, p.keys * kBlock, slabs, bias.plane_size());
    for_each_element(bias.lines(g.pair_bias, plane, block), [=](auto& element, std::int64_t query, std::int64_t key) {
      cpu::narrow(sums[key * kBlock + query], element);
    });
  });
  cpu::for_each_task(context, g.key_mask ? p.batch * p.rows : 0, [&](std::int64_t task, int /*worker*/) {
    float* sums = mask_sums + task * p.heads * p.keys;
    add_in_order(sums, p.keys, p.heads, p.keys);
    write({g.key_mask, g.key_mask.offset(task / p.rows, task % p.rows, 0), 1, p.keys}, sums, 0);
  });
}

}  // namespace
}  // namespace sidelong::pair::SIDELONG_LEVEL

template <>
void sidelong::pair::cpu_backward<sidelong::Kernel::SIDELONG_KERNEL>(const Problem& problem, const Gradients& gradients,
                                                                     const Context& context, Arena& arena, bool run) {
  SIDELONG_LEVEL::backward(problem, gradients, context, arena, run);
}
