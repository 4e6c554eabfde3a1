// The backward pass on a CPU, in one walk over the scores: a head of a row is done whole by one thread.
//
// The heads that share a plane of the bias are dealt into slabs. A task is one slab of one plane, with a copy
// of that plane's gradient to itself, and the copies are added in order at the end. So the gradients depend
// on the number of threads, and not on their timing.
#include <array>
#include <cmath>
#include <vector>

#include "ops/pair_attention/cpu/blocks.h"

namespace sidelong::pair::SIDELONG_LEVEL {
namespace {

// Where the caller keeps one stat a query, a log-sum-exp beyond this has lost too many bits of the weights.
constexpr float kLargestLoneStat = 32;

template <int Width>
class alignas(64) Worker {
  static constexpr int kBlock = Width * kLanes;

 public:
  Worker(const CpuPlan& plan, const PackedBias<Width>& bias, const WorkerMemory& memory)
      : p_(plan.problem),
        g_(plan.gradients),
        head_(p_, bias, memory),
        weights_(memory.weights),
        grad_scores_(memory.grad_scores),
        grad_out_(memory.grad_out),
        grad_out_across_(memory.grad_out_across),
        grad_q_across_(memory.sums_across),
        spare_{memory.spare[0], memory.spare[1]},
        grad_k_(memory.grad_k),
        grad_v_(memory.grad_v),
        empty_grad_(memory.empty_grad) {}

  // Adds to `grad_bias`, a packed plane, and writes `grad_mask`, [keys]. Either may be null.
  // `next` is the place of the next call, as a hint.
  void run(const Place& place, const Place& next, float* grad_bias, float* grad_mask) {
    const int dim = head_.dim();
    head_.load_head(place);
    head_.expect(next, {&p_.k, &p_.v, &p_.q, &p_.gate, &p_.out, &g_.out, &g_.q, &g_.gate, &g_.k, &g_.v});
    std::fill_n(grad_k_, p_.keys * dim, 0.0F);
    std::fill_n(grad_v_, p_.keys * dim, 0.0F);
    std::fill_n(empty_grad_, dim, 0.0F);
    if (grad_mask != nullptr) std::fill_n(grad_mask, p_.keys, 0.0F);
    const bool needs_grad_scores = g_.q || g_.k || g_.pair_bias || g_.key_mask;

    for (std::int64_t block = 0; block < blocks_of<Width>(p_); ++block) {
      head_.load_block(block);
      prepare_block();
      for (const Chunk& chunk : head_.chunks()) {
        if (needs_grad_scores || g_.v) recompute_weights(chunk);
        if (g_.v) add_to_keys(grad_v_, weights_, grad_out_, chunk);
        if (!needs_grad_scores) continue;
        compute_grad_scores(chunk, grad_bias != nullptr ? grad_bias + block * p_.keys * kBlock : nullptr);
        if (g_.k) add_to_keys(grad_k_, grad_scores_, head_.queries(), chunk);
        if (g_.q) add_to_queries(chunk);
        if (grad_mask != nullptr) add_to_mask(grad_mask, chunk);
      }
      if (g_.q) {
        transpose(grad_q_across_, spare_[0], dim, kBlock);
        write(head_.block_of(g_.q), spare_[0], dim, p_.scale);
      }
    }
    if (g_.k) {
      head_.restore_hidden_keys(grad_k_);
      write(head_.all_keys(g_.k), grad_k_, dim, p_.scale);
    }
    if (g_.v) {
      head_.restore_hidden_keys(grad_v_);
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
    for (int v = 0; v < Width; ++v) {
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

  // A query that is empty, or past the end, gets an infinite row maximum and so weights of zero.
  void load_stats() {
    row_max_.fill(splat(kInfinity));
    log_sum_.fill(Vector{});
    bool coarse = false;
    for (int query = 0; query < head_.query_count(); ++query) {
      const int v = query / kLanes;
      const int lane = query % kLanes;
      const float* stats = head_.of_query(p_.stats, query);
      if (stats[0] == -kInfinity) {
        delta_[v][lane] = 0;
        for (int c = 0; c < p_.dim; ++c) empty_grad_[c] += grad_out_[query * head_.dim() + c];
        continue;
      }
      row_max_[v][lane] = stats[0];
      if (p_.stats.shape[4] > 1) log_sum_[v][lane] = stats[p_.stats.stride[4]];
      if (g_.lse) delta_[v][lane] -= *head_.of_query(g_.lse, query);
      coarse |= p_.stats.shape[4] == 1 && std::abs(stats[0]) > kLargestLoneStat;
    }
    if (coarse) find_stats_again();
  }

  // The row maximum and the logarithm of the sum, for queries that have a key.
  [[gnu::noinline]] void find_stats_again() {
    std::array<Vector, Width> largest;
    std::array<Vector, Width> sum = {};
    largest.fill(splat(-kInfinity));
    for (const Chunk& chunk : head_.chunks()) {
      find_logits(chunk);
      for (int i = 0; i < chunk.count * Width; ++i) {
        largest[i % Width] = max(load(weights_ + i * kLanes), largest[i % Width]);
      }
    }
    for (int v = 0; v < Width; ++v) row_max_[v] = row_max_[v] == kInfinity ? row_max_[v] : largest[v];
    for (const Chunk& chunk : head_.chunks()) {
      recompute_weights(chunk);
      for (int i = 0; i < chunk.count * Width; ++i) sum[i % Width] += load(weights_ + i * kLanes);
    }
    for (int query = 0; query < kBlock; ++query) {
      const float total = sum[query / kLanes][query % kLanes];
      log_sum_[query / kLanes][query % kLanes] = total == 0 ? 0 : std::log(total);
    }
  }

  [[gnu::noinline]] void find_logits(const Chunk& chunk) {
    head_.for_each_logit(
        chunk, [to = weights_](int key, int v, Vector logit) { store(to + key * kBlock + v * kLanes, logit); });
  }

  [[gnu::noinline]] void recompute_weights(const Chunk& chunk) {
    float* const weights = weights_;
    find_logits(chunk);
    const auto row_max = row_max_;
    const auto log_sum = log_sum_;
    for (float *at = weights, *end = weights + chunk.count * kBlock; at < end;) {
      for (int v = 0; v < Width; ++v, at += kLanes) store(at, quick_exp(load(at) - row_max[v] - log_sum[v]));
    }
  }

  // Also adds them to `grad_bias`, a packed block. If that is null, the sums go where they are at once overwritten.
  [[gnu::noinline]] void compute_grad_scores(const Chunk& chunk, float* grad_bias) {
    const int* position = head_.positions(chunk.first);
    float* const to = grad_scores_;
    const auto sums_of = [=](int key) {
      return grad_bias != nullptr ? grad_bias + std::int64_t{position[key]} * kBlock : to + key * kBlock;
    };
    const auto finish = [=, delta = delta_, weights = weights_](int key, const Vector* dots) {
      float* sums = sums_of(key);
      for (int v = 0; v < Width; ++v) {
        const int at = key * kBlock + v * kLanes;
        const Vector grad = load(weights + at) * (dots[v] - delta[v]);
        store(sums + v * kLanes, load(sums + v * kLanes) + grad);
        store(to + at, grad);
      }
    };
    head_.multiply_tokens(head_.values(chunk.first), chunk.count, grad_out_across_, finish, sums_of);
  }

  // sums[key] += the sum over queries of factors[key][query] * block[query]
  [[gnu::noinline]] void add_to_keys(float* sums, const float* factors, const float* block, const Chunk& chunk) const {
    const int dim = head_.dim();
    add_product(sums + chunk.first * dim, {factors, kBlock, 1}, block, head_.query_count(), chunk.count, dim);
  }

  [[gnu::noinline]] void add_to_queries(const Chunk& chunk) {
    head_.sum_tokens(head_.keys(chunk.first), chunk.count, grad_scores_,
                     [to = grad_q_across_](int at, int /*v*/, Vector sum) { store(to + at, load(to + at) + sum); });
  }

  void add_to_mask(float* sums, const Chunk& chunk) const {
    for (int key = 0; key < chunk.count; ++key) {
      Vector total{};
      for (int i = 0; i < kBlock; i += kLanes) total += load(grad_scores_ + key * kBlock + i);
      sums[head_.positions(chunk.first)[key]] += sum_lanes(total);
    }
  }

  void share_empty_queries_among_keys() const {
    const int dim = head_.dim();
    for (int channel = 0; channel < dim; channel += kLanes) {
      const Vector share = load(empty_grad_ + channel) / static_cast<float>(p_.keys);
      for (float* at = grad_v_ + channel; at < grad_v_ + p_.keys * dim; at += dim) store(at, load(at) + share);
    }
  }

  std::array<Vector, Width> row_max_ = {};
  std::array<Vector, Width> log_sum_ = {};
  std::array<Vector, Width> delta_ = {};
  const Problem& p_;
  const Gradients& g_;
  Head<Width> head_;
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

template <int Width>
void backward(const CpuPlan& plan, const Context& context) {
  constexpr int kBlock = Width * kLanes;
  const Problem& p = plan.problem;
  const Gradients& g = plan.gradients;
  const std::int64_t plane_heads = plan.plane_heads;
  const std::int64_t planes = plan.planes;
  const std::int64_t slabs = plan.slabs;
  const std::int64_t sharers = p.batch * p.rows * p.heads / planes;
  const PackedBias<Width> bias(plan);
  std::vector<Worker<Width>> workers;
  workers.reserve(plan.workers.size());
  for (const WorkerMemory& memory : plan.workers) workers.emplace_back(plan, bias, memory);

  bias.pack(context);
  cpu::for_each_task(context, plan.tasks, [&](std::int64_t task, int worker) {
    const std::int64_t plane = task / slabs;
    float* grad_bias = g.pair_bias ? plan.bias_sums + task * bias.plane_size() : nullptr;
    if (g.pair_bias) std::fill_n(grad_bias, bias.plane_size(), 0.0F);
    // Of batch and head, the plane gives those that it has, and the sharer the others.
    const auto place = [&, shared_heads = p.heads / plane_heads](std::int64_t sharer) {
      return Place{plane / plane_heads + sharer / p.rows / shared_heads, sharer % p.rows,
                   plane % plane_heads + sharer / p.rows % shared_heads};
    };
    for (std::int64_t sharer = task % slabs; sharer < sharers; sharer += slabs) {
      const Place at = place(sharer);
      float* grad_mask =
          g.key_mask ? plan.mask_sums + ((at.batch * p.rows + at.row) * p.heads + at.head) * p.keys : nullptr;
      workers[worker].run(at, sharer + slabs < sharers ? place(sharer + slabs) : at, grad_bias, grad_mask);
    }
  });

  cpu::for_each_task(context, g.pair_bias ? planes * blocks_of<Width>(p) : 0, [&](std::int64_t task, int /*worker*/) {
    const std::int64_t plane = task / blocks_of<Width>(p);
    const std::int64_t block = task % blocks_of<Width>(p);
    float* sums = plan.bias_sums + plane * slabs * bias.plane_size() + block * p.keys * kBlock;
    add_in_order(sums, p.keys * kBlock, slabs, bias.plane_size());
    for_each_element(bias.lines(g.pair_bias, plane, block), [=](auto& element, std::int64_t query, std::int64_t key) {
      cpu::narrow(sums[key * kBlock + query], element);
    });
  });
  cpu::for_each_task(context, g.key_mask ? p.batch * p.rows : 0, [&](std::int64_t task, int /*worker*/) {
    float* sums = plan.mask_sums + task * p.heads * p.keys;
    add_in_order(sums, p.keys, p.heads, p.keys);
    write({g.key_mask, g.key_mask.offset(task / p.rows, task % p.rows, 0), 1, p.keys}, sums, 0);
  });
}

}  // namespace
}  // namespace sidelong::pair::SIDELONG_LEVEL

template <>
void sidelong::pair::cpu_backward<sidelong::Family::SIDELONG_FAMILY>(const CpuPlan& plan, const Context& context) {
  SIDELONG_LEVEL::with_width(plan, [&]<int Width>() { SIDELONG_LEVEL::backward<Width>(plan, context); });
}
