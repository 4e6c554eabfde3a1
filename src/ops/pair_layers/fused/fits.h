// Which calls the fused kernels take.
#pragma once

#include "core/hardware.h"
#include "ops/pair_layers/problem.h"

namespace sidelong::layers {

// From those of the problem's tensors that are present, so a pass with an unusual output may not fit where its inputs
// do.
bool fits_fused_kernels(const Problem& problem, const Hardware& hardware);

// Whether FloatBias takes the call.
bool fits_float_bias(const Problem& problem);

// A tile lies within a row, and the transition does not care where rows end. So this joins them, wherever all the
// tensors allow it.
void lengthen_rows(Problem& problem);

}  // namespace sidelong::layers
