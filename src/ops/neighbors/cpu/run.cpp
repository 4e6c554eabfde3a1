// The search and the sampling on a CPU. The threads share the sort, the tree and the queries. One samples a cloud.
#include <algorithm>

#include "cpu/parallel.h"
#include "ops/neighbors/plan.h"

namespace sidelong::neighbors {
namespace {

// Calls visit(i) for each i below `count`. Flattening compiles the code that the levels share for this one.
template <class Visit>
void for_each(const Context& context, int count, const Visit& visit) {
  constexpr int kBatch = 256;
  cpu::for_each_task(context, ceil_div(count, kBatch),
                     [&](std::int64_t batch, int /*worker*/) __attribute__((flatten)) {
                       const int first = static_cast<int>(batch) * kBatch;
                       for (int i = first; i < std::min(count, first + kBatch); ++i) visit(i);
                     });
}

// Each thread sorts a run, and then the runs are merged in pairs.
template <class T>
void sort_points(const Plan<T>& plan, const Context& context) {
  const std::int64_t count = plan.points.count();
  std::int64_t run = std::max<std::int64_t>(1, ceil_div(count, context.threads));
  Point<T>*from = plan.tree.sorted, *to = plan.unsorted;
  if (count_merges(count, run) % 2 == 1) std::swap(from, to);
  const auto order = [](const Point<T>& a, const Point<T>& b) { return comes_before(a, b); };
  const auto start = [&](std::int64_t number) { return std::min(count, number * run); };

  for_each(context, count, [&](int i) { from[i] = read_point<T>(plan.points, i); });
  cpu::for_each_task(context, ceil_div(count, run),
                     [&](std::int64_t i, int /*worker*/) { std::sort(from + start(i), from + start(i + 1), order); });
  for (; run < count; run *= 2, std::swap(from, to)) {
    cpu::for_each_task(context, (count - 1) / (2 * run) + 1, [&](std::int64_t pair, int /*worker*/) {
      const std::int64_t first = start(2 * pair), middle = start(2 * pair + 1);
      std::merge(from + first, from + middle, from + middle, from + start(2 * pair + 2), to + first, order);
    });
  }
}

template <class T>
class Sampler {
 public:
  Sampler(const Plan<T>& plan, const Sampling& job, int cloud)
      : plan_(plan), job_(job), cloud_(cloud), range_(plan.tree.range_of(cloud)) {}

  void run() {
    bool any_left = range_.first < range_.end;
    for (std::int64_t i = job_.end_of(cloud_ - 1); i < job_.end_of(cloud_); ++i) {
      const Key largest = any_left ? update(plan_.tree.shape.levels - 1, 0) : kNoClaim;
      job_.out[i] = index_in(largest);
      any_left = largest != kNoClaim;
      if (any_left) sample_.take(largest, plan_.points);
    }
  }

 private:
  // Lowers the claims under a node, or at level -1 in a leaf, and returns the largest.
  Key update(int level, int number) const {
    const int shift = shift_of(level);
    const int first = std::max(number * kFanOut, range_.first >> shift);
    const int last = std::min(number * kFanOut + kFanOut - 1, (range_.end - 1) >> shift);
    Key largest = kNoClaim;
    for (int child = first; child <= last; ++child) {
      if (level < 0) {
        largest = std::max(largest, sample_.lower(plan_.tree, child, job_.claims[child]));
        continue;
      }
      Key& of_child = job_.largest[level][std::int64_t{child} + cloud_];
      if (sample_.reaches(plan_.tree.node(level, number), child % kFanOut, of_child))
        of_child = update(level - 1, child);
      largest = std::max(largest, of_child);
    }
    return largest;
  }

  const Plan<T>& plan_;
  const Sampling& job_;
  const int cloud_;
  const Range range_;
  Sample<T> sample_;
};

template <class T>
void run(const Plan<T>& plan, const Context& context) {
  const Tree<T>& tree = plan.tree;
  sort_points(plan, context);
  for (int level = 0; level < tree.shape.levels; ++level) {
    for_each(context, tree.shape.nodes(level) * kFanOut, [&](int child) { tree.build(level, child); });
  }
  if (const auto* search = std::get_if<Search>(&plan.job)) {
    return for_each(context, search->queries.count(), [&](int query) { find_nearest(tree, *search, query); });
  }
  const auto& job = std::get<Sampling>(plan.job);
  cpu::for_each_task(context, job.clouds(),
                     [&](std::int64_t cloud, int /*worker*/) { Sampler<T>(plan, job, cloud).run(); });
}

}  // namespace

template <>
void cpu_run<Family::SIDELONG_FAMILY>(const Plan<float>& plan, const Context& context) {
  run(plan, context);
}

template <>
void cpu_run<Family::SIDELONG_FAMILY>(const Plan<double>& plan, const Context& context) {
  run(plan, context);
}

}  // namespace sidelong::neighbors
