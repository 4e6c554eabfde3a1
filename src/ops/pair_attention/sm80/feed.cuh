// One thread's share of the copies into the stages. Working its addresses out anew for each stage would take nearly
// as many instructions as the stage's scores do, so they are kept in registers and moved along.
#pragma once

#include "cuda/arch/async_copy.cuh"
#include "cuda/arch/compiler.cuh"
#include "ops/pair_attention/sm80/parameters.cuh"

namespace sidelong::pair::sm80 {

using cuda::commit_copies, cuda::copy_chunk, cuda::kChunk, cuda::kept_in_register, cuda::wait_for_copies;

// A thread has the same chunk of every few lines of a tile.
class Feed {
 public:
  // `corner` starts the first step's tile. From there, `lines` lines of `chunks` chunks are inside the tensor.
  SIDELONG_DEVICE Feed(const Copy& copy, const void* corner, int lines, int chunks) {
    const int line = static_cast<int>(threadIdx.x) >> copy.chunks_shift;
    const int chunk = static_cast<int>(threadIdx.x) - (line << copy.chunks_shift);
    from_ = kept_in_register(static_cast<const std::byte*>(corner) + line * copy.line_bytes + chunk * kChunk -
                             copy.step_bytes);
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

  // Moves on to the next step's tile, further down the lines or along them, and calls start(offset in the tile, source,
  // whether that is inside, whether the copy is wanted) for each round. Moving on afterwards would wait for the copies
  // to read their addresses.
  template <bool AlongLines, int Rounds, class Start>
  SIDELONG_DEVICE void advance(const Copy& copy, int rounds, Start start) {
    from_ += copy.step_bytes;
    const std::byte* from = from_;
    for_each_chunk<Rounds>(copy, rounds, [&](int to, int line, bool wanted) {
      start(to, from, line < lines_ && (!AlongLines || chunks_ > 0), wanted);
      from += copy.round_bytes;
    });
    if constexpr (AlongLines) {
      chunks_ -= 1 << copy.chunks_shift;
    } else {
      lines_ -= kStepTokens;
    }
  }

 private:
  const std::byte* from_;
  int to_;
  int lines_;
  int chunks_;
};

}  // namespace sidelong::pair::sm80
