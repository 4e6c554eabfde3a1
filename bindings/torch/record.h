// The lists behind sidelong.record_kernels. They serve all threads, since autograd runs a backward pass on its own.
#pragma once

#include "sidelong/core.h"

namespace sidelong::adapter {

bool is_recording();

// Returns the plan to run, having added to each open record the kernels that it asks about.
Plan plan_and_record(Context context, const std::function<Plan(const Context&)>& plan_for);

}  // namespace sidelong::adapter
