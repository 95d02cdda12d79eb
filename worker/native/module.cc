// The Python face of the pump and the pool. ringfold/_native.pyi gives its types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "fold_ffi.h"
#include "jit_ffi.h"
#include "pool.h"
#include "pump.h"

namespace nb = nanobind;

namespace ringfold {
namespace {

std::chrono::microseconds from_seconds(double seconds) {
  return std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6));
}

// Keeps a run's program and arrays alive for as long as the pump may touch them.
class BoundPump : public Pump {
 public:
  explicit BoundPump(double spin_seconds) : Pump(from_seconds(spin_seconds)) {}
  ~BoundPump() { let_go(); }

  int run(nb::handle program_object, nb::list arrays, int64_t call, nb::bytes signature,
          bool greets, bool pauses) {
    const Program& program = nb::cast<const Program&>(program_object);
    Header header{call, {}, 0};
    if (signature.size() != header.signature.size() || arrays.size() < program.buffers.size()) {
      throw nb::value_error("the signature or the arrays do not fit the program");
    }
    std::memcpy(header.signature.data(), signature.c_str(), signature.size());
    let_go();
    program_ = nb::borrow(program_object);
    for (const Program::Need& need : program.buffers) pin(arrays[spans_.size()], need);
    return without_gil([&] { return start(program, spans_, header, greets, pauses); });
  }

  int run_on() {
    return without_gil([&] { return resume(); });
  }

  int settled_status() {
    if (status() == Status::kDone) let_go();
    return static_cast<int>(status());
  }

  void reset() {
    drop_links();
    let_go();
  }

 private:
  template <typename Action>
  int without_gil(Action action) {
    {
      nb::gil_scoped_release released;
      action();
    }
    return settled_status();
  }

  void pin(nb::handle array, const Program::Need& need) {
    if (need.bytes == 0) {
      spans_.emplace_back();
      return;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, need.writable ? PyBUF_WRITABLE : PyBUF_SIMPLE)) {
      throw nb::python_error();
    }
    views_.push_back(view);
    spans_.emplace_back(static_cast<std::byte*>(view.buf), view.len);
    if (spans_.back().size() < need.bytes) throw nb::value_error("an array is too short");
  }

  void let_go() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
    views_.clear();
    spans_.clear();
    program_.reset();
  }

  nb::object program_;
  std::vector<Py_buffer> views_;
  Spans spans_;
};

int get_block_buffer(PyObject* self, Py_buffer* view, int flags) {
  Span memory = nb::inst_ptr<Pool::Block>(self)->memory();
  return PyBuffer_FillInfo(view, self, memory.data(), memory.size(), /*readonly=*/0, flags);
}

void bind_program(nb::module_& m) {
  nb::enum_<Place>(m, "Place")
      .value("MEMORY", Place::kMemory)
      .value("SCRATCH", Place::kScratch)
      .value("LINK", Place::kLink);
  nb::class_<Format>(m, "Format").def(nb::init<uint32_t, uint32_t>());
  nb::class_<Operand>(m, "Operand").def(nb::init<Place, uint32_t, uint64_t, Format>());
  nb::class_<Step>(m, "Step").def(
      nb::init<uint64_t, std::optional<int32_t>, std::vector<Operand>, std::vector<Operand>>(),
      nb::arg("elements"), nb::arg("kernel").none(), nb::arg("sources"), nb::arg("targets"));
  nb::class_<Phase>(m, "Phase")
      .def(nb::init<std::optional<int32_t>, uint64_t, uint64_t, uint32_t, int64_t,
                    std::vector<std::vector<Step>>, bool>(),
           nb::arg("fold").none(), nb::arg("slice_elements"), nb::arg("tile_elements"),
           nb::arg("window"), nb::arg("contributors"), nb::arg("lanes"), nb::arg("lends_pages"));
  nb::class_<Segment>(m, "Segment").def(nb::init<uint32_t, uint64_t, uint64_t>());
  nb::class_<Space>(m, "Space").def(nb::init<std::vector<Segment>>());
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::vector<uint64_t>, std::vector<Space>, std::vector<Phase>,
                    std::optional<Program::Greeting>, bool>(),
           nb::arg("links"), nb::arg("spaces"), nb::arg("phases"), nb::arg("greeting").none(),
           nb::arg("closes"))
      .def_ro("links", &Program::links);
}

void bind_pump(nb::module_& m) {
  // Plain integers: an enum would cost a small call a noticeable part of its time.
  for (auto [name, status] : {std::pair{"DONE", Status::kDone},
                              {"NEEDS_FOLD", Status::kNeedsFold},
                              {"NEEDS_LINKS", Status::kNeedsLinks},
                              {"PAUSED", Status::kPaused},
                              {"INTERRUPTED", Status::kInterrupted},
                              {"BROKEN", Status::kBroken},
                              {"MISMATCH", Status::kMismatch}}) {
    m.attr(name) = static_cast<int>(status);
  }
  nb::class_<SegmentShape>(m, "SegmentShape")
      .def(nb::init<uint32_t, uint64_t>())
      .def_prop_ro("bytes", &SegmentShape::bytes);
  nb::class_<BoundPump>(m, "Pump")
      .def(nb::init<double>())
      .def("add_link", &Pump::add_link)
      .def("add_shared_link", &Pump::add_shared_link)
      .def("reset", &BoundPump::reset)
      .def("start", &BoundPump::run)
      .def("resume", &BoundPump::run_on)
      .def("status", &BoundPump::settled_status)
      .def("interrupt", &Pump::interrupt)
      .def("clear_interrupt", &Pump::clear_interrupt)
      .def(
          "wait_until_detached",
          [](const BoundPump& pump, int64_t call, double seconds) {
            pump.wait_until_detached(call, from_seconds(seconds));
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("interrupted", &Pump::interrupted)
      .def_prop_ro("holds", &Pump::holds)
      .def_prop_ro("fold", &Pump::fold)
      .def_prop_ro("faulty_link", &Pump::faulty_link)
      .def_prop_ro(
          "address",
          [](BoundPump& pump) { return reinterpret_cast<uintptr_t>(static_cast<Pump*>(&pump)); })
      .def_prop_ro("bytes_sent", [](const BoundPump& pump) { return pump.traffic().sent.load(); })
      .def_prop_ro("bytes_received",
                   [](const BoundPump& pump) { return pump.traffic().received.load(); })
      .def_prop_ro("slept_seconds",
                   [](const BoundPump& pump) { return pump.traffic().slept_ns.load() / 1e9; });
  m.attr("next_tile_handler") = nb::capsule(reinterpret_cast<void*>(&RingfoldNextTile));
}

void bind_pool(nb::module_& m) {
  static PyType_Slot block_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_block_buffer)},
                                      {0, nullptr}};
  nb::class_<Pool::Block>(m, "Block", nb::type_slots(block_slots));
  nb::class_<Pool>(m, "Pool")
      .def(nb::new_(
          [](size_t limit, size_t on_miss) { return std::make_shared<Pool>(limit, on_miss); }))
      .def("take", &Pool::take)
      .def("release_idle",
           [](Pool& pool, double seconds) { pool.release_idle(from_seconds(seconds)); })
      .def_prop_ro("live_bytes", &Pool::live_bytes)
      .def_prop_ro("idle_bytes", &Pool::idle_bytes);
}

}  // namespace
}  // namespace ringfold

NB_MODULE(_native, m) {
  // Results and cached programs rightly outlive the interpreter's last look.
  nb::set_leak_warnings(false);
  ringfold::bind_program(m);
  ringfold::bind_pump(m);
  ringfold::bind_pool(m);
  m.def("jit_handler", &ringfold::jit_handler);
}
