// The bindings of Communicator, FastPath and Region.
#include "comm/communicator.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <unordered_map>

#include "python/call_builder.h"

using namespace nb::literals;

namespace shoal {
namespace {

int forks = 0;  // The number of forks between the program's start and this process.

// A communicator that keeps its unfinished calls, and so their tensors, alive.
class PyCommunicator {
 public:
  PyCommunicator(Segment& segment, int rank, const std::vector<int>& global_ranks,
                 const Limits& limits)
      : core_(std::make_unique<Communicator>(segment, rank, global_ranks, limits,
                                             [this] { check_signals(); })) {}

  ~PyCommunicator() {
    // In a forked child the threads do not exist, and the member record is the parent's.
    if (forks != forks_) static_cast<void>(core_.release());
  }

  Communicator& core() const {
    if (forks == forks_) return *core_;
    throw UsageError(
        "A forked child, such as a data worker, cannot use its parent's process group.");
  }
  Membership& membership() const { return core().membership(); }

  void start(nb::handle_t<TensorCall> held) {
    TensorCall& call = *nb::inst_ptr<TensorCall>(held);
    free_finished_calls();
    unfinished_.emplace(&call, nb::borrow(held));
    const GilReleased released;
    core().start(call);
  }

  bool wait(TensorCall& call, double limit) {
    {
      const GilReleased released;
      if (!core().wait(call, limit)) return false;
    }
    unfinished_.erase(&call);
    return true;
  }

  void close() {
    if (forks != forks_) return;
    {
      const GilReleased released;
      core_->close();
    }
    // If a signal handler is closing it, the interrupted thread is still in a collective.
    const bool dropped_messages = membership().left();
    drop_if([&](const Call& call) {
      return call.finished() || (dropped_messages && !traits(call.kind).collective);
    });
  }

  bool is_busy() const {
    return std::ranges::any_of(unfinished_,
                               [](const auto& each) { return !each.first->finished(); });
  }

  // Frees finished calls that nobody has waited for, at an amortized constant cost.
  void free_finished_calls() {
    if (unfinished_.empty() || ++calls_since_free_ < unfinished_.size() / 8) return;
    calls_since_free_ = 0;
    drop_if([](const Call& call) { return call.finished(); });
  }

 private:
  template <class Condition>
  void drop_if(Condition condition) {
    std::vector<nb::object> dropped;  // Freeing a tensor can run Python, and so re-enter.
    std::erase_if(unfinished_, [&](const auto& entry) {
      return condition(*entry.first) && (dropped.push_back(entry.second), true);
    });
  }

  // An interrupted call leaves the ranks out of step, so it aborts the group.
  void check_signals() {
    const auto gil = take_gil();
    if (PyErr_CheckSignals() == 0) return;
    nb::python_error error;
    core_->membership().abort(nb::type_name(error.type()).c_str());
    throw error;
  }

  const int forks_ = forks;
  std::unordered_map<const Call*, nb::object> unfinished_;  // Outlives the core's threads.
  std::size_t calls_since_free_ = 0;
  std::unique_ptr<Communicator> core_;
};

// Runs the common case, a blocking collective on plain tensors, without any Python code, which
// would double a small call's latency. Everything else, including errors, goes to `slow_path`.
struct FastPath {
  const CallBuilder& builder;
  PyCommunicator& communicator;
  nb::object slow_path, finished;
  nb::dict profiler;  // The globals of torch's module.
  nb::str profiling;  // The name of its flag among them.
  bool enabled = true;

  nb::object launch(Kind kind, nb::list inputs, nb::list outputs, nb::handle options,
                    CallBuilder::Splits input_splits, CallBuilder::Splits output_splits) const {
    if (enabled && PyDict_GetItem(profiler.ptr(), profiling.ptr()) == Py_False &&
        CallBuilder::is_blocking(options)) {
      try {
        TensorCall call;
        if (builder.build(
                call, {kind, inputs, outputs, options, input_splits, output_splits, {}, 0, true})) {
          {
            const GilReleased released;
            communicator.core().run(call);
          }
          communicator.free_finished_calls();
          return finished;
        }
      } catch (const Broken&) {
      } catch (const UsageError&) {
      }
    }
    return safe_at_exit(
        [&] { return slow_path(kind, inputs, outputs, options, input_splits, output_splits); });
  }
};

void bind_fast_path(nb::module_& m) {
  nb::class_<FastPath>(m, "FastPath")
      .def(nb::init<const CallBuilder&, PyCommunicator&, nb::object, nb::object, nb::dict,
                    nb::str>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_rw("enabled", &FastPath::enabled)
      .def("launch", &FastPath::launch, "kind"_a, "inputs"_a, "outputs"_a, "options"_a,
           "input_splits"_a.none() = nb::none(), "output_splits"_a.none() = nb::none());
}

TensorCall* make_phase(const PyCommunicator& communicator, Kind kind, std::vector<Buffer> inputs,
                       std::vector<Buffer> outputs, int root, int tag, Element element, Op op,
                       double factor) {
  auto call = std::make_unique<TensorCall>();
  call->phase = true;
  call->kind = call->record.kind = kind;
  call->rank = communicator.membership().rank();
  call->size = communicator.membership().size();
  call->root = root;
  call->tag = tag;
  call->element = element;
  call->op = op;
  call->factor = factor;
  call->inputs = std::move(inputs);
  call->outputs = std::move(outputs);
  return call.release();
}

nb::dict status(const PyCommunicator& communicator, int peer) {
  nb::dict fields = status_fields(communicator.membership(), peer);
  const CallLog& log = communicator.core().log();
  const std::vector<Record> records = log.recent(peer);
  nb::list recent;
  for (const Record& record : records) recent.append(to_text(record.describe()));
  const Kind last = records.empty() ? Kind::kBarrier : records.back().kind;
  fields["recent"] = recent;
  fields["is_in_message"] = last == Kind::kSend || last == Kind::kRecv;
  fields["collectives"] = log.collectives(peer);
  return fields;
}

void bind_core(nb::module_& m) {
  nb::class_<Limits>(m, "Limits")
      .def(nb::init<>())
      .def_rw("slot", &Limits::slot)
      .def_rw("two_shot", &Limits::two_shot)
      .def_rw("mapped", &Limits::mapped)
      .def_rw("direct", &Limits::direct)
      .def_rw("ring", &Limits::ring)
      .def_rw("eager", &Limits::eager);
  nb::class_<PyCommunicator>(m, "Communicator")
      .def(nb::init<Segment&, int, const std::vector<int>&, const Limits&>(),
           nb::keep_alive<1, 2>())
      .def_static("segment_size", &Communicator::segment_size)
      .def(
          "connect", [](PyCommunicator& self, double timeout) { self.core().connect(timeout); },
          WithoutGil())
      .def(
          "run", [](PyCommunicator& self, TensorCall& call) { self.core().run(call); },
          WithoutGil())
      .def("make_lazy", [](PyCommunicator& self) { self.core().make_lazy(); })
      .def("start", &PyCommunicator::start)
      .def("wait", &PyCommunicator::wait)
      .def("close", &PyCommunicator::close)
      .def("phase", make_phase, "kind"_a, "inputs"_a, "outputs"_a, "root"_a = kAnyRank, "tag"_a = 0,
           "element"_a = Element::kOpaque, "op"_a = Op::kNone, "factor"_a = 1.0)
      .def("log",
           [](PyCommunicator& self, const TensorCall& call) { self.core().log().add(call.record); })
      .def("check", [](PyCommunicator& self) { self.membership().check(); })
      .def(
          "wait_for_failure",
          [](PyCommunicator& self, double seconds) {
            Membership& membership = self.membership();
            const auto ended = [&] { return membership.broken() || membership.left(); };
            membership.sleep_until(ended, seconds, WaitKind::kSignal);
          },
          WithoutGil())
      .def(
          "abort",
          [](PyCommunicator& self, nb::bytes reason, Fault fault) {
            self.membership().abort({reason.c_str(), reason.size()}, fault);
          },
          "reason"_a, "fault"_a = Fault::kRaised)
      .def(
          "give_up",
          [](PyCommunicator& self, const AwaitedRanks& awaited, std::string_view cause) {
            self.membership().fail({{self.membership().rank(), Fault::kGaveUp}}, cause, awaited);
          },
          "awaited"_a.none(), "cause"_a)
      .def("set_note",
           [](PyCommunicator& self, std::string_view note) { self.membership().set_note(note); })
      .def("post_diagnosis",
           [](PyCommunicator& self, std::string_view text) { self.core().post_diagnosis(text); })
      .def("diagnosis", [](PyCommunicator& self) { return self.core().diagnosis(); })
      .def("status", status)
      .def_prop_ro("broken", [](PyCommunicator& self) { return self.membership().broken(); })
      .def_prop_ro("left", [](PyCommunicator& self) { return self.membership().left(); })
      .def_prop_ro("is_busy", &PyCommunicator::is_busy)
      .def_prop_ro("direct",
                   [](PyCommunicator& self) { return self.core().collectives().direct_allowed(); })
      .def("path_counts", [](PyCommunicator& self) {
        nb::dict counts;
        for (int path = 0; const char* name : {"small", "staged", "direct", "mapped"}) {
          counts[name] = self.core().collectives().count(Path(path++));
        }
        return counts;
      });
}

// Calls `action` with an atomic view of the number at `address`.
template <class Action>
nb::typed<nb::object, double> atomically(Element element, std::uintptr_t address, Action action) {
  const auto as = [&]<class T>(T) {
    return nb::cast(action(std::atomic_ref(*reinterpret_cast<T*>(address))));
  };
  if (element == Element::kInt32) return as(std::int32_t{});
  if (element == Element::kInt64) return as(std::int64_t{});
  if (element == Element::kFloat32) return as(float{});
  if (element == Element::kFloat64) return as(double{});
  throw std::invalid_argument("there are no atomics for this dtype");
}

void bind_region(nb::module_& m) {
  m.attr("CHANNELS") = Region::kChannels;
  nb::class_<Region>(m, "Region", buffer_protocol<Region>())
      .def(
          "__init__",
          [](Region* self, Segment& segment, PyCommunicator& communicator, std::uint64_t id) {
            new (self) Region(segment, communicator.membership(), id);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_static("signal_bytes", &Region::signal_bytes)
      .def("signal", &Region::signal)
      .def("wait_signal", &Region::wait_signal, WithoutGil());

  m.def("fetch_add", [](Element element, std::uintptr_t address, nb::handle value) {
    return atomically(element, address, [&]<class T>(std::atomic_ref<T> number) {
      return number.fetch_add(nb::cast<T>(value));
    });
  });
  m.def("compare_swap",
        [](Element element, std::uintptr_t address, nb::handle expected, nb::handle value) {
          return atomically(element, address, [&]<class T>(std::atomic_ref<T> number) {
            T found = nb::cast<T>(expected);
            number.compare_exchange_strong(found, nb::cast<T>(value));
            return found;
          });
        });
}

}  // namespace

void bind_communicator(nb::module_& m) {
  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  bind_core(m);
  bind_fast_path(m);
  bind_region(m);
}

}  // namespace shoal
