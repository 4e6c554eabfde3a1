// A warpgroup's inputs. The TMA copies them into a ring, in the order of the kernel's reads, as far ahead as the ring
// allows. A slot is 64 lines of 128 bytes, swizzled:
//
//   rows     a line for each pair, with a panel of 16-bit channels or a unit of float32 ones
//   planes   a line for each channel of a panel, in the order of the tensor cores' columns, with the 64 pairs
//
// A pair tensor reads as zeros past its ends. A tile that ends its row early takes other pairs from a matrix or from
// planes, and nothing is stored for those.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/arch/warpgroup.cuh"
#include "cuda/pipeline/ring.cuh"
#include "ops/pair_layers/fused/tile.cuh"

namespace sidelong::layers::sm90 {

inline constexpr int kLineBytes = 128, kSlotBytes = kTilePairs * kLineBytes;
inline constexpr int kBarrierBytes = 1024;  // they come first, and the swizzle needs this alignment after them

using Slots = cuda::Ring<cuda::kGivenSlots>;

// A matrix of 16 bits, for boxes that fill a slot.
inline CUtensorMap map_of(const Matrix& m) {
  const Strided<5> view{m.data, m.type, {1, 1, 1, m.shape[0], m.shape[1]}, {0, 0, 0, m.stride[0], 1}};
  return cuda::make_tensor_map(view, cuda::Box{1, kTilePairs, kPanel});
}

// The copies for a tile, as `list_inputs` gives them.
class InputList {
 public:
  void rows(const PairTensor& t) { add_pairs(t, 0, static_cast<int>(t.shape[3])); }
  void panel(const PairTensor& t, int first) { add_pairs(t, first, kPanel); }

  void rows(const Matrix& m) {
    if (m) add(&m, Layout::kMatrix, 0, m.shape[1] / kPanel, [&] { return map_of(m); });
  }

  void panel(const Matrix& m, int first) {
    add(&m, Layout::kMatrix, first / kPanel, 1, [&] { return map_of(m); });
  }

  void planes(const Matrix& m) {
    const std::int64_t step = m.stride[0];
    // A channel is 32 unit + 8 quad + 2 word + half; see channel_at.
    const Strided<5> view{m.data,
                          m.type,
                          {m.shape[0] / kUnit, 4, kQuad, 2, m.shape[1]},
                          {kUnit * step, 2 * step, kOctet * step, step, 1}};
    add(&m, Layout::kPlanes, 0, m.shape[0] / kPanel,
        [&] { return cuda::make_tensor_map(view, std::array{2, 4, kQuad, 2, kTilePairs}); });
  }

  // By one thread.
  SIDELONG_DEVICE void copy(const TilePlace& tile, Slots& slots, cuda::SharedAddress memory) const {
#pragma unroll 1
    for (int i = 0; i < run_count_; ++i) {
      const Run run = runs_[i];
      const bool is_planes = run.layout == Layout::kPlanes, is_pairs = run.layout == Layout::kPairs;
#pragma unroll 1
      for (int box = run.first; box < run.first + run.boxes; ++box, slots.advance()) {
        const int at[] = {is_planes ? 2 * box : 0, is_pairs ? tile.batch : 0, is_pairs ? tile.row : 0,
                          is_pairs    ? tile.column
                          : is_planes ? 0
                                      : tile.pair,
                          is_planes ? tile.pair : box * kPanel};
        slots.claim(kSlotBytes);
        cuda::load_box(memory + slots.slot * kSlotBytes, maps_[run.map], at, slots.full());
      }
    }
  }

 private:
  enum class Layout : std::uint8_t { kPairs, kMatrix, kPlanes };

  // Consecutive boxes along one tensor's channels.
  struct Run {
    Layout layout;
    std::uint8_t map, first, boxes;
  };

  static constexpr int kMostMaps = 5, kMostRuns = 2 * (4 + kMostFusedHidden / kPanel);

  // The TMA takes a float32 as two elements.
  void add_pairs(const PairTensor& t, int first, int channels) {
    if (!t) return;
    const int k = size_of(t.type) / 2;
    const Strided<5> view{t.data,
                          t.type,
                          {1, t.shape[0], t.shape[1], t.shape[2], k * t.shape[3]},
                          {0, k * t.stride[0], k * t.stride[1], k * t.stride[2], 1}};
    add(&t, Layout::kPairs, k * first / kPanel, k * channels / kPanel,
        [&] { return cuda::make_tensor_map(view, cuda::Box{1, kTilePairs, kPanel}); });
  }

  template <class Make>
  void add(const void* tensor, Layout layout, int first, std::int64_t boxes, const Make& make_map) {
    const auto map = std::find(tensors_, tensors_ + map_count_, tensor) - tensors_;
    if (map == map_count_) tensors_[map] = tensor, maps_[map_count_++] = make_map();
    runs_[run_count_++] = {layout, static_cast<std::uint8_t>(map), static_cast<std::uint8_t>(first),
                           static_cast<std::uint8_t>(boxes)};
  }

  CUtensorMap maps_[kMostMaps];
  const void* tensors_[kMostMaps];
  Run runs_[kMostRuns];
  int map_count_ = 0, run_count_ = 0;
};

// An engine's reads. What is read is whatever comes next, so it takes nothing from its arguments but the type.
template <class T>
class Reader {
 public:
  SIDELONG_DEVICE Reader(const Slots& slots, cuda::SharedAddress memory, int warp)
      : slots_(slots), memory_(memory), warp_(warp) {}

  SIDELONG_DEVICE void read(PanelWords& words, const TileRows<T>& /*from*/, int /*first*/) {
    take_rows(cuda::lane() % kQuad, kQuad,
              [&](int side, int unit, uint4 bits) { set_words(words + unit * kUnitWords, side, bits); });
  }

  template <int Panels>
  SIDELONG_DEVICE void read(float* x, const TileRows<T>& from, int first) {
    if (from.is_float) {
#pragma unroll
      for (int unit = 0; unit < 2 * Panels; ++unit) {
        take_rows(cuda::lane() % kQuad * 2, 1,
                  [&](int side, int half, uint4 bits) { set_floats(x + unit * kUnitFloats, side, half, bits); });
      }
      return;
    }
#pragma unroll
    for (int p = 0; p < Panels; ++p) {
      PanelWords words;
      read(words, from, first);
#pragma unroll
      for (int i = 0; i < 2 * kUnitFloats; ++i) x[p * 2 * kUnitFloats + i] = widened<T>(words, i);
    }
  }

  SIDELONG_DEVICE void read(PanelWords& words, const TilePlanes& /*from*/, int /*first*/) {
    const int line = cuda::lane() / kQuad, byte = (warp_ * kWarpPairs + cuda::lane() % kQuad * 4) * sizeof(T);
    const cuda::SharedAddress at = acquire() + line * kLineBytes + (byte ^ line * cuda::kChunk);
    std::uint32_t loaded = 0;
#pragma unroll
    for (int i = 0; i < 2 * kUnitWords; i += 2) {
      const uint2 both = cuda::record_at<uint2>(at + i / 2 * kOctet * kLineBytes);
      words[i] = both.x, words[i + 1] = both.y, loaded |= both.x;
    }
    release(loaded);
#pragma unroll
    for (std::uint32_t& word : words) word = cuda::transpose_matrix(word);
  }

 private:
  SIDELONG_DEVICE cuda::SharedAddress acquire() const {
    slots_.wait_until_full();
    return memory_ + slots_.slot * kSlotBytes;
  }

  // Nothing orders a load from shared memory before the TMA's next write. So the arrival is made to depend on what was
  // loaded, through a zero that the compiler cannot see.
  SIDELONG_DEVICE void release(std::uint32_t loaded) {
    const unsigned zero = static_cast<unsigned>(slots_.count) >> 16;
    cuda::Barrier{slots_.empty().at + (loaded & zero)}.arrive(cuda::is_elected());
    slots_.advance();
  }

  // Calls use(side, i, bits) for the chunks `chunk + i * step`, with i = 0 and 1, of the thread's two lines.
  template <class Use>
  SIDELONG_DEVICE void take_rows(int chunk, int step, const Use& use) {
    const int line = warp_ * kWarpPairs + first_own_pair();
    const cuda::SharedAddress at = acquire() + line * kLineBytes + (chunk ^ line % 8) * cuda::kChunk;
    std::uint32_t loaded = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int side = i % 2;
      const uint4 bits = cuda::load_shared((at ^ (i / 2 * step ^ 2 * side) * cuda::kChunk) + 2 * side * kLineBytes);
      use(side, i / 2, bits), loaded |= bits.x;
    }
    release(loaded);
  }

  Slots slots_;
  cuda::SharedAddress memory_;
  int warp_;  // of the warpgroup
};

}  // namespace sidelong::layers::sm90
