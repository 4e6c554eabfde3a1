// Vectors of float32, as wide as the level that this file is compiled for.
//
// A source that includes this header is compiled once for each level, with SIDELONG_LEVEL naming the level.
// All that it defines goes in a namespace of that name, so that the linker keeps the copies apart.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "cpu/level.h"

namespace sidelong::cpu::SIDELONG_LEVEL {

inline constexpr int kLanes = lanes_of(Family::SIDELONG_FAMILY);
inline constexpr int kVectorRegisters = kLanes == 16 ? 32 : 16;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Bits = std::uint32_t __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector splat(float x) { return x - Vector{}; }

inline Vector load(const float* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Vector x) { std::memcpy(to, &x, sizeof x); }

// Returns `known` where `x` is NaN.
inline Vector max(Vector x, Vector known) { return x > known ? x : known; }

inline Bits lane_numbers() {
  return []<unsigned... Lane>(std::integer_sequence<unsigned, Lane...>) {
    return Bits{Lane...};
  }(std::make_integer_sequence<unsigned, kLanes>());
}

// As a tree: a short row has only a few vectors, so a chain of additions would take most of its time.
template <int Distance = kLanes / 2>
float sum_lanes(Vector x) {
  x += [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (Distance > 1) return sum_lanes<Distance / 2>(x);
  return x[0];
}

inline float max_lanes(Vector x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

// Adding it rounds a number to a whole one, and leaves that in the low bits as a biased exponent.
inline constexpr float kExponentRounder = 0x1.8p23F + 127;

inline Vector power_of_two(Vector rounded) { return std::bit_cast<Vector>(std::bit_cast<Bits>(rounded) << 23); }

// e^x for x up to 88, to about one unit in the last place. NaN stays NaN. Results below 2^-100 are zero,
// which keeps their products clear of subnormal numbers, on which some processors are a hundred times slower.
inline Vector exp(Vector x) {
  const Vector rounded = x * kLog2e + kExponentRounder;
  const Vector n = rounded - kExponentRounder;
  const Vector r = x - n * 0x1.62ep-1F - n * 0x1.0bfbe8p-15F;  // ln 2 in two parts; the first product is exact
  // A minimax polynomial for |r| <= ln(2) / 2.
  Vector y = r * 0.00138144672F + 0.00836878084F;
  y = y * r + 0.0416683927F;
  y = y * r + 0.166665196F;
  y = y * r + 0.49999994F;
  y = y * r + 1;
  y = y * r + 1;
  y *= power_of_two(rounded);
  return x < -100 * kLn2 ? Vector{} : y;
}

inline Vector sigmoid(Vector x) {
  const Vector small = exp(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (1 + small);
}

// To a few units in the last place.
inline Vector tanh(Vector x) {
  const Vector size = x < 0 ? -x : x;
  const Vector decay = exp(-2 * size);
  const Vector far = (1 - decay) / (1 + decay);
  // Near zero that difference cancels, and Lambert's continued fraction takes over.
  const Vector square = x * x;
  const Vector near = x * (945 + square * (105 + square)) / (945 + square * (420 + square * 15));
  return size < 0.5F ? near : x < 0 ? -far : far;
}

}  // namespace sidelong::cpu::SIDELONG_LEVEL
