// The sort on a CPU: a counting sort from each end, the two on separate threads.
#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/parallel.h"
#include "ops/edges/sort/plan.h"

namespace sidelong::edges {
namespace {

// Leaves in `starts` where each point's links start, and after the last point's, where the pads' do.
void sort_links(const Side& side, const std::int32_t* own, const std::int32_t* other, int edges, int* starts) {
  const auto bucket = [&](int edge) { return own[edge] == kNone ? side.points : own[edge]; };
  std::fill_n(starts, side.points + 1, 0);
  for (int edge = 0; edge < edges; ++edge) ++starts[bucket(edge)];
  std::inclusive_scan(starts, starts + side.points + 1, starts);
  for (int edge = edges - 1; edge >= 0; --edge) side.links[--starts[bucket(edge)]] = {other[edge], edge};
}

// Returns the side with its own counts of hubs and pieces.
Side list_tasks(const Side& bounds, const int* starts) {
  Side side = bounds;
  side.piece_count = side.hub_count = 0;
  const auto task_of = [starts](int point) { return Task{point, starts[point], starts[point + 1]}; };
  for (int point = 0; point < side.points; ++point) {
    if (!is_hub(task_of(point))) continue;
    split_hub(side, task_of(point), side.hub_count, side.piece_count);
    side.piece_count = side.hubs[side.hub_count++].end;
  }
  for (int first = 0; first < side.points; first += kWindow) {
    const auto listed = [&](int i) { return is_hub(task_of(first + i)) ? Task{} : task_of(first + i); };
    const int count = std::min(kWindow, side.points - first);
    std::array<int, kWindow> keys{};
    for (int i = 0; i < count; ++i) keys[i] = key_in_window(listed(i), i);
    std::sort(keys.begin(), keys.begin() + count);
    for (int i = 0; i < count; ++i) side.tasks[std::int64_t{side.piece_count} + first + i] = listed(keys[i] % kWindow);
  }
  clear_unused_tasks(bounds, side.piece_count, side.hub_count, 0, 1);
  return side;
}

}  // namespace

void cpu_sort(const SortPlan& plan, const Context& context) {
  const Sort& sort = plan.sort;
  const int edges = sort.summary.edges;
  const auto& [targets, sources] = plan.ends;
  std::fill_n(sort.order, Layout(sort.summary).size, 0);
  int bad_position = kNone;
  for (int edge = edges - 1; edge >= 0; --edge) {
    if (!sort.read_edge(edge, targets.indices[edge], sources.indices[edge])) bad_position = edge;
  }
  Summary& summary = *reinterpret_cast<Summary*>(sort.order);
  sort.describe_indices(summary, bad_position);

  cpu::for_each_task(context, 2, [&](std::int64_t end, int /*worker*/) {
    const EndMemory& own = plan.ends[end];
    sort_links(own.side, own.indices, plan.ends[1 - end].indices, edges, own.starts);
    const Side side = list_tasks(own.side, own.starts);
    summary.pieces[end] = side.piece_count;
    summary.hubs[end] = side.hub_count;
  });
  summary.links = targets.starts[targets.side.points];
}

}  // namespace sidelong::edges
