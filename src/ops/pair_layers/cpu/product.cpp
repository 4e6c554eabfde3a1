// A block of b is copied into panels, each a few vectors wide. A few rows of a then stay in L1 while they meet every
// panel, so a is read and c is written along their rows, which the processor foresees.
#include "ops/pair_layers/cpu/product.h"

#include "core/even_part.h"
#include "cpu/matrix.h"

namespace sidelong::layers {
namespace {

using namespace cpu::SIDELONG_LEVEL;  // NOLINT(google-build-using-namespace)

// The vectors in the widest panel, and the rows whose sums for such a panel stay in registers.
constexpr int kWidest = kVectorRegisters / 8;
constexpr int kRows = kBlockRows<kWidest>;
static_assert(Product::kRowsOfA % kRows == 0 && Product::kRowsOfA % kLanes == 0);

// A matrix from some element on. One of its steps is 1.
struct Corner {
  float* data;
  std::int64_t row_step, column_step = 1;

  float* row(std::int64_t i) const { return data + i * row_step; }
  Corner from(std::int64_t i, std::int64_t j) const { return {row(i) + j * column_step, row_step, column_step}; }
  Corner transposed() const { return {data, column_step, row_step}; }
};

Corner corner_of(const Matrix& m) { return {m.at<float>(), m.stride[0], m.stride[1]}; }

// The rows of `to` are dense.
void copy(Corner from, Corner to, int rows, int columns) {
  const bool is_dense = from.column_step == 1;
  const int whole_rows = is_dense ? rows : rows / kLanes * kLanes, whole_columns = columns / kLanes * kLanes;
  if (is_dense) {
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < whole_columns; j += kLanes) store(to.row(i) + j, load(from.row(i) + j));
    }
  } else {
    transpose(from.data, from.column_step, to.data, to.row_step, whole_columns, whole_rows);
  }
  for (int i = whole_columns == columns ? whole_rows : 0; i < rows; ++i) {
    for (int j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to.row(i)[j] = *from.from(i, j).data;
  }
}

// Calls visit.operator()<Width>(first column) for each panel, the widest first. Returns the first column that is left.
template <int Width = kWidest, class Visit>
int for_each_panel(int columns, const Visit& visit, int first = 0) {
  for (; first + Width * kLanes <= columns; first += Width * kLanes) visit.template operator()<Width>(first);
  if constexpr (Width > 1) return for_each_panel<Width / 2>(columns, visit, first);
  return first;
}

// At most kRows dense rows of a, and the same rows of c.
struct RowGroup {
  Corner a, c;
  int rows, depth;
  bool adds;
};

template <int Width>
[[gnu::noinline]] void multiply_panel(const RowGroup& group, const float* b, int column) {
  const auto finish = [c = group.c.from(0, column), adds = group.adds](int row, const Vector* sums) {
    for (int v = 0; v < Width; ++v) {
      float* to = c.row(row) + v * kLanes;
      store(to, adds ? load(to) + sums[v] : sums[v]);
    }
  };
  const Scalars a{group.a.data, group.a.row_step, 1};
  multiply<Width, kRows>(a, {b, Width * kLanes}, group.depth, group.rows, nullptr, finish);
}

// For a column that fills no vector, such as the ones of [n | 1], the vectors lie along the sum.
void multiply_column(const RowGroup& group, const float* b, int column) {
  const auto [a, c, rows, depth, adds] = group;
  Vector sums[kRows] = {};
  const int whole = depth / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) sums[row] += load(a.row(std::min(row, rows - 1)) + i) * load(b + i);
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    if (row >= rows) break;
    float sum = sum_lanes(sums[row]);
    for (int i = whole; i < depth; ++i) sum += a.row(row)[i] * b[i];
    c.row(row)[column] = adds ? c.row(row)[column] + sum : sum;
  }
}

// The part of the product that has `depth` rows of b from `first_term` on, and `columns` from `first_column` on.
void multiply_block(const Product& p, std::int64_t first_term, int depth, std::int64_t first_column, int columns) {
  const Corner b = corner_of(p.b).from(first_term, first_column);
  const auto packed = [&](int column) { return p.room + column * depth; };
  const int in_panels = for_each_panel(columns, [&]<int Width>(int column) {
    copy(b.from(0, column), {packed(column), Width * kLanes}, depth, Width * kLanes);
  });
  if (in_panels < columns)
    copy(b.from(0, in_panels).transposed(), {packed(in_panels), depth}, columns - in_panels, depth);

  for (std::int64_t first = 0; first < p.a.shape[0]; first += Product::kRowsOfA) {
    const int rows = static_cast<int>(std::min<std::int64_t>(p.a.shape[0] - first, Product::kRowsOfA));
    const Corner given = corner_of(p.a).from(first, first_term), c = corner_of(p.c).from(first, first_column);
    const Corner a = given.column_step == 1 ? given : Corner{p.room + Product::kBlockOfB, Product::kDepth};
    if (given.column_step != 1) copy(given, a, rows, depth);
    for (int row = 0; row < rows; row += kRows) {
      const RowGroup group{a.from(row, 0), c.from(row, 0), std::min(kRows, rows - row), depth,
                           p.adds || first_term > 0};
      for_each_panel(columns, [&]<int Width>(int column) { multiply_panel<Width>(group, packed(column), column); });
      for (int column = in_panels; column < columns; ++column) multiply_column(group, packed(column), column);
    }
  }
}

}  // namespace

template <>
void multiply_on_cpu<Family::SIDELONG_FAMILY>(const Product& product) {
  constexpr int kPanel = kWidest * kLanes;
  const std::int64_t all_depth = product.b.shape[0], all_columns = product.b.shape[1];
  const std::int64_t depth = even_part(all_depth, Product::kDepth, kLanes);
  const std::int64_t columns = even_part(all_columns, Product::kBlockOfB / depth / kPanel * kPanel, kPanel);
  for (std::int64_t column = 0; column < all_columns; column += columns) {
    for (std::int64_t term = 0; term < all_depth; term += depth) {
      multiply_block(product, term, static_cast<int>(std::min(depth, all_depth - term)), column,
                     static_cast<int>(std::min(columns, all_columns - column)));
    }
  }
}

}  // namespace sidelong::layers
