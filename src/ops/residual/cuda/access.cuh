#pragma once

#include "cuda/rows/row_views.cuh"
#include "cuda/rows/team.cuh"
#include "ops/residual/plan.h"

namespace sidelong::residual {

using cuda::Access, cuda::AnyOctet, cuda::kOctet, cuda::AnyRow, cuda::Team, cuda::Values;

// Calls visit(s, column) for those of this thread's Count octets that are inside the row.
template <int Count = kTeamOctets, class Visit>
SIDELONG_DEVICE void for_each_team_octet(int hidden, Visit visit) {
#pragma unroll
  for (int s = 0; s < Count; ++s) {
    if (const int column = static_cast<int>(s * blockDim.x + threadIdx.x) * kOctet; column < hidden) visit(s, column);
  }
}

}  // namespace sidelong::residual
