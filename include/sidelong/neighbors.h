// Exact nearest neighbours and farthest-point sampling, in batches of point clouds.
//
// Distances are compared as float32 squares, and ties go to the lower index, so both devices give the same result. A
// point with a coordinate that is not finite is never found, and finds nothing. docs/neighbors.md gives the limits.
#pragma once

#include <optional>

#include "sidelong/core.h"

namespace sidelong {

struct PointClouds {
  TensorView positions;               // float32 or float64 [points, 1 to 3], with any strides
  std::optional<TensorView> batch{};  // int32 or int64 [points]: each point's cloud, in any order; by default, cloud 0
};

struct NeighborSearch {
  PointClouds points;
  std::optional<PointClouds> queries{};  // by default the points themselves; it has a batch if they do
  std::optional<double> radius{};        // the largest distance
  bool include_self = true;              // with no queries: whether a point may find itself
};

// Both are contiguous, with each query's nearest point first. Where fewer than k are found, -1 and infinity follow.
struct Neighbors {
  TensorView index;                      // int64 [queries, k]
  std::optional<TensorView> distance{};  // float32 [queries, k]
};

// The kernel family that both operations take.
std::string_view neighbors_kernel(const PointClouds& points, const Context& context);

Plan plan_nearest_neighbors(const NeighborSearch& search, const Neighbors& out, const Context& context);

// Each cloud's samples start with its point of the lowest index. Each later one is the point that is farthest from
// those before, and -1 once none is left.
//
// `ends` is int64 [clouds], and `out` is int64 and contiguous: cloud c fills out[ends[c - 1]] to out[ends[c] - 1].
// The ends are read on the device, and must rise to the size of `out`. Nothing is written outside it if they do not.
Plan plan_farthest_points(const PointClouds& points, const TensorView& ends, const TensorView& out,
                          const Context& context);

}  // namespace sidelong
