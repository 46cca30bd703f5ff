// The microkernel of all matrix products, and the packing of their operands.
//
// It works on 32-bit *words*. A word is one fp32 value or, with kPairs, the two bf16 values that
// AVX-512 BF16 multiplies in one lane. The *depth* is the dimension that a product sums over.
#pragma once

#include "layers/simd.h"

namespace shoal::layers::SHOAL_ISA {
namespace {

// A tile's sums fill three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr Index kTileColumns = kTileVectors * kLanes;

template <bool kPairs>
SHOAL_INLINE inline Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
  if constexpr (kPairs) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return fma(a, b, sum);
}

// The left operand, whose words are broadcast, so that it may have any strides. They are in bytes.
struct Left {
  const std::byte* data;
  Index rows, row_stride, depth_stride;

  Left(const void* start, Index count, Index by_row, Index by_depth)
      : data(static_cast<const std::byte*>(start)),
        rows(count),
        row_stride(by_row),
        depth_stride(by_depth) {}
  Left from(Index row, Index word) const {
    return {data + row * row_stride + word * depth_stride, rows - row, row_stride, depth_stride};
  }
};

// c = a b, or c += a b. It always fills kTileRows rows, repeating the last of `a` if it has fewer.
template <int kVectors, bool kPairs>
void multiply_tile(const Left& a, const float* b, Index b_stride, Index depth, float* c,
                   Index c_stride, bool adds) {
  const std::byte* rows[kTileRows];
  for (int i = 0; i < kTileRows; ++i) rows[i] = a.data + min(i, a.rows - 1) * a.row_stride;
  const Index step = a.depth_stride;
  Vec sums[kTileRows][kVectors] = {};
#pragma GCC unroll 2
  for (Index k = 0, offset = 0; k < depth; ++k, offset += step, b += b_stride) {
    Vec right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = read<Vec>(b + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kTileRows; ++i) {
      const Vec left = (Vec)(read<std::uint32_t>(rows[i] + offset) + Bits{});
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = multiply_add<kPairs>(left, right[j], sums[i][j]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* to = c + i * c_stride + j * kLanes;
      write(to, adds ? read<Vec>(to) + sums[i][j] : sums[i][j]);
    }
  }
}

// The same for up to kTileColumns columns, which are rounded up to whole vectors.
template <bool kPairs, int kVectors = kTileVectors>
SHOAL_INLINE inline void multiply_columns(const Left& a, const float* b, Index b_stride,
                                          Index depth, float* c, Index c_stride, Index columns,
                                          bool adds) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) {
      return multiply_columns<kPairs, kVectors - 1>(a, b, b_stride, depth, c, c_stride, columns,
                                                    adds);
    }
  }
  multiply_tile<kVectors, kPairs>(a, b, b_stride, depth, c, c_stride, adds);
}

// Part of a matrix, seen as *lines* that run along the depth: the rows of a left operand, or the
// columns of a right one. One of the strides is that of an element.
struct Lines {
  std::byte* data;
  Dtype dtype;
  Index count, depth, line_stride, depth_stride;

  bool run_along_memory() const { return depth_stride == size_of(dtype) || depth == 1; }
  Lines part(Index line, Index lines, Index start, Index length) const {
    std::byte* corner = data + line * line_stride + start * depth_stride;
    return {corner, dtype, lines, length, line_stride, depth_stride};
  }

  // Consecutive words of one line, if lines run along memory.
  template <bool kPairs>
  SHOAL_INLINE Vec along(Index line, Index word) const {
    const Row row(data + line * line_stride, dtype);
    if constexpr (!kPairs) return row.load(word, min(kLanes, depth - word));
    return read<Vec>(row.data + 4 * word, 2 * min(2 * kLanes, depth - 2 * word));
  }

  // One word of consecutive lines, if they do not.
  template <bool kPairs>
  SHOAL_INLINE Vec across(Index line, Index word) const {
    const Index lanes = min(kLanes, count - line);
    if constexpr (!kPairs) return Row(data + word * depth_stride, dtype).load(line, lanes);
    const std::byte* first = data + 2 * word * depth_stride + 2 * line;
    const Bits low = widen(read<Halves>(first, 2 * lanes));
    if (2 * word + 1 == depth) return (Vec)low;
    return (Vec)(low | widen(read<Halves>(first + depth_stride, 2 * lanes)) << 16);
  }
};

template <bool kPairs>
constexpr Index words_in(Index depth) {
  return kPairs ? divide_up(depth, 2) : depth;
}

// Copies rows to fp32, with zeros up to a whole vector. Their stride is in bytes.
void widen_rows(std::byte* from, Dtype dtype, Index rows, Index from_stride, Index length,
                float* to, Index stride) {
  const auto copy = [&](Dtype constant) SHOAL_INLINE {
    for (Index i = 0; i < rows; ++i, from += from_stride, to += stride) {
      for_lanes(length, [&](Index at, Index count)
                            SHOAL_INLINE { write(to + at, Row(from, constant).load(at, count)); });
    }
  };
  dtype == Dtype::kFloat32    ? copy(Dtype::kFloat32)
  : dtype == Dtype::kBfloat16 ? copy(Dtype::kBfloat16)
                              : copy(Dtype::kFloat16);
}

// to[word * stride + line], with zeros up to a whole vector of lines.
template <bool kPairs>
void pack_by_word(const Lines lines, float* to, Index stride) {
  const Index words = words_in<kPairs>(lines.depth);
  if (!lines.run_along_memory()) {
    if constexpr (!kPairs)
      return widen_rows(lines.data, lines.dtype, words, lines.depth_stride, lines.count, to,
                        stride);
    for (Index word = 0; word < words; ++word) {
      for (Index line = 0; line < lines.count; line += kLanes) {
        write(to + word * stride + line, lines.across<kPairs>(line, word));
      }
    }
    return;
  }
  for (Index line = 0; line < lines.count; line += kLanes) {
    for (Index word = 0; word < words; word += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        block[i] = line + i < lines.count ? lines.along<kPairs>(line + i, word) : Vec{};
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (word + i < words) write(to + (word + i) * stride + line, block[i]);
      }
    }
  }
}

// to[line * stride + word], with zeros up to a whole vector of words.
template <bool kPairs>
void pack_by_line(const Lines lines, float* to, Index stride) {
  const Index words = words_in<kPairs>(lines.depth);
  if (lines.run_along_memory()) {
    if constexpr (!kPairs)
      return widen_rows(lines.data, lines.dtype, lines.count, lines.line_stride, words, to, stride);
    for (Index line = 0; line < lines.count; ++line) {
      for (Index word = 0; word < words; word += kLanes) {
        write(to + line * stride + word, lines.along<kPairs>(line, word));
      }
    }
    return;
  }
  for (Index word = 0; word < words; word += kLanes) {
    for (Index line = 0; line < lines.count; line += kLanes) {
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        block[i] = word + i < words ? lines.across<kPairs>(line, word + i) : Vec{};
      }
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (line + i < lines.count) write(to + (line + i) * stride + word, block[i]);
      }
    }
  }
}

}  // namespace
}  // namespace shoal::layers::SHOAL_ISA
