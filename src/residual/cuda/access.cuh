#pragma once

#include <algorithm>
#include <initializer_list>

#include "cuda/slots.cuh"
#include "cuda/team.cuh"
#include "residual/problem.h"

namespace sidelong::residual {

using cuda::Access, cuda::AnySlot, cuda::kSlot, cuda::Line, cuda::Team, cuda::Values;

// Whether a kernel may take Access::kAligned.
inline bool all_aligned(const Problem& p, const Terms& terms, std::initializer_list<const Rows*> others) {
  return p.hidden % kSlot == 0 && cuda::is_aligned(p.total) && cuda::is_aligned(p.weight) &&
         std::ranges::all_of(terms.all(), cuda::is_aligned, &Term::tensor) &&
         std::ranges::all_of(others, [](const Rows* tensor) { return cuda::is_aligned(*tensor); });
}

}  // namespace sidelong::residual
