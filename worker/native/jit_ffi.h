// The call through which a user's jitted program enters its group's queue.
#pragma once

#include <nanobind/nanobind.h>

namespace ringfold {

// The FFI handler. It calls perform(operation, inputs, outputs) with views of XLA's own buffers,
// and fails with whatever text that returns.
nanobind::capsule jit_handler(nanobind::callable perform);

}  // namespace ringfold
