// The way into the call queue for a user's jitted program: an XLA FFI handler, which takes the GIL
// only when the call does not run to its end natively.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include <cfenv>
#include <unordered_map>

#include "core/pool.h"
#include "python/bindings.h"
#include "xla/ffi/api/ffi.h"

namespace ringfold {
namespace {

namespace ffi = xla::ffi;

// A collective in a compiled program. Its Python subclass keeps the queue and the prepared call
// alive.
struct JitCall {
  CallQueue& queue;
  const PreparedCall& prepared;
  const Signature signature;
  const std::string label;
  const bool has_result;  // Without one, as on most ranks of a reduce, the outputs are zeros.
};

// Gives a call the number by which programs name it, for as long as this object lives.
class JitRegistration {
 public:
  explicit JitRegistration(std::shared_ptr<JitCall> call) {
    std::lock_guard lock(registry_.mutex);
    registry_.calls[number = registry_.next_number++] = std::move(call);
  }
  JitRegistration(const JitRegistration&) = delete;
  ~JitRegistration() {
    const std::shared_ptr<JitCall> call = find(number);  // It must outlive the lock.
    std::lock_guard lock(registry_.mutex);
    registry_.calls.erase(number);
  }

  static std::shared_ptr<JitCall> find(int64_t number) {
    std::lock_guard lock(registry_.mutex);
    const auto found = registry_.calls.find(number);
    return found == registry_.calls.end() ? nullptr : found->second;
  }

  int64_t number;

 private:
  struct Registry {
    std::mutex mutex;
    std::unordered_map<int64_t, std::shared_ptr<JitCall>> calls;
    int64_t next_number;
  };
  // Never destroyed, since a program may run until the very exit.
  static inline Registry& registry_ = *new Registry();
};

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

// Calls the subclass's take_over(status, buffers), and fails with whatever text that returns.
ffi::Error hand_to_python(JitCall& call, Status status, const Spans& buffers) {
  if (!nb::is_alive()) return ffi::Error::Internal("Python has exited");
  const DefaultFloats floats;
  nb::gil_scoped_acquire gil;
  try {
    static char nothing;
    nb::list views;
    for (Span buffer : buffers) {
      char* data = buffer.empty() ? &nothing : reinterpret_cast<char*>(buffer.data());
      views.append(nb::steal(PyMemoryView_FromMemory(data, buffer.size(), PyBUF_WRITE)));
    }
    const auto failure =
        nb::cast<std::string>(nb::find(call).attr("take_over")(static_cast<int>(status), views));
    return failure.empty() ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kAborted, failure);
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

Span span_of(const ffi::AnyBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
}

ffi::Error run(JitCall& call, const Spans& buffers) {
  Status status = Status::kQueued;
  if (call.queue.try_take_turn()) {
    const Call use{&call.prepared.bound, call.signature, call.label, buffers};
    status = call.queue.attempt(use, /*pauses=*/is_main_thread());
  }
  if (status != Status::kDone) return hand_to_python(call, status, buffers);
  call.queue.release_turn();
  return ffi::Error::Success();
}

ffi::Error collective(ffi::Token, ffi::RemainingArgs inputs, ffi::Result<ffi::Token>,
                      ffi::RemainingRets outputs, int64_t number) {
  const std::shared_ptr<JitCall> call = JitRegistration::find(number);
  if (!call) return ffi::Error::Internal("the program's collective is unknown to this process");
  Spans buffers;
  buffers.reserve(inputs.size() + outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    buffers.push_back(span_of(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    buffers.push_back(span_of(**outputs.get<ffi::AnyBuffer>(i)));
    prefer_huge_pages(buffers.back());
    if (!call->has_result) std::ranges::fill(buffers.back(), std::byte{0});
  }

  count_program_calls(1);
  const ffi::Error error = run(*call, buffers);
  count_program_calls(-1);
  return error;
}

XLA_FFI_DEFINE_HANDLER(kCollective, collective,
                       ffi::Ffi::Bind()
                           .Arg<ffi::Token>()
                           .RemainingArgs()
                           .Ret<ffi::Token>()
                           .RemainingRets()
                           .Attr<int64_t>("call"));

}  // namespace

void bind_jit_calls(nb::module_& m) {
  nb::class_<JitCall>(m, "JitCall")
      .def("__init__", [](JitCall* self, CallQueue& queue, const PreparedCall& prepared,
                          const nb::bytes& signature, std::string label, bool has_result) {
        new (self)
            JitCall{queue, prepared, signature_from(signature), std::move(label), has_result};
      });
  nb::class_<JitRegistration>(m, "JitRegistration")
      .def(nb::init<std::shared_ptr<JitCall>>())
      .def_ro("number", &JitRegistration::number);
  m.attr("jit_handler") = nb::capsule(reinterpret_cast<void*>(kCollective));
}

}  // namespace ringfold
