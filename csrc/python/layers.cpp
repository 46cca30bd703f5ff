// The bindings of the layers' kernels, and the graphs that replay them.
#include "layers/layers.h"

#include <functional>
#include <stdexcept>
#include <vector>

#include "python/bindings.h"

namespace shoal {
namespace {

using layers::Index;
using layers::View;

// Recorded kernel calls. Whoever records them keeps their tensors alive.
struct Graph {
  std::vector<std::function<void()>> calls;
};

thread_local Graph* recording = nullptr;

template <class... Args>
void bind_kernel(nb::module_& m, const char* name, void (*kernel)(Args...)) {
  const auto run = [kernel](Args... args) {
    kernel(args...);
    if (recording) recording->calls.push_back([=] { kernel(args...); });
  };
  m.def(name, run, WithoutGil());
}

void make_view(View* self, std::uintptr_t address, Dtype dtype, Index element_size,
               const nb::tuple& shape, const nb::tuple& strides) {
  new (self) View{reinterpret_cast<std::byte*>(address), dtype};
  if (shape.size() > std::size(self->size)) throw std::length_error("too many dimensions");
  for (std::size_t i = 0; i < shape.size(); ++i) {
    self->size[i] = nb::cast<Index>(shape[i]);
    self->stride[i] = nb::cast<Index>(strides[i]) * element_size;
  }
}

}  // namespace

void bind_layers(nb::module_& m) {
  m.attr("FEW_ROWS") = layers::kFewRows;
  nb::class_<View>(m, "View").def("__init__", make_view);
  nb::enum_<layers::Activation>(m, "Activation")
      .value("silu", layers::Activation::kSilu)
      .value("gelu_tanh", layers::Activation::kGeluTanh);
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<>())
      .def("record", [](Graph& graph, bool on) { recording = on ? &graph : nullptr; })
      .def("__len__", [](const Graph& graph) { return graph.calls.size(); })
      .def(
          "replay",
          [](const Graph& graph) {
            for (const auto& call : graph.calls) call();
          },
          WithoutGil());

  bind_kernel(m, "matmul", layers::matmul);
  bind_kernel(m, "addmm", layers::addmm);
  bind_kernel(m, "grouped_matmul", layers::grouped_matmul);
  bind_kernel(m, "grouped_matmul_transposed", layers::grouped_matmul_transposed);
  bind_kernel(m, "attention", layers::attention);
  bind_kernel(m, "attention_backward", layers::attention_backward);
  bind_kernel(m, "rms_norm", layers::rms_norm);
  bind_kernel(m, "rms_norm_backward", layers::rms_norm_backward);
  bind_kernel(m, "gated_activation", layers::gated_activation);
  bind_kernel(m, "gated_activation_backward", layers::gated_activation_backward);
  bind_kernel(m, "rotary", layers::rotary);
  bind_kernel(m, "cross_entropy", layers::cross_entropy);
  bind_kernel(m, "append", layers::append);
  bind_kernel(m, "add", layers::add);
}

}  // namespace shoal
