#include "record.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "adapter.h"

namespace sidelong::adapter {
namespace {

struct Record {
  int described_gpu;    // or 0 for the kernels that run
  std::string kernels;  // one to a line
};

std::mutex lock;
std::map<std::int64_t, Record> open_records;
std::int64_t next_number = 0;
std::atomic<bool> any_open = false;

std::int64_t open_record(std::int64_t described_gpu) {
  const std::scoped_lock held(lock);
  open_records[next_number] = {static_cast<int>(described_gpu), ""};
  any_open = true;
  return next_number++;
}

std::string close_record(std::int64_t number) {
  const std::scoped_lock held(lock);
  std::string kernels = std::move(open_records.at(number).kernels);
  open_records.erase(number);
  any_open = !open_records.empty();
  return kernels;
}

}  // namespace

bool is_recording() { return any_open.load(std::memory_order_relaxed); }

Plan plan_and_record(Context context, const std::function<Plan(const Context&)>& plan_for) {
  const std::scoped_lock held(lock);
  Context described = context;
  // A forced family is then meant for the described GPU.
  if (std::ranges::any_of(open_records, [](const auto& entry) { return entry.second.described_gpu != 0; })) {
    context.kernel = {};
  }
  Plan plan = plan_for(context);
  for (auto& [number, record] : open_records) {
    described.described_gpu = record.described_gpu;
    for (const std::string& name : (record.described_gpu == 0 ? plan : plan_for(described)).kernels()) {
      record.kernels.append(name).append("\n");
    }
  }
  return plan;
}

STABLE_TORCH_LIBRARY_FRAGMENT(sidelong, m) {
  m.def("_open_record(int described_gpu) -> int");
  m.def("_close_record(int number) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(sidelong, CompositeExplicitAutograd, m) {
  m.impl("_open_record", TORCH_BOX(&open_record));
  m.impl("_close_record", TORCH_BOX(&close_record));
}

}  // namespace sidelong::adapter
