#include "python/call_maker.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "comm/reducer.h"

namespace shoal {
namespace {

using std::to_string;

struct Names {
  PyObject* is_cpu = PyUnicode_InternFromString("is_cpu");
  PyObject* layout = PyUnicode_InternFromString("layout");
  PyObject* dtype = PyUnicode_InternFromString("dtype");
  PyObject* shape = PyUnicode_InternFromString("shape");
  PyObject* is_neg = PyUnicode_InternFromString("is_neg");
  PyObject* is_conj = PyUnicode_InternFromString("is_conj");
  PyObject* is_contiguous = PyUnicode_InternFromString("is_contiguous");
  PyObject* data_ptr = PyUnicode_InternFromString("data_ptr");
  PyObject* stride = PyUnicode_InternFromString("stride");
  PyObject* storage = PyUnicode_InternFromString("untyped_storage");
  PyObject* async_op = PyUnicode_InternFromString("asyncOp");
  PyObject* reduce_op = PyUnicode_InternFromString("reduceOp");
  PyObject* root_rank = PyUnicode_InternFromString("rootRank");
  PyObject* timeout = PyUnicode_InternFromString("timeout");
};

const Names& interned() {
  static const Names names;
  return names;
}

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}
nb::object get(nb::handle tensor, PyObject* name) {
  return checked(PyObject_GetAttr(tensor.ptr(), name));
}
nb::object ask(nb::handle tensor, PyObject* name) {
  return checked(PyObject_CallMethodNoArgs(tensor.ptr(), name));
}
std::size_t item(const nb::object& tuple, Py_ssize_t index) {
  return PyLong_AsSize_t(PyTuple_GET_ITEM(tuple.ptr(), index));
}

[[noreturn]] void refuse(const Call& call, const std::string& problem) {
  throw UsageError(traits(call.kind).name + ("() " + problem));
}

}  // namespace

struct CallMaker::Operand {
  Buffer buffer;
  const TorchFacts::Dtype* dtype;
  std::size_t rows;
};

CallMaker::CallMaker(TorchFacts facts, int rank, std::vector<int> names)
    : facts_(std::move(facts)),
      rank_(rank),
      size_(static_cast<int>(names.size())),
      names_(std::move(names)) {}

bool CallMaker::read(nb::list tensors, TensorCall& call, std::vector<Operand>& operands) const {
  const Names& names = interned();
  operands.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const auto is_its_type = [&](const nb::object& type) { return tensor.type().is(type); };
    if (std::ranges::none_of(facts_.tensor_types, is_its_type) ||
        !get(tensor, names.is_cpu).is(Py_True) || !get(tensor, names.layout).is(facts_.strided) ||
        ask(tensor, names.is_neg).is(Py_True)) {
      return false;
    }
    const nb::object torch_dtype = get(tensor, names.dtype);
    const auto dtype = std::ranges::find_if(
        facts_.dtypes, [&](const auto& known) { return known.object.is(torch_dtype); });
    if (dtype == facts_.dtypes.end()) {
      refuse(call, "cannot carry a tensor of " + std::string(nb::str(torch_dtype).c_str()) +
                       ". Send its int_repr(), scale and zero point, or dequantize it.");
    }
    if (dtype->complex && ask(tensor, names.is_conj).is(Py_True)) return false;

    const nb::object shape = get(tensor, names.shape);
    const Py_ssize_t dimensions = PyTuple_GET_SIZE(shape.ptr());
    std::size_t count = 1;
    for (Py_ssize_t i = 0; i < dimensions; ++i) count *= item(shape, i);
    auto* const data = static_cast<std::byte*>(PyLong_AsVoidPtr(ask(tensor, names.data_ptr).ptr()));
    // Without a storage, the address is the offset. Mappings lie far above any such.
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    if (count > 0 && address >> 44 == 0 &&
        (!data ||
         address == nb::cast<std::size_t>(tensor.attr("storage_offset")()) * dtype->size)) {
      refuse(call, "got a tensor whose storage has been freed.");
    }

    Operand& operand = operands.emplace_back(Buffer(), &*dtype, dimensions ? item(shape, 0) : 1);
    if (ask(tensor, names.is_contiguous).is(Py_True)) {
      operand.buffer = Buffer(data, count * dtype->size, dtype->id);
    } else {
      const nb::object strides = ask(tensor, names.stride);
      std::vector<Buffer::Dimension> layout;
      for (Py_ssize_t i = 0; i < dimensions; ++i) {
        layout.push_back({item(shape, i), item(strides, i) * dtype->size});
      }
      operand.buffer = Buffer(data, dtype->size, layout, dtype->id);
    }

    if (call.tensors.empty()) {
      Record& record = call.record;
      const bool fits = dimensions <= Record::kMostDimensions;
      record.dimensions = fits ? static_cast<std::uint8_t>(dimensions) : 1;
      for (int i = 0; i < record.dimensions; ++i) record.shape[i] = fits ? item(shape, i) : count;
      record.dtype.set(dtype->name);
      record.tensors = static_cast<std::uint32_t>(tensors.size());
    }
    call.tensors.push_back(nb::borrow(tensor));
  }
  return true;
}

void CallMaker::find_site(Record& record) const {
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid()) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* const code = PyFrame_GetCode(raw);
    const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(code));
    Py_ssize_t length = 0;
    const char* const bytes = PyUnicode_AsUTF8AndSize(code->co_filename, &length);
    if (!bytes) PyErr_Clear();  // A file name need not be valid text.
    const std::string_view path = bytes ? std::string_view(bytes, length) : "?";
    const auto holds_it = [&](const std::string& library) { return path.starts_with(library); };
    if (std::ranges::none_of(facts_.library_paths, holds_it)) {
      record.file.set(path.substr(path.rfind('/') + 1));
      const int instruction = PyFrame_GetLasti(raw);
      if (!last_site_.code.is(owner) || last_site_.instruction != instruction) {
        last_site_ = {owner, instruction, PyFrame_GetLineNumber(raw)};
      }
      record.line = static_cast<std::uint32_t>(last_site_.line);
      return;
    }
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
}

// One buffer for each rank, or one in all if `per_rank`, a count of tensors, is 0.
std::vector<Buffer> CallMaker::divide(const Call& call, std::vector<Operand>& operands,
                                      const Cut& cut, std::size_t per_rank,
                                      const char* side) const {
  std::vector<Buffer> parts(per_rank ? size_ : 1);
  if (!cut) {
    if (per_rank && operands.size() != per_rank * size_) {
      refuse(call, "needs " + to_string(per_rank * size_) + " " + side + " tensors for " +
                       to_string(size_) + " ranks, and got " + to_string(operands.size()) + ".");
    }
    for (std::size_t i = 0; i < operands.size(); ++i) {
      Buffer& part = parts[per_rank ? i / per_rank : 0];
      part.size() ? part.append(operands[i].buffer) : void(part = std::move(operands[i].buffer));
    }
    return parts;
  }

  for (const auto& [buffer, dtype, rows] : operands) {
    const bool by_rows = call.kind == Kind::kAllToAll;
    const std::size_t units = by_rows ? rows : buffer.size() / dtype->size;
    const auto have = [&] {
      return std::string("its ") + side + " has " + to_string(units) +
             (by_rows ? " rows" : " elements");
    };
    if (cut->empty() && units % size_ != 0) {
      refuse(call, "cannot divide evenly among " + to_string(size_) + " ranks: " + have() + ".");
    }
    if (!cut->empty() && (std::ssize(*cut) != size_ || std::ranges::min(*cut) < 0 ||
                          std::ranges::max(*cut) > static_cast<std::int64_t>(units) ||
                          std::reduce(cut->begin(), cut->end(), std::size_t{0}) != units)) {
      refuse(call, "needs " + to_string(size_) +
                       " split sizes, none negative, that add up: " + have() + ".");
    }
    const std::size_t unit = units ? buffer.size() / units : 0;
    for (std::size_t peer = 0, offset = 0; peer < parts.size(); ++peer) {
      const std::size_t size = unit * (cut->empty() ? units / size_ : (*cut)[peer]);
      parts[peer].append(buffer.slice(offset, size));
      offset += size;
    }
  }
  return parts;
}

void CallMaker::check_reduction(Call& call, const std::vector<Operand>& inputs) const {
  if (inputs.empty()) refuse(call, "got no tensors.");
  const TorchFacts::Dtype& dtype = *inputs[0].dtype;
  for (const Operand& input : inputs) {
    if (input.dtype != &dtype) {
      refuse(call, "got both " + dtype.name + " and " + input.dtype->name +
                       ". Make one call for each dtype.");
    }
  }
  const bool linear = call.op == Op::kSum || call.op == Op::kAvg || call.op == Op::kPremulSum;
  if (!Reducer(dtype.element, call.op, 1).defined() || (dtype.complex && !linear)) {
    refuse(call, std::string("has no ") + name(call.op) + " for " + dtype.name +
                     ". Convert the tensor, or choose another op.");
  }
  call.element = dtype.element;
}

bool CallMaker::is_blocking(nb::handle options) {
  return !options.is_none() && get(options, interned().async_op).is(Py_False);
}

void CallMaker::read_options(Call& call, const Arguments& arguments) const {
  const Names& names = interned();
  const Traits& is = traits(call.kind);
  const nb::handle options = arguments.options;
  std::optional<int> root = arguments.peer;
  call.timeout = timeout;
  if (!options.is_none()) {
    if (const nb::object chosen = get(options, names.timeout); !chosen.equal(facts_.no_timeout)) {
      call.timeout = nb::cast<double>(chosen.attr("total_seconds")());
    }
    if (is.root_name) root = nb::cast<int>(get(options, names.root_rank));
  }
  if (is.reduces) {
    // A ReduceOp's hash is its number, and much quicker to get than its `op`.
    const nb::object op = get(options, names.reduce_op);
    const auto number = static_cast<std::size_t>(nb::hash(op));
    call.op = call.record.op = number < facts_.ops.size() ? facts_.ops[number] : Op::kNone;
    if (call.op == Op::kPremulSum) {
      call.factor = static_cast<double>(nb::float_(nb::object(op.attr("__getstate__")()[1])));
    }
  }
  call.record.root = kAnyRank;
  if (!root) return;
  if (*root < 0 || *root >= size_) {
    refuse(call, std::string("got ") + is.root_name + "=" + to_string(*root) +
                     ", but the group's ranks are 0 to " + to_string(size_ - 1) + ".");
  }
  call.root = *root;
  call.record.root = names_[*root];
}

bool CallMaker::make(TensorCall& call, const Arguments& arguments) const {
  const auto& [kind, input_tensors, output_tensors, options, input_cut, output_cut, peer, tag] =
      arguments;
  const Traits& is = traits(kind);
  call.kind = call.record.kind = kind;
  call.tag = call.record.tag = tag;
  call.rank = rank_;
  call.size = size_;
  read_options(call, arguments);

  const bool in_place = input_tensors.is(output_tensors);
  std::vector<Operand> inputs, outputs;
  if (!read(input_tensors, call, inputs)) return false;
  if (!in_place && !read(output_tensors, call, outputs)) return false;
  if (!is_blocking(options)) {  // Meanwhile `tensor.data` may be given other memory.
    for (nb::object& tensor : call.tensors)
      tensor = nb::make_tuple(tensor, ask(tensor, interned().storage));
  }
  find_site(call.record);
  if (kind == Kind::kSymmetricEmpty) {  // Its tensor is only a pattern for the ranks to agree on.
    std::uint64_t pattern = inputs.at(0).buffer.digest();
    for (const std::int64_t length : call.record.shape) pattern = hash(pattern, length);
    call.tag = static_cast<int>(pattern);
  }
  if (kind == Kind::kSymmetricEmpty || kind == Kind::kBarrier || kind == Kind::kWaitSignal)
    return true;
  if (is.reduces) check_reduction(call, inputs);

  const bool gives = kind != Kind::kRecv && (!is.from_root || rank_ == call.root);
  const bool takes = kind != Kind::kSend && (!is.to_root || rank_ == call.root);
  const auto per_rank = [&](bool this_side, bool other_side, std::size_t others) -> std::size_t {
    return !this_side ? 0 : other_side ? 1 : std::max<std::size_t>(others, 1);
  };
  if (gives || in_place) {
    call.inputs = divide(call, inputs, input_cut,
                         per_rank(is.input_per_rank, is.output_per_rank, outputs.size()), "input");
  }
  if (takes) {
    const std::size_t count = per_rank(is.output_per_rank, is.input_per_rank, inputs.size());
    call.outputs = in_place ? call.inputs : divide(call, outputs, output_cut, count, "output");
  }
  if (!gives) call.inputs.clear();

  const bool writes = !(kind == Kind::kBroadcast && rank_ == call.root);
  if (writes && std::ranges::any_of(call.outputs, &Buffer::repeats_elements)) {
    refuse(call,
           "cannot write to a tensor whose elements share memory, as after expand(). Pass "
           "a clone().");
  }
  const Buffer *given = call.to(rank_), *taken = call.from(rank_);
  if (!in_place && given && taken && given->digest() != taken->digest()) {
    refuse(call, "got an input and an output that do not fit: this rank gives itself " +
                     to_string(given->size()) + " bytes of " + inputs.at(0).dtype->name +
                     ", and expects " + to_string(taken->size()) + " bytes of " +
                     outputs.at(0).dtype->name + ".");
  }
  return true;
}

}  // namespace shoal
