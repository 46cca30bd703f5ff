// Dequantises frozen weights. shoal/kernels/quantized.py defines their formats, and has the same
// arithmetic for accelerators. Only loops.cpp includes this, once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/loops.h"
#include "kernels/low_precision.h"

namespace shoal {
namespace {

template <class T>
T rounded(float value) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return value;
  } else {
    return T::downcast(value);
  }
}

template <class T>
void unpack_int8(const PackedWeight& weight, T* __restrict out, std::size_t begin,
                 std::size_t end) {
  const auto* __restrict codes = static_cast<const std::int8_t*>(weight.codes);
  while (begin < end) {
    const std::size_t row = begin / weight.block, next = (row + 1) * weight.block;
    const std::size_t stop = next < end ? next : end;
    const float scale = weight.scales[row] / 127;
    for (std::size_t i = begin; i < stop; ++i) out[i] = rounded<T>(codes[i] * scale);
    begin = stop;
  }
}

// It writes whole blocks.
template <class T>
void unpack_nf4(const PackedWeight& weight, T* __restrict out, std::size_t begin, std::size_t end) {
  constexpr std::size_t kBlock = 64, kScalesBlock = 256, kLevels = 16;
  const auto* __restrict codes = static_cast<const std::uint8_t*>(weight.codes);
  for (std::size_t block = begin / kBlock; block * kBlock < end; ++block) {
    const float inner = weight.scale_levels[weight.scale_codes[block]];
    const float scale = inner * weight.scales[block / kScalesBlock] + weight.offset;
    T values[kLevels];
    for (std::size_t at = 0; at < kLevels; ++at) values[at] = rounded<T>(weight.levels[at] * scale);
    for (std::size_t i = block * kBlock / 2; i < (block + 1) * kBlock / 2; ++i) {
      out[2 * i] = values[codes[i] >> 4];
      out[2 * i + 1] = values[codes[i] & 15];
    }
  }
}

inline void unpack_weight(const PackedWeight& weight, Dtype dtype, void* out, std::size_t begin,
                          std::size_t end) {
  const auto run = [&]<class T>(T* values) {
    weight.levels ? unpack_nf4(weight, values, begin, end)
                  : unpack_int8(weight, values, begin, end);
  };
  dtype == Dtype::kBfloat16  ? run(static_cast<Bfloat16*>(out))
  : dtype == Dtype::kFloat16 ? run(static_cast<Float16*>(out))
                             : run(static_cast<float*>(out));
}

}  // namespace
}  // namespace shoal
