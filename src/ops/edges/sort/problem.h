// The parts of the sort that both devices share, so that they write the same order.
#pragma once

#include "core/strided.h"
#include "ops/edges/order.h"

namespace sidelong::edges {

struct Sort {
  Strided<2> indices[2];  // the caller's, of each end; one of one axis is a single row
  Summary summary;        // the bounds
  std::int32_t* order = nullptr;
  bool refreshes = false;   // `order` holds an earlier sort of the same sizes
  bool self_loops = false;  // the positions after the caller's are those of new self loops

  SIDELONG_HOST_DEVICE std::int64_t index(End end, int position) const {
    const Strided<2>& from = indices[end];
    if (position >= from.count()) return position - from.count();
    const auto columns = static_cast<int>(from.shape[1]);
    const int row = from.shape[0] == 1 ? 0 : position / columns;
    const std::int64_t offset = from.offset(row, position - row * columns);
    if (from.type == DataType::kInt64) return static_cast<const std::int64_t*>(from.data)[offset];
    return static_cast<const std::int32_t*>(from.data)[offset];
  }

  SIDELONG_HOST_DEVICE bool allows(End end, std::int64_t index) const {
    return index >= kNone && index < summary.points[end];
  }

  // Writes an edge's two ends, and returns false if one is out of range. Such an edge is sorted as a pad.
  SIDELONG_HOST_DEVICE bool read_edge(int position, std::int32_t& target, std::int32_t& source) const {
    const std::int64_t ends[2] = {index(kTarget, position), index(kSource, position)};
    const bool allowed = allows(kTarget, ends[kTarget]) && allows(kSource, ends[kSource]);
    const bool replaced = self_loops && ends[kTarget] == ends[kSource] && position < indices[kTarget].count();
    const bool pad = !allowed || replaced || ends[kTarget] == kNone || ends[kSource] == kNone;
    target = pad ? kNone : static_cast<std::int32_t>(ends[kTarget]);
    source = pad ? kNone : static_cast<std::int32_t>(ends[kSource]);
    return allowed;
  }

  // Writes the sizes, and the first index that is out of range unless `bad_position` is kNone.
  SIDELONG_HOST_DEVICE void describe_indices(Summary& result, int bad_position) const {
    result.edges = summary.edges;
    result.columns = summary.columns;
    for (const End end : {kTarget, kSource}) result.points[end] = summary.points[end];
    result.bad_position = bad_position;
    const bool bad = bad_position != kNone;
    const End end = bad && allows(kTarget, index(kTarget, bad_position)) ? kSource : kTarget;
    const std::int64_t value = bad ? index(end, bad_position) : 0;
    result.bad_end = end;
    result.bad_value[0] = static_cast<std::int32_t>(value);
    result.bad_value[1] = static_cast<std::int32_t>(value >> 32);
  }
};

SIDELONG_HOST_DEVICE bool is_hub(const Task& point) { return point.end - point.first > kPiece; }

// Ascending keys put a window's tasks in order of falling length, and equal ones in order of position.
SIDELONG_HOST_DEVICE int key_in_window(const Task& task, int position) {
  return (kPiece - (task.end - task.first)) * kWindow + position;
}

// Lists a hub and its pieces, after those of the hubs before it.
SIDELONG_HOST_DEVICE void split_hub(const Side& side, const Task& point, int hubs_before, int pieces_before) {
  int piece = pieces_before;
  for (int first = point.first; first < point.end; first += kPiece, ++piece) {
    side.tasks[piece] = {point.point, first, first + kPiece < point.end ? first + kPiece : point.end, piece};
  }
  side.hubs[hubs_before] = {point.point, pieces_before, piece};
}

// Of the room in `bounds` that is left over by these counts, every `step`-th place from `first` on.
SIDELONG_HOST_DEVICE void clear_unused_tasks(const Side& bounds, int pieces, int hubs, std::int64_t first,
                                             std::int64_t step) {
  for (std::int64_t i = pieces + first; i < bounds.piece_count; i += step) bounds.tasks[bounds.points + i] = {};
  for (std::int64_t i = hubs + first; i < bounds.hub_count; i += step) bounds.hubs[i] = {};
}

}  // namespace sidelong::edges
