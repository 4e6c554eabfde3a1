// Both operations sort the points, build the tree, and then do their own job.
#pragma once

#include <variant>

#include "ops/neighbors/sample.h"
#include "ops/neighbors/search.h"
#include "ops/target.h"

namespace sidelong::neighbors {

// A GPU samples with the parts of this level alone, of 64 points: each of a warp's lanes tests one, and then all of
// them work on each that is reached.
inline constexpr int kGpuSamplingLevel = 1;

template <class T>
struct Plan {
  Family family;
  Clouds points;
  WorkspaceLayout workspace{};
  Tree<T> tree{};
  Point<T>* unsorted = nullptr;  // a merge sort goes to and fro between this and the tree's points
  std::variant<Search, Sampling> job{};
};

// How many times runs of `first_run` points must be doubled to hold `count`.
inline int count_merges(int count, int first_run) {
  return count <= first_run ? 0 : static_cast<int>(std::bit_width(static_cast<unsigned>((count - 1) / first_run)));
}

template <Family Level>
void cpu_run(const Plan<float>& plan, const Context& context);
template <Family Level>
void cpu_run(const Plan<double>& plan, const Context& context);
template <class T>
void gpu_run(const Plan<T>& plan, const cuda::Queue& queue);

template <class T>
KernelNames kernels_of(const Plan<T>& plan) {
  const std::string_view job = std::holds_alternative<Search>(plan.job) ? "neighbors_search" : "neighbors_sample";
  if (!is_gpu(plan.family)) return {"neighbors_sort", "neighbors_build", kernel_name(job, {name_of(plan.family)})};
  KernelNames names(plan.points.count() > 0 ? 1 : 0, "neighbors_read");
  names.insert(names.end(), count_merges(plan.points.count(), 1), "neighbors_merge");
  names.insert(names.end(), plan.tree.shape.levels, "neighbors_build");
  names.emplace_back(job);
  return names;
}

template <class T>
void run_plan(Plan<T> plan, const Scratch& scratch, const Target& target) {
  scratch.locate(plan.unsorted, plan.tree.sorted, plan.tree.leaves, plan.tree.nodes);
  if (auto* sampling = std::get_if<Sampling>(&plan.job)) {
    scratch.locate(sampling->claims);
    for (Key*& largest : sampling->largest) scratch.locate(largest);
  }
  target.run([&]<Family Level>() { cpu_run<Level>(plan, target.context()); },
             [&](const auto& queue) { gpu_run(plan, queue); });
}

}  // namespace sidelong::neighbors
