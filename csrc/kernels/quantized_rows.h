// The rows of quantised collectives. shoal/comm/compression.py defines them, and has the same
// arithmetic for accelerators. Only loops.cpp includes this, once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/loops.h"

namespace shoal {
namespace {

template <int kBits>
struct Row {
  static constexpr std::size_t kBlocks = kBits == 8 ? 4 : kBits == 4 ? 8 : 1;
  static constexpr std::size_t kBlock = kNormBlock / kBlocks, kRun = kNormBlock * kBits / 8;
  static constexpr int kMost = (1 << (kBits - 1)) - 1;

  float scales[kBlocks];
  std::uint8_t codes[kRun];  // Each has one code from each of 8 / kBits runs of elements.
};

// Magnitudes order as their bits do, with NaN last. So this keeps a NaN, and is vectorised.
inline float largest_magnitude(const float* values, std::size_t count) {
  std::int32_t largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const std::int32_t bits = __builtin_bit_cast(std::int32_t, values[i]) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return __builtin_bit_cast(float, largest);
}

// Of the elements that are not zero, as zeros are mostly padding.
inline float root_mean_square(const float* values) {
  constexpr std::size_t kLanes = 32;
  float lanes[kLanes] = {}, total = 0;
  int count = 0;
  for (std::size_t i = 0; i < kNormBlock; i += kLanes) {
    for (std::size_t at = 0; at < kLanes; ++at) lanes[at] += values[i + at] * values[i + at];
  }
  for (const float lane : lanes) total += lane;
  for (std::size_t i = 0; i < kNormBlock; ++i) count += values[i] != 0;
  return __builtin_sqrtf(total) / __builtin_sqrtf(count ? count : 1);
}

template <int kBits>
void quantize_row(const float* __restrict values, Row<kBits>& __restrict row) {
  using R = Row<kBits>;
  std::uint8_t codes[kNormBlock];
  if constexpr (kBits == 1) {
    row.scales[0] = root_mean_square(values);
    for (std::size_t i = 0; i < kNormBlock; ++i) codes[i] = values[i] >= 0;
  } else {
    constexpr float kMost = R::kMost, kRounding = 0x1.8p23f;
    for (std::size_t block = 0; block < R::kBlocks; ++block) {
      const std::size_t first = block * R::kBlock;
      const float scale = row.scales[block] = largest_magnitude(values + first, R::kBlock) / kMost;
      for (std::size_t i = first; i < first + R::kBlock; ++i) {
        float level = values[i] / scale;
        level = level == level ? level : 0;
        level = level < -kMost ? -kMost : level;
        level = level > kMost ? kMost : level;
        codes[i] = static_cast<int>(level + kRounding - kRounding + kMost);
      }
    }
  }
  for (std::size_t i = 0; i < R::kRun; ++i) {
    std::uint8_t packed = 0;
    for (int run = 0; run < 8 / kBits; ++run) packed |= codes[run * R::kRun + i] << run * kBits;
    row.codes[i] = packed;
  }
}

template <int kBits>
void add_row(const Row<kBits>& __restrict row, float* __restrict sum, float sign, bool overwrite) {
  using R = Row<kBits>;
  constexpr std::size_t kPart = R::kBlock < R::kRun ? R::kBlock : R::kRun;
  for (std::size_t first = 0; first < kNormBlock; first += kPart) {
    const std::uint8_t* codes = row.codes + first % R::kRun;
    const int shift = static_cast<int>(first / R::kRun) * kBits;
    const float scale = sign * row.scales[first / R::kBlock];
    const auto value = [&](std::size_t i) {
      const int code = codes[i] >> shift & ((1 << kBits) - 1);
      return static_cast<float>(kBits == 1 ? 2 * code - 1 : code - R::kMost) * scale;
    };
    if (overwrite) {
      for (std::size_t i = 0; i < kPart; ++i) sum[first + i] = value(i);
    } else {
      for (std::size_t i = 0; i < kPart; ++i) sum[first + i] += value(i);
    }
  }
}

template <class Loop>
void with_bits(int bits, Loop loop) {
  bits == 8   ? loop.template operator()<8>()
  : bits == 4 ? loop.template operator()<4>()
              : loop.template operator()<1>();
}

inline void quantize(int bits, const float* values, void* rows, std::size_t begin,
                     std::size_t end) {
  with_bits(bits, [&]<int kBits>() {
    for (std::size_t at = begin; at < end; at += kNormBlock) {
      quantize_row(values + at, static_cast<Row<kBits>*>(rows)[at / kNormBlock]);
    }
  });
}

inline void add_quantized(int bits, const void* rows, float* sum, float sign, bool overwrite,
                          std::size_t begin, std::size_t end) {
  with_bits(bits, [&]<int kBits>() {
    for (std::size_t at = begin; at < end; at += kNormBlock) {
      add_row(static_cast<const Row<kBits>*>(rows)[at / kNormBlock], sum + at, sign, overwrite);
    }
  });
}

}  // namespace
}  // namespace shoal
