// The bindings that make calls: a communicator, and its regions of symmetric memory.
#include "comm/communicator.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <unordered_map>

#include "python/call_maker.h"

using namespace nb::literals;

namespace shoal {
namespace {

int forks = 0;  // Between the start of the program and this process.

// Keeps unfinished calls, and so their tensors, alive.
class Endpoint {
 public:
  Endpoint(Segment& segment, int rank, const std::vector<int>& names, const Limits& limits)
      : core_(std::make_unique<Communicator>(segment, rank, names, limits,
                                             [this] { check_signals(); })) {}

  ~Endpoint() {
    // In a forked child the threads do not exist, and the seat is the parent's.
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
    sweep_now_and_then();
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
    // If a signal handler is closing it, the thread beneath is still in the collectives.
    const bool dropped_mail = membership().left();
    drop_if([&](const Call& call) {
      return call.finished() || (dropped_mail && !traits(call.kind).collective);
    });
  }

  bool busy() const {
    return std::ranges::any_of(unfinished_,
                               [](const auto& each) { return !each.first->finished(); });
  }

  // Calls that nobody waits for end here.
  void sweep_now_and_then() {
    if (unfinished_.empty() || ++since_sweep_ < unfinished_.size() / 8) return;
    since_sweep_ = 0;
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

  // A call that is cut short leaves the ranks out of step, so the peers must hear of it.
  void check_signals() {
    const auto gil = take_gil();
    if (PyErr_CheckSignals() == 0) return;
    nb::python_error error;
    core_->membership().abort(nb::type_name(error.type()).c_str());
    throw error;
  }

  const int forks_ = forks;
  std::unordered_map<const Call*, nb::object> unfinished_;  // Outlives the core's threads.
  std::size_t since_sweep_ = 0;
  std::unique_ptr<Communicator> core_;
};

// Makes the usual collective, a blocking one on plain tensors, with no Python in between: that
// would double the time of a small one. All else, errors too, is left to `general`.
struct FastPath {
  const CallMaker& maker;
  Endpoint& endpoint;
  nb::object general, finished;
  nb::dict profiler;  // The globals of torch's module.
  nb::str profiling{"_is_profiler_enabled"};
  bool open = true;

  nb::object launch(Kind kind, nb::list inputs, nb::list outputs, nb::handle options,
                    CallMaker::Cut input_cut, CallMaker::Cut output_cut) const {
    if (open && PyDict_GetItem(profiler.ptr(), profiling.ptr()) == Py_False &&
        CallMaker::is_blocking(options)) {
      try {
        TensorCall call;
        if (maker.make(call, {kind, inputs, outputs, options, input_cut, output_cut, {}, 0})) {
          {
            const GilReleased released;
            endpoint.core().run(call);
          }
          endpoint.sweep_now_and_then();
          return finished;
        }
      } catch (const Broken&) {
      } catch (const UsageError&) {
      }
    }
    return surviving_exit(
        [&] { return general(kind, inputs, outputs, options, input_cut, output_cut); });
  }
};

void bind_fast_path(nb::module_& m) {
  nb::class_<FastPath>(m, "FastPath")
      .def(nb::init<const CallMaker&, Endpoint&, nb::object, nb::object, nb::dict>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_rw("open", &FastPath::open)
      .def("launch", &FastPath::launch, "kind"_a, "inputs"_a, "outputs"_a, "options"_a,
           "input_cut"_a.none() = nb::none(), "output_cut"_a.none() = nb::none());
}

nb::object make_phase(const Endpoint& endpoint, Kind kind, std::vector<Buffer> inputs,
                      std::vector<Buffer> outputs, int root, int tag, Element element, Op op,
                      double factor) {
  auto call = std::make_unique<TensorCall>();
  call->phase = true;
  call->kind = call->record.kind = kind;
  call->rank = endpoint.membership().rank();
  call->size = endpoint.membership().size();
  call->root = root;
  call->tag = tag;
  call->element = element;
  call->op = op;
  call->factor = factor;
  call->inputs = std::move(inputs);
  call->outputs = std::move(outputs);
  return nb::cast(call.release(), nb::rv_policy::take_ownership);
}

nb::dict status(const Endpoint& endpoint, int peer) {
  nb::dict fields = status_fields(endpoint.membership(), peer);
  const CallLog& log = endpoint.core().log();
  const std::vector<Record> records = log.recent(peer);
  nb::list recent;
  for (const Record& record : records) recent.append(to_text(record.describe()));
  const Kind last = records.empty() ? Kind::kBarrier : records.back().kind;
  fields["recent"] = recent;
  fields["is_in_message"] = last == Kind::kSend || last == Kind::kRecv;
  fields["collectives"] = log.collectives(peer);
  return fields;
}

void bind_endpoint(nb::module_& m) {
  nb::class_<Limits>(m, "Limits")
      .def(nb::init<>())
      .def_rw("slot", &Limits::slot)
      .def_rw("sliced", &Limits::sliced)
      .def_rw("mapped", &Limits::mapped)
      .def_rw("direct", &Limits::direct)
      .def_rw("ring", &Limits::ring)
      .def_rw("eager", &Limits::eager);
  nb::class_<Endpoint>(m, "Communicator")
      .def(nb::init<Segment&, int, const std::vector<int>&, const Limits&>(),
           nb::keep_alive<1, 2>())
      .def_static("segment_size", &Communicator::segment_size)
      .def(
          "connect", [](Endpoint& self, double timeout) { self.core().connect(timeout); },
          WithoutGil())
      .def(
          "run", [](Endpoint& self, TensorCall& call) { self.core().run(call); }, WithoutGil())
      .def("start", &Endpoint::start)
      .def("wait", &Endpoint::wait)
      .def("close", &Endpoint::close)
      .def("phase", make_phase, "kind"_a, "inputs"_a, "outputs"_a, "root"_a = kAnyRank, "tag"_a = 0,
           "element"_a = Element::kOpaque, "op"_a = Op::kNone, "factor"_a = 1.0)
      .def("log",
           [](Endpoint& self, const TensorCall& call) { self.core().log().add(call.record); })
      .def("check", [](Endpoint& self) { self.membership().check(); })
      .def(
          "watch",
          [](Endpoint& self, double seconds) {
            Membership& membership = self.membership();
            const auto over = [&] { return membership.broken() || membership.left(); };
            membership.sleep_until(over, seconds, Bell::kSignal);
          },
          WithoutGil())
      .def("abort",
           [](Endpoint& self, nb::bytes reason, Fault fault) {
             self.membership().abort({reason.c_str(), reason.size()}, fault);
           })
      .def(
          "give_up",
          [](Endpoint& self, const AwaitedRanks& awaited, std::string_view cause) {
            self.membership().blame({{self.membership().rank(), Fault::kGaveUp}}, cause, awaited);
          },
          "awaited"_a.none(), "cause"_a)
      .def("set_note",
           [](Endpoint& self, std::string_view note) { self.membership().set_note(note); })
      .def("post_verdict",
           [](Endpoint& self, std::string_view text) { self.core().post_verdict(text); })
      .def("verdict", [](Endpoint& self) { return self.core().verdict(); })
      .def("status", status)
      .def_prop_ro("broken", [](Endpoint& self) { return self.membership().broken(); })
      .def_prop_ro("left", [](Endpoint& self) { return self.membership().left(); })
      .def_prop_ro("busy", &Endpoint::busy)
      .def_prop_ro("direct", [](Endpoint& self) { return self.core().direct(); })
      .def("path_counts", [](Endpoint& self) {
        nb::dict counts;
        for (int path = 0; const char* name : {"small", "staged", "direct", "mapped"}) {
          counts[name] = self.core().collectives().count(Path(path++));
        }
        return counts;
      });
}

// Calls `action` with an atomic view of the number at `address`.
template <class Action>
nb::object atomically(Element element, std::uintptr_t address, Action action) {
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
          [](Region* self, Segment& segment, Endpoint& endpoint, std::uint64_t id) {
            new (self) Region(segment, endpoint.membership(), id);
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
  bind_endpoint(m);
  bind_fast_path(m);
  bind_region(m);
}

}  // namespace shoal
