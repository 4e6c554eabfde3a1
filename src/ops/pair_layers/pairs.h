// How the pairs of `z` become the rows of a matrix.
//
// A band is some consecutive rows of z, the same in every entry of the batch. Its pairs are numbered by batch, row and
// column. The multiplication pads the rows and the columns, so some numbers are pads. A strip is a range of these
// numbers: the pairs that go through a chain of kernels together, and that the chain's temporaries have room for.
#pragma once

#include "core/rows.h"
#include "ops/pair_layers/matrix.h"

namespace sidelong::layers {

using PairTensor = Strided<4>;  // [batch, rows, columns, channels]; a mask has one channel

struct Band {
  std::int64_t batch = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;     // pads included
  std::int64_t columns = 0;  // likewise

  std::int64_t pairs() const { return batch * rows * columns; }
};

struct Position {
  std::int64_t batch, row, column;
  bool is_real;

  // Absent at a pad.
  SIDELONG_HOST_DEVICE Line in(const PairTensor& tensor) const {
    void* data = is_real ? element_address(tensor, tensor.offset(batch, row, column)) : nullptr;
    return {data, tensor.type, {tensor.shape[3]}, {tensor.stride[3]}};
  }
};

// The pairs of one strip.
class Pairs {
 public:
  Pairs(const PairTensor& z, const Band& band, std::int64_t first, std::int64_t count)
      : first_(first),
        count_(count),
        first_row_(band.first_row),
        real_rows_(z.shape[1]),
        real_columns_(z.shape[2]),
        rows_(band.rows),
        columns_(band.columns) {}

  std::int64_t first() const { return first_; }
  SIDELONG_HOST_DEVICE std::int64_t count() const { return count_; }

  SIDELONG_HOST_DEVICE Position operator[](std::int64_t index) const {
    std::int64_t rest = first_ + index;
    const std::int64_t column = columns_.divide(rest);
    const std::int64_t row = first_row_ + rows_.divide(rest);
    return {rest, row, column, index < count_ && row < real_rows_ && column < real_columns_};
  }

 private:
  std::int64_t first_, count_, first_row_, real_rows_, real_columns_;
  Divisor rows_, columns_;
};

}  // namespace sidelong::layers
