// Matrix products, blocked for the caches.
//
// A *panel* of the right operand, one tile wide, is packed into L2 just before it is used, and the
// next is prefetched meanwhile. So weights are read from memory once, behind the arithmetic, and
// need no packed copy. 16-bit values are widened, or paired, as they are packed. The left operand
// is read where it lies, unless it must be transposed or widened.
#pragma once

#include "layers/tile.h"

namespace shoal::layers::SHOAL_ISA {
namespace {

constexpr Index kPanelDepth = 1024;      // In words.
constexpr Index kSlabWords = 512 << 10;  // How much of the left operand stays in L3.
constexpr Index kTooFewToPack = 32;      // Rows, as in LoRA's gradients.
// Products are summed in runs of this many words, and then the runs are. That is more accurate.
constexpr Index kRun = 256;

// Cuts `count` into the fewest equal parts of at most about `most`, each a multiple of `unit`.
constexpr Index even_part(Index count, Index most, Index unit) {
  return round_up(divide_up(count, max(1, divide_up(count, most))), unit);
}

Lines rows_of(const View& a) {
  return {a.data, a.dtype, a.size[0], a.size[1], a.stride[0], a.stride[1]};
}
Lines columns_of(const View& b) {
  return {b.data, b.dtype, b.size[1], b.size[0], b.stride[1], b.stride[0]};
}

// Fetches lines into L2, a few at a time.
class Prefetcher {
 public:
  Prefetcher(const Lines& lines, Index calls) : row_(lines.data) {
    const bool along = lines.run_along_memory();
    rows_ = lines.count <= 0 ? 0 : along ? lines.count : lines.depth;
    bytes_ = (along ? lines.depth : lines.count) * size_of(lines.dtype);
    stride_ = along ? lines.line_stride : lines.depth_stride;
    per_call_ = min(divide_up(rows_ * divide_up(bytes_, kLine), calls), 48);
  }

  SHOAL_INLINE void operator()() {
    for (Index i = 0; i < per_call_ && rows_ > 0; ++i) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      if ((offset_ += kLine) >= bytes_) offset_ = 0, row_ += stride_, --rows_;
    }
  }

 private:
  const std::byte* row_;
  Index rows_, bytes_, stride_, per_call_, offset_ = 0;
};

// Writes finished sums to the result, in the same steps as `accumulate` in kernels/loops.cpp.
void finish(const Product& product, const float* sums, Index stride, Span rows, Span columns) {
  const bool accumulates = product.accumulates, overwrite = product.overwrite;
  const bool rounds = product.rounded && product.a.dtype != Dtype::kFloat32;
  const Dtype dtype = product.a.dtype;
  const float scale = product.scale;
  for (Index row = rows.begin; row < rows.end; ++row, sums += stride) {
    const Row c(product.c, row), bias(product.bias, row);
    for_lanes(columns.end - columns.begin, [&](Index at, Index count) SHOAL_INLINE {
      const Index column = columns.begin + at;
      Vec value = read<Vec>(sums + at);
      if (bias.data) value += bias.load(column, count);
      if (rounds) value = upcast(downcast(value, dtype), dtype);
      if (accumulates) value = (overwrite ? Vec{} : c.load(column, count)) + scale * value;
      c.store(column, value, count);
    });
  }
}

// A panel as the microkernel reads it. Its stride is in words.
struct Right {
  const float* data;
  Index stride;
};

// Room for a panel of a right operand, and then for rows of the left one, each so many words deep.
struct Packed {
  float* panel;
  Index words;

  // An odd number of cache lines, so that the rows of a tile fall in different sets.
  static Index stride(Index words) { return round_up(words, 32) + 16; }
  static Index size(Index words, Index rows) { return words * kTileColumns + rows * stride(words); }
  float* rows() const { return panel + words * kTileColumns; }
};

template <bool kPairs>
class BlockedProduct {
 public:
  BlockedProduct(const Product& product, const Lines& left, const Lines& right, Span rows,
                 Span columns)
      : product_(product), left_(left), right_(right) {
    const Index words = words_in<kPairs>(left.depth);
    const Index block = max(kLanes, even_part(words, kPanelDepth, kLanes));
    const Index slab = even_part(rows.end - rows.begin, kSlabWords / max(block, 256), kTileRows);
    const Index width = even_part(columns.end - columns.begin, 2048, kTileColumns);
    const bool is_deep = words > block;
    const Index low_words = words_in<kPairs>(product.left.size[1]);
    const Index main_size = Packed::size(block, slab), low_size = Packed::size(low_words, slab);
    float* const memory = workspace(main_size + low_size + is_deep * slab * width);
    main_ = {memory, block};
    low_ = {memory + main_size, low_words};
    partial_ = is_deep ? memory + main_size + low_size : nullptr;

    const Index depth = block * (kPairs ? 2 : 1), step = is_deep ? width : columns.end;
    for (Index row = rows.begin; row < rows.end; row += slab) {
      for (Index column = columns.begin; column < columns.end; column += step) {
        for (Index start = 0; start == 0 || start < left.depth; start += depth) {
          multiply_block({row, min(row + slab, rows.end)},
                         {column, min(column + step, columns.end)},
                         {start, min(start + depth, left.depth)});
        }
      }
    }
  }

 private:
  void multiply_block(Span rows, Span columns, Span depth) {
    const Index height = rows.end - rows.begin, length = depth.end - depth.begin;
    const Left a = prepare(left_.part(rows.begin, height, depth.begin, length), main_);
    const Index words = words_in<kPairs>(length), run = max(1, even_part(words, kRun, 2));
    const bool is_first = depth.begin == 0, is_last = depth.end == left_.depth;
    const Index rank = is_last ? product_.left.size[1] : 0;
    const Left low =
        rank ? prepare(rows_of(product_.left).part(rows.begin, height, 0, rank), low_) : a;
    const auto panel_at = [&](Index column) {
      return right_.part(column, min(kTileColumns, columns.end - column), depth.begin, length);
    };
    alignas(kLine) float tile[kTileRows * kTileColumns];
    float* partial = partial_;
    for (Index column = columns.begin; column < columns.end; column += kTileColumns) {
      const Lines panel = panel_at(column);
      const Index stride = round_up(panel.count, kLanes);
      const Right b = prepare(panel, height);
      if (rank) {
        pack_by_word<kPairs>(columns_of(product_.right).part(column, panel.count, 0, rank),
                             low_.panel, stride);
      }
      Prefetcher prefetch(panel_at(column + panel.count),
                          divide_up(height, kTileRows) * max(1, divide_up(words, run)));
      for (Index row = 0; row < height; row += kTileRows) {
        const Span tile_rows{rows.begin + row, min(rows.begin + row + kTileRows, rows.end)};
        const Span tile_columns{column, column + panel.count};
        float* sums = partial ? partial : tile;
        if (is_last) prefetch_result(tile_rows, tile_columns);
        for (Index word = 0; word == 0 || word < words; word += run) {
          prefetch();
          multiply_columns<kPairs>(a.from(row, word), b.data + word * b.stride, b.stride,
                                   min(run, words - word), sums, kTileColumns, panel.count,
                                   word > 0 || !is_first);
        }
        if (rank) {
          multiply_columns<kPairs>(low.from(row, 0), low_.panel, stride, low_.words, sums,
                                   kTileColumns, panel.count, true);
        }
        if (is_last) finish(product_, sums, kTileColumns, tile_rows, tile_columns);
        if (partial) partial += kTileRows * kTileColumns;
      }
    }
  }

  Right prepare(const Lines& panel, Index height) const {
    const bool has_vectors =
        panel.dtype == Dtype::kFloat32 && !panel.run_along_memory() && panel.count % kLanes == 0;
    if (has_vectors && height <= kTooFewToPack) {
      return {reinterpret_cast<const float*>(panel.data), panel.depth_stride / 4};
    }
    const Index stride = round_up(panel.count, kLanes);
    pack_by_word<kPairs>(panel, main_.panel, stride);
    return {main_.panel, stride};
  }

  static Left prepare(const Lines& lines, const Packed& packed) {
    const bool has_words = kPairs ? lines.depth % 2 == 0 : lines.dtype == Dtype::kFloat32;
    if (has_words && lines.run_along_memory())
      return {lines.data, lines.count, lines.line_stride, 4};
    const Index stride = Packed::stride(packed.words);
    pack_by_line<kPairs>(lines, packed.rows(), stride);
    return {packed.rows(), lines.count, 4 * stride, 4};
  }

  SHOAL_INLINE void prefetch_result(Span rows, Span columns) const {
    const Index size = size_of(product_.c.dtype);
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index at = columns.begin * size; at < columns.end * size; at += kLine) {
        __builtin_prefetch(Row(product_.c, row).data + at, 1);
        if (product_.bias.stride[0]) __builtin_prefetch(Row(product_.bias, row).data + at);
      }
    }
  }

  const Product& product_;
  const Lines left_, right_;
  Packed main_, low_;
  float* partial_;
};

// Dot products of a few rows with weights that are read once, in order, as in decoding.
template <int kRows, Dtype kDtype>
void multiply_few(const Product& product, const float* left, const Lines& right, Index row,
                  Span columns) {
  constexpr int kColumns = kRegisters / 8;
  const Index stride = round_up(right.depth, kLanes);
  alignas(kLine) float sums[kRows][kTileColumns] = {};
  for (Index first = columns.begin; first < columns.end; first += kTileColumns) {
    const Index last = min(first + kTileColumns, columns.end);
    for (Index column = first; column < last; column += kColumns) {
      std::byte* lines[kColumns];
      for (int j = 0; j < kColumns; ++j) {
        lines[j] = right.data + min(column + j, last - 1) * right.line_stride;
      }
      // The next lines, as one stream in the order of memory, which reads faster than several.
      const std::byte* ahead = lines[0] + kColumns * right.line_stride + 2048;
      Vec dots[kRows][kColumns] = {};
      for_lanes(right.depth, [&](Index at, Index count) SHOAL_INLINE {
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j) {
          __builtin_prefetch(ahead + (at * kColumns + j * kLanes) * size_of(kDtype));
          const Vec weights = Row(lines[j], kDtype).load(at, count);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) {
            dots[i][j] = fma(read<Vec>(left + i * stride + at), weights, dots[i][j]);
          }
        }
      });
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < kColumns; ++j) sums[i][column - first + j] = sum_of(dots[i][j]);
      }
    }
    finish(product, sums[0], kTileColumns, {row, row + kRows}, {first, last});
  }
}

template <Dtype kDtype>
void multiply_few(const Product& product, const Lines& left, const Lines& right, Span columns) {
  constexpr decltype(&multiply_few<1, kDtype>) kByRows[] = {
      multiply_few<1, kDtype>, multiply_few<2, kDtype>, multiply_few<3, kDtype>,
      multiply_few<4, kDtype>};
  const Index stride = round_up(left.depth, kLanes);
  float* rows = workspace(left.count * stride);
  pack_by_line<false>(left, rows, stride);
  // A panel at a time, so that later rows find the weights in the cache.
  for (Index column = columns.begin; column < columns.end; column += kTileColumns) {
    for (Index row = 0; row < left.count; row += 4) {
      kByRows[min(4, left.count - row) - 1](product, rows + row * stride, right, row,
                                            {column, min(column + kTileColumns, columns.end)});
    }
  }
}

void matmul(const Product& product, Span rows, Span columns) {
  const View& a = product.a;
  const Lines left = rows_of(a), right = columns_of(product.b);
  if (left.count <= kFewRows && right.run_along_memory()) {
    switch (a.dtype) {
      case Dtype::kBfloat16: return multiply_few<Dtype::kBfloat16>(product, left, right, columns);
      case Dtype::kFloat16: return multiply_few<Dtype::kFloat16>(product, left, right, columns);
      default: return multiply_few<Dtype::kFloat32>(product, left, right, columns);
    }
  }
#if defined(__AVX512BF16__)
  if (a.dtype == Dtype::kBfloat16) {
    BlockedProduct<true>(product, left, right, rows, columns);
    return;
  }
#endif
  BlockedProduct<false>(product, left, right, rows, columns);
}

}  // namespace
}  // namespace shoal::layers::SHOAL_ISA
