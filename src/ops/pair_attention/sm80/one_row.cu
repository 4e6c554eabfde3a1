// The forward pass for a bias that serves one row. Memory and its latency bound it, so it is one launch, and the
// operands go straight from memory into registers. A block owns 32 queries, and its warps take 32 keys each in turn.
//
// A product's columns, and the axis that it sums over, may be in any order. They are ordered so that a lane has an
// octet of eight adjacent keys of the scores, and one of eight adjacent channels of everything else.
#include "ops/pair_attention/sm80/one_row.h"

#include "cuda/rows/row_views.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_attention/sm80/softmax.cuh"

namespace sidelong::pair::sm80 {
namespace {

using cuda::kFullWarp, cuda::kOctet, cuda::Octet;

constexpr int kDim = kOneRowDim;
constexpr int kMostWarps = kOneRowWarps;
constexpr int kQueries = kWarpSize;
constexpr int kQuads = kWarpSize / kQuad;
constexpr int kLaneQueries = kQueries / kQuads;  // a lane's query i is quad() + i * kQuads
constexpr int kMasksInFlight = 8;

SIDELONG_DEVICE int quad() { return lane() / kQuad; }
SIDELONG_DEVICE int octet_start() { return lane() % kQuad * kOctet; }

// Where a lane's scores, or sums, have element c of an octet.
SIDELONG_DEVICE constexpr int position(int side, int c) { return c / 2 * 4 + side * 2 + c % 2; }

struct Scales {
  float inverse;
  float log2e;  // times the scale
};

struct Place {
  int batch, head, query;
};

// One head of a tensor, as [lines][columns], whose lines are less than 2^32 elements apart. Past its ends it repeats
// its last line and its last octet, which is cheaper than zeros.
template <class T>
class Matrix {
 public:
  SIDELONG_DEVICE Matrix(const Tensor& tensor, const Place& at, int column = 0)
      : tensor_(tensor),
        data_(cuda::computed_once(
            tensor.at<T>(tensor.shape[0] > 1 ? at.batch : 0, 0, tensor.shape[2] > 1 ? at.head : 0) + inside(column))) {}

  SIDELONG_DEVICE const T* operator[](int line) const {
    const unsigned last = min(line, static_cast<int>(tensor_.shape[3]) - 1);
    return data_ + std::uint64_t{last} * static_cast<unsigned>(tensor_.stride[3]);
  }
  SIDELONG_DEVICE unsigned inside(int column) const { return min(column, static_cast<int>(tensor_.shape[4]) - kOctet); }

 private:
  const Tensor& tensor_;
  const T* data_;
};

template <class T>
SIDELONG_DEVICE Octet<T> read(const T* at) {
  Octet<T> octet;
  cuda::load_words<sizeof(T), cuda::Access::kAligned>(octet.words, at, 1, kOctet);
  return octet;
}

template <class T>
SIDELONG_DEVICE Octet<T> read_ahead(const T* at) {
  Octet<T> octet;
#pragma unroll
  for (int i = 0; i < sizeof(octet) / kChunk; ++i) {
    const uint4 vector = cuda::load_and_read_ahead(reinterpret_cast<const uint4*>(at) + i);
    std::uint32_t* words = octet.words + 4 * i;
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
  }
  return octet;
}

template <class T>
SIDELONG_DEVICE float largest_magnitude_of(const Octet<T> (&octets)[kLaneQueries]) {
  LargestMagnitude<T> largest;
#pragma unroll
  for (const Octet<T>& octet : octets) {
#pragma unroll
    for (const std::uint32_t& word : octet.words) largest.add(word);
  }
  return largest.value();
}

struct alignas(16) WarpMemory {
  float masks[kMasksInFlight][kStepTokens];  // of its next steps, over the scale
  // What it has found for the block's queries over its keys. Padded against bank conflicts.
  float out[kQueries][kDim + 4];
  float row_max[kQueries];
  float sum[kQueries];
  float offsets[kQueries];  // of the bias and the mask, if it has any key
};

// A warp's part of the keys.
template <class C, class Bias>
class KeysOfWarp {
  using T = typename C::T;

 public:
  SIDELONG_DEVICE KeysOfWarp(const Problem& p, const Scales& scales, const Place& at, WarpMemory& memory)
      : p_(p),
        scales_(scales),
        at_(at),
        memory_(memory),
        bias_(p.pair_bias, at),
        k_(p.k, at, octet_start()),
        v_(p.v, at, octet_start()) {}

  // The steps begin at `first`, `first + stride` and so on.
  SIDELONG_DEVICE void run(int first, int stride) {
    Octet<T> k[kQuad], v[kQuad];
    read_bias(first);
    read_tokens(k, v, first);
    const Matrix<T> q(p_.q, at_, octet_start());
#pragma unroll
    for (int i = 0; i < kLaneQueries; ++i) q_[i] = octet_start() < p_.dim ? read(q[query(i)]) : Octet<T>{};
    mask_offset_ = find_mask_offset(p_, at_.batch, 0);
    put_masks(first, stride);
    for (unsigned step = 0; first < keys();) {
      Scores x[2];
      start_logits(x, read(&memory_.masks[step % kMasksInFlight][octet_start()]));
      first += stride;
      read_bias(first);
#pragma unroll
      for (int half = 0; half < 2; ++half) add_dot(x[half], q_[2 * half], q_[2 * half + 1], k);
      typename C::Weights weights[2];
      weigh(weights, x, step == 0);
      add_weighted(weights, v);
      if (first >= keys()) break;
      read_tokens(k, v, first);
      if (++step % kMasksInFlight == 0) put_masks(first, stride);
    }
    put_results();
  }

 private:
  SIDELONG_DEVICE int keys() const { return static_cast<int>(p_.keys); }
  SIDELONG_DEVICE int query(int i) const { return at_.query + quad() + i * kQuads; }

  SIDELONG_DEVICE void read_bias(int first) {
    if (!p_.pair_bias || first >= keys()) return;
#pragma unroll
    for (int i = 0; i < kLaneQueries; ++i)
      bias_octets_[i] = read_ahead(bias_[query(i)] + bias_.inside(first + octet_start()));
  }

  SIDELONG_DEVICE void read_tokens(Octet<T> (&k)[kQuad], Octet<T> (&v)[kQuad], int first) const {
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      const int key = first + quad() / 2 * kOctet + 2 * j + quad() % 2;  // column quad() of the product j
      k[j] = read(k_[key]), v[j] = read(v_[key]);
    }
  }

  SIDELONG_DEVICE void put_masks(int first, int stride) const {
    float masks[kMasksInFlight];
    read_masks(masks, p_, at_.batch, 0, first + lane(), stride);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kMasksInFlight; ++i) {
      memory_.masks[i][lane()] = floor_finite(masks[i] - mask_offset_) * scales_.inverse;
    }
    __syncwarp();
  }

  // The bias and the mask, less their offsets and over the scale.
  SIDELONG_DEVICE void start_logits(Scores (&x)[2], const Octet<float>& masks) {
    const auto start = [&](int i, auto value_of) {
#pragma unroll
      for (int c = 0; c < kOctet; ++c) {
        x[i / 2][position(i % 2, c)] = fmaf(value_of(bias_octets_[i][c]), scales_.inverse, masks[c]);
      }
    };
    if (__builtin_expect(__all_sync(kFullWarp, largest_magnitude_of(bias_octets_) <= kLargeBias), 1)) {
#pragma unroll
      for (int i = 0; i < kLaneQueries; ++i) start(i, [](float value) { return value; });
      return;
    }
    if (!has_bias_offset_) {  // a line that has one is low all along, so every warp finds it in its first step
      const std::int64_t line = bias_[at_.query + lane()] - static_cast<const Bias*>(p_.pair_bias.data);
      bias_offset_ = find_own_bias_offset(p_, line, true);
      has_bias_offset_ = true;
    }
#pragma unroll
    for (int i = 0; i < kLaneQueries; ++i) {
      const float offset = __shfl_sync(kFullWarp, bias_offset_, quad() + i * kQuads);
      start(i, [=](float value) { return bound_bias(value - offset); });
    }
  }

  static SIDELONG_DEVICE void add_dot(Scores& x, const Octet<T>& upper, const Octet<T>& lower,
                                      const Octet<T> (&k)[kQuad]) {
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
      const Fragment a = {upper.words[w], lower.words[w], upper.words[w + 1], lower.words[w + 1]};
#pragma unroll
      for (int j = 0; j < kQuad; ++j) multiply_add<T>(x + 4 * j, a, k[j].words[w], k[j].words[w + 1]);
    }
  }

  SIDELONG_DEVICE void weigh(typename C::Weights (&weights)[2], Scores (&x)[2], bool first) {
    if (!first) {
      float2 added[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Scores copy;
        memcpy(copy, x[half], sizeof(copy));
        added[half] = softmax_[half].weigh_by_old_row_max(copy, scales_.log2e);
        weights[half] = C::round(copy);
      }
      const float most = fmaxf(fmaxf(added[0].x, added[0].y), fmaxf(added[1].x, added[1].y));
      if (__all_sync(kFullWarp, most <= kWeightLimit<T>))
        return softmax_[0].accept(added[0]), softmax_[1].accept(added[1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_[half].weigh_by_largest(x[half], scales_.log2e);
      weights[half] = C::round(x[half]);
    }
  }

  SIDELONG_DEVICE void add_weighted(const typename C::Weights (&weights)[2], const Octet<T> (&v)[kQuad]) {
#pragma unroll
    for (int j = 0; j < kQuad; j += 2) {
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const std::uint32_t b0 = transpose_matrix(v[j].words[w]), b1 = transpose_matrix(v[j + 1].words[w]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const std::uint32_t* words = weights[half].words + 2 * j;
          multiply_add<T>(softmax_[half].out + 4 * w, {words[0], words[1], words[2], words[3]}, b0, b1);
        }
      }
    }
  }

  SIDELONG_DEVICE void put_results() const {
    memory_.offsets[lane()] = bias_offset_ + mask_offset_;
#pragma unroll
    for (int i = 0; i < kLaneQueries; ++i) {
      const RunningSoftmax<C>& softmax = softmax_[i / 2];
      const int line = quad() + i * kQuads;
#pragma unroll
      for (int c = 0; c < kOctet; ++c) memory_.out[line][octet_start() + c] = softmax.out[position(i % 2, c)];
      const float sum = cuda::sum_across(softmax.sum[i % 2], kQuad);
      if (octet_start() == 0) memory_.row_max[line] = softmax.row_max[i % 2], memory_.sum[line] = sum;
    }
  }

  const Problem& p_;
  Scales scales_;
  Place at_;
  WarpMemory& memory_;
  Matrix<Bias> bias_;
  Matrix<T> k_, v_;
  Octet<T> q_[kLaneQueries];
  Octet<Bias> bias_octets_[kLaneQueries] = {};
  bool has_bias_offset_ = false;
  float mask_offset_ = 0;
  float bias_offset_ = 0;  // of the block's query lane()
  RunningSoftmax<C> softmax_[2];
};

// A quad adds up the warps' parts of the block's query `line`. Its first lane returns whether that needs the exact
// path.
template <class T>
SIDELONG_DEVICE bool merge(const Problem& p, const Place& at, const WarpMemory* parts, int warps, int line) {
  const int query = at.query + line;
  if (query >= p.queries || octet_start() >= p.dim) return false;
  const auto octet_of = [&](const Tensor& tensor) { return tensor.at<T>(at.batch, 0, at.head, query) + octet_start(); };
  float row_max = kLowestRowMax;
#pragma unroll
  for (int w = 0; w < kMostWarps; ++w) row_max = w < warps ? fmaxf(row_max, parts[w].row_max[line]) : row_max;
  float sum = 0;
  cuda::Values out = {};
#pragma unroll
  for (int w = 0; w < kMostWarps; ++w) {
    if (w >= warps) break;
    const float factor = cuda::fast_exp2(parts[w].row_max[line] - row_max);
    const Octet<float> part = read(&parts[w].out[line][octet_start()]);
    sum += factor * parts[w].sum[line];
#pragma unroll
    for (int c = 0; c < kOctet; ++c) out[c] += factor * part[c];
  }
  const float inverse = sum == 0 ? 0 : cuda::fast_reciprocal(sum);
#pragma unroll
  for (float& each : out) each *= inverse;
  if (p.gate) {
    const Octet<T> gate = read(octet_of(p.gate));
#pragma unroll
    for (int c = 0; c < kOctet; ++c) out[c] *= cuda::sigmoid(gate[c]);
  }
  cuda::TypedRow<T, cuda::Access::kAligned>{octet_of(p.out), 1}.store(out, 0);
  if (octet_start() > 0) return false;
  write_lse(p, at.batch, 0, at.head, query, kLn2 * (row_max + __log2f(sum)), 0,
            [=](const auto&...) { return parts[0].offsets[line]; });
  return needs_exact_path<T>(kLn2 * row_max, sum);
}

template <Arithmetic A, class Bias>
__global__ __launch_bounds__(kMostWarps* kWarpSize, 3) void one_row_kernel(const __grid_constant__ Problem p,
                                                                           const Scales scales) {
  using C = Products<A, kDim>;
  extern __shared__ WarpMemory parts[];
  const unsigned query_blocks = ceil_div(static_cast<int>(p.queries), kQueries);
  const unsigned plane = blockIdx.x / query_blocks;
  const auto heads = static_cast<unsigned>(p.heads);
  const Place at{static_cast<int>(plane / heads), static_cast<int>(plane % heads),
                 static_cast<int>(blockIdx.x % query_blocks) * kQueries};
  const auto warps = static_cast<int>(blockDim.x / kWarpSize);
  const int warp = __shfl_sync(kFullWarp, static_cast<int>(threadIdx.x / kWarpSize), 0);

  KeysOfWarp<C, Bias>(p, scales, at, parts[warp]).run(warp * kStepTokens, warps * kStepTokens);
  __syncthreads();
#pragma unroll 1
  for (int line = static_cast<int>(threadIdx.x / kQuad); line < kQueries; line += warps * kQuads) {
    const bool large = merge<typename C::T>(p, at, parts, warps, line);
    redo_exactly<typename C::T>(p, {at.batch, 0, at.head, at.query + line}, large);
  }
}

template <Arithmetic A>
void launch_for_bias(const Problem& p, int warps, const cuda::Queue& queue) {
  const cuda::Grid grid{p.batch * p.heads * ceil_div(p.queries, kQueries), warps * kWarpSize,
                        warps * static_cast<int>(sizeof(WarpMemory))};
  const bool wide = p.pair_bias && p.pair_bias.type == DataType::kFloat32;
  const float scale = logit_scale(p.scale);
  cuda::launch(wide ? one_row_kernel<A, float> : one_row_kernel<A, typename Products<A, kDim>::T>, grid, queue, p,
               Scales{1 / scale, scale * kLog2e});
}

}  // namespace

void forward_one_row(const Problem& problem, int warps, const cuda::Queue& queue) {
  const bool half = problem.q.type == DataType::kFloat16;
  (half ? launch_for_bias<Arithmetic::kHalf> : launch_for_bias<Arithmetic::kBFloat16>)(problem, warps, queue);
}

}  // namespace sidelong::pair::sm80
