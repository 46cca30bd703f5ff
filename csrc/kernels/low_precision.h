// Floats of 16 and 8 bits, to and from float32, without branches so that loops vectorise. Only the
// files that are compiled once per instruction set include this, each getting its own copy.
#pragma once

#include <cstdint>

namespace shoal {
namespace {

constexpr std::uint32_t bits_of(float value) { return __builtin_bit_cast(std::uint32_t, value); }
constexpr float float_of(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }
constexpr float power_of_two(int exponent) { return float_of((127 + exponent) << 23); }

// All downcasts round to nearest, ties to even, as in torch.
struct Bfloat16 {
  std::uint16_t bits;

  float upcast() const { return float_of(std::uint32_t{bits} << 16); }

  static Bfloat16 downcast(float value) {
    const std::uint32_t wide = bits_of(value);
    const std::uint32_t rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
    return {static_cast<std::uint16_t>(value != value ? 0x7FC0 : rounded)};
  }
};

// Without infinities, only the highest code is special. It is NaN, and overflow gives it.
template <class Bits, int kFraction, bool kInfinities>
struct SmallFloat {
  Bits bits;

  static constexpr int kWidth = 8 * sizeof(Bits), kDropped = 23 - kFraction;
  static constexpr int kBias = (1 << (kWidth - kFraction - 2)) - 1;
  static constexpr std::uint32_t kNan = (1u << (kWidth - 1)) - 1;
  static constexpr std::uint32_t kSpecial = kInfinities ? kNan >> kFraction << kFraction : kNan;
  static constexpr std::uint32_t kRebias = (127 - kBias) << 23;

  float upcast() const {
    const std::uint32_t code = bits & kNan;
    const float subnormal = static_cast<std::int32_t>(code) * power_of_two(1 - kBias - kFraction);
    std::uint32_t wide = code >> kFraction ? (code << kDropped) + kRebias : bits_of(subnormal);
    wide |= code >= kSpecial ? 0x7F800000 : 0;
    return float_of(wide | std::uint32_t{bits} >> (kWidth - 1) << 31);
  }

  static SmallFloat downcast(float value) {
    const std::uint32_t wide = bits_of(value) & 0x7FFFFFFF;
    // Adding this pushes out of a float32 just the bits that a subnormal cannot hold.
    constexpr float kShifter = power_of_two(24 - kBias - kFraction);
    const std::uint32_t subnormal = bits_of(float_of(wide) + kShifter) - bits_of(kShifter);
    const std::uint32_t half = (1u << (kDropped - 1)) - 1 + ((wide >> kDropped) & 1);
    const std::uint32_t normal = (wide - kRebias + half) >> kDropped;
    std::uint32_t code = wide < kRebias + (1u << 23) ? subnormal : normal;
    code = code < kSpecial ? code : kSpecial;
    code = wide > 0x7F800000 ? kNan : code;
    return {static_cast<Bits>(code | bits_of(value) >> 31 << (kWidth - 1))};
  }
};

using Float16 = SmallFloat<std::uint16_t, 10, true>;
using Float8E5M2 = SmallFloat<std::uint8_t, 2, true>;
using Float8E4M3 = SmallFloat<std::uint8_t, 3, false>;

}  // namespace
}  // namespace shoal
