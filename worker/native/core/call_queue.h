// Runs a group's calls one at a time, in the order made, and takes the healthy ones from start to
// end without Python.
//
// The turn. One thread at a time has the turn, and with it owns the pump, the counters, the
// programs of prepared calls, and all of Python's engine. A blocking or jitted call takes the turn
// on its own thread if no call is pending. Any other call is queued, and the turn is handed to the
// group's progress thread, which waits in await_turn().
//
// The gate. Python's state machine says up to which number calls may run without it, and in which
// epoch. attempt() runs such a call and counts it. After any status but kDone the thread keeps
// the turn, and the state machine catches up with the counters and takes the call over.
#pragma once

#include <semaphore.h>

#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "core/pump.h"
#include "core/trace.h"

namespace ringfold {

// The native half of a prepared call.
struct BoundProgram {
  std::shared_ptr<const Program> program;  // Null until the engine has run the call once.
  uint32_t epoch = 0;
  uint64_t input_bytes = 0;
  uint64_t reduced_bytes = 0;  // Zero unless the call is an all-reduce.
};

// One use of a prepared call. It owns nothing.
struct Call {
  const BoundProgram* bound = nullptr;
  Signature signature{};
  std::string_view label;
  std::span<const Span> buffers;
};

class CallQueue {
 public:
  explicit CallQueue(Clock::duration spin) : pump(spin) { sem_init(&handover_, 0, 0); }
  ~CallQueue() { sem_destroy(&handover_); }

  // Any thread.

  // Fails while another call is pending, and for good after refuse_callers().
  bool try_take_turn();
  void refuse_callers() { refuses_callers_ = true; }
  bool refuses_callers() const { return refuses_callers_; }
  bool has_turn() const { return owner_.load() == std::this_thread::get_id(); }
  // Returns whether the turn went to the progress thread at once. The call must stay alive until
  // await_turn() has returned it.
  bool enqueue(Call* call);
  // Whether the progress thread would take a turn that is handed to it with no need of the GIL.
  bool is_awaiting_turn() const { return is_awaiting_turn_; }
  bool has_queued_calls() const;

  int64_t entered() const { return entered_.load(std::memory_order_relaxed); }
  int64_t finished() const { return finished_.load(std::memory_order_relaxed); }
  std::string label() const;  // That of call entered().
  // The bytes of the largest all-reduce that attempt() has finished since this was last called.
  uint64_t take_largest_reduction() { return largest_reduction_.exchange(0); }

  // The progress thread.

  Call* await_turn();

  // The thread that has the turn.

  Status attempt(const Call& call, bool pauses, BeforeWaiting before_waiting = {});
  // When the last attempt began, if there is a trace.
  int64_t started_ns() const { return started_ns_; }
  void set_gate(uint32_t epoch, int64_t last_call);
  // For the calls that the state machine runs itself.
  void set_counters(int64_t entered, int64_t finished);
  void set_label(std::string_view label);
  void release_turn();

  Pump pump;
  std::shared_ptr<Trace> trace;  // It is set before the first call, or never.

 private:
  std::atomic<uint64_t> pending_ = 0;  // The call that has the turn, and those in queue_.
  std::atomic<std::thread::id> owner_;
  std::atomic<bool> refuses_callers_ = false;
  std::atomic<bool> is_awaiting_turn_ = false;
  sem_t handover_;

  mutable std::mutex mutex_;  // Guards queue_, and writes to label_.
  std::deque<Call*> queue_;
  std::string label_;

  int64_t started_ns_ = 0;
  uint32_t gate_epoch_ = 0;
  int64_t gate_last_call_ = -1;
  std::atomic<int64_t> entered_ = -1;
  std::atomic<int64_t> finished_ = -1;
  std::atomic<uint64_t> largest_reduction_ = 0;
};

}  // namespace ringfold
