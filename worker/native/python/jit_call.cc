// The way into the call queue for a user's jitted program: XLA FFI handlers. That for one device
// takes the GIL only when the call does not run to its end natively.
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

// Lets programs name a call by a number, for as long as this object lives. Calls with one number
// do the same, so a later one takes an earlier one's place.
class JitRegistration {
 public:
  JitRegistration(int64_t number, std::shared_ptr<JitCall> call)
      : number_(number), call_(std::move(call)) {
    std::lock_guard lock(registry_.mutex);
    registry_.calls[number_] = call_;
  }
  JitRegistration(const JitRegistration&) = delete;
  ~JitRegistration() {
    std::lock_guard lock(registry_.mutex);
    const auto found = registry_.calls.find(number_);
    if (found != registry_.calls.end() && found->second == call_) registry_.calls.erase(found);
  }

  static std::shared_ptr<JitCall> find(int64_t number) {
    std::lock_guard lock(registry_.mutex);
    const auto found = registry_.calls.find(number);
    return found == registry_.calls.end() ? nullptr : found->second;
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::unordered_map<int64_t, std::shared_ptr<JitCall>> calls;
  };
  // Never destroyed, since a program may run until the very exit.
  static inline Registry& registry_ = *new Registry();

  const int64_t number_;
  const std::shared_ptr<JitCall> call_;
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

ffi::Error error_from(const std::string& failure) {
  return failure.empty() ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kAborted, failure);
}

// Runs `action` on views of the buffers, with the GIL.
template <typename Action>
ffi::Error in_python(const Spans& buffers, Action action) {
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
    return action(views);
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
  if (status != Status::kDone) {
    return in_python(buffers, [&](nb::handle views) {
      const nb::object failure = nb::find(call).attr("take_over")(static_cast<int>(status), views);
      return error_from(nb::cast<std::string>(failure));
    });
  }
  call.queue.release_turn();
  return ffi::Error::Success();
}

ffi::Error unknown_call() {
  return ffi::Error::Internal(
      "the program's collective is unknown to this process: trace the function here too");
}

Spans buffers_of(const JitCall& call, ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  Spans buffers;
  buffers.reserve(inputs.size() + outputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    buffers.push_back(span_of(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    buffers.push_back(span_of(**outputs.get<ffi::AnyBuffer>(i)));
    prefer_huge_pages(buffers.back());
    if (!call.has_result) std::ranges::fill(buffers.back(), std::byte{0});
  }
  return buffers;
}

ffi::Error collective(ffi::Token, ffi::RemainingArgs inputs, ffi::Result<ffi::Token>,
                      ffi::RemainingRets outputs, int64_t number) {
  const std::shared_ptr<JitCall> call = JitRegistration::find(number);
  if (!call) return unknown_call();
  count_program_calls(1);
  const ffi::Error error = run(*call, buffers_of(*call, inputs, outputs));
  count_program_calls(-1);
  return error;
}

void keep(ffi::Promise& promise, ffi::Error error) {
  error.success() ? promise.SetAvailable() : promise.SetError(std::move(error));
}

// One device's part in a call. It hands its buffers to Python, which keeps the promise later.
ffi::Future sharded_collective(ffi::Token, ffi::BufferR0<ffi::S32> position,
                               ffi::RemainingArgs inputs, ffi::Result<ffi::Token>,
                               ffi::RemainingRets outputs, int64_t number) {
  ffi::Promise promise;
  ffi::Future future(promise);
  const std::shared_ptr<JitCall> call = JitRegistration::find(number);
  const auto arrive = [&](nb::handle views) {
    nb::find(*call).attr("arrive")(*position.typed_data(), views, ffi::Promise(promise));
    return ffi::Error::Success();
  };
  ffi::Error error = call ? in_python(buffers_of(*call, inputs, outputs), arrive) : unknown_call();
  if (error.failure()) keep(promise, std::move(error));
  return future;
}

XLA_FFI_DEFINE_HANDLER(kShardedCollective, sharded_collective,
                       ffi::Ffi::Bind()
                           .Arg<ffi::Token>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .RemainingArgs()
                           .Ret<ffi::Token>()
                           .RemainingRets()
                           .Attr<int64_t>("call"));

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
      .def(nb::init<int64_t, std::shared_ptr<JitCall>>());
  nb::class_<ffi::Promise>(m, "Promise")
      .def(
          "keep",
          [](ffi::Promise& self, const std::string& failure) { keep(self, error_from(failure)); },
          nb::call_guard<nb::gil_scoped_release>());
  m.attr("sharded_jit_handler") = nb::capsule(reinterpret_cast<void*>(kShardedCollective));
  m.attr("jit_handler") = nb::capsule(reinterpret_cast<void*>(kCollective));
}

}  // namespace ringfold
