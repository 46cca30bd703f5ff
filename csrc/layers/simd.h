// Vectors of the width that this file is compiled for, in GCC's and Clang's portable syntax. The
// baseline is SSE2 on x86, and NEON on Arm.
//
// No file that includes this may call an inline function with external linkage, such as std::min:
// the linker could keep this build's copy, with instructions that the CPU lacks, for everyone.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <utility>

#include "kernels/low_precision.h"
#include "layers/loops.h"

#define SHOAL_INLINE __attribute__((always_inline))

namespace shoal::layers::SHOAL_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr float kInfinity = __builtin_inff();
constexpr Index kLine = 64;  // The bytes of a cache line.

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a < b ? b : a; }
constexpr Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }
constexpr Index size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

inline Vec splat(float value) { return value - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

// Contraction is off in the whole build, so only this fuses.
inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

template <int... kLane>
constexpr Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
constexpr Ints kLaneNumbers = lane_numbers(kEachLane);

inline Vec first_lanes(Vec values, Index count, float otherwise) {
  return kLaneNumbers < static_cast<std::int32_t>(count) ? values : splat(otherwise);
}

template <int kDistance, int... kLane>
Vec swap_lanes(Vec value, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class Combine>
float fold(Vec value, Combine combine) {
  value = combine(value, swap_lanes<kDistance>(value, kEachLane));
  if constexpr (kDistance > 1) return fold<kDistance / 2>(value, combine);
  return value[0];
}
inline float sum_of(Vec value) {
  return fold(value, [](Vec a, Vec b) { return a + b; });
}
inline float max_of(Vec value) {
  return fold(value, [](Vec a, Vec b) { return max(a, b); });
}

template <int kHalf, int... kLane>
Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
}

// Each perfect shuffle moves one bit of an element's row number to its column number.
SHOAL_INLINE inline void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int bit = 1; bit < kLanes; bit *= 2) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kEachLane);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Reads `bytes` of a vector, and leaves the rest 0.
template <class Vector>
SHOAL_INLINE inline Vector read(const void* from, Index bytes = sizeof(Vector)) {
  Vector whole;
  if (bytes == sizeof(Vector)) [[likely]] {
    __builtin_memcpy(&whole, from, sizeof(Vector));
    return whole;
  }
  Vector part{};
  __builtin_memcpy(&part, from, bytes);
  return part;
}

template <class Vector>
SHOAL_INLINE inline void write(void* to, Vector value, Index bytes = sizeof(Vector)) {
  if (bytes == sizeof(Vector)) [[likely]] {
    __builtin_memcpy(to, &value, sizeof(Vector));
  } else {
    const Vector part = value;
    __builtin_memcpy(to, &part, bytes);
  }
}

inline Bits widen(Halves halves) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)halves);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

SHOAL_INLINE inline Vec upcast(Halves halves, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) return (Vec)(widen(halves) << 16);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)halves);
#elif defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  Vec values;
  for (int i = 0; i < kLanes; ++i) values[i] = Float16{halves[i]}.upcast();
  return values;
#endif
}

SHOAL_INLINE inline Halves downcast(Vec values, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) {
    const Bits bits = (Bits)values, rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(values != values ? Bits{} + 0x7FC0 : rounded, Halves);
  }
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  Halves halves;
  for (int i = 0; i < kLanes; ++i) halves[i] = Float16::downcast(values[i]).bits;
  return halves;
#endif
}

// Contiguous elements of any dtype. Lanes past `count` are read as 0, and are not written.
struct Row {
  std::byte* data;
  Dtype dtype;

  Row(float* values) : data(reinterpret_cast<std::byte*>(values)), dtype(Dtype::kFloat32) {}
  Row(std::byte* start, Dtype type) : data(start), dtype(type) {}
  Row(const View& view, Index i = 0, Index j = 0, Index k = 0)
      : Row(view.data + i * view.stride[0] + j * view.stride[1] + k * view.stride[2], view.dtype) {}

  SHOAL_INLINE Vec load(Index at, Index count = kLanes) const {
    if (dtype == Dtype::kFloat32) return read<Vec>(data + 4 * at, 4 * count);
    return upcast(read<Halves>(data + 2 * at, 2 * count), dtype);
  }
  SHOAL_INLINE void store(Index at, Vec values, Index count = kLanes) const {
    if (dtype == Dtype::kFloat32) return write(data + 4 * at, values, 4 * count);
    write(data + 2 * at, downcast(values, dtype), 2 * count);
  }
};

// Calls `body(at, count)` for each vector of `length` elements. Only the last may be short.
template <class Body>
SHOAL_INLINE inline void for_lanes(Index length, Body body) {
  Index at = 0;
  for (; at + kLanes <= length; at += kLanes) body(at, kLanes);
  if (at < length) body(at, length - at);
}

// e^x as power * (1 + fraction), so that e^x - 1 is accurate too. Subnormal results are 0.
struct Exponential {
  Vec power, fraction;

  SHOAL_INLINE explicit Exponential(Vec x) {
    constexpr float kLowest = -87.33f, kHighest = 88.37f, kRounder = 0x1.8p23f;
    const Ints underflows = x < kLowest;
    x = underflows ? Vec{} : x > kHighest ? splat(kHighest) : x;
    const Vec shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
    // The first part of ln 2 is so short that its product is exact.
    const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2};
    Vec series = splat(1.f / 5040);
    for (const float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
    fraction = fma(series, r * r, r);
    power = underflows ? Vec{} : (Vec)(((Bits)shifted + 127) << 23);
  }
};

// It saturates at 2.4e38.
SHOAL_INLINE inline Vec exp(Vec x) {
  const Exponential e(x);
  return fma(e.power, e.fraction, e.power);
}

SHOAL_INLINE inline Vec tanh(Vec x) {
  const Exponential e(x + x);
  const Vec less_one = fma(e.power, e.fraction, e.power - 1);
  return less_one / (less_one + 2);
}

// Soft-capping, where a cap of 0 is none.
SHOAL_INLINE inline Vec capped(Vec x, float cap) { return cap == 0 ? x : tanh(x / cap) * cap; }
// Its derivative, given its result.
SHOAL_INLINE inline Vec cap_slope(Vec y, float cap) {
  return cap == 0 ? splat(1) : 1 - (y / cap) * (y / cap);
}

}  // namespace
}  // namespace shoal::layers::SHOAL_ISA
