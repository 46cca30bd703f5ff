// The inner loops of the layers, on one thread. loops.cpp is compiled once per instruction set,
// each time in a namespace of its name.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/loops.h"

namespace shoal::layers {

using Index = std::ptrdiff_t;

// A tensor of up to four dimensions. An absent one has no data.
struct View {
  std::byte* data = nullptr;
  Dtype dtype = Dtype::kFloat32;  // Of no meaning for integers.
  Index size[4] = {};
  Index stride[4] = {};  // In bytes.
};

struct Span {
  Index begin, end;
};

enum class Activation { kSilu, kGeluTanh };

// c = a b + left right + bias, where the bias is a matrix, and the second product is of low rank.
// If it `accumulates`, c = (overwrite ? 0 : c) + scale * (a b).
struct Product {
  View c, a, b, bias = {}, left = {}, right = {};
  bool accumulates = false;
  float scale = 1;
  bool overwrite = false, rounded = false;
};

struct Attention {
  View result, logsumexp, query, key, value, ranges;
  float scale, softcap;
};

// The gradients of keys and values are fp32, with one head for each of the query's.
struct AttentionGradients {
  View result, query, key, value;
};

struct Norm {
  View x, weight;
  float eps, offset;
};

struct Gate {
  View gate, up;
  Activation activation;
};

// A product with so few rows reads its weights where they are, as packing would cost more.
inline constexpr Index kFewRows = 8;
inline constexpr Index kLowRank = 256;  // The most that a product's second part may have.
// Attention takes this many queries at a time.
inline constexpr Index kQueryBlock = 64;

struct Loops {
  void (*matmul)(const Product& product, Span rows, Span columns);
  void (*attention)(const Attention& call, Index batch, Index head, Span queries);
  // For a call with one query in each row. It takes all the heads that share a key-value head.
  void (*decode_attention)(const Attention& call, Index batch, Index kv_head);
  void (*attention_backward)(const Attention& call, const AttentionGradients& gradients,
                             Index batch, Index head);
  void (*rms_norm)(const Norm& norm, const View& y, Span rows);
  // Writes these rows' share of the weight's gradient to `grad_weight`.
  void (*rms_norm_backward)(const Norm& norm, const View& grad, const View& grad_residual,
                            const View& grad_x, float* grad_weight, Span rows);
  void (*gated_activation)(const Gate& gate, const View& y, Span rows);
  void (*gated_activation_backward)(const Gate& gate, const View& grad, const View& grad_gate,
                                    const View& grad_up, Span rows);
  void (*rotary)(const View& y, const View& x, const View& cos, const View& sin, bool backward,
                 Index batch, Index token);
  float (*cross_entropy)(const View& logits, Index row, std::int64_t target, float scale,
                         float softcap, bool differentiate);
  void (*add)(const View& sum, const View& x, const View& y, Span rows);
  // Adds up the rows of an fp32 matrix, in order.
  void (*sum_rows)(std::byte* sum, Dtype dtype, const View& matrix);
};

// This thread's working memory, aligned to a cache line. It lasts until the thread's next call.
float* workspace(Index floats);

namespace baseline {
extern const Loops loops;
}
namespace avx2 {
extern const Loops loops;
}
namespace avx512 {
extern const Loops loops;
}
namespace avx512_bf16 {
extern const Loops loops;
}

}  // namespace shoal::layers
