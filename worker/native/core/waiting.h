// How a thread waits for a peer: it polls, then yields, and at last sleeps.
#pragma once

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <functional>
#include <optional>
#include <system_error>

namespace ringfold {

using Clock = std::chrono::steady_clock;

// Called before a thread does anything that may take more than a few microseconds. A caller can so
// keep the GIL through work that turns out to be brief.
using BeforeWaiting = std::function<void()>;
// The most bytes that such work moves.
constexpr uint64_t kBriefBytes = 32 << 10;

// Paces the polls of one thread. Polling without a system call is quickest while the peer runs on
// another core, and a waste while the peer waits for this one. A slow yield shows which holds.
class Spinner {
 public:
  explicit Spinner(Clock::duration limit) : limit_(limit) {}

  // Call it whenever something has moved.
  void restart() {
    polls_ = 0;
    yielding_since_.reset();
  }

  // Whether the next spin() makes no system call.
  bool is_busy() const { return yields_until_alone_ == 0 && polls_ + 1 < kBusyPolls; }

  // Waits for a moment. False means that the limit has passed, and that the thread should sleep.
  bool spin() {
    if (is_busy()) {
      ++polls_;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
      return true;
    }
    const auto now = Clock::now();
    if (!yielding_since_) yielding_since_ = now;
    if (now - *yielding_since_ >= limit_) return false;
    sched_yield();
    if (Clock::now() - now > kLongestLoneYield) {
      yields_until_alone_ = kQuickYields;
    } else if (yields_until_alone_ > 0) {
      --yields_until_alone_;
    }
    return true;
  }

 private:
  static constexpr uint32_t kBusyPolls = 128;
  // A yield that takes longer has let another thread run on this core.
  static constexpr auto kLongestLoneYield = std::chrono::nanoseconds(1500);
  // After this many quick yields in a row, the core counts as this thread's own again.
  static constexpr uint32_t kQuickYields = 16;

  const Clock::duration limit_;
  uint32_t polls_ = 0;
  uint32_t yields_until_alone_ = 0;
  std::optional<Clock::time_point> yielding_since_;
};

// Lets any thread wake the one that sleeps in poll().
class Wakeup {
 public:
  Wakeup() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (event_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  }
  Wakeup(const Wakeup&) = delete;
  ~Wakeup() { close(event_); }

  void signal() const { eventfd_write(event_, 1); }
  pollfd watch() const { return {event_, POLLIN, 0}; }
  void clear() const {
    eventfd_t signals;
    eventfd_read(event_, &signals);
  }
  void clear(const pollfd& watched) const {
    if (watched.revents) clear();
  }

 private:
  const int event_;
};

}  // namespace ringfold
