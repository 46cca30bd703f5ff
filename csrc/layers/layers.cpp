#include "layers/layers.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <limits>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <vector>

#include "kernels/kernels.h"
#include "platform/allocator.h"
#include "platform/threads.h"

namespace shoal::layers {
namespace {

// The least work worth a thread, in multiply-adds of a matrix product or in elements otherwise.
constexpr Index kProductGrain = 1 << 15, kElementGrain = 1 << 13;
// The rows whose share of a norm's weight gradient is summed by one thread.
constexpr Index kNormRows = 64;

Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }

std::byte* at(const View& view, Index i, Index j = 0, Index k = 0) {
  return view.data + i * view.stride[0] + j * view.stride[1] + k * view.stride[2];
}

template <class Integer>
Index integer_at(const View& view, Index i) {
  return *reinterpret_cast<const Integer*>(at(view, i));
}

View rows_of(View matrix, Span rows) {
  matrix.data = at(matrix, rows.begin);
  matrix.size[0] = rows.end - rows.begin;
  return matrix;
}

// Swaps a dimension with the next.
View transposed(View view, int dim = 0) {
  std::swap(view.size[dim], view.size[dim + 1]);
  std::swap(view.stride[dim], view.stride[dim + 1]);
  return view;
}

View matrix_of(const View& stack, Index i) {
  return {at(stack, i),
          stack.dtype,
          {stack.size[1], stack.size[2]},
          {stack.stride[1], stack.stride[2]}};
}

// A vector becomes every row of a matrix.
View as_matrix(View view) { return view.size[1] ? view : transposed(view); }

// Uninitialized fp32 memory, with a contiguous view of it.
class Temporary {
 public:
  Temporary(std::initializer_list<Index> shape) {
    std::ranges::copy(shape, view_.size);
    Index bytes = sizeof(float);
    for (Index i = std::ssize(shape) - 1; i >= 0; bytes *= view_.size[i--]) view_.stride[i] = bytes;
    view_.data = allocate_block(bytes_ = bytes);
  }
  Temporary(const Temporary&) = delete;
  ~Temporary() { free_block(view_.data, bytes_); }

  const View& view() const { return view_; }

 private:
  View view_;
  Index bytes_;
};

// Like `parallel_for`, but `work` may throw, as it does if there is no memory for its workspace.
template <class Work>
void for_spans(Index count, Index grain, int threads, Work work) {
  std::exception_ptr error;
  std::once_flag first;
  if (count == 0) return;
  parallel_for(count, std::max<Index>(grain, 1), threads, [&](Index begin, Index end) {
    try {
      work(Span{begin, end});
    } catch (...) {
      std::call_once(first, [&] { error = std::current_exception(); });
    }
  });
  if (error) std::rethrow_exception(error);
}

template <class Work>
void for_each(Index count, Index grain, int threads, Work work) {
  for_spans(count, grain, threads, [&](Span span) {
    for (Index i = span.begin; i < span.end; ++i) work(i);
  });
}

Index grain_for(Index elements_each) { return kElementGrain / std::max<Index>(elements_each, 1); }

template <class Work>
void for_rows(const View& matrix, int threads, Work work) {
  for_spans(matrix.size[0], grain_for(matrix.size[1]), threads, work);
}

// Gives each thread one block of the result. A thread packs its rows of `a` and its columns of `b`,
// so the best grid has small blocks that are nearly square.
void multiply(const Product& product, int threads) {
  constexpr Index kRowUnit = 6, kColumnUnit = 16, kPackingCost = 16;
  const Index rows = product.c.size[0], columns = product.c.size[1];
  if (rows == 0 || columns == 0) return;
  const Index most =
      std::clamp<Index>(rows * columns * product.a.size[1] / kProductGrain, 1, threads);
  Index height = 0, width = 0, least = std::numeric_limits<Index>::max();
  for (Index down = 1; down <= (rows <= kFewRows ? 1 : most); ++down) {
    const Index h = divide_up(rows, down * kRowUnit) * kRowUnit;
    const Index w = divide_up(columns, most / down * kColumnUnit) * kColumnUnit;
    if (const Index cost = h * w + kPackingCost * (h + w); cost < least) {
      least = cost, height = h, width = w;
    }
  }
  const Index across = divide_up(columns, width);
  for_each(divide_up(rows, height) * across, 1, threads, [&](Index block) {
    const Index row = block / across * height, column = block % across * width;
    layer_loops().matmul(product, {row, std::min(row + height, rows)},
                         {column, std::min(column + width, columns)});
  });
}

// Calls `work(group, rows, threads)`. Returns the end of the last group.
template <class Work>
Index for_groups(const View& offsets, Index rows, int threads, Work work) {
  const Index groups = offsets.size[0] - 1;
  std::vector<Index> edges{0};
  for (Index i = 1; i <= groups; ++i) {
    edges.push_back(std::clamp(integer_at<std::int32_t>(offsets, i), edges.back(), rows));
  }
  Index largest = 0;
  for (Index i = 0; i < groups; ++i) largest = std::max(largest, edges[i + 1] - edges[i]);
  // Whole groups make better work for a thread, if there are enough to share out evenly.
  const bool by_group = edges.back() >= 4 * threads * largest;
  for_each(groups, 1, by_group ? threads : 1,
           [&](Index i) { work(i, Span{edges[i], edges[i + 1]}, by_group ? 1 : threads); });
  return edges.back();
}

// Sums the gradients of the query heads that share each key-value head.
void sum_groups(const View& result, const View& by_head, int threads) {
  const Index tokens = result.size[1], heads = result.size[2], group = by_head.size[2] / heads;
  for_each(result.size[0] * tokens, grain_for(by_head.size[2] * by_head.size[3]), threads,
           [&](Index i) {
             for (Index head = 0; head < heads; ++head) {
               const View rows{at(by_head, i / tokens, i % tokens, head * group),
                               Dtype::kFloat32,
                               {group, result.size[3]},
                               {by_head.stride[2], 4}};
               layer_loops().sum_rows(at(result, i / tokens, i % tokens, head), result.dtype, rows);
             }
           });
}

}  // namespace

float* workspace(Index floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::unique_ptr<Line[]> memory;
  thread_local Index lines = -1;
  if (divide_up(floats, 16) > lines) {
    memory.reset(new Line[divide_up(floats, 16)]);
    lines = divide_up(floats, 16);
  }
  return reinterpret_cast<float*>(memory.get());
}

void matmul(const View& c, const View& a, const View& b, const View& bias, int threads) {
  multiply({c, a, b, as_matrix(bias)}, threads);
}

void lora_matmul(const View& c, const View& a, const View& b, const View& bias, const View& left,
                 const View& right, int threads) {
  if (c.size[0] > kFewRows && left.size[1] <= kLowRank) {
    return multiply({c, a, b, as_matrix(bias), left, right}, threads);
  }
  matmul(c, left, right, bias, threads);
  matmul(c, a, b, c, threads);
}

void addmm(const View& c, const View& a, const View& b, float scale, bool overwrite, bool rounded,
           int threads) {
  multiply({c, a, b, {}, {}, {}, true, scale, overwrite, rounded}, threads);
}

void grouped_matmul(const View& c, const View& a, const View& b, const View& offsets, int threads) {
  const Index end = for_groups(offsets, a.size[0], threads, [&](Index i, Span rows, int own) {
    multiply({rows_of(c, rows), rows_of(a, rows), matrix_of(b, i)}, own);
  });
  for (Index row = end; row < c.size[0] && c.size[1] > 0; ++row) {
    std::memset(at(c, row), 0, c.size[1] * gradient_size(c.dtype));
  }
}

void grouped_matmul_transposed(const View& c, const View& a, const View& b, const View& offsets,
                               int threads) {
  for_groups(offsets, a.size[0], threads, [&](Index i, Span rows, int own) {
    multiply({matrix_of(c, i), transposed(rows_of(a, rows)), rows_of(b, rows)}, own);
  });
}

void attention(const View& result, const View& logsumexp, const View& query, const View& key,
               const View& value, const View& ranges, float scale, float softcap, int threads) {
  const Attention call{result, logsumexp, query, key, value, ranges, scale, softcap};
  const Index batch = query.size[0], queries = query.size[1], heads = query.size[2];
  if (queries == 1) {
    return for_each(batch * key.size[2], 1, threads, [&](Index i) {
      layer_loops().decode_attention(call, i / key.size[2], i % key.size[2]);
    });
  }
  const Index blocks = divide_up(queries, kQueryBlock);
  for_each(batch * heads * blocks, 1, threads, [&](Index i) {
    const Index start = i % blocks * kQueryBlock;
    layer_loops().attention(call, i / blocks / heads, i / blocks % heads,
                            {start, std::min(start + kQueryBlock, queries)});
  });
}

void attention_backward(const View& grad_query, const View& grad_key, const View& grad_value,
                        const View& grad, const View& result, const View& logsumexp,
                        const View& query, const View& key, const View& value, const View& ranges,
                        float scale, float softcap, int threads) {
  const Attention call{result, logsumexp, query, key, value, ranges, scale, softcap};
  const Index batch = query.size[0], heads = query.size[2];
  // Each head's are contiguous, since one thread adds to them again and again.
  const Temporary keys{batch, heads, key.size[1], key.size[3]};
  const Temporary values{batch, heads, key.size[1], value.size[3]};
  const AttentionGradients gradients{grad, grad_query, transposed(keys.view(), 1),
                                     transposed(values.view(), 1)};
  for_each(batch * heads, 1, threads, [&](Index i) {
    layer_loops().attention_backward(call, gradients, i / heads, i % heads);
  });
  sum_groups(grad_key, gradients.key, threads);
  sum_groups(grad_value, gradients.value, threads);
}

void rms_norm(const View& y, const View& sum, const View& x, const View& residual,
              const View& weight, float eps, float offset, int threads) {
  const Norm norm{residual.data ? sum : x, weight, eps, offset};
  for_rows(x, threads, [&](Span rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (residual.data) layer_loops().add(sum, x, residual, {row, row + 1});
      layer_loops().rms_norm(norm, y, {row, row + 1});
    }
  });
}

void rms_norm_backward(const View& grad_x, const View& grad_weight, const View& grad,
                       const View& grad_residual, const View& x, const View& weight, float eps,
                       float offset, int threads) {
  const Index rows = x.size[0], parts = divide_up(rows, kNormRows);
  const Temporary sums{parts, x.size[1]};
  for_each(parts, grain_for(kNormRows * x.size[1]), threads, [&](Index i) {
    layer_loops().rms_norm_backward({x, weight, eps, offset}, grad, grad_residual, grad_x,
                                    reinterpret_cast<float*>(at(sums.view(), i)),
                                    {i * kNormRows, std::min((i + 1) * kNormRows, rows)});
  });
  layer_loops().sum_rows(grad_weight.data, grad_weight.dtype, sums.view());
}

void gated_activation(const View& y, const View& gate, const View& up, Activation activation,
                      int threads) {
  for_rows(y, threads,
           [&](Span rows) { layer_loops().gated_activation({gate, up, activation}, y, rows); });
}

void gated_activation_backward(const View& grad_gate, const View& grad_up, const View& grad,
                               const View& gate, const View& up, Activation activation,
                               int threads) {
  for_rows(grad, threads, [&](Span rows) {
    layer_loops().gated_activation_backward({gate, up, activation}, grad, grad_gate, grad_up, rows);
  });
}

void rotary(const View& y, const View& x, const View& cos, const View& sin, bool backward,
            int threads) {
  const Index tokens = x.size[1];
  for_each(x.size[0] * tokens, grain_for(x.size[2] * x.size[3]), threads, [&](Index i) {
    layer_loops().rotary(y, x, cos, sin, backward, i / tokens, i % tokens);
  });
}

void cross_entropy(const View& log_probs, const View& logits, const View& targets, float scale,
                   float softcap, bool differentiate, int threads) {
  for_each(logits.size[0], grain_for(logits.size[1]), threads, [&](Index row) {
    *reinterpret_cast<float*>(at(log_probs, row)) = layer_loops().cross_entropy(
        logits, row, integer_at<std::int64_t>(targets, row), scale, softcap, differentiate);
  });
}

void append(const View& cache, const View& values, const View& position, int threads) {
  const Index tokens = values.size[1], heads = values.size[2];
  const Index first = std::clamp(integer_at<std::int64_t>(position, 0), -tokens, cache.size[1]);
  const Index bytes = values.size[3] * static_cast<Index>(gradient_size(values.dtype));
  for_each(bytes ? values.size[0] * tokens : 0, grain_for(heads * values.size[3]), threads,
           [&](Index i) {
             const Index batch = i / tokens, token = i % tokens, slot = first + token;
             for (Index head = 0; head < heads && 0 <= slot && slot < cache.size[1]; ++head) {
               std::memmove(at(cache, batch, slot, head), at(values, batch, token, head), bytes);
             }
           });
}

void add(const View& sum, const View& x, const View& y, int threads) {
  for_rows(sum, threads, [&](Span rows) { layer_loops().add(sum, x, y, rows); });
}

}  // namespace shoal::layers
