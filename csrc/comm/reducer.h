#pragma once

#include <cstddef>
#include <span>

#include "kernels/reduce_loops.h"

namespace shoal {

// Reduces arrays from left to right. Floats of 8 and 16 bits are upcast to float32 and rounded
// once. An element's result depends on neither its position nor the length.
class Reducer {
 public:
  // `divisor` is for averages.
  Reducer(Element element, Op op, int divisor);

  bool defined() const { return steps_.combine != nullptr; }

  // Every target gets the result, and may be one of the sources. `factors`, one for each source,
  // are read only by Op::kPremulSum.
  void operator()(std::span<const std::byte* const> sources, const double* factors,
                  std::span<std::byte* const> targets, std::size_t bytes) const;

 private:
  ReduceSteps steps_;
  int divisor_;
};

}  // namespace shoal
