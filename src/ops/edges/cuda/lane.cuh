// How threads share a walk. A task and a head go to a few adjacent lanes, each with an octet of the head's channels;
// the next lanes have the task's next head, so that a gather reads a point's row in one sweep. A lane has several
// edges in flight. Nothing goes through shared memory.
#pragma once

#include <bit>

#include "cuda/runtime.cuh"
#include "ops/edges/cuda/fields.cuh"
#include "ops/edges/plan.h"

namespace sidelong::edges {

using cuda::kOctet;

// Small blocks, since one holds its registers until its longest task is done.
inline constexpr int kThreads = 128;

template <class T, Form F>
struct Variant {
  using Type = T;
  static constexpr bool kPlain = F == Form::kPlain;
  static constexpr Access kAccess = F <= Form::kAligned ? Access::kAligned : Access::kAny;
  static constexpr int kOctets = F == Form::kWide ? kMaxDim / (cuda::kWarpSize * kOctet) : 1;
  static constexpr int kValues = kOctets * kOctet;

  // The blocks that must fit on a multiprocessor, or 0 for no rule. Without one, the compiler saves registers by
  // waiting for a batch's first loads before it starts the rest. More blocks than these make the kernels spill.
  static constexpr int blocks(int if_plain = 4) { return kPlain ? if_plain : F == Form::kAligned ? 4 : 0; }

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

  using Floats = Column<float, V::kAccess>;  // of [rows, heads]

  // A Gather, ready for a loop.
  struct Source {
    Column<T, V::kAccess> points, edges;
  };

  Task task;  // also for the threads past the last task, which take part in shuffles
  int head;

  // A walk that goes through the points `backwards` starts among the rows that the last walk left in L2, and leaves
  // there those that the next one starts with. The hubs' pieces, which are the longest tasks, still come first.
  SIDELONG_DEVICE Lane(const Side& side, int dim, const Spread& spread, bool backwards = false)
      : links_(side.links), dim_(dim), lanes_(spread.lanes) {
    const std::int64_t index = find_place(spread);
    if (index >= side.task_count()) return;
    task =
        side.tasks[backwards && index >= side.piece_count ? side.task_count() - 1 - (index - side.piece_count) : index];
  }

  // For a step that walks no edges. Its tasks have no links, and their points are the numbers below `count`.
  SIDELONG_DEVICE Lane(int count, int dim, const Spread& spread) : links_(nullptr), dim_(dim), lanes_(spread.lanes) {
    if (const std::int64_t index = find_place(spread); index < count) task.point = static_cast<int>(index);
  }

  SIDELONG_DEVICE bool leads() const { return channel_ == 0; }

  // Calls use(links) with `Count` links at a time, in step with the rest of the warp. Those past the task's end have
  // kNone for both members.
  template <int Count, class Use>
  SIDELONG_DEVICE void for_each_batch(Use use) const {
    Link next[Count];
    const Link* at = links_ + task.first;
    int left = task.end - task.first;
    const auto fetch = [&] {
#pragma unroll
      for (int i = 0; i < Count; ++i) next[i] = i < left ? at[i] : Link{kNone, kNone};
    };
    fetch();
    while (__any_sync(cuda::kFullWarp, left > 0)) {
      Link links[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) links[i] = next[i];
      at += Count, left -= Count;
      fetch();
      use(links);
    }
  }

  // Zeros for the row kNone, and past the head's end.
  SIDELONG_DEVICE Row load(const Field& from, int row) const { return load(column(from), row); }

  SIDELONG_DEVICE void load_own(const Field& from, Values& values) const {
    const Row row = load(from, task.point);
#pragma unroll
    for (int i = 0; i < V::kValues; ++i) values[i] = row[i];
  }

  SIDELONG_DEVICE Source source(const Field& points, const Field& edges) const {
    return {column(points), column(edges)};
  }
  SIDELONG_DEVICE Source source(const Gather& from) const { return source(from.points, from.edges); }

  SIDELONG_DEVICE Gathered gather(const Source& source, const Link& link) const {
    return {load(source.points, link.other), V::kPlain ? Row{} : load(source.edges, link.edge)};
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

  // Of a result in float32.
  SIDELONG_DEVICE void store_scalar(const Result& to, float value) const {
    if (!to || task.point == kNone || !leads()) return;
    *(task.piece != kNone ? to.pieces.at<float>(task.piece, head) : to.points.at<float>(task.point, head)) = value;
  }

 private:
  // Sets the head and the channels, and returns the task's number.
  SIDELONG_DEVICE std::int64_t find_place(const Spread& spread) {
    std::int64_t index = cuda::grid_thread() >> spread.shift;
    head = static_cast<int>(spread.heads.divide(index));
    channel_ = static_cast<int>(threadIdx.x & (lanes_ - 1)) * kOctet;
    return index;
  }

  SIDELONG_DEVICE int channel(int octet) const { return channel_ + octet * lanes_ * kOctet; }

  SIDELONG_DEVICE Column<T, V::kAccess> column(const Field& tensor) const { return {tensor, head, channel_}; }

  SIDELONG_DEVICE Row load(const Column<T, V::kAccess>& column, int row) const {
    const Field& from = column.tensor;
    Row result;
#pragma unroll
    for (int s = 0; s < V::kOctets; ++s) {
      const T* at = column.at(row, channel(s) - channel_);
      if (row == kNone || channel(s) >= dim_ || (!V::kPlain && !from)) continue;
      cuda::load_words<sizeof(T), V::kAccess>(result.octets[s].words, at, from.stride[2], dim_ - channel(s));
    }
    return result;
  }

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
void launch(const SumAndTally& p, Form form, const cuda::Queue& queue);
void launch(const SlopeSum& p, Form form, const cuda::Queue& queue);
void launch(const Terms& p, Form form, const cuda::Queue& queue);
void launch(const TermsBackward& g, Form form, const cuda::Queue& queue);
template <Logit L>
void launch_attend(const Attend& p, Form form, const cuda::Queue& queue);
template <Logit L>
void launch_attend(const AttendBackward& g, Form form, const cuda::Queue& queue);

}  // namespace sidelong::edges
