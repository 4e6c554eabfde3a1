#pragma once

#include <cstddef>
#include <cstdint>

#include "common/arithmetic.h"

namespace sidelong {

// Hands out pieces of a workspace. The code that lays a workspace out also measures it: it runs once on an
// arena with no memory behind it, whose pointers are valid for comparison only.
class Arena {
 public:
  static constexpr int kAlignment = 256;

  Arena() = default;
  explicit Arena(void* memory) : start_(round_up(reinterpret_cast<std::uintptr_t>(memory), kAlignment)) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t address = start_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  // The size of a workspace that holds every piece taken, however it is aligned.
  std::size_t required() const { return used_ == 0 ? 0 : used_ + kAlignment; }

 private:
  std::uintptr_t start_ = kAlignment;
  std::size_t used_ = 0;
};

}  // namespace sidelong
