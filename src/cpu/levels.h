#pragma once

#include "common/hardware.h"

namespace sidelong::cpu {

// Calls call.operator()<level>(), to reach the copy of a kernel that was compiled for that level.
template <class Call>
void at_level([[maybe_unused]] Kernel level, const Call& call) {
#ifdef __x86_64__
  if (level == Kernel::kAvx512) return call.template operator()<Kernel::kAvx512>();
  if (level == Kernel::kAvx2) return call.template operator()<Kernel::kAvx2>();
#endif
  call.template operator()<Kernel::kBaseline>();
}

}  // namespace sidelong::cpu
