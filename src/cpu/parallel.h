#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "sidelong/core.h"

namespace sidelong::cpu {

// Less work than this, in elements, stays on the calling thread. Waking the others would take longer, and in a forked
// child, whose OpenMP threads are gone, it would never end. PyTorch draws the line at the same size.
inline constexpr std::int64_t kSmallestTask = 1 << 15;

// How many workers share `tasks` tasks.
inline int count_workers(int threads, std::int64_t tasks) {
  return static_cast<int>(std::max<std::int64_t>(1, std::min<std::int64_t>(threads, tasks)));
}

// Calls run(task, worker) for every task. Workers take tasks as they become free, and no two threads have the
// same worker number, so it may index scratch memory.
template <class Run>
void for_each_task(const Context& context, std::int64_t tasks, const Run& run) {
  std::atomic<std::int64_t> next = 0;
  const auto work = [&](int worker) {
    for (std::int64_t task = next++; task < tasks; task = next++) run(task, worker);
  };
  if (const int workers = count_workers(context.threads, tasks); workers > 1) {
    context.parallel_for(workers, std::cref(work));
  } else {
    work(0);
  }
}

}  // namespace sidelong::cpu
