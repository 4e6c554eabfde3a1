// The layers' own matrix product in float32. PyTorch's runs at half this one's rate on AMD processors with AVX-512.
#pragma once

#include <string_view>

#include "core/hardware.h"
#include "ops/pair_layers/matrix.h"

namespace sidelong::layers {

// c = a b, or c += a b. The rows of c are dense, and so are the rows or the columns of a and of b. None is empty.
struct Product {
  static constexpr std::string_view kName = "matrix_product";

  // A block of b has at most so many rows, and so many elements. It stays in L2 while all of a passes by.
  static constexpr int kDepth = 256;
  static constexpr int kBlockOfB = 192 * kDepth;
  // So many rows of a are copied at once, if they are not dense.
  static constexpr int kRowsOfA = 48;
  static constexpr int kRoom = kBlockOfB + kRowsOfA * kDepth;

  Matrix a, b, c;
  bool adds;
  float* room;  // kRoom floats
};

// On the calling thread.
template <Family Level>
void multiply_on_cpu(const Product& product);

}  // namespace sidelong::layers
