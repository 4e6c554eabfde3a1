#pragma once

#include <string_view>

#include "common/hardware.h"
#include "pair_attention/problem.h"

namespace sidelong::pair {

// The kernel family for a problem, from its shapes and types alone. Throws, naming what is missing, if there
// is none or if `forced` cannot run it.
Kernel choose_kernel(const Problem& problem, const Hardware& hardware, std::string_view forced);

}  // namespace sidelong::pair
