// The kernels that work on one token at a time: norms, activations, rotations and the loss.
#pragma once

#include "layers/simd.h"

namespace shoal::layers::SHOAL_ISA {
namespace {

float inverse_rms(const Row& x, Index width, float eps) {
  Vec squares = {};
  for_lanes(width, [&](Index at, Index count) SHOAL_INLINE {
    const Vec values = x.load(at, count);
    squares = fma(values, values, squares);
  });
  return 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + eps);
}

void rms_norm(const Norm& norm, const View& result, Span rows) {
  const Index width = norm.x.size[1];
  const Row weight(norm.weight);
  const float offset = norm.offset;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Row x(norm.x, row), y(result, row);
    const float factor = inverse_rms(x, width, norm.eps);
    for_lanes(width, [&](Index at, Index count) SHOAL_INLINE {
      y.store(at, x.load(at, count) * factor * (weight.load(at, count) + offset), count);
    });
  }
}

void rms_norm_backward(const Norm& norm, const View& grads, const View& grad_residuals,
                       const View& results, float* weight_sums, Span rows) {
  const Index width = norm.x.size[1];
  const Row weight(norm.weight), grad_weight(weight_sums);
  const float offset = norm.offset;
  __builtin_memset(weight_sums, 0, 4 * width);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Row x(norm.x, row), grad(grads, row), residual(grad_residuals, row), grad_x(results, row);
    const float factor = inverse_rms(x, width, norm.eps);
    Vec dot = {};
    for_lanes(width, [&](Index at, Index count) SHOAL_INLINE {
      const Vec product = grad.load(at, count) * (x.load(at, count) * factor);
      grad_weight.store(at, grad_weight.load(at, count) + product, count);
      dot = fma(product, weight.load(at, count) + offset, dot);
    });
    const float along_x = sum_of(dot) / static_cast<float>(width) * factor;
    for_lanes(width, [&](Index at, Index count) SHOAL_INLINE {
      const Vec scaled = grad.load(at, count) * (weight.load(at, count) + offset);
      const Vec value = fma(x.load(at, count), splat(-along_x), scaled) * factor;
      grad_x.store(at, residual.data ? value + residual.load(at, count) : value, count);
    });
  }
}

// Both activations are x * sigmoid(u(x)), since (1 + tanh(v)) / 2 is sigmoid(2v).
struct Activated {
  Vec value, slope;

  SHOAL_INLINE Activated(Vec x, Activation activation) {
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
    const bool is_gelu = activation == Activation::kGeluTanh;
    const Vec u = is_gelu ? x * fma(x * x, splat(kCubic), splat(kLinear)) : x;
    const Vec du = is_gelu ? fma(x * x, splat(3 * kCubic), splat(kLinear)) : splat(1);
    const Vec odds = exp(-u), sigmoid = u < -87 ? Vec{} : 1 / (1 + odds);
    value = x * sigmoid;
    slope = fma(value * (odds * sigmoid), du, sigmoid);
  }
};

void gated_activation(const Gate& inputs, const View& result, Span rows) {
  const Activation activation = inputs.activation;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Row gate(inputs.gate, row), up(inputs.up, row), y(result, row);
    for_lanes(result.size[1], [&](Index at, Index count) SHOAL_INLINE {
      y.store(at, Activated(gate.load(at, count), activation).value * up.load(at, count), count);
    });
  }
}

void gated_activation_backward(const Gate& inputs, const View& grads, const View& grad_gates,
                               const View& grad_ups, Span rows) {
  const Activation activation = inputs.activation;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Row gate(inputs.gate, row), up(inputs.up, row), grad(grads, row);
    const Row grad_gate(grad_gates, row), grad_up(grad_ups, row);
    for_lanes(grads.size[1], [&](Index at, Index count) SHOAL_INLINE {
      const Activated activated(gate.load(at, count), activation);
      const Vec g = grad.load(at, count);
      grad_gate.store(at, g * up.load(at, count) * activated.slope, count);
      grad_up.store(at, g * activated.value, count);
    });
  }
}

void rotary(const View& result, const View& input, const View& cosines, const View& sines,
            bool backward, Index batch, Index token) {
  const Index half = cosines.size[2] / 2, size = size_of(input.dtype);
  const Row cos(cosines, batch, token), sin(sines, batch, token);
  for (Index head = 0; head < input.size[2]; ++head) {
    const Row x(input, batch, token, head), y(result, batch, token, head);
    for_lanes(half, [&](Index at, Index count) SHOAL_INLINE {
      const Vec first = x.load(at, count), second = x.load(half + at, count);
      const Vec sin_first = sin.load(at, count), sin_second = sin.load(half + at, count);
      const Vec to_first = backward ? sin_second : -sin_first;
      const Vec to_second = backward ? -sin_first : sin_second;
      y.store(at, fma(second, to_first, first * cos.load(at, count)), count);
      y.store(half + at, fma(first, to_second, second * cos.load(half + at, count)), count);
    });
    if (const Index rest = input.size[3] - 2 * half; rest > 0) {
      __builtin_memcpy(y.data + 2 * half * size, x.data + 2 * half * size, rest * size);
    }
  }
}

float cross_entropy(const View& matrix, Index row, std::int64_t target, float scale, float softcap,
                    bool differentiate) {
  const Index classes = matrix.size[1], length = round_up(classes, kLanes);
  float* const memory = workspace(length);
  const Row logits(matrix, row), scores(memory);
  Vec top = splat(-kInfinity);
  for_lanes(classes, [&](Index at, Index count) SHOAL_INLINE {
    const Vec score =
        first_lanes(capped(logits.load(at, count) * scale, softcap), count, -kInfinity);
    scores.store(at, score);
    top = max(top, score);
  });
  const bool is_valid = 0 <= target && target < classes;
  const float shift = max_of(top), chosen = is_valid ? memory[target] - shift : __builtin_nanf("");
  double total = 0;
  for (Index start = 0; start < length; start += 64 * kLanes) {
    Vec sum = {};
    for (Index at = start; at < min(length, start + 64 * kLanes); at += kLanes) {
      const Vec weight = exp(scores.load(at) - shift);
      scores.store(at, weight);
      sum += weight;
    }
    total += sum_of(sum);
  }
  if (differentiate) {
    const auto factor = static_cast<float>(-scale / total);
    if (is_valid) memory[target] = static_cast<float>(memory[target] - total);
    for_lanes(classes, [&](Index at, Index count) SHOAL_INLINE {
      Vec grad = scores.load(at) * factor;
      if (softcap != 0) grad *= cap_slope(capped(logits.load(at, count) * scale, softcap), softcap);
      logits.store(at, grad, count);
    });
  }
  return chosen - static_cast<float>(__builtin_log(total));
}

void add(const View& result, const View& first, const View& second, Span rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Row sum(result, row), x(first, row), y(second, row);
    for_lanes(result.size[1], [&](Index at, Index count) SHOAL_INLINE {
      sum.store(at, x.load(at, count) + y.load(at, count), count);
    });
  }
}

void sum_rows(std::byte* result, Dtype dtype, const View& matrix) {
  for_lanes(matrix.size[1], [&](Index at, Index count) SHOAL_INLINE {
    Vec sum = {};
    for (Index row = 0; row < matrix.size[0]; ++row) sum += Row(matrix, row).load(at, count);
    Row(result, dtype).store(at, sum, count);
  });
}

}  // namespace
}  // namespace shoal::layers::SHOAL_ISA
