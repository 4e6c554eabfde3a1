// How threads share a walk. A task and a head go to a few adjacent lanes, each with an octet of the head's channels;
// the next lanes have the task's next head, so that a gather reads a point's row in one sweep. A lane has several
// edges in flight. Nothing goes through shared memory.
#pragma once

#include <bit>

#include "cuda/rows/row_views.cuh"
#include "cuda/runtime.cuh"
#include "ops/edges/plan.h"

namespace sidelong::edges {

using cuda::Access, cuda::kOctet;

// Small blocks, since one holds its registers until its longest task is done.
inline constexpr int kThreads = 128;

template <class T, Form F>
struct Variant {
  using Type = T;
  static constexpr bool kPlain = F == Form::kPlain;
  static constexpr Access kAccess = F <= Form::kAligned ? Access::kAligned : Access::kAny;
  static constexpr int kOctets = F == Form::kWide ? kMaxDim / (cuda::kWarpSize * kOctet) : 1;
  static constexpr int kValues = kOctets * kOctet;

  // How many edges fit in about 32 registers, if each needs `rows` gathers.
  static constexpr int in_flight(int rows) {
    return std::max<int>(1, 32 / (rows * (kPlain ? 1 : 2) * kOctets * 2 * sizeof(T)));
  }
};

// What each thread needs to find its task, head and channels.
struct Spread {
  int lanes;  // of a head: a power of two
  int shift;
  Divisor heads;

  Spread(const Walk& walk, int values)
      : lanes(static_cast<int>(std::bit_ceil<unsigned>(ceil_div(walk.dim, values)))),
        shift(std::countr_zero<unsigned>(lanes)),
        heads(walk.heads) {}

  cuda::Grid grid(std::int64_t tasks, const Walk& walk) const {
    return {ceil_div(tasks * walk.heads * lanes, kThreads), kThreads};
  }
};

// A number for an edge and a head, of a type known only at run time. It is converted when used, not when loaded.
struct Scalar {
  std::uint32_t bits = 0;

  SIDELONG_DEVICE void load(const Field& from, const Link& link, int head) {
    if (!from || link.edge == kNone) return;
    const std::int64_t at = from.offset(link.edge, head);
    if (from.type == DataType::kFloat32) {
      bits = static_cast<const std::uint32_t*>(from.data)[at];
    } else if (from.type == DataType::kBool) {
      bits = static_cast<const std::uint8_t*>(from.data)[at];
    } else {
      bits = static_cast<const std::uint16_t*>(from.data)[at];
    }
  }

  SIDELONG_DEVICE float value(const Field& from) const {
    if (from.type == DataType::kFloat32) return __uint_as_float(bits);
    if (from.type == DataType::kBool) return bits != 0 ? 1.0F : 0.0F;
    return from.type == DataType::kFloat16 ? cuda::unpack<cuda::Half>(bits).x : cuda::unpack<cuda::BFloat16>(bits).x;
  }
};

template <class V>
class Lane {
 public:
  using T = typename V::Type;
  using Values = float[V::kValues];

  // This lane's part of a row, as it was loaded.
  struct Row {
    cuda::Octet<T> octets[V::kOctets] = {};
    SIDELONG_DEVICE float operator[](int i) const { return octets[i / kOctet][i % kOctet]; }
  };

  struct Gathered {
    Row point, edge;
    SIDELONG_DEVICE float operator[](int i) const { return V::kPlain ? point[i] : point[i] + edge[i]; }
  };

  Task task;  // also for the threads past the last task, which take part in shuffles
  int head;

  SIDELONG_DEVICE Lane(const Side& side, int dim, const Spread& spread)
      : links_(side.links), dim_(dim), lanes_(spread.lanes) {
    std::int64_t index = cuda::grid_thread() >> spread.shift;
    head = static_cast<int>(spread.heads.divide(index));
    channel_ = static_cast<int>(threadIdx.x) % lanes_ * kOctet;
    if (index < side.task_count()) task = side.tasks[index];
  }

  SIDELONG_DEVICE bool leads() const { return channel_ == 0; }

  // Calls use(links) with `Count` links at a time, in step with the rest of the warp. Those past the task's end have
  // kNone for both members.
  template <int Count, class Use>
  SIDELONG_DEVICE void for_each_batch(Use use) const {
    Link next[Count];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int i = 0; i < Count; ++i) next[i] = first + i < task.end ? links_[first + i] : Link{kNone, kNone};
    };
    fetch(task.first);
    for (int first = task.first; __any_sync(cuda::kFullWarp, first < task.end); first += Count) {
      Link links[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) links[i] = next[i];
      fetch(first + Count);
      use(links);
    }
  }

  // Zeros for the row kNone, and past the head's end.
  SIDELONG_DEVICE Row load(const Field& from, int row) const {
    Row result;
#pragma unroll
    for (int s = 0; s < V::kOctets; ++s) {
      if (row == kNone || channel(s) >= dim_ || (!V::kPlain && !from)) continue;
      cuda::load_words<sizeof(T), V::kAccess>(result.octets[s].words,
                                              static_cast<const T*>(from.data) + offset(from, row, s), from.stride[2],
                                              dim_ - channel(s));
    }
    return result;
  }

  SIDELONG_DEVICE void load_own(const Field& from, Values& values) const {
    const Row row = load(from, task.point);
#pragma unroll
    for (int i = 0; i < V::kValues; ++i) values[i] = row[i];
  }

  SIDELONG_DEVICE Gathered gather(const Gather& from, const Link& link) const {
    return {load(from.points, link.other), V::kPlain ? Row{} : load(from.edges, link.edge)};
  }

  // Multiplies by a tensor of [dim].
  SIDELONG_DEVICE void weigh(const Field& weight, Values& values) const {
#pragma unroll
    for (int i = 0; i < V::kValues; ++i) {
      const int at = channel(i / kOctet) + i % kOctet;
      if (at < dim_) values[i] *= cuda::load(weight, at * weight.stride[2]);
    }
  }

  // Of a tensor of [heads, dim] in any float type, with zeros past the head's end.
  SIDELONG_DEVICE void load_weight(const Field& weight, Values& values) const {
#pragma unroll
    for (int i = 0; i < V::kValues; ++i) {
      const int at = channel(i / kOctet) + i % kOctet;
      values[i] = at < dim_ ? cuda::load(weight, weight.offset(0, head, at)) : 0;
    }
  }

  // Of a float32 tensor of [points, heads]. Zero for the row kNone.
  SIDELONG_DEVICE float load_term(const Field& terms, int row) const {
    return row == kNone ? 0 : *terms.at<const float>(row, head);
  }

  // This lane's part of the dot product.
  template <class Other>
  SIDELONG_DEVICE float dot(const Values& own, const Other& other) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < V::kValues; ++i) total = fmaf(own[i], other[i], total);
    return total;
  }

  // The whole warp must call it.
  template <int Count>
  SIDELONG_DEVICE void sum_over_head(float (&parts)[Count]) const {
#pragma unroll 1
    for (int step = 1; step < lanes_; step *= 2) {
#pragma unroll
      for (float& part : parts) part += __shfl_xor_sync(cuda::kFullWarp, part, step);
    }
  }

  SIDELONG_DEVICE static void add(Values& total, float factor, const Gathered& x) {
#pragma unroll
    for (int i = 0; i < V::kValues; ++i) total[i] = fmaf(factor, x[i], total[i]);
  }

  // Stores factor * values in a tensor of Stored, unless it is absent or the row is kNone.
  template <class Stored = T>
  SIDELONG_DEVICE void store(const Field& to, int row, const Values& values, float factor = 1) const {
#pragma unroll
    for (int s = 0; s < V::kOctets; ++s) {
      if (!to || row == kNone || channel(s) >= dim_) continue;
      cuda::Values scaled;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) scaled[i] = values[s * kOctet + i] * factor;
      cuda::Octet<Stored> octet;
      cuda::round_to_words<Stored>(octet.words, scaled);
      cuda::store_words<sizeof(Stored), V::kAccess>(octet.words, static_cast<Stored*>(to.data) + offset(to, row, s),
                                                    to.stride[2], dim_ - channel(s));
    }
  }

  // A result is in T or float32.
  SIDELONG_DEVICE void store(const Result& to, const Values& values, float factor = 1) const {
    const Field field = task.piece != kNone ? to.pieces : to.points;
    const int row = task.piece != kNone ? task.piece : task.point;
    if (sizeof(T) == sizeof(float) || field.type == DataType::kFloat32) {
      store<float>(field, row, values, factor);
    } else {
      store<T>(field, row, values, factor);
    }
  }

  SIDELONG_DEVICE void store(const Normalizers& to, int heads, const Statistics& statistics) const {
    if (task.point == kNone || !leads()) return;
    (task.piece != kNone ? to.pieces + std::int64_t{task.piece} * heads
                         : to.points + std::int64_t{task.point} * heads)[head] = statistics;
  }

  SIDELONG_DEVICE void store_scalar(const Field& to, const Link& link, float value) const {
    if (to && link.edge != kNone && leads()) cuda::store(to, to.offset(link.edge, head), value);
  }

 private:
  SIDELONG_DEVICE int channel(int octet) const { return channel_ + octet * lanes_ * kOctet; }

  SIDELONG_DEVICE std::int64_t offset(const Field& tensor, int row, int octet) const {
    if (V::kAccess == Access::kAny) return tensor.offset(row, head, channel(octet));
    return std::int64_t{row} * static_cast<int>(tensor.stride[0]) + (head * tensor.stride[1] + channel(octet));
  }

  const Link* links_;
  int dim_;
  int lanes_;
  int channel_;
};

// Launches the kernel that kernel_of(Variant) returns, with a lane for each of `tasks` tasks.
template <class Step, class KernelOf>
void launch_walk(const Step& step, const Walk& walk, Form form, std::int64_t tasks, const cuda::Queue& queue,
                 const KernelOf& kernel_of, int blocks_y = 1) {
  if (tasks == 0) return;
  cuda::with_float_type(walk.type, [&]<class T>() {
    const auto launch = [&]<Form F>() {
      const Spread spread(walk, Variant<T, F>::kValues);
      cuda::Grid grid = spread.grid(tasks, walk);
      grid.blocks_y = blocks_y;
      cuda::launch(kernel_of(Variant<T, F>{}), grid, queue, step, spread);
    };
    if (form == Form::kPlain) launch.template operator()<Form::kPlain>();
    if (form == Form::kAligned) launch.template operator()<Form::kAligned>();
    if (form == Form::kAny) launch.template operator()<Form::kAny>();
    if (form == Form::kWide) launch.template operator()<Form::kWide>();
  });
}

void launch(const Dot& p, Form form, const cuda::Queue& queue);
void launch(const Sums& all, Form form, const cuda::Queue& queue);
void launch(const SlopeSum& p, Form form, const cuda::Queue& queue);
template <Logit L>
void launch_attend(const Attend& p, Form form, const cuda::Queue& queue);
template <Logit L>
void launch_attend(const AttendBackward& g, Form form, const cuda::Queue& queue);

}  // namespace sidelong::edges
