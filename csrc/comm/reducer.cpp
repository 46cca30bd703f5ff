#include "comm/reducer.h"

#include <algorithm>

#include "kernels/kernels.h"

namespace shoal {
namespace {

constexpr std::size_t kTile = 1024;  // Elements, so that partial results stay in the L1 cache.

}  // namespace

Reducer::Reducer(Element element, Op op, int divisor)
    : steps_(loops().reduce_steps(element, op)), divisor_(divisor) {}

void Reducer::operator()(std::span<const std::byte* const> sources, const double* factors,
                         std::span<std::byte* const> targets, std::size_t bytes) const {
  if (steps_.combine_both && sources.size() == 2 && std::ranges::is_permutation(sources, targets)) {
    const bool in_order = targets[0] == sources[0];
    return steps_.combine_both(targets[!in_order], targets[in_order], bytes / steps_.element_size);
  }

  alignas(64) std::byte partial[kTile * sizeof(double)], operand[kTile * sizeof(double)];
  CopyLoop* const copy = loops().copy;
  const std::size_t stride = kTile * steps_.element_size;
  for (std::size_t offset = 0; offset < bytes; offset += stride) {
    const std::size_t length = std::min(stride, bytes - offset);
    const std::size_t count = length == stride ? kTile : length / steps_.element_size;
    const auto load = [&](std::size_t source, std::byte* scratch) {
      const std::byte* values = sources[source] + offset;
      if (steps_.upcast) steps_.upcast(scratch, values, count), values = scratch;
      if (steps_.scale) steps_.scale(scratch, values, factors[source], count), values = scratch;
      return values;
    };

    std::byte* const target = targets[0] + offset;
    std::byte* const final_sum = steps_.downcast ? partial : target;
    const std::byte* result = load(0, partial);
    for (std::size_t source = 1; source < sources.size(); ++source) {
      std::byte* const to = source + 1 == sources.size() ? final_sum : partial;
      steps_.combine(to, result, load(source, operand), count);
      result = to;
    }
    if (steps_.divide) steps_.divide(final_sum, result, divisor_, count), result = final_sum;
    if (steps_.downcast) {
      steps_.downcast(target, result, count);
    } else if (result != target) {
      copy(target, result, length, false);
    }
    for (std::byte* const other : targets.subspan(1)) copy(other + offset, target, length, false);
  }
}

}  // namespace shoal
