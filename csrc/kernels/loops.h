// The inner loops, on one thread. loops.cpp is compiled once per instruction set. Results are
// bit-identical in every build, and whether an element falls in a vector or in the tail.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/reduce_loops.h"

namespace shoal {

// The gradient norm is summed over blocks of this many elements, and shards are cut between them.
inline constexpr std::size_t kNormBlock = 1024;

// A parameter's compute dtype. Its gradient sum, master weights and optimizer state are float64 if
// it is, and otherwise float32.
enum class Dtype { kFloat32, kBfloat16, kFloat64, kFloat16 };

struct AdamSettings {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled;
  double step;
};

struct SgdSettings {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
  bool first_step;
};

// How optimizer state is stored. shoal/optim/state_formats.py defines the narrow formats, which are
// for state that would be float32.
enum class StateFormat { kPlain, kBfloat16, k8Bit };
inline constexpr std::size_t kStateBlock = 256;

struct StateRounding {
  StateFormat format;
  std::int16_t* tops[3];  // With 8 bits, each block's highest level.
  std::uint32_t seed;     // Element i takes its random bits from seed + i.
};

// Makes an update in shared memory safe to repeat after its process was killed at any instruction.
// Before a norm block is written, its old values go to an undo slot, and its stamp names that slot.
struct Journal {
  std::uint64_t* stamps = nullptr;             // For each norm block.
  std::uint64_t number = 0;                    // Of the update, from 1 on.
  std::byte* slots = nullptr;                  // Those of all ranks.
  std::size_t first_slot = 0, slot_count = 0;  // This rank's. Each of its threads needs one.
};
// The master weights and three arrays of state in float64, or narrower ones and their levels.
inline constexpr std::size_t kUndoSlotBytes = 4 * kNormBlock * sizeof(double);

// The arrays of an update, all of one length.
struct Update {
  Dtype dtype;
  void* master;
  void* weight;  // Gets the rounded master weight, if the dtype has 16 bits.
  const void* gradient;
  double gradient_scale;  // Averages, clips and, to maximise, negates.
  void* state[3];         // Adam: both moments and AMSGrad's maximum. SGD: momentum. Or null.
  StateRounding rounding = {};
  // If these are not null, the old values come from there, and the arrays above only get the new.
  const void* old_master = nullptr;
  const void* old_state[3] = {};
  Journal journal = {};
};

// A frozen weight in int8, or in NF4, which has all of the fields.
struct PackedWeight {
  const void* codes;
  const float* scales;
  std::size_t block;  // The elements that have one scale.
  const float *levels, *scale_levels;
  const std::uint8_t* scale_codes;
  float offset;
};

struct Loops {
  // sum = (overwrite ? 0 : sum) + scale * gradient
  void (*accumulate)(Dtype dtype, void* sum, const void* gradient, double scale, bool overwrite,
                     std::size_t count);
  // Writes the sum of squares of each block of a gradient sum.
  void (*square_blocks)(Dtype dtype, const void* sum, double* squares, std::size_t count);
  void (*adam)(const Update& update, const AdamSettings& settings, std::size_t begin,
               std::size_t end);
  void (*sgd)(const Update& update, const SgdSettings& settings, std::size_t begin,
              std::size_t end);
  // Between whole norm blocks of values and their rows of 8, 4 or 1 bits.
  void (*quantize)(int bits, const float* values, void* rows, std::size_t begin, std::size_t end);
  // sum = (overwrite ? 0 : sum) + sign * values
  void (*add_quantized)(int bits, const void* rows, float* sum, float sign, bool overwrite,
                        std::size_t begin, std::size_t end);
  void (*unpack_weight)(const PackedWeight& weight, Dtype dtype, void* out, std::size_t begin,
                        std::size_t end);
  CopyLoop* copy;
  ReduceSteps (*reduce_steps)(Element element, Op op);
};

extern const Loops baseline_loops, avx2_loops, avx512_loops;

}  // namespace shoal
