// Kernels move 16 bytes at a time along a tensor's last axis. A tensor that does not allow this goes through
// an aligned copy in the workspace.
#pragma once

#include <array>

#include "common/arena.h"
#include "cuda/device.h"

namespace sidelong::cuda {

// A contiguous tensor shaped like `tensor`, whose last axis is padded to a multiple of 8 elements.
Strided aligned_like(const Strided& tensor, Arena& arena);

class Staged {
 public:
  Staged() = default;
  Staged(const Strided& tensor, Arena& arena);

  // What kernels use. The padding of the last axis is counted in its shape, and is zero after copy_in.
  const Strided& view() const { return view_; }

  // Both do nothing for a tensor that is used in place.
  void copy_in(const Queue& queue) const;
  void copy_out(const Queue& queue) const;

 private:
  Strided original_;
  Strided view_;
  bool copied_ = false;
};

// Points each tensor at its aligned copy, if it needs one.
template <class... Tensors>
std::array<Staged, sizeof...(Tensors)> stage(Arena& arena, Tensors&... tensors) {
  const auto one = [&arena](Strided& tensor) {
    const Staged staged(tensor, arena);
    tensor = staged.view();
    return staged;
  };
  return {one(tensors)...};
}

}  // namespace sidelong::cuda
