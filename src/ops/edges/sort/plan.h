// How a sort is divided, and its workspace. cuda/sort.cu says what each piece is for on a GPU.
#pragma once

#include <bit>

#include "ops/edges/sort/problem.h"
#include "ops/target.h"

namespace sidelong::edges {

// A thread of the GPU's sort stands in turn for a value of a digit, a point of a window, and a block of the kernel
// before.
inline constexpr int kSortThreads = kWindow;
inline constexpr int kDigitBits = std::countr_zero<unsigned>(kSortThreads);

// Hubs in the high half and their pieces in the low one, so that one sum counts both.
using HubCounts = std::uint64_t;

// An edge on its way through the radix sort. As unsigned numbers, the pads' points come last.
struct alignas(8) Keyed {
  unsigned point;
  int edge;
};

// What a block found in its share of the indices.
struct Report {
  bool changed;
  unsigned bad_position;  // the first, or kNone
};

// A CPU uses only the first three.
struct EndMemory {
  Side side;
  std::int32_t* indices = nullptr;  // in the order
  int* starts = nullptr;            // [points + 1]: where each point's links start, and then the pads'
  Keyed* sorted = nullptr;          // the radix sort goes to and fro between this and the links, and ends here
  int* digit_counts = nullptr;      // [chunks][kSortThreads]
  HubCounts* hub_counts = nullptr;  // [blocks]
};

struct SortPlan {
  Family family;
  Sort sort;
  WorkspaceLayout workspace{};
  EndMemory ends[2] = {};

  int digits = 0;             // of the radix sort
  int chunks = 0;             // its blocks for each end
  int blocks = 0;             // those of the other kernels
  Report* reports = nullptr;  // [blocks]
};

SortPlan plan_sort(const Sort& sort, const Hardware& hardware);

KernelNames kernels_of(const SortPlan& plan);
void run_plan(SortPlan plan, const Scratch& scratch, const Target& target);

void cpu_sort(const SortPlan& plan, const Context& context);
void gpu_sort(const SortPlan& plan, const cuda::Queue& queue);

}  // namespace sidelong::edges
