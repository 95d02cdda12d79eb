#include "python/bindings.h"

NB_MODULE(extension, m) {
  // Results and cached programs rightly outlive the interpreter's last look.
  nanobind::set_leak_warnings(false);
  ringfold::bind_arrays(m);
  ringfold::bind_kernels(m);
  ringfold::bind_links(m);
  ringfold::bind_programs(m);
  ringfold::bind_calls(m);
  ringfold::bind_jit_calls(m);
  ringfold::bind_messenger(m);
  ringfold::bind_dispatcher(m);
  ringfold::bind_acceptor(m);
  ringfold::bind_interrupts(m);
}
