// The data port's native thread.
#include "links/acceptor.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace ringfold {

void bind_acceptor(nb::module_& m) {
  m.attr("PROBE_MAGIC") = nb::bytes(Acceptor::kProbeMagic.data(), Acceptor::kProbeMagic.size());
  nb::class_<Acceptor>(m, "Acceptor")
      .def(nb::new_([](int port, double timeout_seconds) {
        return make_for_this_process<Acceptor>(port, from_seconds(timeout_seconds));
      }))
      .def("add_member", &Acceptor::add_member)
      .def("remove_member", &Acceptor::remove_member)
      .def("vouch_for_python",
           [](Acceptor& self, double seconds) { self.vouch_for_python(from_seconds(seconds)); })
      .def("take", &Acceptor::take)
      .def("stop", &Acceptor::stop)
      .def("disown", &Acceptor::disown)
      .def_prop_ro("ready_descriptor", &Acceptor::ready_descriptor)
      .def_prop_ro("starved_seconds", [](const Acceptor& self) {
        return std::chrono::duration<double>(self.starved_for()).count();
      });
}

}  // namespace ringfold
