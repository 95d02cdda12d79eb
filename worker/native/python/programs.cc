// Programs, and the pump as the engine drives it when it has taken a call over.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace ringfold {
namespace {

// The caller keeps the program and the arrays alive until the pump is done, or drops its links.
int start(Pump& pump, const Program& program, const nb::list& arrays) {
  const Spans buffers = memory_of_each(arrays);
  for (size_t i = 0; i < program.buffers.size(); ++i) {
    const Program::Need& need = program.buffers[i];
    if (need.bytes == 0) continue;
    if (i >= buffers.size() || buffers[i].size() < need.bytes) {
      throw nb::value_error("an array is too short for the program");
    }
    if (need.writable && !is_writable(arrays[i])) throw nb::value_error("an output is read-only");
  }
  nb::gil_scoped_release released;
  return static_cast<int>(pump.start(program, buffers));
}

void bind_pump(nb::module_& m) {
  // Plain integers, since an enum would cost a small call a noticeable part of its time.
  for (auto [name, status] : {std::pair{"DONE", Status::kDone},
                              {"QUEUED", Status::kQueued},
                              {"NOT_STARTED", Status::kNotStarted},
                              {"NEEDS_LINKS", Status::kNeedsLinks},
                              {"PAUSED", Status::kPaused},
                              {"INTERRUPTED", Status::kInterrupted},
                              {"BROKEN", Status::kBroken},
                              {"MISMATCH", Status::kMismatch},
                              {"FAILED", Status::kFailed}}) {
    m.attr(name) = static_cast<int>(status);
  }
  nb::class_<Pump>(m, "Pump")
      .def("add_link",
           [](Pump& pump, uint64_t key, const LinkEnd& end) {
             pump.add_link(key, end.make_link(pump.traffic()));
           })
      .def("drop_links", &Pump::drop_links)
      .def("begin",
           [](Pump& pump, int64_t call, const nb::bytes& signature) {
             pump.begin(call, signature_from(signature), /*pauses=*/is_main_thread());
           })
      .def("start", &start)
      .def(
          "resume", [](Pump& pump) { return static_cast<int>(pump.resume()); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("interrupt", &Pump::interrupt)
      .def("clear_interrupt", &Pump::clear_interrupt)
      .def_prop_ro("interrupted", &Pump::interrupted)
      .def_prop_ro("has_checked_signature", &Pump::has_checked_signature)
      .def_prop_ro("holds", &Pump::holds)
      .def_prop_ro("kept_call", &Pump::kept_call)
      .def_prop_ro("kept_result",
                   [](Pump& pump) {
                     return nb::bytes(pump.kept_result().data(), pump.kept_result().size());
                   })
      .def_prop_ro("folded",
                   [](Pump& pump) {
                     std::vector<std::pair<uintptr_t, size_t>> ranges;
                     for (Span span : pump.folded()) {
                       ranges.emplace_back(reinterpret_cast<uintptr_t>(span.data()), span.size());
                     }
                     return ranges;
                   })
      .def_prop_ro("faulty_link", &Pump::faulty_link)
      .def_prop_ro("bytes_sent", [](Pump& pump) { return pump.traffic().sent.load(); })
      .def_prop_ro("bytes_received", [](Pump& pump) { return pump.traffic().received.load(); })
      .def_prop_ro("corrupt_frames",
                   [](Pump& pump) { return pump.traffic().corrupt_frames.load(); })
      .def_prop_ro("slept_seconds", [](Pump& pump) { return pump.traffic().slept_ns / 1e9; });
}

}  // namespace

void bind_programs(nb::module_& m) {
  nb::enum_<Place>(m, "Place")
      .value("MEMORY", Place::kMemory)
      .value("SCRATCH", Place::kScratch)
      .value("LINK", Place::kLink);
  nb::class_<Operand>(m, "Operand").def(nb::init<Place, uint32_t, uint64_t, Format>());
  nb::class_<Step>(m, "Step").def(nb::init<uint64_t, std::shared_ptr<const Kernel>,
                                           std::vector<Operand>, std::vector<Operand>>(),
                                  nb::arg("elements"), nb::arg("kernel").none(), nb::arg("sources"),
                                  nb::arg("targets"));
  nb::enum_<Loan>(m, "Loan")
      .value("UNTIL_FLUSHED", Loan::kUntilFlushed)
      .value("REVOCABLE", Loan::kRevocable)
      .value("UNTIL_RECEIVED", Loan::kUntilReceived);
  nb::class_<Phase>(m, "Phase")
      .def(nb::init<uint64_t, uint32_t, int32_t, std::vector<std::vector<Step>>, Loan, bool>(),
           nb::arg("slice_elements"), nb::arg("window"), nb::arg("contributors"), nb::arg("lanes"),
           nb::arg("loan") = Loan::kUntilFlushed, nb::arg("bypasses_cache") = false);
  nb::class_<Extent>(m, "Extent").def(nb::init<int32_t, uint64_t, uint64_t>());
  m.attr("ZEROS") = Extent::kZeros;
  m.attr("DISCARD") = Extent::kDiscard;
  m.attr("KEPT") = Extent::kKept;
  nb::class_<Space>(m, "Space").def(nb::init<std::vector<Extent>>());
  nb::class_<SignatureCheck>(m, "SignatureCheck").def(nb::init<uint32_t, uint32_t, bool>());
  nb::enum_<Ending>(m, "Ending")
      .value("NONE", Ending::kNone)
      .value("BARRIER", Ending::kBarrier)
      .value("KEEPS", Ending::kKeeps);
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::vector<uint64_t>, std::vector<Space>, std::vector<Phase>,
                    std::optional<SignatureCheck>, Ending, bool, std::vector<uint32_t>>(),
           nb::arg("links"), nb::arg("spaces"), nb::arg("phases"),
           nb::arg("signature_check") = nb::none(), nb::arg("ending") = Ending::kNone,
           nb::arg("is_in_place") = false, nb::arg("sibling_links") = std::vector<uint32_t>())
      .def_ro("links", &Program::links);
  bind_pump(m);
}

}  // namespace ringfold
