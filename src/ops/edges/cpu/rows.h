// A point's or an edge's features as float32, head after head, each padded with zeros to whole vectors.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/convert.h"
#include "cpu/simd.h"
#include "ops/edges/steps.h"

namespace sidelong::edges::SIDELONG_LEVEL {

// No wider than the smallest heads that models use.
inline constexpr int kShortLanes = std::min(cpu::SIDELONG_LEVEL::kLanes, kCpuHeadStep);
using ShortVector = float __attribute__((vector_size(kShortLanes * sizeof(float)), aligned(sizeof(float)), may_alias));

inline ShortVector& vector_at(float* at) { return *reinterpret_cast<ShortVector*>(at); }
inline const ShortVector& vector_at(const float* at) { return *reinterpret_cast<const ShortVector*>(at); }

inline float sum_of(ShortVector x) {
  using Four = float __attribute__((vector_size(4 * sizeof(float))));
  Four parts[kShortLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  Four four = parts[0];
  if constexpr (kShortLanes > 4) four += parts[kShortLanes / 4 - 1];
  four += __builtin_shufflevector(four, four, 2, 3, 2, 3);
  return four[0] + four[1];
}

// One worker's scratch memory, and what it does to rows. A "scalar" row has one number for each head.
class Worker {
 public:
  Worker(const Walk& walk, float* scratch)
      : heads(walk.heads), dim(walk.dim), pitch(round_up(dim, kCpuHeadStep)), width(heads * pitch), free_(scratch) {}

  const int heads, dim, pitch, width;

  // Zeroed. cpu_scratch says how many there is room for.
  float* new_row() { return clear(take(width), width); }
  // For `count` scalar rows, with room for a last whole vector.
  float* new_scalars(int count = 1) { return take(round_up(count * heads, 16)); }

  static float* clear(float* values, int count) { return std::fill_n(values, count, 0.0F) - count; }

  // Returns the tensor's own memory if it is laid out so, and otherwise a copy in `buffer`.
  const float* read(const Field& from, std::int64_t row, float* buffer) const {
    if (from.type == DataType::kFloat32 && is_dense(from)) return static_cast<float*>(from.data) + from.offset(row);
    return convert(from, row, buffer);
  }

  const float* gather(const Gather& from, const Link& link, float* buffer) const {
    if (!from.edges) return from.points ? read(from.points, link.other, buffer) : buffer;
    if (!from.points) return read(from.edges, link.edge, buffer);
    return convert_and_add(from.edges, link.edge, read(from.points, link.other, buffer), buffer);
  }

  // to = x + from[row]
  [[gnu::noinline]] const float* convert_and_add(const Field& from, std::int64_t row, const float* x, float* to) const {
    for_each_element(from, row, [x, to](auto element, int i) { to[i] = x[i] + cpu::widen(element); });
    return to;
  }

  [[gnu::noinline]] void write(const Field& to, std::int64_t row, const float* values) const {
    for_each_element(to, row, [values](auto& element, int i) { cpu::narrow(values[i], element); });
  }

  void prefetch(const Gather& from, const Link& link) const {
    prefetch(from.points, link.other, heads * dim);
    prefetch(from.edges, link.edge, heads * dim);
  }

  void prefetch_scalars(const Field& from, const Link& link) const { prefetch(from, link.edge, heads); }

  [[gnu::noinline]] void read_scalars(const Field& from, std::int64_t row, float* to) const {
    if (from.type == DataType::kBool) {
      const auto* flags = static_cast<const std::uint8_t*>(from.data) + from.offset(row);
      for (int head = 0; head < heads; ++head) to[head] = flags[head * from.stride[1]] != 0 ? 1 : 0;
      return;
    }
    cpu::with_elements(from, from.offset(row), [&](const auto* data) {
      for (int head = 0; head < heads; ++head) to[head] = cpu::widen(data[head * from.stride[1]]);
    });
  }

  // Skips a tensor that is absent.
  [[gnu::noinline]] void write_scalars(const Field& to, std::int64_t row, const float* values) const {
    if (!to) return;
    cpu::with_elements(to, to.offset(row), [&](auto* data) {
      for (int head = 0; head < heads; ++head) cpu::narrow(values[head], data[head * to.stride[1]]);
    });
  }

  // For each head, the sum of the vectors term(the vector's index).
  template <class Term>
  [[gnu::noinline]] void sum_over_heads(float* scalars, Term term) const {
    static constexpr int kRun = 64;  // channels. One chain of additions over a long head would round too often
    with_pitch([=, count = heads](auto size) {
      for (int head = 0; head < count; ++head) {
        ShortVector total{};
        for (int first = 0; first < size; first += kRun) {
          ShortVector run{};
          for (int i = first; i < std::min<int>(size, first + kRun); i += kShortLanes) run += term(head * size + i);
          total += run;
        }
        scalars[head] = sum_of(total);
      }
    });
  }

  void dot(const float* a, const float* b, float* scalars) const {
    sum_over_heads(scalars, [=](int i) { return vector_at(a + i) * vector_at(b + i); });
  }

  // to += scalars * x
  void add(float* to, const float* scalars, const float* x) const {
    for_each_vector(scalars, [=](float by, int i) { vector_at(to + i) += by * vector_at(x + i); });
  }

  // to = scalars * x
  float* scale(float* to, const float* scalars, const float* x) const {
    for_each_vector(scalars, [=](float by, int i) { vector_at(to + i) = by * vector_at(x + i); });
    return to;
  }

  // to *= x
  float* multiply(float* to, const float* x) const {
    for (int i = 0; i < width; i += kShortLanes) vector_at(to + i) *= vector_at(x + i);
    return to;
  }

  // Calls visit(the head's scalar, the vector's index).
  template <class Visit>
  [[gnu::noinline]] void for_each_vector(const float* scalars, Visit visit) const {
    with_pitch([=, count = heads](auto size) {
      for (int head = 0; head < count; ++head) {
        const float scalar = scalars[head];
        for (int i = 0; i < size; i += kShortLanes) visit(scalar, head * size + i);
      }
    });
  }

 private:
  float* take(int count) { return (free_ += count) - count; }

  // What switches on the type is not inlined: that would triple the time to compile.
  [[gnu::noinline]] const float* convert(const Field& from, std::int64_t row, float* to) const {
    for_each_element(from, row, [to](auto element, int i) { to[i] = cpu::widen(element); });
    return to;
  }

  bool is_dense(const Field& tensor) const {
    return dim == pitch && tensor.stride[2] == 1 && (tensor.stride[1] == dim || heads == 1);
  }

  // A loop over one or two vectors costs more than its work, so those sizes are passed as constants.
  template <class Call>
  [[gnu::always_inline]] void with_pitch(const Call& call) const {
    if (pitch == kCpuHeadStep) return call(std::integral_constant<int, kCpuHeadStep>{});
    if (pitch == 2 * kCpuHeadStep) return call(std::integral_constant<int, 2 * kCpuHeadStep>{});
    call(pitch);
  }

  // Calls move(element, its index in a row).
  template <class Move>
  void for_each_element(const Field& tensor, std::int64_t row, const Move& move) const {
    cpu::with_elements(tensor, tensor.offset(row), [&](auto* data) {
      if (is_dense(tensor)) {
        for (int i = 0, count = width; i < count; ++i) move(data[i], i);
        return;
      }
      for (int head = 0; head < heads; ++head) {
        for (int channel = 0; channel < dim; ++channel)
          move(data[tensor.offset(0, head, channel)], head * pitch + channel);
      }
    });
  }

  static void prefetch(const Field& tensor, std::int64_t row, int elements) {
    constexpr int kLine = 64;
    constexpr int kMost = 16 * kLine;  // further along a row, the processor's own prefetcher has taken over
    if (!tensor) return;
    const auto* start = static_cast<const std::byte*>(tensor.data) + tensor.offset(row) * size_of(tensor.type);
    const int bytes = std::min(kMost, elements * size_of(tensor.type));
    for (int i = 0; i < bytes; i += kLine) __builtin_prefetch(start + i, 0, 2);
    asm volatile("");  // or GCC finds that the function has no effect, and drops its calls
  }

  float* free_;
};

// A task, with where its result goes.
struct Assignment : Task {
  const Link* links;
  bool is_piece;
  std::int64_t row;

  int count() const { return end - first; }
  const Field& field_of(const Result& result) const { return is_piece ? result.pieces : result.points; }
};

// Calls use(i, link i, its gathered row).
template <class Use>
void for_each_link(const Worker& w, const Assignment& task, const Gather& from, float* buffer, const Use& use) {
  constexpr int kAhead = 4;  // links, for prefetches
  for (int i = 0; i < std::min(kAhead, task.count()); ++i) w.prefetch(from, task.links[i]);
  for (int i = 0; i < task.count(); ++i) {
    if (i + kAhead < task.count()) w.prefetch(from, task.links[i + kAhead]);
    use(i, task.links[i], w.gather(from, task.links[i], buffer));
  }
}

}  // namespace sidelong::edges::SIDELONG_LEVEL
