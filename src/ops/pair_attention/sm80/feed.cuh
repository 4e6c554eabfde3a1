// One thread's share of the copies into the stages. Working its addresses out anew for each stage would take nearly
// as many instructions as the stage's scores do, so they are kept in registers and moved along.
#pragma once

#include "cuda/arch/async_copy.cuh"
#include "cuda/arch/compiler.cuh"
#include "ops/pair_attention/sm80/parameters.cuh"

namespace sidelong::pair::sm80 {

using cuda::commit_copies, cuda::copy_chunk, cuda::kChunk, cuda::kept_in_register, cuda::wait_for_copies;

// A thread has the same chunk of every few lines of a tile. Tensors whose tiles have one shape share a feed, which
// saves registers.
template <int Tensors>
class Feed {
 public:
  // Each of `corners` starts the first step's tile. From there, `lines` lines of `chunks` chunks are inside the tensor.
  SIDELONG_DEVICE Feed(const Copy* copies, const void* const (&corners)[Tensors], int lines, int chunks) {
    const Copy& copy = copies[0];
    const int line = static_cast<int>(threadIdx.x) >> copy.chunks_shift;
    const int chunk = static_cast<int>(threadIdx.x) - (line << copy.chunks_shift);
#pragma unroll
    for (int t = 0; t < Tensors; ++t) {
      from_[t] = kept_in_register(static_cast<const std::byte*>(corners[t]) + line * copies[t].line_bytes +
                                  chunk * kChunk - copies[t].step_bytes);
    }
    to_ = kept_in_register(line < copy.lines ? line * copy.pitch + chunk * kChunk : -1);
    lines_ = kept_in_register(chunk < chunks ? lines - line : 0);
    chunks_ = kept_in_register(chunks - chunk);
  }

  // Calls visit(offset in the tile, lines past the first, whether the tile has that line) for each round.
  template <int Rounds, class Visit>
  SIDELONG_DEVICE void for_each_chunk(const Copy& copy, int rounds, Visit visit) const {
#pragma unroll
    for (int round = 0; round < Rounds; ++round) {
      visit(to_ + round * copy.round_pitch, round * copy.round_lines, round < rounds && to_ >= 0);
    }
  }

  // Moves on to the next step's tiles, further down the lines or along them, and calls start(tensor, offset in the
  // tile, source, whether that is inside, whether the copy is wanted) for each round. Moving on afterwards would wait
  // for the copies to read their addresses.
  template <bool AlongLines, int Rounds, class Start>
  SIDELONG_DEVICE void advance(const Copy* copies, int rounds, Start start) {
#pragma unroll
    for (int t = 0; t < Tensors; ++t) {
      from_[t] += copies[t].step_bytes;
      const std::byte* from = from_[t];
      for_each_chunk<Rounds>(copies[0], rounds, [&](int to, int line, bool wanted) {
        start(t, to, from, line < lines_ && (!AlongLines || chunks_ > 0), wanted);
        from += copies[t].round_bytes;
      });
    }
    if constexpr (AlongLines) {
      chunks_ -= 1 << copies[0].chunks_shift;
    } else {
      lines_ -= kStepTokens;
    }
  }

 private:
  const std::byte* from_[Tensors];
  int to_;
  int lines_;
  int chunks_;
};

}  // namespace sidelong::pair::sm80
