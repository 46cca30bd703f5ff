// The bindings of the layers' kernels, and the graphs that replay them.
#include "layers/layers.h"

#include <functional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "platform/allocator.h"
#include "python/bindings.h"
#include "python/dlpack.h"

namespace shoal {
namespace {

using layers::View;

// Recorded kernel calls. Whoever records them keeps their tensors alive.
struct Graph {
  std::vector<std::function<void()>> calls;
};

thread_local Graph* recording = nullptr;

// Python passes a tensor, or None, for each view.
template <class Arg>
std::decay_t<Arg> convert(nb::handle value) {
  if constexpr (std::is_same_v<Arg, const View&>) {
    return view_of(value);
  } else {
    return nb::cast<Arg>(value);
  }
}

template <class... Args>
void bind_kernel(nb::module_& m, const char* name, void (*kernel)(Args...)) {
  const auto call = [kernel](const nb::args& passed) {
    if (passed.size() != sizeof...(Args)) throw nb::type_error("wrong number of arguments");
    std::size_t next = 0;
    const std::tuple args{convert<Args>(passed[next++])...};
    const GilReleased released;
    std::apply(kernel, args);
    if (recording) recording->calls.push_back([=] { std::apply(kernel, args); });
  };
  m.def(name, call, nb::sig((std::string("def ") + name + "(*args: object) -> None").c_str()));
}

}  // namespace

void bind_layers(nb::module_& m) {
  m.attr("FEW_ROWS") = layers::kFewRows;
  m.def("empty", empty_tensor);
  m.def("release_free_blocks", release_free_blocks);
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
  bind_kernel(m, "lora_matmul", layers::lora_matmul);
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
