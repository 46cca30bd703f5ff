// The loops of loops.h, in the best instruction set that the CPU has, spread over threads.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "kernels/loops.h"

namespace shoal {

// The least work worth a thread, in elements.
inline constexpr std::size_t kGrain = 16 * kBlock;

constexpr std::size_t gradient_size(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}
constexpr std::size_t sum_size(Dtype dtype) { return dtype == Dtype::kFloat64 ? 8 : 4; }

// Those that this CPU runs, best first. The first is in use until another is chosen.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);
const Loops& loops();

void accumulate(Dtype dtype, void* sum, const void* gradient, double scale, bool fresh,
                std::size_t count, int threads);
void square_blocks(Dtype dtype, const void* sum, double* squares, std::size_t count, int threads);
void adam(const Update& update, const AdamSettings& settings, std::size_t count, int threads);
void sgd(const Update& update, const SgdSettings& settings, std::size_t count, int threads);

// Left to right, whatever the machine.
double sum_in_order(const double* values, std::size_t count);

}  // namespace shoal
