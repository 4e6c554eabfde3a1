// Stretches of a row on their way between a tensor and float32 buffers on the stack.
#pragma once

#include <algorithm>

#include "core/rows.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sidelong::cpu::SIDELONG_LEVEL {

// Columns. A few buffers of this size stay in L1; longer rows are done a stretch at a time.
inline constexpr int kStretch = 4096;

struct alignas(64) Buffer {
  float values[kStretch];

  Vector vector(int column) const { return load(values + column); }
  void set(int column, Vector x) { store(values + column, x); }
  // Fills the last vector past `count`.
  void pad(int count, float value) { std::fill(values + count, values + round_up(count, kLanes), value); }
};

struct Stretch {
  std::int64_t row;
  int first;
  int count;
};

// Calls visit(stretch) over the columns from `first` to `end`.
template <class Visit>
void for_each_stretch(std::int64_t row, int first, int end, const Visit& visit) {
  for (; first < end; first += kStretch) visit(Stretch{row, first, std::min(kStretch, end - first)});
}

// Calls move(element, its index in the stretch). The loop vectorises if the columns are adjacent.
template <class T, class Move>
[[gnu::always_inline]] inline void for_each_column(T* data, std::int64_t stride, int count, const Move& move) {
  if (stride == 1) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int i = 0; i < count; ++i) move(data[i], i);
  } else {
    for (int i = 0; i < count; ++i) move(data[i * stride], i);
  }
}

// The same on a float tensor of any type.
template <class Move>
[[gnu::always_inline]] inline void for_each_column(const Rows& tensor, const Stretch& stretch, const Move& move) {
  with_elements(tensor, tensor.offset(stretch.row) + stretch.first * tensor.column_stride,
                [&](auto* data) { for_each_column(data, tensor.column_stride, stretch.count, move); });
}

// The sum of term(column), a vector, over a stretch. It is taken in two levels: in one long run, every addition
// after an outlier would round at the outlier's size.
template <class Term>
float sum_over(int count, const Term& term) {
  constexpr int kRun = 32 * kLanes;
  Vector total{};
  for (int first = 0; first < count; first += kRun) {
    Vector run{};
    for (int i = first; i < std::min(count, first + kRun); i += kLanes) run += term(i);
    total += run;
  }
  return sum_lanes(total);
}

// Pads with zeros.
inline void read(const Rows& from, const Stretch& stretch, Buffer& to, float factor = 1) {
  for_each_column(from, stretch, [&to, factor](auto element, int i) { to.values[i] = widen(element) * factor; });
  to.pad(stretch.count, 0);
}

inline void write(const Rows& to, const Stretch& stretch, const Buffer& from, float factor = 1) {
  for_each_column(to, stretch, [&from, factor](auto& element, int i) { narrow(from.values[i] * factor, element); });
}

inline void write_zeros(const Rows& to, const Stretch& stretch) {
  for_each_column(to, stretch, [](auto& element, int /*i*/) { element = {}; });
}

// Calls visit(row) for every row, on all threads, in batches large enough to be worth a task.
template <class Visit>
void for_each_row(const Context& context, std::int64_t rows, int columns, const Visit& visit) {
  constexpr int kTasksPerThread = 8;
  const std::int64_t batch = std::max(ceil_div(cpu::kSmallestTask, std::max(columns, 1)),
                                      rows / (kTasksPerThread * count_workers(context.threads, rows)));
  for_each_task(context, (rows + batch - 1) / batch, [&](std::int64_t task, int /*worker*/) {
    for (std::int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) visit(row);
  });
}

}  // namespace sidelong::cpu::SIDELONG_LEVEL
