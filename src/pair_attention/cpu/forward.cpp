// The forward pass on a CPU. A task is one head of one row, or a share of its queries when heads are few.
#include <cmath>
#include <vector>

#include "pair_attention/cpu/blocks.h"
#include "pair_attention/cpu/passes.h"

namespace sidelong::pair::SIDELONG_LEVEL {
namespace {

class alignas(64) Worker {
 public:
  Worker(const Problem& problem, const PackedBias& bias, Arena& arena)
      : p_(problem),
        head_(problem, bias, arena),
        weights_(arena.take<float>(std::int64_t{kChunk} * kBlock)),
        out_across_(head_.take_block(arena)),
        out_(head_.take_block(arena)),
        gate_(head_.take_block(arena)) {}

  void run(std::int64_t batch, std::int64_t row, std::int64_t head, std::int64_t first_block, std::int64_t step) {
    head_.load_head(batch, row, head);
    for (std::int64_t block = first_block; block < blocks_of(p_); block += step) {
      head_.load_block(block);
      std::fill_n(out_across_, kBlock * head_.dim(), 0.0F);
      std::fill_n(largest_, kWidth, splat(-kInfinity));
      std::fill_n(sum_, kWidth, Vector{});
      for (std::int64_t key = 0; key < p_.keys; key += kChunk) {
        add_chunk(key, static_cast<int>(std::min<std::int64_t>(kChunk, p_.keys - key)));
      }
      write_out();
      write_stats();
    }
  }

 private:
  void add_chunk(std::int64_t first, int count) {
    float* const weights = weights_;
    head_.write_logits(first, count, weights);
    Vector largest[kWidth] = {largest_[0], largest_[1]};
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < kWidth; ++v) largest[v] = max(load(weights + key * kBlock + v * kLanes), largest[v]);
    }
    Vector shift[kWidth];
    for (int v = 0; v < kWidth; ++v) shift[v] = largest[v] == -kInfinity ? Vector{} : largest[v];

    Vector added[kWidth] = {};
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < kWidth; ++v) {
        float* at = weights + key * kBlock + v * kLanes;
        const Vector weight = exp(load(at) - shift[v]);
        store(at, weight);
        added[v] += weight;
      }
    }
    Vector decay[kWidth];
    for (int v = 0; v < kWidth; ++v) {
      decay[v] = exp(largest_[v] - shift[v]);
      sum_[v] = sum_[v] * decay[v] + added[v];
      largest_[v] = largest[v];
    }
    multiply<kWidth>({head_.values(first), 1, head_.dim()}, {weights, kBlock}, count, p_.dim,
                     [&decay, out = out_across_](int channel, int v, Vector product) {
                       float* at = out + channel * kBlock + v * kLanes;
                       store(at, load(at) * decay[v] + product);
                     });
  }

  void write_out() {
    const int dim = head_.dim();
    for (int v = 0; v < kWidth; ++v) {
      const Vector inverse = sum_[v] == 0 ? Vector{} : 1 / sum_[v];
      for (int channel = 0; channel < p_.dim; ++channel) {
        float* at = out_across_ + channel * kBlock + v * kLanes;
        store(at, load(at) * inverse);
      }
    }
    transpose(out_across_, out_, dim, kBlock);
    if (p_.empty_is_mean) give_mean_to_empty_queries();
    if (p_.gate) {
      head_.read_block(p_.gate, gate_);
      for (int i = 0; i < kBlock * dim; i += kLanes) store(out_ + i, load(out_ + i) * sigmoid(load(gate_ + i)));
    }
    write(head_.block_of(p_.out), out_, dim);
  }

  void give_mean_to_empty_queries() {
    const int dim = head_.dim();
    const float* mean = nullptr;
    for (int query = 0; query < head_.query_count(); ++query) {
      if (sum_[query / kLanes][query % kLanes] != 0) continue;
      float* out = out_ + query * dim;
      if (mean != nullptr) {
        std::copy_n(mean, dim, out);
        continue;
      }
      for (int channel = 0; channel < dim; channel += kLanes) {
        Vector total{};
        for (std::int64_t key = 0; key < p_.keys; ++key) total += load(head_.values(key) + channel);
        store(out + channel, total / static_cast<float>(p_.keys));
      }
      mean = out;
    }
  }

  void write_stats() const {
    if (!p_.stats && !p_.lse) return;
    for (int query = 0; query < head_.query_count(); ++query) {
      const float sum = sum_[query / kLanes][query % kLanes];
      const float largest = largest_[query / kLanes][query % kLanes];
      const float log_sum = sum == 0 ? 0 : std::log(sum);
      if (p_.lse) *head_.of_query(p_.lse, query) = static_cast<float>(head_.offset(query) + largest + log_sum);
      if (!p_.stats) continue;
      float* stats = head_.of_query(p_.stats, query);
      if (p_.stats.shape[4] == 1 || std::isnan(sum)) {
        stats[0] = stats[p_.stats.stride[4]] = largest + log_sum;
      } else {
        stats[0] = largest;
        stats[p_.stats.stride[4]] = log_sum;
      }
    }
  }

  Vector largest_[kWidth] = {};
  Vector sum_[kWidth] = {};
  const Problem& p_;
  Head head_;
  float* weights_;
  float* out_across_;
  float* out_;
  float* gate_;
};

void forward(const Problem& p, const Context& context, Arena& arena, bool run) {
  constexpr int kTasksPerThread = 4;
  const std::int64_t heads = p.batch * p.rows * p.heads;
  const std::int64_t wanted = std::int64_t{kTasksPerThread} * cpu::count_workers(context, heads * blocks_of(p));
  const std::int64_t shares = std::clamp<std::int64_t>(wanted / heads, 1, blocks_of(p));
  const PackedBias bias(p, arena);
  std::vector<Worker> workers;
  for (int i = cpu::count_workers(context, heads * shares); i > 0; --i) workers.emplace_back(p, bias, arena);
  if (!run) return;

  bias.pack(context);
  // Rows count faster than heads, so that a plane of the bias stays in the cache.
  cpu::for_each_task(context, heads * shares, [&](std::int64_t task, int worker) {
    const std::int64_t index = task / shares;
    workers[worker].run(index / p.rows / p.heads, index % p.rows, index / p.rows % p.heads, task % shares, shares);
  });
}

}  // namespace
}  // namespace sidelong::pair::SIDELONG_LEVEL

template <>
void sidelong::pair::cpu_forward<sidelong::Kernel::SIDELONG_KERNEL>(const Problem& problem, const Context& context,
                                                                    Arena& arena, bool run) {
  SIDELONG_LEVEL::forward(problem, context, arena, run);
}
