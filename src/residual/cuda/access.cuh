#pragma once

#include <algorithm>
#include <initializer_list>

#include "cuda/slots.cuh"
#include "cuda/team.cuh"
#include "residual/problem.h"

namespace sidelong::residual {

using cuda::Access, cuda::AnySlot, cuda::kSlot, cuda::Line, cuda::Team, cuda::Values;

// The slots of a row that each thread of a norm's team takes. In float32 they fill 128 KB a multiprocessor.
inline constexpr int kTeamSlots = 4;

// Calls visit(s, column) for those of them that are inside the row.
template <class Visit>
SIDELONG_DEVICE void for_each_team_slot(int hidden, Visit visit) {
#pragma unroll
  for (int s = 0; s < kTeamSlots; ++s) {
    if (const int column = static_cast<int>(s * blockDim.x + threadIdx.x) * kSlot; column < hidden) visit(s, column);
  }
}

// Whether a row fits one block's team, and the total and those of `others` that exist have one 16-bit type.
inline bool is_narrow(const Problem& p, std::initializer_list<const Rows*> others) {
  return p.hidden <= cuda::kMaxTeamThreads * kTeamSlots * kSlot && p.total.type != DataType::kFloat32 &&
         std::ranges::all_of(others, [&p](const Rows* tensor) { return !*tensor || tensor->type == p.total.type; });
}

// Whether a kernel may take Access::kAligned.
inline bool all_aligned(const Problem& p, const Terms& terms, std::initializer_list<const Rows*> others) {
  return p.hidden % kSlot == 0 && cuda::is_aligned(p.total) && cuda::is_aligned(p.weight) &&
         std::ranges::all_of(terms.all(), cuda::is_aligned, &Term::tensor) &&
         std::ranges::all_of(others, [](const Rows* tensor) { return cuda::is_aligned(*tensor); });
}

}  // namespace sidelong::residual
