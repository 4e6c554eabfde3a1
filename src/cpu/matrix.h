// Small float32 matrices in scratch memory: their products, and their way in and out of tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>

#include "cpu/convert.h"
#include "cpu/prefetch.h"
#include "cpu/simd.h"

namespace sidelong::cpu::SIDELONG_LEVEL {

// A matrix whose elements are read one at a time, so either axis may be the contiguous one.
struct Scalars {
  const float* data;
  std::int64_t row_step;
  std::int64_t sum_step;  // along the axis that a product sums over
};

// A matrix whose rows are read as vectors.
struct Vectors {
  const float* data;
  std::int64_t sum_step;
};

// The sums of a block, the vectors of b and one broadcast element of a must all stay in registers.
template <int Width>
inline constexpr int kBlockRows = std::min(8, (kVectorRegisters - Width - 2) / Width);

// Calls finish(row, the Width vectors of that row of a b) for rows `row` to `end`. If that reads a stretch of memory
// from needs(row) on, the stretch may be brought to L1 during the product. The prefetcher may be null.
template <int Width, int Rows = kBlockRows<Width>, class Finish, class Needs = std::nullptr_t>
[[gnu::always_inline]] inline void multiply(Scalars a, Vectors b, int depth, int end, Prefetcher* prefetcher,
                                            const Finish& finish, const Needs& needs = {}, int row = 0) {
  // Two blocks of four rows are faster than one of six and one of two.
  for (; row + Rows <= end && (Rows != 6 || end - row != 8); row += Rows) {
    if (prefetcher != nullptr) prefetcher->advance();
    Vector sums[Rows][Width] = {};
    const float* from_a = a.data + row * a.row_step;
    const float* from_b = b.data;
#pragma GCC unroll 4
    for (int i = 0; i < depth; ++i, from_a += a.sum_step, from_b += b.sum_step) {
      // Narrower blocks read too few cache lines for this to pay.
      if constexpr (Width > 2 && !std::is_null_pointer_v<Needs>) {
        __builtin_prefetch(needs(row) + i * kLanes);
      }
      Vector vectors[Width];
#pragma GCC unroll 4
      for (int v = 0; v < Width; ++v) vectors[v] = load(from_b + v * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v) sums[r][v] += from_a[r * a.row_step] * vectors[v];
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) finish(row + r, sums[r]);
  }
  if constexpr (Rows > 1) {
    multiply<Width, static_cast<int>(std::bit_floor(Rows - 1U))>(a, b, depth, end, prefetcher, finish, needs, row);
  }
}

// c += a b, where the rows of b and c are `columns` long, a multiple of kLanes.
[[gnu::always_inline]] inline void add_product(float* c, Scalars a, const float* b, int depth, int rows, int columns) {
  int column = 0;
  const auto add = [&]<int Width>(int row, const Vector(&sums)[Width]) {
    float* to = c + std::int64_t{row} * columns + column;
    for (int v = 0; v < Width; ++v) store(to + v * kLanes, load(to + v * kLanes) + sums[v]);
  };
  for (; column + 2 * kLanes <= columns; column += 2 * kLanes) {
    multiply<2>(a, {b + column, columns}, depth, rows, nullptr, add);
  }
  if (column < columns) multiply<1>(a, {b + column, columns}, depth, rows, nullptr, add);
}

// Part of a tensor's last two axes, from `offset`.
struct Window {
  const Strided<5>& tensor;
  std::int64_t offset;
  std::int64_t rows;
  std::int64_t columns;
};

// Calls move(element of the tensor, its row, its column) over a window. Row i is taken from row source(i).
template <class Move, class Source = std::identity>
[[gnu::always_inline]] inline void for_each_element(const Window& window, const Move& move, const Source& source = {}) {
  const std::int64_t row_stride = window.tensor.stride[3];
  const std::int64_t column_stride = window.tensor.stride[4];
  with_elements(window.tensor, window.offset, [=, rows = window.rows, columns = window.columns](auto* start) {
    // Rows are short, so whole vectors go down the rows, which takes the fewest instructions.
    const std::int64_t whole = column_stride == 1 ? columns / kLanes * kLanes : 0;
    for (std::int64_t first = 0; first < whole; first += kLanes) {
      for (std::int64_t row = 0; row < rows; ++row) {
        auto* data = start + source(row) * row_stride + first;
#ifndef __clang__
#pragma GCC ivdep
#pragma GCC unroll 1
#endif
        for (int lane = 0; lane < kLanes; ++lane) move(data[lane], row, first + lane);
      }
    }
    for (std::int64_t row = 0; row < rows && whole < columns; ++row) {
      auto* data = start + source(row) * row_stride;
      for (std::int64_t column = whole; column < columns; ++column) move(data[column * column_stride], row, column);
    }
  });
}

// Both leave the padding of each row, up to `step`, as it is.
inline void read(const Window& from, float* to, std::int64_t step) {
  for_each_element(
      from, [=](auto element, std::int64_t row, std::int64_t column) { to[row * step + column] = widen(element); });
}

inline void write(const Window& to, const float* from, std::int64_t step, float factor = 1) {
  for_each_element(to, [=](auto& element, std::int64_t row, std::int64_t column) {
    narrow(from[row * step + column] * factor, element);
  });
}

// Interleaves the first or the second halves of two vectors, in units of `Unit` lanes, within each `Group` lanes.
template <int Half, int Unit, int Group, std::size_t... Lane>
Vector interleave(Vector a, Vector b, std::index_sequence<Lane...> /*unused*/) {
  return __builtin_shufflevector(a, b,
                                 (Lane / Group * Group + Half * Group / 2 + Lane % Group / (2 * Unit) * Unit +
                                  Lane % Unit + Lane / Unit % 2 * kLanes)...);
}

// Transposes each square of units that lies within `Group` lanes of the rows that are `Unit` apart.
template <int Unit, int Group>
[[gnu::always_inline]] inline void transpose_units(Vector (&block)[kLanes]) {
  if constexpr (Group > Unit) {
    constexpr auto kEveryLane = std::make_index_sequence<kLanes>();
#pragma GCC unroll 2
    for (int round = Unit; round < Group; round *= 2) {
      Vector next[kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kLanes / 2; ++i) {
        const int group = i / (Group / 2) * Group, row = i % (Group / 2), to = group + row + row / Unit * Unit;
        next[to] = interleave<0, Unit, Group>(block[group + row], block[group + row + Group / 2], kEveryLane);
        next[to + Unit] = interleave<1, Unit, Group>(block[group + row], block[group + row + Group / 2], kEveryLane);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = next[i];
    }
  }
}

// `from` is [rows][columns] and `to` [columns][rows], each with its step between rows. Both sizes are multiples of
// kLanes.
inline void transpose(const float* from, std::int64_t from_step, float* to, std::int64_t to_step, std::int64_t rows,
                      std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; row += kLanes) {
    for (std::int64_t column = 0; column < columns; column += kLanes) {
      Vector block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = load(from + (row + i) * from_step + column);
      // In two stages, since AVX2 has no one instruction that interleaves across a register's halves.
      transpose_units<1, 4>(block);
      transpose_units<4, kLanes>(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_step + row, block[i]);
    }
  }
}

inline void transpose(const float* from, float* to, int rows, int columns) {
  transpose(from, columns, to, rows, rows, columns);
}

}  // namespace sidelong::cpu::SIDELONG_LEVEL
