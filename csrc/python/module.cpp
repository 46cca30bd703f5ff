// The Python module, and the engine's bindings. Tensors arrive as addresses, so that one build
// serves every torch.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <system_error>
#include <tuple>

#include "kernels/kernels.h"
#include "platform/heap.h"
#include "platform/segment.h"
#include "python/bindings.h"
#include "shm/control_group.h"
#include "shm/sum_ring.h"

using namespace nb::literals;

namespace shoal {
namespace {

using Address = std::uintptr_t;
using TargetTuples = std::vector<std::tuple<Address, std::size_t, Dtype>>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class T, std::size_t N>
void point_at(T* (&pointers)[N], const std::vector<Address>& addresses) {
  if (addresses.size() > N) throw std::length_error("enlarge Update::state");
  std::ranges::transform(addresses, pointers, at<T>);
}

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void check_signals() {
  const auto gil = take_gil();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void translate_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  } catch (const UsageError& error) {
    const nb::object type = nb::module_::import_("shoal.errors").attr("ShoalError");
    PyErr_SetObject(type.ptr(), to_text(error.what()).ptr());
  }
}

void bind_segment(nb::module_& m) {
  m.attr("HUGE_PAGE") = kHugePage;
  nb::class_<Segment>(m, "Segment", buffer_protocol<Segment>())
      .def(nb::init<int>())
      .def_static("create", &Segment::create)
      .def("commit", &Segment::commit, WithoutGil())
      .def("commit_huge_page", &Segment::commit_huge_page, WithoutGil())
      .def("remap", &Segment::remap, "shared"_a, WithoutGil())
#ifdef SHOAL_POSIX
      .def("is_written", [](const Segment& segment) { return is_mapping_written(segment.data()); })
#endif
      .def_prop_ro("fd", &Segment::fd)
      .def_prop_ro("size", &Segment::size);
}

void bind_control_group(nb::module_& m) {
  m.attr("MESSAGE_BYTES") = kMessageBytes;
  nb::exception<Broken>(m, "Broken");
  nb::enum_<Fault>(m, "Fault")
      .value("NONE", Fault::kNone)
      .value("DIED", Fault::kDied)
      .value("EXITED", Fault::kExited)
      .value("LATE", Fault::kLate)
      .value("RAISED", Fault::kRaised)
      .value("MISMATCHED", Fault::kMismatched)
      .value("UNMATCHED", Fault::kUnmatched)
      .value("GAVE_UP", Fault::kGaveUp);
  nb::class_<ControlGroup>(m, "ControlGroup")
      .def(
          "__init__",
          [](ControlGroup* self, Segment& segment, int rank, int size) {
            new (self) ControlGroup(segment, rank, size, check_signals);
          },
          nb::keep_alive<1, 2>())
      .def_static("segment_size", &ControlGroup::segment_size)
      .def(
          "all_gather",
          [](ControlGroup& group, nb::bytes call, nb::bytes payload, double timeout,
             GradientSum* grad_sum, int threads) {
            std::function<void()> on_poll;
            if (grad_sum) on_poll = [=] { grad_sum->drain(threads); };
            const std::string_view call_text = view(call), payload_text = view(payload);
            std::vector<Message> messages;
            {
              GilReleased released;
              messages = group.all_gather(call_text, payload_text, timeout, on_poll);
            }
            nb::list result;
            for (const Message& message : messages) {
              result.append(nb::make_tuple(to_text(message.call), to_bytes(message.payload)));
            }
            return result;
          },
          "call"_a, "payload"_a, "timeout"_a, "grad_sum"_a.none(), "threads"_a)
      .def("add_to_counter", &ControlGroup::add_to_counter)
      .def("check", &ControlGroup::check)
      .def("abort", [](ControlGroup& group, nb::bytes reason) { group.abort(view(reason)); })
      .def("leave", &ControlGroup::leave)
      .def("last_call",
           [](const ControlGroup& group, int peer) { return to_text(group.last_call(peer)); })
      .def("status",
           [](const ControlGroup& group, int peer) { return status_fields(group, peer); });
}

std::vector<Target> to_targets(const TargetTuples& tuples) {
  std::vector<Target> targets;
  for (const auto& [sum, count, dtype] : tuples) targets.push_back({at(sum), count, dtype});
  return targets;
}

void bind_gradient_sum(nb::module_& m) {
  nb::class_<GradientSum>(m, "GradientSum")
      .def(
          "__init__",
          [](GradientSum* self, ControlGroup& group, Segment& segment, const TargetTuples& targets,
             std::size_t chunk, bool ordered) {
            new (self) GradientSum(group, segment, to_targets(targets), chunk, ordered);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_static("segment_size",
                  [](const TargetTuples& targets, std::size_t chunk, int ranks) {
                    return GradientSum::segment_size(to_targets(targets), chunk, ranks);
                  })
      .def("keep_strict_order", &GradientSum::keep_strict_order)
      .def("set_dealt", &GradientSum::set_dealt)
      .def("advance", &GradientSum::advance)
      .def("finish", &GradientSum::finish)
      .def(
          "submit",
          [](GradientSum& sum, std::size_t target, Address dense, Address rows, Address row_values,
             std::size_t row_count, std::size_t row_length, double scale, int threads) {
            return sum.submit(
                target,
                {at(dense), at<std::int64_t>(rows), at(row_values), row_count, row_length, scale},
                threads);
          },
          WithoutGil())
      .def("acquire", &GradientSum::acquire, WithoutGil())
      .def("commit", &GradientSum::commit)
      .def("take_added", &GradientSum::take_added)
      .def("drain", &GradientSum::drain, WithoutGil())
      .def("wait_for_capacity", &GradientSum::wait_for_capacity, WithoutGil())
      .def("flush", &GradientSum::flush, WithoutGil())
      .def("keep_progress", &GradientSum::keep_progress)
      .def("read_progress", &GradientSum::read_progress)
      .def("resume", &GradientSum::resume)
      .def("filled", &GradientSum::filled)
      .def("reset", &GradientSum::reset);
  nb::class_<SumRing>(m, "SumRing")
      .def(nb::init<GradientSum&, int, int>(), nb::keep_alive<1, 2>())
      .def("reset", &SumRing::reset)
      .def("take", &SumRing::take, WithoutGil())
      .def("give", &SumRing::give)
      .def("has_sent_all", &SumRing::has_sent_all)
      .def("has_received_all", &SumRing::has_received_all);
}

void bind_kernels(nb::module_& m) {
  m.attr("NORM_BLOCK") = kNormBlock;
  nb::enum_<Dtype>(m, "Dtype")
      .value("FLOAT32", Dtype::kFloat32)
      .value("BFLOAT16", Dtype::kBfloat16)
      .value("FLOAT64", Dtype::kFloat64)
      .value("FLOAT16", Dtype::kFloat16);
  nb::class_<AdamSettings>(m, "AdamSettings")
      .def(nb::init<double, double, double, double, double, bool, double>(), "lr"_a, "beta1"_a,
           "beta2"_a, "eps"_a, "weight_decay"_a, "decoupled"_a, "step"_a);
  nb::class_<SgdSettings>(m, "SgdSettings")
      .def(nb::init<double, double, double, double, bool, bool>(), "lr"_a, "momentum"_a,
           "dampening"_a, "weight_decay"_a, "nesterov"_a, "first_step"_a);
  nb::enum_<StateFormat>(m, "StateFormat")
      .value("PLAIN", StateFormat::kPlain)
      .value("BFLOAT16", StateFormat::kBfloat16)
      .value("BYTES", StateFormat::k8Bit);
  m.attr("STATE_BLOCK") = kStateBlock;
  m.attr("UNDO_SLOT_BYTES") = kUndoSlotBytes;
  nb::class_<Update>(m, "Update")
      .def("__init__",
           [](Update* self, Dtype dtype, Address master, Address weight, Address gradient,
              double scale, const std::vector<Address>& state) {
             new (self) Update{dtype, at(master), at(weight), at(gradient), scale, {}};
             point_at(self->state, state);
           })
      .def("read_from",
           [](Update& self, Address master, const std::vector<Address>& state) {
             self.old_master = at(master);
             point_at(self.old_state, state);
           })
      .def("keep_journal",
           [](Update& self, Address stamps, std::uint64_t number, Address slots,
              std::size_t first_slot, std::size_t slot_count) {
             self.journal = {at<std::uint64_t>(stamps), number, at<std::byte>(slots), first_slot,
                             slot_count};
           })
      .def("round_state", [](Update& self, StateFormat format, const std::vector<Address>& tops,
                             std::uint32_t seed) {
        self.rounding = {format, {}, seed};
        point_at(self.rounding.tops, tops);
      });

  m.def("instruction_sets", instruction_sets);
  m.def("use_instruction_set", use_instruction_set);
  m.def("adam", adam, WithoutGil());
  m.def("sgd", sgd, WithoutGil());
  m.def(
      "quantize",
      [](int bits, Address values, Address rows, std::size_t count, int threads) {
        quantize(bits, at<float>(values), at(rows), count, threads);
      },
      WithoutGil());
  nb::class_<PackedWeight>(m, "PackedWeight")
      .def("__init__", [](PackedWeight* self, Address codes, Address scales, std::size_t block,
                          Address levels, Address scale_levels, Address scale_codes, float offset) {
        new (self) PackedWeight{at(codes),
                                at<float>(scales),
                                block,
                                at<float>(levels),
                                at<float>(scale_levels),
                                at<std::uint8_t>(scale_codes),
                                offset};
      });
  m.def(
      "unpack_weight",
      [](const PackedWeight& weight, Dtype dtype, Address out, std::size_t count, int threads) {
        unpack_weight(weight, dtype, at(out), count, threads);
      },
      WithoutGil());
  m.def(
      "add_quantized",
      [](int bits, Address rows, Address sum, float sign, bool overwrite, std::size_t count,
         int threads) {
        add_quantized(bits, at(rows), at<float>(sum), sign, overwrite, count, threads);
      },
      WithoutGil());
  m.def(
      "accumulate",
      [](Dtype dtype, Address sum, Address gradient, double scale, bool overwrite,
         std::size_t count, int threads) {
        accumulate(dtype, at(sum), at(gradient), scale, overwrite, count, threads);
      },
      WithoutGil());
  m.def(
      "square_blocks",
      [](Dtype dtype, Address sum, Address squares, std::size_t count, int threads) {
        square_blocks(dtype, at(sum), at<double>(squares), count, threads);
      },
      WithoutGil());
}

}  // namespace

nb::dict status_fields(const Membership& membership, int peer) {
  if (peer < 0 || peer >= membership.size()) throw nb::index_error("no such rank");
  nb::dict fields;
  fields["alive"] = membership.alive(peer);  // Read first: a rank leaves before its process ends.
  const Member& member = membership.member(peer);
  const Fault fault = member.fault;
  fields["fault"] = fault;
  fields["pid"] = member.pid.load();
  fields["left"] = membership.left(peer);
  fields["note"] = to_text(member.note.get());
  if (fault != Fault::kNone) fields["reason"] = to_text(member.reason.get());
  if (fault == Fault::kGaveUp && member.awaited_count >= 0) {
    fields["awaited"] = std::vector(member.awaited, member.awaited + member.awaited_count);
  }
  return fields;
}

}  // namespace shoal

NB_MODULE(_native, m) {
  // Tensors over a segment may well outlive the interpreter's clean-up.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(shoal::translate_error);
  shoal::bind_segment(m);
  shoal::bind_kernels(m);
  shoal::bind_layers(m);
  shoal::bind_gradient_sum(m);
  shoal::bind_control_group(m);
  shoal::bind_calls(m);
  shoal::bind_communicator(m);
  m.def("keep_freed_memory", shoal::keep_freed_memory, "grow"_a);
  m.def("use_huge_pages", shoal::use_huge_pages, shoal::WithoutGil());
  m.def("time_waits", shoal::Membership::time_waits);
  m.def("time_waited", shoal::Membership::time_waited);
  m.def("flush_malloc_cache", shoal::flush_malloc_cache);
  m.def("release_freed_memory", shoal::release_freed_memory);
}
