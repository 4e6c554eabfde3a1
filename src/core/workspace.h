// A plan lays the workspace out before there is one. It holds placeholders where the pointers will be, and a run
// replaces them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/arithmetic.h"
#include "sidelong/core.h"

namespace sidelong {

inline constexpr int kWorkspaceAlignment = 256;

// A placeholder is an offset plus this. No address has the bit, so one that is used by mistake faults at once.
inline constexpr std::uintptr_t kPlaceholderBit = std::uintptr_t{1} << 62;

// NOLINTBEGIN(performance-no-int-to-ptr)
class WorkspaceLayout {
 public:
  // A placeholder for `count` elements. It is as aligned as they will be, and may be offset like a pointer.
  template <class T>
  T* reserve(std::int64_t count) {
    const std::uintptr_t placeholder = kPlaceholderBit + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kWorkspaceAlignment);
    return reinterpret_cast<T*>(placeholder);
  }

  // Of a workspace that holds every piece, however it is aligned.
  std::size_t bytes() const { return used_ == 0 ? 0 : used_ + kWorkspaceAlignment; }

 private:
  std::size_t used_ = 0;
};

// The workspace of one run.
class Scratch {
 public:
  explicit Scratch(Workspace workspace)
      : start_(round_up(reinterpret_cast<std::uintptr_t>(workspace.data()), kWorkspaceAlignment)) {}

  // Replaces each placeholder with its address, and leaves any other pointer alone. A piece is a pointer, or has one
  // called `data`.
  template <class... Pieces>
  void locate(Pieces&... pieces) const {
    (locate_one(pieces), ...);
  }

 private:
  template <class Piece>
  void locate_one(Piece& piece) const {
    if constexpr (!std::is_pointer_v<Piece>) {
      locate_one(piece.data);
    } else if (const auto bits = reinterpret_cast<std::uintptr_t>(piece); (bits & kPlaceholderBit) != 0) {
      piece = reinterpret_cast<Piece>(bits - kPlaceholderBit + start_);
    }
  }

  std::uintptr_t start_;
};
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace sidelong
