// The inner loops of collectives: copying, and the steps that a reduction is made of. Like
// loops.cpp, they are compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal {

// A tensor's element type in a reduction. A complex number counts as two of its real type.
enum class Element : std::uint8_t {
  kOpaque,
  kBool,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
  kFloat32,
  kFloat64,
  kFloat16,
  kBfloat16,
  kFloat8E4M3,
  kFloat8E5M2,
};

enum class Op : std::uint8_t {
  kNone,
  kSum,
  kAvg,
  kPremulSum,
  kProduct,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor
};

// Counts are in elements. A target may be one of its sources, but may not overlap it otherwise.
struct ReduceSteps {
  std::size_t element_size;
  // Null if the op is not defined for the element. The other steps are null where not needed.
  void (*combine)(void* to, const void* left, const void* right, std::size_t count);
  // Sets both operands to the result. It is all that two ranks need for a plain sum.
  void (*combine_both)(void* left, void* right, std::size_t count);
  void (*upcast)(void* to, const void* from, std::size_t count);
  void (*downcast)(void* to, const void* from, std::size_t count);
  void (*scale)(void* to, const void* from, double factor, std::size_t count);
  void (*divide)(void* to, const void* from, int divisor, std::size_t count);
};

// `streaming` selects non-temporal stores, if the instruction set has them.
using CopyLoop = void(std::byte* to, const std::byte* from, std::size_t size, bool streaming);

CopyLoop baseline_copy, avx2_copy, avx512_copy;

ReduceSteps baseline_reduce_steps(Element element, Op op);
ReduceSteps avx2_reduce_steps(Element element, Op op);
ReduceSteps avx512_reduce_steps(Element element, Op op);

}  // namespace shoal
