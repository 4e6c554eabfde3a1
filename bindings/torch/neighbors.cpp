#include "sidelong/neighbors.h"

#include "adapter.h"

namespace sidelong::adapter {
namespace {

std::string kernel_name(const Tensor& positions, const std::string& kernel) {
  return std::string(neighbors_kernel({view_of(positions)}, {.kernel = kernel}));
}

void nearest(const Tensor& positions, const OptionalTensor& batch, const OptionalTensor& queries,
             const OptionalTensor& query_batch, std::optional<double> radius, bool include_self,
             const std::string& kernel, const Tensor& index, const OptionalTensor& distance) {
  NeighborSearch search{.points = {view_of(positions), view_of(batch)}, .radius = radius, .include_self = include_self};
  if (queries) search.queries = PointClouds{view_of(*queries), view_of(query_batch)};
  const Neighbors out{output_view_of(index), output_view_of(distance)};
  run(positions, {kernel}, [&](const Context& context) { return plan_nearest_neighbors(search, out, context); });
}

void farthest(const Tensor& positions, const OptionalTensor& batch, const Tensor& ends, const std::string& kernel,
              const Tensor& out) {
  const PointClouds points{view_of(positions), view_of(batch)};
  run(positions, {kernel},
      [&](const Context& context) { return plan_farthest_points(points, view_of(ends), view_of(out), context); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_neighbors_kernel(Tensor positions, str kernel) -> str");
  m.def(
      "_nearest_neighbors_into(Tensor positions, Tensor? batch, Tensor? queries, Tensor? query_batch, float? radius, "
      "bool include_self, str kernel, Tensor(a!) index, Tensor(b!)? distance) -> ()");
  m.def("_farthest_points_into(Tensor positions, Tensor? batch, Tensor ends, str kernel, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_neighbors_kernel", SIDELONG_BOX(kernel_name));
  m.impl("_nearest_neighbors_into", SIDELONG_BOX(nearest));
  m.impl("_farthest_points_into", SIDELONG_BOX(farthest));
}

}  // namespace sidelong::adapter
