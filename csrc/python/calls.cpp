// The bindings of Call, Buffer, CallBuilder and their enums.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <locale>

#include "comm/reducer.h"
#include "python/call_builder.h"

using namespace nb::literals;

namespace shoal {
namespace {

void bind_enums(nb::module_& m) {
  nb::enum_<Kind> kinds(m, "Kind");
  for (int kind = 0; const Traits& row : kTraits) {
    std::string upper = row.name;
    for (char& letter : upper)
      letter = letter == '.' ? '_' : std::toupper(letter, std::locale::classic());
    kinds.value(upper.c_str(), Kind(kind++));
  }
  nb::enum_<Op> ops(m, "Op");
  ops.value("NONE", Op::kNone);
  for (int op = 1; op <= static_cast<int>(Op::kXor); ++op) ops.value(name(Op(op)), Op(op));
  nb::enum_<Element>(m, "Element")
      .value("OPAQUE", Element::kOpaque)
      .value("BOOL", Element::kBool)
      .value("UINT8", Element::kUint8)
      .value("INT8", Element::kInt8)
      .value("UINT16", Element::kUint16)
      .value("INT16", Element::kInt16)
      .value("UINT32", Element::kUint32)
      .value("INT32", Element::kInt32)
      .value("UINT64", Element::kUint64)
      .value("INT64", Element::kInt64)
      .value("FLOAT32", Element::kFloat32)
      .value("FLOAT64", Element::kFloat64)
      .value("FLOAT16", Element::kFloat16)
      .value("BFLOAT16", Element::kBfloat16)
      .value("FLOAT8_E4M3FN", Element::kFloat8E4M3)
      .value("FLOAT8_E5M2", Element::kFloat8E5M2);
}

void bind_buffer(nb::module_& m) {
  nb::class_<Buffer>(m, "Buffer")
      .def("__init__",
           [](Buffer* self, std::uintptr_t address, std::size_t size) {
             new (self) Buffer(reinterpret_cast<std::byte*>(address), size);
           })
      .def_static("join", [](const std::vector<Buffer>& parts) { return Buffer::join(parts); })
      .def_prop_ro("size", &Buffer::size)
      .def("digest", &Buffer::digest)
      .def("slice", &Buffer::slice)
      .def(
          "copy_to",
          [](const Buffer& from, const Buffer& to) {
            from.copy_to(to, 0, std::min(from.size(), to.size()));
          },
          WithoutGil())
      .def("memory", [](const Buffer& buffer) {
        char* const data = reinterpret_cast<char*>(buffer.contiguous(0, buffer.size()));
        if (!data) return nb::object(nb::none());
        return nb::steal(PyMemoryView_FromMemory(data, buffer.size(), PyBUF_WRITE));
      });

  m.def(
      "reduce",
      [](Element element, Op op, int divisor, const std::vector<Buffer>& sources,
         const Buffer& target) {
        std::vector<const std::byte*> from;
        for (const Buffer& source : sources) from.push_back(source.contiguous(0, source.size()));
        std::byte* const to[] = {target.contiguous(0, target.size())};
        Reducer(element, op, divisor)(from, nullptr, to, target.size());
      },
      WithoutGil());
}

}  // namespace

void bind_calls(nb::module_& m) {
  bind_enums(m);
  bind_buffer(m);
  const auto or_empty = [](const Buffer* buffer) { return buffer ? *buffer : Buffer(); };
  nb::class_<TensorCall>(m, "Call")
      .def_ro("kind", &Call::kind)
      .def_ro("root", &Call::root)
      .def_ro("tag", &Call::tag)
      .def_ro("op", &Call::op)
      .def_ro("element", &Call::element)
      .def_ro("factor", &Call::factor)
      .def_ro("timeout", &Call::timeout)
      .def_rw("source", &Call::source)
      .def("send_buffer",
           [=](const TensorCall& call, int peer) { return or_empty(call.send_buffer(peer)); })
      .def("recv_buffer",
           [=](const TensorCall& call, int peer) { return or_empty(call.recv_buffer(peer)); })
      .def("signature", &Call::signature)
      .def("size_checksum", &Call::size_checksum)
      .def("describe", [](const TensorCall& call) { return to_text(call.describe()); })
      .def("protect_inputs", &Call::protect_inputs, WithoutGil());

  nb::class_<TorchInfo::Dtype>(m, "DtypeInfo")
      .def(nb::init<nb::object, std::string, std::size_t, Element, bool>());
  nb::class_<TorchInfo>(m, "TorchInfo")
      .def(nb::init<std::vector<TorchInfo::Dtype>, std::vector<nb::object>, nb::object, nb::object,
                    std::vector<Op>, std::vector<std::string>>(),
           "dtypes"_a, "tensor_types"_a, "strided"_a, "no_timeout"_a, "ops"_a, "library_paths"_a);
  nb::class_<CallBuilder>(m, "CallBuilder")
      .def(nb::init<TorchInfo, int, std::vector<int>>())
      .def_rw("timeout", &CallBuilder::timeout)
      .def(
          "build",
          [](const CallBuilder& builder, Kind kind, nb::list inputs, nb::list outputs,
             nb::handle options, CallBuilder::Splits input_splits,
             CallBuilder::Splits output_splits, std::optional<int> peer, int tag) {
            auto call = std::make_unique<TensorCall>();
            const bool plain = builder.build(
                *call, {kind, inputs, outputs, options, input_splits, output_splits, peer, tag});
            return plain ? call.release() : nullptr;
          },
          "kind"_a, "inputs"_a, "outputs"_a, "options"_a.none(), "input_splits"_a.none(),
          "output_splits"_a.none(), "peer"_a.none(), "tag"_a);
}

}  // namespace shoal
