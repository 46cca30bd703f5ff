// csrc/kernels/ holds the CPU kernels: gradient accumulation and norms, optimizer updates, and the
// copies and reductions of collectives. This header runs the loops of loops.h on several threads,
// in the best instruction set that the CPU has.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kernels/loops.h"
#include "layers/loops.h"

namespace shoal {

// The least work worth a thread, in elements.
inline constexpr std::size_t kGrain = 16 * kNormBlock;

constexpr std::size_t gradient_size(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}
constexpr std::size_t sum_size(Dtype dtype) { return dtype == Dtype::kFloat64 ? 8 : 4; }

// The instruction sets that this CPU supports, best first. The first is the default.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);
const Loops& loops();
const layers::Loops& layer_loops();

void accumulate(Dtype dtype, void* sum, const void* gradient, double scale, bool overwrite,
                std::size_t count, int threads);
void square_blocks(Dtype dtype, const void* sum, double* squares, std::size_t count, int threads);
void adam(const Update& update, const AdamSettings& settings, std::size_t count, int threads);
void sgd(const Update& update, const SgdSettings& settings, std::size_t count, int threads);
void quantize(int bits, const float* values, void* rows, std::size_t count, int threads);
void add_quantized(int bits, const void* rows, float* sum, float sign, bool overwrite,
                   std::size_t count, int threads);
void unpack_weight(const PackedWeight& weight, Dtype dtype, void* out, std::size_t count,
                   int threads);

}  // namespace shoal
