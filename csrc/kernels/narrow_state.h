// Optimizer state in 16 or 8 bits, a block at a time. shoal/optim/state_formats.py defines the
// formats. Only loops.cpp includes this.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/loops.h"
#include "kernels/low_precision.h"

namespace shoal {
namespace {

constexpr int kLevelShift = 20;  // A level is a float32's exponent and three bits of its fraction.

constexpr std::uint32_t random_bits(std::uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

template <bool kSigned>
void widen_bytes(float* __restrict values, const std::uint8_t* __restrict codes, std::int32_t top,
                 std::size_t count) {
  constexpr std::int32_t kHighest = kSigned ? 127 : 255;
  for (std::size_t i = 0; i < count; ++i) {
    const std::int32_t code = codes[i] & kHighest;
    const std::uint32_t sign = static_cast<std::uint32_t>(codes[i] - code) << 24;
    const std::uint32_t level = code + top - kHighest;
    values[i] = float_of(code ? sign | level << kLevelShift : 0);
  }
}

// Returns the block's highest level.
template <bool kSigned>
std::int32_t narrow_to_bytes(std::uint8_t* __restrict codes, const float* __restrict values,
                             const std::uint32_t* __restrict noise, std::size_t count) {
  constexpr std::int32_t kHighest = kSigned ? 127 : 255, kLowest = kSigned ? 0 : 1;
  std::uint32_t largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t size = bits_of(values[i]) & 0x7FFFFFFF;
    largest = size > largest ? size : largest;
  }
  const std::int32_t top = (largest + (1u << kLevelShift) - 1) >> kLevelShift;
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint32_t bits = bits_of(values[i]), size = bits & 0x7FFFFFFF;
    const std::uint32_t random = kSigned ? noise[i] & 0xFFFF : noise[i] >> 16;
    const std::int32_t level = (size + (random << (kLevelShift - 16))) >> kLevelShift;
    std::int32_t code = level - top + kHighest;
    code = code < kLowest ? kLowest : code;
    codes[i] = size ? code | (kSigned ? bits >> 31 << 7 : 0) : 0;
  }
  return top;
}

// `array` numbers the arrays of `update.state`, of which only the first is ever negative.
void widen(float* __restrict values, const Update& update, int array, std::size_t at,
           std::size_t count) {
  if (update.rounding.format == StateFormat::kBfloat16) {
    const auto* codes = static_cast<const std::uint16_t*>(update.state[array]) + at;
    for (std::size_t i = 0; i < count; ++i) values[i] = Bfloat16{codes[i]}.upcast();
    return;
  }
  const auto* codes = static_cast<const std::uint8_t*>(update.state[array]) + at;
  const std::int32_t top = update.rounding.tops[array][at / kStateBlock];
  array ? widen_bytes<false>(values, codes, top, count)
        : widen_bytes<true>(values, codes, top, count);
}

void narrow(const float* __restrict values, const std::uint32_t* __restrict noise,
            const Update& update, int array, std::size_t at, std::size_t count) {
  if (update.rounding.format == StateFormat::kBfloat16) {
    auto* __restrict codes = static_cast<std::uint16_t*>(update.state[array]) + at;
    const int shift = array ? 16 : 0;
    for (std::size_t i = 0; i < count; ++i) {
      codes[i] = (bits_of(values[i]) + (noise[i] >> shift & 0xFFFF)) >> 16;
    }
    return;
  }
  auto* codes = static_cast<std::uint8_t*>(update.state[array]) + at;
  update.rounding.tops[array][at / kStateBlock] =
      array ? narrow_to_bytes<false>(codes, values, noise, count)
            : narrow_to_bytes<true>(codes, values, noise, count);
}

// Calls `loop(update, begin, end)` with plain state. Narrow state is widened in the cache, so
// memory is still read once. `begin` is a multiple of kStateBlock.
template <class Loop>
void with_plain_state(const Update& update, std::size_t begin, std::size_t end, Loop loop) {
  if (update.rounding.format == StateFormat::kPlain) return loop(update, begin, end);
  alignas(64) float state[3][kStateBlock];
  alignas(64) std::uint32_t noise[kStateBlock];
  for (std::size_t at = begin; at < end; at += kStateBlock) {
    const std::size_t count = end - at < kStateBlock ? end - at : kStateBlock;
    Update block = update;
    block.master = static_cast<float*>(update.master) + at;
    block.weight = static_cast<std::uint16_t*>(update.weight) + at;
    block.gradient = static_cast<const float*>(update.gradient) + at;
    for (int array = 0; array < 3 && update.state[array]; ++array) {
      widen(state[array], update, array, at, count);
      block.state[array] = state[array];
    }
    loop(block, 0, count);
    const std::uint32_t first = update.rounding.seed + at;
    for (std::uint32_t i = 0; i < kStateBlock; ++i) noise[i] = random_bits(first + i);
    for (int array = 0; array < 3 && update.state[array]; ++array) {
      narrow(state[array], noise, update, array, at, count);
    }
  }
}

}  // namespace
}  // namespace shoal
