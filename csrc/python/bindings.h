// csrc/python/ holds the nanobind bindings of `shoal._native`, and is the only folder that includes
// Python's headers. `make` generates the module's type stub from them. This header has shared GIL
// code.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string>
#include <string_view>

#include "shm/membership.h"

namespace nb = nanobind;

namespace shoal {

// Runs `function`, which may take the GIL. At exit, Python before 3.14 unwinds the stack of a
// daemon thread that takes it, and our destructors would crash without the GIL. The thread sleeps
// instead.
template <class Function>
auto safe_at_exit(Function function) {
  try {
    return function();
  } catch (const std::exception&) {
    throw;
  } catch (...) {
    for (;;) pause();
  }
}

inline nb::gil_scoped_acquire take_gil() {
  return safe_at_exit([] { return nb::gil_scoped_acquire(); });
}

class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  ~GilReleased() {
    safe_at_exit([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

using WithoutGil = nb::call_guard<GilReleased>;

// Text from shared memory may be cut in the middle of a character.
inline nb::str to_text(std::string_view bytes) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace"));
}

// Gives a bound class Python's buffer protocol, over the memory that its `data` and `size` name.
template <class T>
nb::type_slots buffer_protocol() {
  const getbufferproc get = [](PyObject* self, Py_buffer* buffer, int flags) {
    const T& memory = *nb::inst_ptr<T>(self);
    return PyBuffer_FillInfo(buffer, self, memory.data(), memory.size(), /*readonly=*/0, flags);
  };
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get)}, {0, nullptr}};
  return nb::type_slots(slots);
}

// A rank's status, keyed by the fields of Python's `Status`.
nb::dict status_fields(const Membership& membership, int peer);

void bind_calls(nb::module_& m);
void bind_communicator(nb::module_& m);
void bind_layers(nb::module_& m);

}  // namespace shoal
