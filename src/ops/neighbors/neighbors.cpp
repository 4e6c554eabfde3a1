// The public functions of the neighbour search and the sampling: check, then plan.
#include "sidelong/neighbors.h"

#include "core/check.h"
#include "ops/neighbors/plan.h"

namespace sidelong {
namespace {

using neighbors::Clouds, neighbors::Key, neighbors::kMaxPoints, neighbors::Square;

constexpr std::int64_t kMaxNeighbors = 1 << 20;

Strided<1> vector_of(const TensorView& tensor) {
  return {tensor.shape[0] == 0 ? nullptr : tensor.data, tensor.type, {tensor.shape[0]}, {tensor.strides[0]}};
}

Clouds check_clouds(std::string_view operation, const PointClouds& given, Device device, std::string_view name,
                    std::string_view batch_name) {
  const TensorView& x = given.positions;
  const Argument positions(operation, name, x, device);
  positions.has_type({DataType::kFloat32, DataType::kFloat64});
  if (x.rank != 2 || x.shape[1] < 1 || x.shape[1] > 3)
    positions.reject("have shape [points, 1 to 3]", to_string(shape_of(x)));
  if (x.shape[0] > kMaxPoints)
    positions.reject("have at most " + std::to_string(kMaxPoints) + " points", std::to_string(x.shape[0]));
  Clouds clouds{{x.data, x.type, {x.shape[0], x.shape[1]}, {x.strides[0], x.strides[1]}}, {}};
  if (given.batch) {
    Argument(operation, batch_name, *given.batch, device)
        .has_type({DataType::kInt32, DataType::kInt64})
        .has_shape(shape_of(x).first(1), "[points]");
    clouds.batch = vector_of(*given.batch);
  }
  return clouds;
}

void check_apart(const Argument& out, const PointClouds& input) {
  out.is_writable().is_contiguous().is_apart(input.positions, "the positions");
  if (input.batch) out.is_apart(*input.batch, "the batch");
}

// The largest square whose root is within the radius, so that the distances that are returned agree with it.
Square largest_square(std::string_view operation, double radius) {
  if (!(radius >= 0)) reject(operation, "radius", "be 0 or more", to_string(radius));
  const auto most = static_cast<float>(radius);
  const auto is_within = [&](int square) { return std::sqrt(std::bit_cast<float>(square)) <= most; };
  return neighbors::partition_point(0, neighbors::kInfiniteSquare + 1, is_within) - 1;
}

// add_job(plan) sets the plan's job.
template <class AddJob>
Plan plan_with_tree(const Clouds& points, const Target& target, const AddJob& add_job) {
  const auto plan_in = [&]<class T>() {
    neighbors::Plan<T> plan{target.hardware().family, points};
    const neighbors::TreeShape shape(points.count());
    WorkspaceLayout& workspace = plan.workspace;
    plan.unsorted = workspace.reserve<neighbors::Point<T>>(shape.points);
    plan.tree = {shape, workspace.reserve<neighbors::Point<T>>(shape.points),
                 workspace.reserve<neighbors::Leaf<T>>(shape.leaves()),
                 workspace.reserve<neighbors::Node<T>>(shape.all_nodes())};
    add_job(plan);
    return publish(std::move(plan), target);
  };
  return points.positions.type == DataType::kFloat32 ? plan_in.template operator()<float>()
                                                     : plan_in.template operator()<double>();
}

}  // namespace

std::string_view neighbors_kernel(const PointClouds& points, const Context& context) {
  return name_of(Target("neighbors", points.positions.device, context).hardware().family);
}

Plan plan_nearest_neighbors(const NeighborSearch& search, const Neighbors& out, const Context& context) {
  constexpr std::string_view kOperation = "nearest_neighbors";
  const Device device = search.points.positions.device;
  const Clouds points = check_clouds(kOperation, search.points, device, "positions", "batch");
  neighbors::Search job{.queries = points, .finds_own = !search.queries, .include_self = search.include_self};
  if (const auto& queries = search.queries) {
    job.queries = check_clouds(kOperation, *queries, device, "queries", "query_batch");
    const std::array shape{queries->positions.shape[0], points.positions.shape[1]};
    Argument(kOperation, "queries", queries->positions, device)
        .has_type({points.positions.type})
        .has_shape(shape, "[queries, the positions' axes]");
    if (queries->batch.has_value() != search.points.batch.has_value()) {
      reject(kOperation, "query_batch", "be given if and only if batch is", queries->batch ? "a tensor" : "none");
    }
    if (!search.include_self) reject(kOperation, "include_self", "be true where there are queries", "false");
  }
  if (search.radius) job.most = largest_square(kOperation, *search.radius);

  const Argument index(kOperation, "index", out.index, device);
  const std::array<std::int64_t, 2> shape{job.queries.count(), out.index.rank == 2 ? out.index.shape[1] : 1};
  if (shape[1] < 1 || shape[1] > kMaxNeighbors)
    reject(kOperation, "k", "be from 1 to " + std::to_string(kMaxNeighbors), std::to_string(shape[1]));
  const auto check_output = [&](const Argument& output, DataType type) {
    check_apart(output.has_type({type}).has_shape(shape, "[queries, k]"), search.points);
    if (search.queries) check_apart(output, *search.queries);
  };
  check_output(index, DataType::kInt64);
  job.k = static_cast<int>(shape[1]);
  job.index = static_cast<std::int64_t*>(out.index.data);
  if (out.distance) {
    check_output(Argument(kOperation, "distance", *out.distance, device).is_apart(out.index, "index"),
                 DataType::kFloat32);
    job.distance = static_cast<float*>(out.distance->data);
  }
  const Target target(kOperation, device, context, points.count() + static_cast<double>(shape[0] * shape[1]));
  return plan_with_tree(points, target, [&](auto& plan) { plan.job = job; });
}

Plan plan_farthest_points(const PointClouds& points, const TensorView& ends, const TensorView& out,
                          const Context& context) {
  constexpr std::string_view kOperation = "farthest_points";
  const Device device = points.positions.device;
  const Clouds clouds = check_clouds(kOperation, points, device, "positions", "batch");
  const auto check_vector = [&](const Argument& argument, const TensorView& tensor) {
    if (tensor.rank != 1 || tensor.shape[0] > kMaxPoints)
      argument.reject("have one axis, of at most " + std::to_string(kMaxPoints), to_string(shape_of(tensor)));
    return argument.has_type({DataType::kInt64});
  };
  check_vector({kOperation, "ends", ends, device}, ends);
  check_apart(check_vector({kOperation, "out", out, device}, out).is_apart(ends, "ends"), points);

  const Target target(kOperation, device, context, clouds.count());
  return plan_with_tree(clouds, target, [&](auto& plan) {
    const neighbors::TreeShape& shape = plan.tree.shape;
    neighbors::Sampling job{vector_of(ends), static_cast<std::int64_t*>(out.data), out.shape[0]};
    WorkspaceLayout& workspace = plan.workspace;
    job.claims = workspace.reserve<Key>(shape.points);
    for (int level = 0; level < std::max(shape.levels, neighbors::kGpuSamplingLevel + 1); ++level) {
      job.largest[level] =
          workspace.reserve<Key>(std::int64_t{shape.points >> neighbors::shift_of(level)} + 1 + job.clouds());
    }
    plan.job = job;
  });
}

}  // namespace sidelong
