// Notices a Ctrl-C that Python cannot act on. Reading a JAX array blocks the main thread without
// looking for signals, and if that array awaits a collective, only ending the call can free it.
#include <signal.h>

#include "python/bindings.h"

namespace ringfold {
namespace {

struct sigaction wrapped;  // Python's own handler.
std::atomic<Clock::time_point> interrupted_at;
std::atomic<int> program_calls = 0;
bool is_clearing = false;  // The GIL guards it.

void on_interrupt(int number) {
  Clock::time_point none;
  interrupted_at.compare_exchange_strong(none, Clock::now());
  wrapped.sa_handler(number);
}

// signal.signal() removes the wrapper, so this is called again and again. It wraps only the handler
// that it first found, since a later one may be calling this one in turn.
void watch_interrupts() {
  if (is_main_thread()) interrupted_at = Clock::time_point{};  // Python has dealt with that one.
  struct sigaction current;
  sigaction(SIGINT, nullptr, &current);
  const auto handler = current.sa_handler;
  if (handler == SIG_DFL || handler == SIG_IGN || current.sa_flags & SA_SIGINFO) return;
  if (wrapped.sa_handler && handler != wrapped.sa_handler) return;
  wrapped = current;
  current.sa_handler = on_interrupt;
  sigaction(SIGINT, &current, nullptr);
}

// Python makes a pending call on its main thread, at the points where it also handles signals.
// A thread that has handled one and then sleeps makes none either, so only a wait that might be
// for a program's call counts.
double unhandled_interrupt_seconds() {
  const Clock::time_point since = interrupted_at;
  if (since == Clock::time_point{}) return 0;
  const auto clear = [](void*) {
    interrupted_at = Clock::time_point{};
    is_clearing = false;
    return 0;
  };
  if (is_clearing && program_calls == 0) return 0;
  if (is_clearing) return std::chrono::duration<double>(Clock::now() - since).count();
  is_clearing = Py_AddPendingCall(clear, nullptr) == 0;
  return 0;
}

}  // namespace

void count_program_calls(int change) { program_calls += change; }

void bind_interrupts(nb::module_& m) {
  m.def("count_program_calls", &count_program_calls);
  m.def("watch_interrupts", &watch_interrupts);
  m.def("unhandled_interrupt_seconds", &unhandled_interrupt_seconds);
}

}  // namespace ringfold
