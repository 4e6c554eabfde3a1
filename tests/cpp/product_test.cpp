// The pair layers' own matrix product, at the edges of its vectors, panels and blocks.
#include "ops/pair_layers/cpu/product.h"

#include <random>

#include "cpu/level.h"
#include "support.h"

namespace sidelong::layers {
namespace {

// Small whole numbers, whose sums are exact in any order. There are gaps between the dense lines and none after the
// last, so that a sanitizer sees any access past the end.
struct Operand {
  Operand(std::int64_t rows, std::int64_t columns, bool by_columns, std::mt19937& generator) {
    if (by_columns) std::swap(rows, columns);
    const std::int64_t step = columns + 3;
    values.resize((rows - 1) * step + columns);
    for (float& x : values) x = static_cast<float>(generator() % 15) - 7;
    matrix = columns_of(row_major(values.data(), DataType::kFloat32, rows, step), 0, columns);
    if (by_columns) matrix = transposed(matrix);
  }

  std::vector<float> values;
  Matrix matrix;
};

struct Sizes {
  int rows, depth, columns;
};

void check(Sizes sizes, bool a_by_columns, bool b_by_columns, bool adds) {
  const auto [rows, depth, columns] = sizes;
  std::mt19937 generator{0};  // NOLINT(bugprone-random-generator-seed)
  const Operand a(rows, depth, a_by_columns, generator), b(depth, columns, b_by_columns, generator);
  const Operand before(rows, columns, false, generator);
  std::vector<float> expected = before.values;
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < columns; ++j) {
      float& sum = expected[before.matrix.offset(i, j)];
      if (!adds) sum = 0;
      for (int k = 0; k < depth; ++k) sum += *a.matrix.at<float>(i, k) * *b.matrix.at<float>(k, j);
    }
  }
  for (const Family level : {Family::kBaseline, Family::kAvx2, Family::kAvx512}) {
    if (cpu::lanes_of(level) > cpu::lanes_of(cpu::detect_level())) continue;
    std::vector<float> found = before.values, room(Product::kRoom, std::numeric_limits<float>::quiet_NaN());
    Matrix c = before.matrix;
    c.data = found.data();
    cpu::with_level(level, [&]<Family Level>() { multiply_on_cpu<Level>({a.matrix, b.matrix, c, adds, room.data()}); });
    EXPECT_TRUE(found == expected) << name_of(level) << ", " << rows << " x " << depth << " x " << columns
                                   << ", by columns " << a_by_columns << b_by_columns << ", adds " << adds;
  }
}

void check_each_form(Sizes sizes) {
  for (int form = 0; form < 8; ++form) check(sizes, (form & 1) != 0, (form & 2) != 0, (form & 4) != 0);
}

TEST(Product, RowsThatFillNoGroup) {
  for (int rows = 1; rows <= 17; ++rows) check_each_form({rows, 19, 21});
  for (const int more : {-1, 0, 1, 21}) check_each_form({Product::kRowsOfA + more, 19, 21});
}

TEST(Product, ColumnsThatFillNoPanel) {
  for (const int columns : {1, 3, 4, 8, 15, 16, 17, 32, 48, 63, 64, 127, 129}) check_each_form({7, 33, columns});
}

TEST(Product, DepthsRoundAVectorAndABlock) {
  for (const int depth : {1, 3, 15, 16, 17}) check_each_form({17, depth, 17});
  for (const int more : {-1, 0, 1, Product::kDepth + 1}) check_each_form({17, Product::kDepth + more, 17});
}

TEST(Product, FillsItsRoomAndTakesSeveralBlocks) {
  constexpr int kMost = Product::kBlockOfB / Product::kDepth;
  check({Product::kRowsOfA, Product::kDepth, kMost}, true, true, false);
  check_each_form({2, Product::kDepth, kMost + 1});
  check_each_form({2, 2 * Product::kDepth - 3, 2 * kMost + 5});
  check_each_form({2, 1, Product::kBlockOfB + 1});
}

}  // namespace
}  // namespace sidelong::layers
