// The public functions of the sort: check, then plan.
#include <algorithm>
#include <bit>

#include "ops/edges/check.h"
#include "ops/edges/sort/plan.h"

namespace sidelong {
namespace {

using edges::kMaxCount, edges::kSource, edges::kTarget;

constexpr std::string_view kOperation = "Edges";

int check_count(std::string_view name, std::int64_t count) {
  if (count < 0 || count > kMaxCount) {
    reject(kOperation, name, "be from 0 to " + std::to_string(kMaxCount), std::to_string(count));
  }
  return static_cast<int>(count);
}

Strided<2> check_indices(const Argument& argument) {
  const TensorView& tensor = argument.has_type({DataType::kInt32, DataType::kInt64}).tensor();
  if (tensor.rank != 1 && tensor.rank != 2) argument.reject("have 1 or 2 axes", to_string(shape_of(tensor)));
  const int last = tensor.rank - 1;
  return {tensor.data,
          tensor.type,
          {last == 0 ? 1 : tensor.shape[0], tensor.shape[last]},
          {tensor.strides[0], tensor.strides[last]}};
}

edges::Sort check_sort(const EdgeIndices& indices) {
  const TensorView& target = indices.target;
  edges::Sort sort;
  sort.indices[kTarget] = check_indices({kOperation, "target", target, target.device});
  sort.indices[kSource] = check_indices(
      Argument(kOperation, "source", indices.source, target.device).has_shape(shape_of(target), "as target's"));
  sort.summary.points[kTarget] = check_count("num_targets", indices.num_targets);
  sort.summary.points[kSource] = check_count("num_sources", indices.num_sources);
  sort.self_loops = indices.self_loops;
  const std::int64_t loops = sort.self_loops ? std::min(indices.num_targets, indices.num_sources) : 0;
  sort.summary.edges = check_count("the number of edges", sort.indices[kTarget].count() + loops);
  sort.summary.columns = target.rank == 2 && !sort.self_loops ? static_cast<int>(target.shape[1]) : 0;
  sort.summary = edges::bounds_of(sort.summary);
  return sort;
}

Plan plan_into(const EdgeIndices& indices, const TensorView& order, bool refreshes, const Context& context) {
  edges::Sort sort = check_sort(indices);
  edges::check_order({kOperation, "order", order, indices.target.device}, sort.summary);
  sort.order = static_cast<std::int32_t*>(order.data);
  sort.refreshes = refreshes;
  const Target target(kOperation, order.device, context, sort.summary.edges);
  return publish(edges::plan_sort(sort, target.hardware()), target);
}

}  // namespace

std::int64_t edge_order_size(const EdgeIndices& indices) { return edges::Layout(check_sort(indices).summary).size; }

Plan plan_sort_edges(const EdgeIndices& indices, const TensorView& order, const Context& context) {
  return plan_into(indices, order, false, context);
}

std::size_t sort_edges_workspace(const EdgeIndices& indices, const Context& context) {
  edges::Sort sort = check_sort(indices);
  sort.order = WorkspaceLayout().reserve<std::int32_t>(0);  // it has no address yet
  return edges::plan_sort(sort, Target(kOperation, indices.target.device, context).hardware()).workspace.bytes();
}

void sort_edges(const EdgeIndices& indices, const TensorView& order, const Context& context, Workspace workspace) {
  plan_sort_edges(indices, order, context).run(workspace);
}

Plan plan_refresh_edges(const EdgeIndices& indices, const TensorView& order, const Context& context) {
  return plan_into(indices, order, true, context);
}

EdgeSummary unread_edge_summary(const EdgeIndices& indices) {
  return std::bit_cast<EdgeSummary>(check_sort(indices).summary);
}

void check_edges(const EdgeSummary& summary) {
  const auto found = std::bit_cast<edges::Summary>(summary);
  if (found.bad_position == edges::kNone) return;
  const int at = found.bad_position;
  const std::string position = found.columns == 0
                                   ? "position " + std::to_string(at)
                                   : to_string(std::array<std::int64_t, 2>{at / found.columns, at % found.columns});
  const bool of_target = found.bad_end == kTarget;
  const auto value = std::int64_t{found.bad_value[1]} << 32 | static_cast<std::uint32_t>(found.bad_value[0]);
  reject(kOperation, of_target ? "each target index" : "each source index",
         std::string("be -1 or from 0 to below ") + (of_target ? "num_targets = " : "num_sources = ") +
             std::to_string(found.points[of_target ? kTarget : kSource]),
         std::to_string(value) + " at " + position);
}

}  // namespace sidelong
