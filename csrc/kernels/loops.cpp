// Nothing here may call an inline function with external linkage, such as std::min: the linker
// could keep this build's copy, with instructions that the CPU lacks, for everyone.
#include "kernels/loops.h"

#include <cstdint>

#include "kernels/low_precision.h"
#include "kernels/narrow_state.h"
#include "kernels/packed_weights.h"
#include "kernels/quantized_rows.h"
#include "kernels/vectorize.h"

namespace shoal {
namespace {

float upcast(float value) { return value; }
double upcast(double value) { return value; }
float upcast(Bfloat16 value) { return value.upcast(); }
float upcast(Float16 value) { return value.upcast(); }

float square_root(float value) { return __builtin_sqrtf(value); }
double square_root(double value) { return __builtin_sqrt(value); }

template <class Sum, class Gradient>
void accumulate_as(void* to, const void* from, double weight, bool overwrite, std::size_t count) {
  Sum* __restrict sum = static_cast<Sum*>(to);
  const Gradient* __restrict gradient = static_cast<const Gradient*>(from);
  const Sum scale = static_cast<Sum>(weight);
  if (overwrite) {
    // Adding to zero turns -0 into +0, exactly as a zeroed buffer would.
    for (std::size_t i = 0; i < count; ++i) sum[i] = Sum{0} + scale * upcast(gradient[i]);
  } else {
    for (std::size_t i = 0; i < count; ++i) sum[i] += scale * upcast(gradient[i]);
  }
}

void accumulate(Dtype dtype, void* sum, const void* gradient, double scale, bool overwrite,
                std::size_t count) {
  switch (dtype) {
    case Dtype::kFloat32:
      return accumulate_as<float, float>(sum, gradient, scale, overwrite, count);
    case Dtype::kBfloat16:
      return accumulate_as<float, Bfloat16>(sum, gradient, scale, overwrite, count);
    case Dtype::kFloat16:
      return accumulate_as<float, Float16>(sum, gradient, scale, overwrite, count);
    case Dtype::kFloat64:
      return accumulate_as<double, double>(sum, gradient, scale, overwrite, count);
  }
}

// Element i goes to lane i mod 32, and the lanes fold as a tree: one order for any vector width.
template <class T>
double square_block(const T* values, std::size_t count) {
  constexpr std::size_t kLanes = 32;
  double lanes[kLanes] = {};
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      const double value = values[i + lane];
      lanes[lane] += value * value;
    }
  }
  for (std::size_t lane = 0; i + lane < count; ++lane) {
    const double value = values[i + lane];
    lanes[lane] += value * value;
  }
  for (std::size_t half = kLanes / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

void square_blocks(Dtype dtype, const void* sum, double* squares, std::size_t count) {
  for (std::size_t begin = 0; begin < count; begin += kNormBlock) {
    const std::size_t length = count - begin < kNormBlock ? count - begin : kNormBlock;
    *squares++ = dtype == Dtype::kFloat64
                     ? square_block(static_cast<const double*>(sum) + begin, length)
                     : square_block(static_cast<const float*>(sum) + begin, length);
  }
}

// `bias1` and `bias2` are the moments' bias corrections.
template <class T, class Weight, bool kAmsgrad>
void adam_as(const Update& update, const AdamSettings& settings, double bias1, double bias2,
             std::size_t begin, std::size_t end) {
  T* __restrict master = static_cast<T*>(update.master);
  auto* __restrict weight = static_cast<std::uint16_t*>(update.weight);
  const T* __restrict gradient = static_cast<const T*>(update.gradient);
  T* __restrict mean = static_cast<T*>(update.state[0]);
  T* __restrict square = static_cast<T*>(update.state[1]);
  T* __restrict max_square = static_cast<T*>(update.state[2]);

  const T scale = update.gradient_scale, eps = settings.eps;
  const T l2 = settings.decoupled ? 0 : settings.weight_decay;
  const T decay = settings.decoupled ? 1 - settings.lr * settings.weight_decay : 1;
  const T mean_rate = 1 - settings.beta1;
  const T beta2 = settings.beta2, square_rate = 1 - settings.beta2;
  const T step_size = settings.lr / bias1;
  const T bias_correction = 1 / square_root(bias2);

  SHOAL_VECTORIZE
  for (std::size_t i = begin; i < end; ++i) {
    const T g = scale * gradient[i] + l2 * master[i];
    const T m = mean[i] + mean_rate * (g - mean[i]);
    T v = beta2 * square[i] + square_rate * g * g;
    mean[i] = m;
    square[i] = v;
    if constexpr (kAmsgrad) max_square[i] = v = v > max_square[i] ? v : max_square[i];
    const T updated = decay * master[i] - step_size * m / (square_root(v) * bias_correction + eps);
    master[i] = updated;
    if constexpr (sizeof(Weight) < sizeof(T)) weight[i] = Weight::downcast(updated).bits;
  }
}

template <class T, class Weight, bool kMomentum>
void sgd_as(const Update& update, const SgdSettings& settings, std::size_t begin, std::size_t end) {
  T* __restrict master = static_cast<T*>(update.master);
  auto* __restrict weight = static_cast<std::uint16_t*>(update.weight);
  const T* __restrict gradient = static_cast<const T*>(update.gradient);
  T* __restrict velocity = static_cast<T*>(update.state[0]);

  const T scale = update.gradient_scale, lr = settings.lr, l2 = settings.weight_decay;
  const T momentum = settings.momentum;
  const T gradient_weight = settings.first_step ? 1 : 1 - settings.dampening;
  const T from_gradient = settings.nesterov ? 1 : 0;
  const T from_velocity = settings.nesterov ? momentum : 1;

  SHOAL_VECTORIZE
  for (std::size_t i = begin; i < end; ++i) {
    T direction = scale * gradient[i] + l2 * master[i];
    if constexpr (kMomentum) {
      const T v = momentum * velocity[i] + gradient_weight * direction;
      velocity[i] = v;
      direction = from_gradient * direction + from_velocity * v;
    }
    const T updated = master[i] - lr * direction;
    master[i] = updated;
    if constexpr (sizeof(Weight) < sizeof(T)) weight[i] = Weight::downcast(updated).bits;
  }
}

// Calls `loop.operator()<T, Weight, kOption>()` with the types that `dtype` stands for.
template <class Loop>
void specialise(Dtype dtype, bool option, Loop loop) {
  const auto run = [&]<class T, class Weight>() {
    option ? loop.template operator()<T, Weight, true>()
           : loop.template operator()<T, Weight, false>();
  };
  switch (dtype) {
    case Dtype::kFloat32: return run.template operator()<float, float>();
    case Dtype::kBfloat16: return run.template operator()<float, Bfloat16>();
    case Dtype::kFloat16: return run.template operator()<float, Float16>();
    case Dtype::kFloat64: return run.template operator()<double, double>();
  }
}

void adam(const Update& update, const AdamSettings& settings, std::size_t begin, std::size_t end) {
  const double bias1 = 1 - __builtin_pow(settings.beta1, settings.step);
  const double bias2 = 1 - __builtin_pow(settings.beta2, settings.step);
  specialise(update.dtype, update.state[2] != nullptr, [&]<class T, class Weight, bool kAmsgrad>() {
    with_plain_state(update, begin, end, [&](const Update& part, std::size_t from, std::size_t to) {
      adam_as<T, Weight, kAmsgrad>(part, settings, bias1, bias2, from, to);
    });
  });
}

void sgd(const Update& update, const SgdSettings& settings, std::size_t begin, std::size_t end) {
  specialise(update.dtype, update.state[0] != nullptr,
             [&]<class T, class Weight, bool kMomentum>() {
               with_plain_state(update, begin, end,
                                [&](const Update& part, std::size_t from, std::size_t to) {
                                  sgd_as<T, Weight, kMomentum>(part, settings, from, to);
                                });
             });
}

}  // namespace

const Loops SHOAL_LOOPS = {accumulate,    square_blocks, adam,
                           sgd,           quantize,      add_quantized,
                           unpack_weight, SHOAL_COPY,    SHOAL_REDUCE_STEPS};

}  // namespace shoal
