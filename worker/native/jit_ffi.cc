#include "jit_ffi.h"

#include <nanobind/stl/string.h>

#include <cfenv>

#include "xla/ffi/api/ffi.h"

namespace ringfold {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

nb::handle perform_in_python;  // Never released, since a program may run until the very exit.

// XLA's threads flush subnormals to zero, which Python and any thread it starts would inherit.
class DefaultFloats {
 public:
  DefaultFloats() {
    std::fegetenv(&xlas_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&xlas_); }

 private:
  std::fenv_t xlas_;
};

nb::object view_of(const ffi::AnyBuffer& buffer, int access) {
  static char nothing;
  char* data = buffer.size_bytes() ? static_cast<char*>(buffer.untyped_data()) : &nothing;
  return nb::steal(PyMemoryView_FromMemory(data, buffer.size_bytes(), access));
}

ffi::Error collective(ffi::Token, ffi::RemainingArgs arguments, ffi::Result<ffi::Token>,
                      ffi::RemainingRets results, int64_t operation) {
  if (!nb::is_alive()) return ffi::Error::Internal("Python has exited");
  DefaultFloats floats;
  nb::gil_scoped_acquire gil;
  try {
    nb::list inputs, outputs;
    for (size_t i = 0; i < arguments.size(); ++i) {
      inputs.append(view_of(*arguments.get<ffi::AnyBuffer>(i), PyBUF_READ));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      outputs.append(view_of(**results.get<ffi::AnyBuffer>(i), PyBUF_WRITE));
    }
    auto failure = nb::cast<std::string>(perform_in_python(operation, inputs, outputs));
    return failure.empty() ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kAborted, failure);
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(kCollective, collective,
                       ffi::Ffi::Bind()
                           .Arg<ffi::Token>()
                           .RemainingArgs()
                           .Ret<ffi::Token>()
                           .RemainingRets()
                           .Attr<int64_t>("operation"));

}  // namespace

nb::capsule jit_handler(nb::callable perform) {
  perform_in_python = perform.release();
  return nb::capsule(reinterpret_cast<void*>(kCollective));
}

}  // namespace ringfold
