// The arithmetic that finds rows and overlaps, against brute force.
#include "core/rows.h"

#include <random>
#include <set>

#include "core/aliasing.h"
#include "core/check.h"
#include "support.h"

namespace sidelong {
namespace {

TEST(Divisor, IsExactAtEverySize) {
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases every run
  for (int trial = 0; trial < 100000; ++trial) {
    const auto divisor = static_cast<std::int64_t>(random() >> (2 + random() % 62)) + 1;
    const auto number = static_cast<std::int64_t>(random() >> (1 + random() % 63));
    std::int64_t quotient = number;
    ASSERT_EQ(Divisor(divisor).divide(quotient), number % divisor);
    ASSERT_EQ(quotient, number / divisor);
  }
}

TEST(Rows, MergeEvenlySpacedAxesAndFollowBroadcastOnes) {
  std::vector<float> values(24);
  const TensorView whole = view_of(values, {2, 3, 1, 4});
  EXPECT_EQ(rows_of(whole, shape_of(whole)).inner_axes, 0);
  const Rows repeated = rows_of(whole, std::vector<std::int64_t>{7, 2, 3, 5, 4});
  for (int row = 0; row < 7 * 2 * 3 * 5; ++row) ASSERT_EQ(repeated.offset(row), row / 5 % 6 * 4);
}

TEST(Overlap, NeverMissesASharedElement) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases every run
  std::vector<float> memory(200);
  const auto draw = [&](std::set<std::int64_t>& elements) {
    const auto below = [&](int end) { return static_cast<std::int64_t>(random() % end); };
    const std::int64_t start = below(20);
    const TensorView view{
        .data = &memory[start], .rank = 2, .shape = {1 + below(4), 1 + below(4)}, .strides = {below(13), below(4)}};
    for (int i = 0; i < view.shape[0]; ++i) {
      for (int j = 0; j < view.shape[1]; ++j) elements.insert(start + i * view.strides[0] + j * view.strides[1]);
    }
    return view;
  };
  int apart = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::set<std::int64_t> first;
    std::set<std::int64_t> second;
    const TensorView a = draw(first);
    if (may_overlap(a, draw(second))) continue;
    ++apart;
    for (const std::int64_t element : first) ASSERT_FALSE(second.contains(element));
  }
  EXPECT_GT(apart, 1000);
}

}  // namespace
}  // namespace sidelong
