// As in loops.cpp, nothing here may call an inline function with external linkage.
#include "kernels/reduce_loops.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include <type_traits>

#include "kernels/low_precision.h"
#include "kernels/vectorize.h"

namespace shoal {
namespace {

template <Op kOp, class T>
T apply(T left, T right) {
  if constexpr (kOp == Op::kSum) return left + right;
  if constexpr (kOp == Op::kProduct) return left * right;
  // A NaN on either side wins, as in torch.minimum.
  if constexpr (kOp == Op::kMin) return ((left <= right) | (left != left)) ? left : right;
  if constexpr (kOp == Op::kMax) return ((left >= right) | (left != left)) ? left : right;
  if constexpr (kOp == Op::kAnd) return left & right;
  if constexpr (kOp == Op::kOr) return left | right;
  if constexpr (kOp == Op::kXor) return left ^ right;
}

template <Op kOp, class T>
void combine(void* to, const void* left, const void* right, std::size_t count) {
  SHOAL_VECTORIZE
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; ++i) {
    static_cast<T*>(to)[i] =
        apply<kOp>(static_cast<const T*>(left)[i], static_cast<const T*>(right)[i]);
  }
}

template <class T>
void add_both(void* left, void* right, std::size_t count) {
  T* __restrict lefts = static_cast<T*>(left);
  T* __restrict rights = static_cast<T*>(right);
#pragma GCC unroll 4
  for (std::size_t i = 0; i < count; ++i) lefts[i] = rights[i] = lefts[i] + rights[i];
}

template <class To, class From, class Function>
void map(void* to, const void* from, std::size_t count, Function function) {
  SHOAL_VECTORIZE
  for (std::size_t i = 0; i < count; ++i) {
    static_cast<To*>(to)[i] = function(static_cast<const From*>(from)[i]);
  }
}

template <class T>
void scale(void* to, const void* from, double factor, std::size_t count) {
  map<T, T>(to, from, count, [by = static_cast<T>(factor)](T value) { return value * by; });
}

template <class T>
void divide(void* to, const void* from, int divisor, std::size_t count) {
  map<T, T>(to, from, count, [=](T value) { return static_cast<T>(value / divisor); });
}

template <class T>
ReduceSteps native_steps(Op op) {
  ReduceSteps steps{};
  steps.element_size = sizeof(T);
  if (op == Op::kSum || op == Op::kAvg) steps.combine = combine<Op::kSum, T>;
  if (op == Op::kSum) steps.combine_both = add_both<T>;
  if (op == Op::kAvg) steps.divide = divide<T>;
  if (op == Op::kProduct) steps.combine = combine<Op::kProduct, T>;
  if (op == Op::kMin) steps.combine = combine<Op::kMin, T>;
  if (op == Op::kMax) steps.combine = combine<Op::kMax, T>;
  if constexpr (std::is_integral_v<T>) {
    if (op == Op::kAnd) steps.combine = combine<Op::kAnd, T>;
    if (op == Op::kOr) steps.combine = combine<Op::kOr, T>;
    if (op == Op::kXor) steps.combine = combine<Op::kXor, T>;
  } else if (op == Op::kPremulSum) {
    steps.combine = combine<Op::kSum, T>;
    steps.scale = scale<T>;
  }
  return steps;
}

template <class Small>
ReduceSteps upcast_steps(Op op) {
  ReduceSteps steps = native_steps<float>(op);
  steps.element_size = sizeof(Small);
  steps.combine_both = nullptr;
  steps.upcast = [](void* to, const void* from, std::size_t count) {
    map<float, decltype(Small::bits)>(to, from, count,
                                      [](auto bits) { return Small{bits}.upcast(); });
  };
  steps.downcast = [](void* to, const void* from, std::size_t count) {
    map<decltype(Small::bits), float>(to, from, count,
                                      [](float value) { return Small::downcast(value).bits; });
  };
  return steps;
}

// The sum of booleans is their "or", as in torch. They have no average.
Op logical(Op op) { return op == Op::kSum ? Op::kOr : op == Op::kAvg ? Op::kNone : op; }

}  // namespace

// On x86, memcpy uses `rep movsb`, which is slow on lines that another core holds. Nor can it
// know that a window is part of a copy too large for the caches.
void SHOAL_COPY(std::byte* to, const std::byte* from, std::size_t size,
                [[maybe_unused]] bool streaming) {
#if defined(__AVX2__)
  constexpr std::size_t kLine = 64;
  if (size >= 16 * kLine) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    if (head > 0) __builtin_memcpy(to, from, head);
    to += head, from += head, size -= head;
    const auto copy_lines = [&](auto store) {
      for (; size >= kLine; to += kLine, from += kLine, size -= kLine) {
        const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
        const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + 1);
        store(reinterpret_cast<__m256i*>(to), low);
        store(reinterpret_cast<__m256i*>(to) + 1, high);
      }
    };
    if (streaming) {
      copy_lines([](__m256i* at, __m256i bytes) { _mm256_stream_si256(at, bytes); });
      _mm_sfence();
    } else {
      copy_lines([](__m256i* at, __m256i bytes) { _mm256_store_si256(at, bytes); });
    }
  }
#endif
  if (size > 0) __builtin_memcpy(to, from, size);
}

ReduceSteps SHOAL_REDUCE_STEPS(Element element, Op op) {
  switch (element) {
    case Element::kBool: return native_steps<std::uint8_t>(logical(op));
    case Element::kUint8: return native_steps<std::uint8_t>(op);
    case Element::kInt8: return native_steps<std::int8_t>(op);
    case Element::kUint16: return native_steps<std::uint16_t>(op);
    case Element::kInt16: return native_steps<std::int16_t>(op);
    case Element::kUint32: return native_steps<std::uint32_t>(op);
    case Element::kInt32: return native_steps<std::int32_t>(op);
    case Element::kUint64: return native_steps<std::uint64_t>(op);
    case Element::kInt64: return native_steps<std::int64_t>(op);
    case Element::kFloat32: return native_steps<float>(op);
    case Element::kFloat64: return native_steps<double>(op);
    case Element::kFloat16: return upcast_steps<Float16>(op);
    case Element::kBfloat16: return upcast_steps<Bfloat16>(op);
    case Element::kFloat8E4M3: return upcast_steps<Float8E4M3>(op);
    case Element::kFloat8E5M2: return upcast_steps<Float8E5M2>(op);
    case Element::kOpaque: break;
  }
  return {};
}

}  // namespace shoal
