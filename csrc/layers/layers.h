// csrc/layers/ holds the CPU kernels of transformer layers. src/shoal/kernels/ops.py says what each
// computes, and has checked the shapes. This header runs the loops of loops.h on several threads,
// in the best instruction set that the CPU has. No result depends on the number of threads.
#pragma once

#include "layers/loops.h"

namespace shoal::layers {

void matmul(const View& c, const View& a, const View& b, const View& bias, int threads);
void lora_matmul(const View& c, const View& a, const View& b, const View& bias, const View& left,
                 const View& right, int threads);
void addmm(const View& c, const View& a, const View& b, float scale, bool overwrite, bool rounded,
           int threads);
void grouped_matmul(const View& c, const View& a, const View& b, const View& offsets, int threads);
void grouped_matmul_transposed(const View& c, const View& a, const View& b, const View& offsets,
                               int threads);

void attention(const View& result, const View& logsumexp, const View& query, const View& key,
               const View& value, const View& ranges, float scale, float softcap, int threads);
void attention_backward(const View& grad_query, const View& grad_key, const View& grad_value,
                        const View& grad, const View& result, const View& logsumexp,
                        const View& query, const View& key, const View& value, const View& ranges,
                        float scale, float softcap, int threads);

void rms_norm(const View& y, const View& sum, const View& x, const View& residual,
              const View& weight, float eps, float offset, int threads);
void rms_norm_backward(const View& grad_x, const View& grad_weight, const View& grad,
                       const View& grad_residual, const View& x, const View& weight, float eps,
                       float offset, int threads);
void gated_activation(const View& y, const View& gate, const View& up, Activation activation,
                      int threads);
void gated_activation_backward(const View& grad_gate, const View& grad_up, const View& grad,
                               const View& gate, const View& up, Activation activation,
                               int threads);
void rotary(const View& y, const View& x, const View& cos, const View& sin, bool backward,
            int threads);
void cross_entropy(const View& log_probs, const View& logits, const View& targets, float scale,
                   float softcap, bool differentiate, int threads);
void append(const View& cache, const View& values, const View& position, int threads);
void add(const View& sum, const View& x, const View& y, int threads);

}  // namespace shoal::layers
