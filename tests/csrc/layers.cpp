// The layers' kernels on random shapes and strides, in every instruction set: `make stress` and
// `make test-arm`. Each tensor and workspace is allocated to the byte, for the sanitizers to watch.
#include "layers/layers.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <memory>
#include <optional>
#include <random>
#include <thread>

#include "kernels/kernels.h"
#include "kernels/low_precision.h"

namespace shoal::layers {
namespace {

double get(const View& view, Index i, Index j = 0, Index k = 0, Index l = 0) {
  const std::byte* at =
      view.data + i * view.stride[0] + j * view.stride[1] + k * view.stride[2] + l * view.stride[3];
  if (view.dtype == Dtype::kFloat32) return *reinterpret_cast<const float*>(at);
  const std::uint16_t bits = *reinterpret_cast<const std::uint16_t*>(at);
  return view.dtype == Dtype::kBfloat16 ? Bfloat16{bits}.upcast() : Float16{bits}.upcast();
}

class Case {
 public:
  explicit Case(unsigned seed) : seed_(seed), random_(seed) {
    constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16};
    dtype_ = kDtypes[between(0, 2)];
    threads_ = static_cast<int>(between(1, 3));
  }

  void run() {
    switch (seed_ % 4) {
      case 0: products(); break;
      case 1: grouped_products(); break;
      case 2: attend(); break;
      default: rows();
    }
    for (const View& result : results_) {
      const Index count = result.size[0] * result.stride[0] / gradient_size(result.dtype);
      const View flat{result.data, result.dtype, {}, {Index(gradient_size(result.dtype))}};
      for (Index i = 0; i < count; ++i) expect(!std::isnan(get(flat, i)), "a result is unwritten");
    }
  }

 private:
  void expect(bool condition, const char* what) const {
    if (condition) return;
    std::fprintf(stderr, "FAILED: %s (seed %u)\n", what, seed_);
    std::_Exit(1);
  }

  void expect_close(double found, double expected, double size, const char* what) const {
    const double tolerance = dtype_ == Dtype::kFloat32 ? 1e-5 : 1e-2;
    expect(std::abs(found - expected) <= tolerance * (size + std::abs(expected)), what);
  }

  Index between(Index low, Index high) {
    return std::uniform_int_distribution<Index>(low, high)(random_);
  }
  Index size(Index most) { return between(0, 3) ? between(1, most) : between(0, 2); }

  // `gap` elements follow each row but the last.
  View allocate(std::vector<Index> shape, Dtype dtype, Index item, Index gap) {
    View view{nullptr, dtype};
    Index bytes = item, stride = item;
    for (Index i = std::ssize(shape) - 1; i >= 0; --i) {
      view.size[i] = shape[i], view.stride[i] = stride;
      bytes = bytes && shape[i] ? bytes + (shape[i] - 1) * stride : 0;
      stride *= shape[i] + (i == std::ssize(shape) - 1 ? gap : 0);
    }
    view.data = memory_.emplace_back(new std::byte[bytes]).get();
    std::memset(view.data, 0xFF, bytes_ = bytes);  // NaN in each dtype.
    return view;
  }

  View input(std::vector<Index> shape, std::optional<Dtype> chosen = {}) {
    const Dtype dtype = chosen.value_or(dtype_);
    const Index item = gradient_size(dtype);
    const View view = allocate(shape, dtype, item, between(0, 2));
    for (Index at = 0; at < bytes_; at += item) {
      const float value = std::uniform_real_distribution<float>(-1, 1)(random_);
      const std::uint16_t bits = dtype == Dtype::kBfloat16 ? Bfloat16::downcast(value).bits
                                                           : Float16::downcast(value).bits;
      std::memcpy(view.data + at, item == 4 ? static_cast<const void*>(&value) : &bits, item);
    }
    return view;
  }

  View result(std::vector<Index> shape, std::optional<Dtype> chosen = {}) {
    const Dtype dtype = chosen.value_or(dtype_);
    return results_.emplace_back(allocate(shape, dtype, gradient_size(dtype), 0));
  }

  template <class Integer>
  View integers(std::vector<Index> shape, Index low, Index high) {
    const View view = allocate(shape, Dtype::kFloat32, sizeof(Integer), 0);
    for (Index i = 0; i < bytes_ / Index(sizeof(Integer)); ++i) {
      reinterpret_cast<Integer*>(view.data)[i] = static_cast<Integer>(between(low, high));
    }
    return view;
  }

  View factor(Index rows, Index columns) {
    if (between(0, 1)) return input({rows, columns});
    const View m = input({columns, rows});
    return {m.data, m.dtype, {rows, columns}, {m.stride[1], m.stride[0]}};
  }

  void products() {
    // At most one dimension is long enough to be cut into blocks.
    Index sizes[] = {size(20), size(70), size(80)};
    if (const Index longest = between(0, 5); longest < 3) sizes[longest] = between(2000, 2300);
    const auto [m, k, n] = sizes;
    const View a = factor(m, k), b = factor(k, n), bias = input({n}), c = result({m, n});
    const View sum = result({m, n}, Dtype::kFloat32);
    matmul(c, a, b, bias, threads_);
    const Index rank = between(0, 9) ? size(40) : between(250, 270);
    const View left = factor(m, rank), right = factor(rank, n), adapted = result({m, n});
    lora_matmul(adapted, a, b, c, left, right, threads_);
    addmm(sum, a, b, 3, true, false, threads_);
    addmm(sum, a, b, -1, false, true, threads_);
    for (int sample = 0; sample < 100 && m && n; ++sample) {
      const Index i = between(0, m - 1), j = between(0, n - 1);
      double product = 0;
      for (Index l = 0; l < k; ++l) product += get(a, i, l) * get(b, l, j);
      expect_close(get(c, i, j), product + get(bias, j), std::sqrt(k + 1), "matmul");
      expect_close(get(sum, i, j), 2 * product, std::sqrt(k + 1), "addmm");
      for (Index l = 0; l < rank; ++l) product += get(left, i, l) * get(right, l, j);
      expect_close(get(adapted, i, j), product + get(c, i, j), 2 * std::sqrt(k + rank + 1),
                   "lora_matmul");
    }
  }

  void grouped_products() {
    const Index groups = size(20), m = size(90), k = size(40), n = size(70);
    const View a = input({m, k}), offsets = integers<std::int32_t>({groups + 1}, -3, m + 3);
    grouped_matmul(result({m, n}), a, input({groups, k, n}), offsets, threads_);
    grouped_matmul_transposed(result({groups, k, n}), a, input({m, n}), offsets, threads_);
  }

  void attend() {
    const Index batch = size(2), queries = size(140), keys = size(110), kv_heads = between(1, 2);
    const Index group = between(1, 2), heads = kv_heads * group, d = size(80), width = size(80);
    const View q = input({batch, queries, heads, d}), k = input({batch, keys, kv_heads, d});
    const View v = input({batch, keys, kv_heads, width});
    const View ranges = integers<std::int32_t>({batch, queries, 2}, -20, keys + 20);
    const View out = result({batch, queries, heads, width});
    const View lse = result({batch, heads, queries}, Dtype::kFloat32);
    const float cap = 2.f * between(0, 1);
    attention(out, lse, q, k, v, ranges, 0.5f, cap, threads_);
    attention_backward(result({batch, queries, heads, d}), result({batch, keys, kv_heads, d}),
                       result({batch, keys, kv_heads, width}),
                       input({batch, queries, heads, width}), out, lse, q, k, v, ranges, 0.5f, cap,
                       threads_);
    for (int sample = 0; sample < 20 && batch && queries && width; ++sample) {
      const Index b = between(0, batch - 1), i = between(0, queries - 1);
      const Index h = between(0, heads - 1), f = between(0, width - 1);
      const auto* range = reinterpret_cast<std::int32_t*>(ranges.data) + 2 * (b * queries + i);
      double total = 0, sum = 0;
      for (Index j = std::max(range[0], 0); j < std::min<Index>(range[1], keys); ++j) {
        double score = 0;
        for (Index l = 0; l < d; ++l)
          score += 0.5 * get(q, b, i, h, l) * get(k, b, j, h / group, l);
        const double weight = std::exp(cap ? cap * std::tanh(score / cap) : score);
        total += weight, sum += weight * get(v, b, j, h / group, f);
      }
      expect_close(get(out, b, i, h, f), total ? sum / total : 0, 1, "attention");
    }
  }

  void rows() {
    const Index m = size(150), n = size(100), heads = size(3), half = between(0, n / 2);
    const View x = input({m, n}), y = input({m, n}), weight = input({n});
    rms_norm(result({m, n}), {}, x, {}, weight, 1e-5f, 0, threads_);
    rms_norm(result({m, n}), result({m, n}), x, y, weight, 1e-5f, 1, threads_);
    rms_norm_backward(result({m, n}), result({n}), y, x, x, weight, 1e-5f, 0, threads_);
    const auto activation = static_cast<Activation>(between(0, 1));
    gated_activation(result({m, n}), x, y, activation, threads_);
    gated_activation_backward(result({m, n}), result({m, n}), y, x, y, activation, threads_);
    add(result({m, n}), x, y, threads_);
    const View table = input({2, m, 2 * half}, Dtype::kFloat32), states = input({2, m, heads, n});
    rotary(result({2, m, heads, n}), states, table, table, between(0, 1), threads_);
    append(input({2, size(150), heads, n}), states, integers<std::int64_t>({1}, -200, 200),
           threads_);
    // A target that is out of range gives NaN, so this result is not checked.
    cross_entropy(input({m}, Dtype::kFloat32), x, integers<std::int64_t>({m}, -2, n + 1), 1.5f,
                  2.f * between(0, 1), true, threads_);
  }

  const unsigned seed_;
  std::mt19937 random_;
  Dtype dtype_;
  int threads_;
  Index bytes_ = 0;  // Of the latest tensor.
  std::list<std::unique_ptr<std::byte[]>> memory_;
  std::vector<View> results_;
};

}  // namespace
}  // namespace shoal::layers

int main() {
  for (const std::string& name : shoal::instruction_sets()) {
    shoal::use_instruction_set(name);
    // A new thread has a new workspace, no larger than its case needs.
    for (unsigned seed = 0; seed < 600; ++seed) {
      std::thread([=] { shoal::layers::Case(seed).run(); }).join();
    }
    std::printf("%s: ok\n", name.c_str());
  }
}
