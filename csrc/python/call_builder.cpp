#include "python/call_builder.h"

#include <algorithm>
#include <numeric>

#include "comm/reducer.h"

namespace shoal {
namespace {

using std::to_string;

struct AttributeNames {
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

const AttributeNames& interned() {
  static const AttributeNames names;
  return names;
}

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}
nb::object get_attribute(nb::handle tensor, PyObject* name) {
  return checked(PyObject_GetAttr(tensor.ptr(), name));
}
nb::object call_method(nb::handle tensor, PyObject* name) {
  return checked(PyObject_CallMethodNoArgs(tensor.ptr(), name));
}
std::size_t item(const nb::object& tuple, Py_ssize_t index) {
  return PyLong_AsSize_t(PyTuple_GET_ITEM(tuple.ptr(), index));
}

[[noreturn]] void reject(const Call& call, const std::string& problem) {
  throw UsageError(traits(call.kind).name + ("() " + problem));
}

}  // namespace

struct CallBuilder::Operand {
  Buffer buffer;
  const TorchInfo::Dtype* dtype;
  std::size_t rows;
};

CallBuilder::CallBuilder(TorchInfo torch, int rank, std::vector<int> global_ranks)
    : torch_(std::move(torch)),
      rank_(rank),
      size_(static_cast<int>(global_ranks.size())),
      global_ranks_(std::move(global_ranks)) {}

bool CallBuilder::read(nb::list tensors, TensorCall& call, std::vector<Operand>& operands) const {
  const AttributeNames& names = interned();
  operands.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const auto is_its_type = [&](const nb::object& type) { return tensor.type().is(type); };
    if (std::ranges::none_of(torch_.tensor_types, is_its_type) ||
        !get_attribute(tensor, names.is_cpu).is(Py_True) ||
        !get_attribute(tensor, names.layout).is(torch_.strided) ||
        call_method(tensor, names.is_neg).is(Py_True)) {
      return false;
    }
    const nb::object torch_dtype = get_attribute(tensor, names.dtype);
    const auto dtype = std::ranges::find_if(
        torch_.dtypes, [&](const auto& known) { return known.object.is(torch_dtype); });
    if (dtype == torch_.dtypes.end()) {
      reject(call, "does not support a tensor of " + std::string(nb::str(torch_dtype).c_str()) +
                       ". Send its int_repr(), scale and zero point, or dequantize it.");
    }
    if (dtype->complex && call_method(tensor, names.is_conj).is(Py_True)) return false;

    const nb::object shape = get_attribute(tensor, names.shape);
    const Py_ssize_t dimensions = PyTuple_GET_SIZE(shape.ptr());
    std::size_t count = 1;
    for (Py_ssize_t i = 0; i < dimensions; ++i) count *= item(shape, i);
    auto* const data =
        static_cast<std::byte*>(PyLong_AsVoidPtr(call_method(tensor, names.data_ptr).ptr()));
    // Without a storage, the address is just the storage offset. Real mappings lie far above that.
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    if (count > 0 && address >> 44 == 0 &&
        (!data ||
         address == nb::cast<std::size_t>(tensor.attr("storage_offset")()) * dtype->size)) {
      reject(call, "got a tensor whose storage has been freed.");
    }

    Operand& operand = operands.emplace_back(Buffer(), &*dtype, dimensions ? item(shape, 0) : 1);
    if (call_method(tensor, names.is_contiguous).is(Py_True)) {
      operand.buffer = Buffer(data, count * dtype->size, dtype->id);
    } else {
      const nb::object strides = call_method(tensor, names.stride);
      std::vector<Buffer::Dimension> layout;
      for (Py_ssize_t i = 0; i < dimensions; ++i) {
        layout.push_back({item(shape, i), item(strides, i) * dtype->size});
      }
      operand.buffer = Buffer(data, dtype->size, layout, dtype->id);
    }

    if (call.tensors.empty()) {
      Record& record = call.record;
      const bool fits = dimensions <= Record::kMaxDimensions;
      record.dimensions = fits ? static_cast<std::uint8_t>(dimensions) : 1;
      for (int i = 0; i < record.dimensions; ++i) record.shape[i] = fits ? item(shape, i) : count;
      record.dtype.set(dtype->name);
      record.tensors = static_cast<std::uint32_t>(tensors.size());
    }
    call.tensors.push_back(nb::borrow(tensor));
  }
  return true;
}

void CallBuilder::find_call_site(Record& record) const {
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid()) {
    auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* const code = PyFrame_GetCode(raw);
    const nb::object owner = nb::steal(reinterpret_cast<PyObject*>(code));
    Py_ssize_t length = 0;
    const char* const bytes = PyUnicode_AsUTF8AndSize(code->co_filename, &length);
    if (!bytes) PyErr_Clear();  // A file name need not be valid text.
    const std::string_view path = bytes ? std::string_view(bytes, length) : "?";
    const auto contains_path = [&](const std::string& library) {
      return path.starts_with(library);
    };
    if (std::ranges::none_of(torch_.library_paths, contains_path)) {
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
std::vector<Buffer> CallBuilder::divide_among_ranks(const Call& call,
                                                    std::vector<Operand>& operands,
                                                    const Splits& splits, std::size_t per_rank,
                                                    const char* side) const {
  std::vector<Buffer> parts(per_rank ? size_ : 1);
  if (!splits) {
    if (per_rank && operands.size() != per_rank * size_) {
      reject(call, "needs " + to_string(per_rank * size_) + " " + side + " tensors for " +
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
    const auto describe_size = [&] {
      return std::string("its ") + side + " has " + to_string(units) +
             (by_rows ? " rows" : " elements");
    };
    if (splits->empty() && units % size_ != 0) {
      reject(call,
             "cannot divide evenly among " + to_string(size_) + " ranks: " + describe_size() + ".");
    }
    if (!splits->empty() &&
        (std::ssize(*splits) != size_ || std::ranges::min(*splits) < 0 ||
         std::ranges::max(*splits) > static_cast<std::int64_t>(units) ||
         std::reduce(splits->begin(), splits->end(), std::size_t{0}) != units)) {
      reject(call, "needs " + to_string(size_) +
                       " split sizes, none negative, that add up: " + describe_size() + ".");
    }
    const std::size_t unit = units ? buffer.size() / units : 0;
    for (std::size_t peer = 0, offset = 0; peer < parts.size(); ++peer) {
      const std::size_t size = unit * (splits->empty() ? units / size_ : (*splits)[peer]);
      parts[peer].append(buffer.slice(offset, size));
      offset += size;
    }
  }
  return parts;
}

void CallBuilder::check_reduction(Call& call, const std::vector<Operand>& inputs) const {
  if (inputs.empty()) reject(call, "got no tensors.");
  const TorchInfo::Dtype& dtype = *inputs[0].dtype;
  for (const Operand& input : inputs) {
    if (input.dtype != &dtype) {
      reject(call, "got both " + dtype.name + " and " + input.dtype->name +
                       ". Make one call for each dtype.");
    }
  }
  const bool linear = call.op == Op::kSum || call.op == Op::kAvg || call.op == Op::kPremulSum;
  if (!Reducer(dtype.element, call.op, 1).defined() || (dtype.complex && !linear)) {
    reject(call, std::string("has no ") + name(call.op) + " for " + dtype.name +
                     ". Convert the tensor, or choose another op.");
  }
  call.element = dtype.element;
}

bool CallBuilder::is_blocking(nb::handle options) {
  return !options.is_none() && get_attribute(options, interned().async_op).is(Py_False);
}

void CallBuilder::read_options(Call& call, const Arguments& arguments) const {
  const AttributeNames& names = interned();
  const Traits& pattern = traits(call.kind);
  const nb::handle options = arguments.options;
  std::optional<int> root = arguments.peer;
  call.timeout = timeout;
  if (!options.is_none()) {
    if (const nb::object chosen = get_attribute(options, names.timeout);
        !chosen.equal(torch_.no_timeout)) {
      call.timeout = nb::cast<double>(chosen.attr("total_seconds")());
    }
    if (pattern.root_name) root = nb::cast<int>(get_attribute(options, names.root_rank));
  }
  if (pattern.reduces) {
    // A ReduceOp's hash is its number, and much quicker to read than its `op`.
    const nb::object op = get_attribute(options, names.reduce_op);
    const auto number = static_cast<std::size_t>(nb::hash(op));
    call.op = call.record.op = number < torch_.ops.size() ? torch_.ops[number] : Op::kNone;
    if (call.op == Op::kPremulSum) {
      call.factor = static_cast<double>(nb::float_(nb::object(op.attr("__getstate__")()[1])));
    }
  }
  call.record.root = kAnyRank;
  if (!root) return;
  if (*root < 0 || *root >= size_) {
    reject(call, std::string("got ") + pattern.root_name + "=" + to_string(*root) +
                     ", but the group's ranks are 0 to " + to_string(size_ - 1) + ".");
  }
  call.root = *root;
  call.record.root = global_ranks_[*root];
}

bool CallBuilder::build(TensorCall& call, const Arguments& arguments) const {
  const auto& [kind, input_tensors, output_tensors, options, input_splits, output_splits, peer, tag,
               blocking] = arguments;
  const Traits& pattern = traits(kind);
  call.kind = call.record.kind = kind;
  call.tag = call.record.tag = tag;
  call.rank = rank_;
  call.size = size_;
  read_options(call, arguments);

  const bool in_place = input_tensors.is(output_tensors);
  std::vector<Operand> inputs, outputs;
  if (!read(input_tensors, call, inputs)) return false;
  if (!in_place && !read(output_tensors, call, outputs)) return false;
  if (!blocking) {  // Hold the storages too, as `tensor.data` may be reassigned.
    for (nb::object& tensor : call.tensors)
      tensor = nb::make_tuple(tensor, call_method(tensor, interned().storage));
  }
  find_call_site(call.record);
  if (kind == Kind::kSymmetricEmpty) {  // Its tensor only carries a dtype and shape to compare.
    std::uint64_t shape_hash = inputs.at(0).buffer.digest();
    for (const std::int64_t length : call.record.shape) shape_hash = hash(shape_hash, length);
    call.tag = static_cast<int>(shape_hash);
  }
  if (kind == Kind::kSymmetricEmpty || kind == Kind::kBarrier || kind == Kind::kWaitSignal)
    return true;
  if (pattern.reduces) check_reduction(call, inputs);

  const bool sends = kind != Kind::kRecv && (!pattern.from_root || rank_ == call.root);
  const bool receives = kind != Kind::kSend && (!pattern.to_root || rank_ == call.root);
  const auto per_rank = [&](bool this_side, bool other_side, std::size_t others) -> std::size_t {
    return !this_side ? 0 : other_side ? 1 : std::max<std::size_t>(others, 1);
  };
  if (sends || in_place) {
    call.inputs = divide_among_ranks(
        call, inputs, input_splits,
        per_rank(pattern.input_per_rank, pattern.output_per_rank, outputs.size()), "input");
  }
  if (receives) {
    const std::size_t count =
        per_rank(pattern.output_per_rank, pattern.input_per_rank, inputs.size());
    call.outputs =
        in_place ? call.inputs : divide_among_ranks(call, outputs, output_splits, count, "output");
  }
  if (!sends) call.inputs.clear();

  const bool writes = !(kind == Kind::kBroadcast && rank_ == call.root);
  if (writes && std::ranges::any_of(call.outputs, &Buffer::repeats_elements)) {
    reject(call,
           "cannot write to a tensor whose elements share memory, as after expand(). Pass "
           "a clone().");
  }
  const Buffer *sent = call.send_buffer(rank_), *received = call.recv_buffer(rank_);
  if (!in_place && sent && received && sent->digest() != received->digest()) {
    reject(call, "got an input and an output that do not match: this rank sends itself " +
                     to_string(sent->size()) + " bytes of " + inputs.at(0).dtype->name +
                     ", and expects " + to_string(received->size()) + " bytes of " +
                     outputs.at(0).dtype->name + ".");
  }
  return true;
}

}  // namespace shoal
