// A counting sort from each end, the two on separate threads.
#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/parallel.h"
#include "edges/sort.h"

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

void cpu_sort(const Sort& sort, const Context& context, Arena& arena, bool run) {
  const Summary& sizes = sort.summary;
  const std::array starts = {arena.take<int>(sizes.points[kTarget] + 1), arena.take<int>(sizes.points[kSource] + 1)};
  if (!run) return;

  const Layout layout(sizes);
  std::fill_n(sort.order, layout.size, 0);
  const std::array ends = {sort.order + layout.indices[kTarget], sort.order + layout.indices[kSource]};
  int bad_position = kNone;
  for (int edge = sizes.edges - 1; edge >= 0; --edge) {
    if (!sort.read_edge(edge, ends[kTarget][edge], ends[kSource][edge])) bad_position = edge;
  }
  Summary& summary = *reinterpret_cast<Summary*>(sort.order);
  sort.describe_indices(summary, bad_position);

  cpu::for_each_task(cpu::context_for_work(context, sizes.edges), 2, [&](std::int64_t end, int /*worker*/) {
    const Side bounds = side_of(sort.order, sizes, static_cast<End>(end));
    sort_links(bounds, ends[end], ends[1 - end], sizes.edges, starts[end]);
    const Side side = list_tasks(bounds, starts[end]);
    summary.pieces[end] = side.piece_count;
    summary.hubs[end] = side.hub_count;
  });
  summary.links = starts[kTarget][sizes.points[kTarget]];
}

}  // namespace sidelong::edges
