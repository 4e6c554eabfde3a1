// The public C++ API of the neighbour search and the sampling, with no framework.
#include "sidelong/neighbors.h"

#include <cmath>
#include <limits>

#include "support.h"

namespace sidelong {
namespace {

using Indices = std::vector<std::int64_t>;
using testing::ElementsAre;

TensorView vector_of(Indices& values) {
  const auto size = static_cast<std::int64_t>(values.size());
  return {.data = values.data(), .type = DataType::kInt64, .rank = 1, .shape = {size}, .strides = {1}};
}

TensorView rows_of(Indices& values, std::int64_t k) {
  const auto rows = static_cast<std::int64_t>(values.size()) / k;
  return {.data = values.data(), .type = DataType::kInt64, .rank = 2, .shape = {rows, k}, .strides = {k, 1}};
}

void run(const Plan& plan) {
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(workspace);
}

TEST(Neighbors, WithinARadiusInEachCloud) {
  constexpr float kNone = std::numeric_limits<float>::infinity();
  std::vector<float> positions{0, 1, 3, NAN, 0.5F, 9};
  Indices batch{0, 0, 0, 0, 1, 0};
  const NeighborSearch search{.points = {view_of(positions, {6, 1}), vector_of(batch)}, .radius = 2};
  for (const std::string_view kernel : available_kernels({})) {
    Indices index(12);
    std::vector<float> distance(12);
    run(plan_nearest_neighbors(search, {rows_of(index, 2), view_of(distance, {6, 2})}, {.kernel = kernel}));
    EXPECT_THAT(index, ElementsAre(0, 1, 1, 0, 2, 1, -1, -1, 4, -1, 5, -1));
    EXPECT_THAT(distance, ElementsAre(0, 1, 0, 1, 0, 2, kNone, kNone, 0, kNone, 0, kNone));
  }
}

// The last of 1,025 points starts a node at each of the two lower levels.
TEST(Neighbors, ALineIsHalvedAndHasTies) {
  constexpr int kPoints = 1025;
  std::vector<float> positions(kPoints);
  for (int i = 0; i < kPoints; ++i) positions[i] = static_cast<float>(i - 500);
  const PointClouds line{view_of(positions, {kPoints, 1})};

  Indices ends{5, 6};
  Indices samples(6);
  run(plan_farthest_points(line, vector_of(ends), vector_of(samples), {}));
  EXPECT_THAT(samples, ElementsAre(0, 1024, 512, 256, 768, -1));

  Indices index(kPoints);
  run(plan_nearest_neighbors({.points = line, .include_self = false}, {rows_of(index, 1)}, {}));
  for (int i = 0; i < kPoints; ++i) ASSERT_EQ(index[i], std::abs(i - 1));
}

TEST(Neighbors, EndsThatDoNotRiseWriteNothingOutside) {
  std::vector<float> positions{0, 1, 2};
  Indices ends{1000, -1000, 2};
  Indices memory(4, 7);
  TensorView out = vector_of(memory);
  out.data = &memory[1];
  out.shape[0] = 2;
  run(plan_farthest_points({view_of(positions, {3, 1})}, vector_of(ends), out, {}));
  EXPECT_THAT(memory, ElementsAre(7, testing::Ne(7), testing::Ne(7), 7));
}

TEST(Neighbors, BadArgumentsAreNamed) {
  std::vector<float> positions(8);
  Indices index(4);
  const auto plan = [&](std::int64_t axes, std::int64_t k) {
    plan_nearest_neighbors({.points = {view_of(positions, {2, axes})}}, {rows_of(index, k)}, {});
  };
  EXPECT_THAT([&] { plan(4, 2); }, is_rejected_with("positions must have shape [points, 1 to 3], got [2, 4]"));
  EXPECT_THAT([&] { plan(3, 1); }, is_rejected_with("index must have shape [queries, k] = [2, 1], got [4, 1]"));
}

}  // namespace
}  // namespace sidelong
