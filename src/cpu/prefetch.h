#pragma once

#include <algorithm>
#include <cstdint>

#include "core/strided.h"

namespace sidelong::cpu::SIDELONG_LEVEL {

// Brings matrices from memory to L2 a few rows at a time, between pieces of arithmetic that hide the wait.
class Prefetcher {
 public:
  void clear() { count_ = current_ = byte_ = 0; }

  // Queues a tensor's last two axes, from `offset`, if its rows are dense.
  void add(const Strided<5>& tensor, std::int64_t offset) {
    if (!tensor || tensor.stride[4] != 1 || count_ == kCapacity) return;
    const int size = size_of(tensor.type);
    queue_[count_++] = {static_cast<const char*>(tensor.data) + offset * size, tensor.stride[3] * size, tensor.shape[3],
                        tensor.shape[4] * size};
  }

  // Asks for one cache line of each of the next rows.
  [[gnu::always_inline]] void advance() {
    if (current_ == count_) return;
    Matrix& matrix = queue_[current_];
#pragma GCC unroll 8
    for (int row = 0; row < kRowsAtOnce; ++row) __builtin_prefetch(matrix.start + byte_ + row * matrix.step, 0, 2);
    byte_ += kLine;
    if (byte_ < matrix.bytes) return;
    byte_ = 0;
    matrix.start += kRowsAtOnce * matrix.step;
    matrix.rows -= kRowsAtOnce;
    if (matrix.rows <= 0) ++current_;
  }

 private:
  static constexpr int kCapacity = 10;
  static constexpr int kLine = 64;
  static constexpr int kRowsAtOnce = 8;  // fewer than the misses that a core can have in flight

  struct Matrix {
    const char* start;
    std::int64_t step;
    std::int64_t rows;
    std::int64_t bytes;
  };

  Matrix queue_[kCapacity] = {};
  int count_ = 0;
  int current_ = 0;
  int byte_ = 0;
};

}  // namespace sidelong::cpu::SIDELONG_LEVEL
