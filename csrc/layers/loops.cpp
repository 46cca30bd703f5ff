#include "layers/loops.h"

#include "layers/attention_loops.h"
#include "layers/matmul_loops.h"
#include "layers/row_loops.h"

namespace shoal::layers::SHOAL_ISA {

const Loops loops = {
    .matmul = matmul,
    .attention = attention,
    .decode_attention = decode_attention,
    .attention_backward = attention_backward,
    .rms_norm = rms_norm,
    .rms_norm_backward = rms_norm_backward,
    .gated_activation = gated_activation,
    .gated_activation_backward = gated_activation_backward,
    .rotary = rotary,
    .cross_entropy = cross_entropy,
    .add = add,
    .sum_rows = sum_rows,
};

}  // namespace shoal::layers::SHOAL_ISA
