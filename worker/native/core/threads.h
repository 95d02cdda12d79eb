// Starting a native thread inside a Python process.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <memory>
#include <thread>

namespace ringfold {

// Signals are for Python's threads, so the new thread starts with all of them blocked.
template <typename Body>
std::thread start_thread(const char* name, Body body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const auto restore = [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before);
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace ringfold
