#include "ops/edges/sort/plan.h"

#include <algorithm>

namespace sidelong::edges {
namespace {

constexpr int kMostChunks = 128;  // each block of the radix sort reads the counts of all
constexpr int kFewestBlockEdges = 4 * kSortThreads;

}  // namespace

SortPlan plan_sort(const Sort& sort, const Hardware& hardware) {
  const Summary& sizes = sort.summary;
  SortPlan plan{hardware.family, sort};
  WorkspaceLayout& workspace = plan.workspace;
  for (const End end : {kTarget, kSource}) {
    plan.ends[end] = {side_of(sort.order, sizes, end), sort.order + Layout(sizes).indices[end],
                      workspace.reserve<int>(sizes.points[end] + 1)};
  }
  if (!is_gpu(plan.family)) return plan;

  const int most_points = std::max(sizes.points[kTarget], sizes.points[kSource]);
  const int edge_blocks = std::max(1, sizes.edges / kFewestBlockEdges);
  plan.digits = ceil_div(static_cast<int>(std::bit_width(most_points + 1U)), kDigitBits);
  plan.chunks = std::min(edge_blocks, kMostChunks);
  plan.blocks = std::min(std::max(edge_blocks, most_points / kWindow + 1), kSortThreads);
  plan.reports = workspace.reserve<Report>(plan.blocks);
  for (EndMemory& end : plan.ends) {
    end.sorted = workspace.reserve<Keyed>(sizes.edges);
    end.digit_counts = workspace.reserve<int>(std::int64_t{plan.chunks} * kSortThreads);
    end.hub_counts = workspace.reserve<HubCounts>(plan.blocks);
  }
  return plan;
}

KernelNames kernels_of(const SortPlan& plan) {
  if (!is_gpu(plan.family)) return {"edge_counting_sort"};
  KernelNames names{"edge_read_indices"};
  for (int digit = 0; digit < plan.digits; ++digit)
    names.insert(names.end(), {"edge_count_digits", "edge_scatter_digits"});
  names.insert(names.end(), {"edge_write_links", "edge_list_tasks"});
  return names;
}

void run_plan(SortPlan plan, const Scratch& scratch, const Target& target) {
  scratch.locate(plan.reports);
  for (EndMemory& end : plan.ends) scratch.locate(end.starts, end.sorted, end.digit_counts, end.hub_counts);
  target.run([&]<Family>() { cpu_sort(plan, target.context()); }, [&](const auto& queue) { gpu_sort(plan, queue); });
}

}  // namespace sidelong::edges
