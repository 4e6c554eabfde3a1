// Kernels move 16 bytes at a time along a tensor's last axis. A tensor that does not allow this goes through an aligned
// copy in the workspace.
#pragma once

#include <vector>

#include "core/workspace.h"
#include "cuda/device.h"

namespace sidelong::cuda {

// The padding of the copy's last axis is counted in its shape, and is zero after copy_in.
struct Staged {
  Strided<5> original;
  Strided<5> aligned;
};

// A contiguous tensor shaped like `tensor`, whose last axis is padded to a multiple of 8 elements.
Strided<5> aligned_like(const Strided<5>& tensor, WorkspaceLayout& workspace);

// If the tensor needs a copy, points it at one and adds that to `copies`.
void stage(Strided<5>& tensor, std::vector<Staged>& copies, WorkspaceLayout& workspace);

void copy_in(const Staged& tensor, const Queue& queue);
void copy_out(const Staged& tensor, const Queue& queue);

}  // namespace sidelong::cuda
