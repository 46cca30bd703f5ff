// Torch's tensors, through DLPack's C exchange API. That needs neither torch's headers nor a call
// to Python, whose code has left the caches by the end of each matrix product.
#pragma once

#include "layers/loops.h"
#include "python/bindings.h"

namespace shoal {

// Of a CPU tensor, or of None, which gives an absent view.
layers::View view_of(nb::handle tensor);

// An uninitialized, contiguous tensor of the dtype of `like`, from platform/allocator.h.
nb::object empty_tensor(nb::handle like, const nb::tuple& shape);

}  // namespace shoal
