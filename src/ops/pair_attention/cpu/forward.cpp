// The forward pass on a CPU. A task is a series of heads, or a share of one head's queries when heads are few.
#include <array>
#include <cmath>
#include <vector>

#include "ops/pair_attention/cpu/blocks.h"

namespace sidelong::pair::SIDELONG_LEVEL {
namespace {

template <int Width>
class alignas(64) Worker {
  static constexpr int kBlock = Width * kLanes;

 public:
  Worker(const Problem& problem, const PackedBias<Width>& bias, const WorkerMemory& memory)
      : p_(problem),
        head_(problem, bias, memory),
        weights_(memory.weights),
        out_across_(memory.sums_across),
        out_(memory.spare[0]),
        gate_(memory.spare[1]) {}

  // `next` is the place of the next call, as a hint.
  void run(const Place& place, const Place& next, std::int64_t first_block, std::int64_t step) {
    head_.load_head(place);
    head_.expect(next, {&p_.k, &p_.v, &p_.q, &p_.gate, &p_.out});
    for (std::int64_t block = first_block; block < blocks_of<Width>(p_); block += step) {
      head_.load_block(block);
      std::fill_n(out_across_, kBlock * head_.dim(), 0.0F);
      largest_.fill(splat(-kInfinity));
      sum_.fill(Vector{});
      for (const Chunk& chunk : head_.chunks()) add_chunk(chunk);
      write_out();
      write_stats();
    }
  }

 private:
  [[gnu::noinline]] void add_chunk(const Chunk& chunk) {
    const auto [first, count] = chunk;
    float* const weights = weights_;
    auto largest = largest_;
    head_.for_each_logit(chunk, [&largest, weights](int key, int v, Vector logit) {
      store(weights + key * kBlock + v * kLanes, logit);
      largest[v] = max(logit, largest[v]);
    });
    Vector row_max[Width];
    for (int v = 0; v < Width; ++v) row_max[v] = largest[v] == -kInfinity ? Vector{} : largest[v];

    Vector added[Width] = {};
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < Width; ++v) {
        float* at = weights + key * kBlock + v * kLanes;
        const Vector weight = quick_exp(load(at) - row_max[v]);
        store(at, weight);
        added[v] += weight;
      }
    }
    Vector decay[Width];
    for (int v = 0; v < Width; ++v) {
      decay[v] = quick_exp(largest_[v] - row_max[v]);
      sum_[v] = sum_[v] * decay[v] + added[v];
      largest_[v] = largest[v];
    }
    head_.sum_tokens(head_.values(first), count, weights, [&decay, out = out_across_](int at, int v, Vector sum) {
      store(out + at, load(out + at) * decay[v] + sum);
    });
  }

  void write_out() {
    const int dim = head_.dim();
    for (int v = 0; v < Width; ++v) {
      const Vector inverse = sum_[v] == 0 ? Vector{} : 1 / sum_[v];
      for (int channel = 0; channel < p_.dim; ++channel) {
        float* at = out_across_ + channel * kBlock + v * kLanes;
        store(at, load(at) * inverse);
      }
    }
    float* const in_place = head_.block_in_place(p_.out);
    float* const out = in_place != nullptr ? in_place : out_;
    transpose(out_across_, out, dim, kBlock);
    if (p_.empty_is_mean) give_mean_to_empty_queries(out);
    if (p_.gate) {
      head_.read_block(p_.gate, gate_);
      for (int i = 0; i < kBlock * dim; i += kLanes) store(out + i, load(out + i) * sigmoid(load(gate_ + i)));
    }
    if (in_place == nullptr) write(head_.block_of(p_.out), out, dim);
  }

  void give_mean_to_empty_queries(float* block) {
    const int dim = head_.dim();
    const float* mean = nullptr;
    for (int query = 0; query < head_.query_count(); ++query) {
      if (sum_[query / kLanes][query % kLanes] != 0) continue;
      float* out = block + query * dim;
      if (mean != nullptr) {
        std::copy_n(mean, dim, out);
        continue;
      }
      std::fill_n(out, dim, 0.0F);
      for_each_element(head_.all_keys(p_.v), [out](auto element, std::int64_t /*key*/, std::int64_t channel) {
        out[channel] += cpu::widen(element);
      });
      for (int channel = 0; channel < dim; ++channel) out[channel] /= static_cast<float>(p_.keys);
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

  std::array<Vector, Width> largest_ = {};
  std::array<Vector, Width> sum_ = {};
  const Problem& p_;
  Head<Width> head_;
  float* weights_;
  float* out_across_;
  float* out_;
  float* gate_;
};

template <int Width>
void forward(const CpuPlan& plan, const Context& context) {
  const Problem& p = plan.problem;
  const PackedBias<Width> bias(plan);
  std::vector<Worker<Width>> workers;
  workers.reserve(plan.workers.size());
  for (const WorkerMemory& memory : plan.workers) workers.emplace_back(p, bias, memory);

  bias.pack(context);
  // Rows count faster than heads, so that a plane of the bias stays in the cache.
  const auto place = [&](std::int64_t index) {
    return Place{index / p.rows / p.heads, index % p.rows, index / p.rows % p.heads};
  };
  cpu::for_each_task(context, plan.tasks, [&](std::int64_t task, int worker) {
    const std::int64_t first = task / plan.shares * plan.series;
    const std::int64_t last = std::min(first + plan.series, p.batch * p.rows * p.heads) - 1;
    for (std::int64_t index = first; index <= last; ++index) {
      workers[worker].run(place(index), place(std::min(index + 1, last)), task % plan.shares, plan.shares);
    }
  });
}

}  // namespace
}  // namespace sidelong::pair::SIDELONG_LEVEL

template <>
void sidelong::pair::cpu_forward<sidelong::Family::SIDELONG_FAMILY>(const CpuPlan& plan, const Context& context) {
  SIDELONG_LEVEL::with_width(plan, [&]<int Width>() { SIDELONG_LEVEL::forward<Width>(plan, context); });
}
