#include "core/call_queue.h"

namespace ringfold {
namespace {

bool fits(const Program& program, std::span<const Span> buffers) {
  if (buffers.size() < program.buffers.size()) return false;
  for (size_t i = 0; i < program.buffers.size(); ++i) {
    if (buffers[i].size() < program.buffers[i].bytes) return false;
  }
  return true;
}

}  // namespace

// The turn.

bool CallQueue::try_take_turn() {
  uint64_t none = 0;
  if (refuses_callers_ || !pending_.compare_exchange_strong(none, 1)) return false;
  owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return true;
}

bool CallQueue::enqueue(Call* call) {
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(call);
  }
  const bool was_idle = pending_.fetch_add(1) == 0;
  if (was_idle) sem_post(&handover_);
  return was_idle;
}

bool CallQueue::has_queued_calls() const {
  std::lock_guard lock(mutex_);
  return !queue_.empty();
}

Call* CallQueue::await_turn() {
  is_awaiting_turn_ = true;
  while (sem_wait(&handover_) != 0) continue;  // It was interrupted by a signal.
  is_awaiting_turn_ = false;
  owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  std::lock_guard lock(mutex_);
  Call* call = queue_.front();
  queue_.pop_front();
  return call;
}

void CallQueue::release_turn() {
  owner_.store({}, std::memory_order_relaxed);
  if (pending_.fetch_sub(1) > 1) sem_post(&handover_);
}

// Calls.

Status CallQueue::attempt(const Call& call, bool pauses, BeforeWaiting before_waiting) {
  if (trace) started_ns_ = Trace::now_ns();
  const int64_t number = entered() + 1;
  const Program* program = call.bound ? call.bound->program.get() : nullptr;
  if (!program || call.bound->epoch != gate_epoch_ || number > gate_last_call_ ||
      pump.interrupted() || !fits(*program, call.buffers)) {
    return Status::kNotStarted;
  }
  set_label(call.label);
  entered_.store(number, std::memory_order_relaxed);
  pump.begin(number, call.signature, pauses);
  const Status status = pump.start(*program, call.buffers, std::move(before_waiting));
  if (status != Status::kDone) return status;
  finished_.store(number, std::memory_order_relaxed);
  if (call.bound->reduced_bytes > largest_reduction_.load(std::memory_order_relaxed)) {
    largest_reduction_.store(call.bound->reduced_bytes, std::memory_order_relaxed);
  }
  if (trace) {
    trace->record({Trace::kCollectivesTrack,
                   call.label,
                   started_ns_,
                   Trace::now_ns(),
                   number,
                   gate_epoch_,
                   call.bound->input_bytes,
                   {}});
  }
  return status;
}

void CallQueue::set_gate(uint32_t epoch, int64_t last_call) {
  gate_epoch_ = epoch;
  gate_last_call_ = last_call;
}

void CallQueue::set_counters(int64_t entered, int64_t finished) {
  entered_ = entered;
  finished_ = finished;
}

void CallQueue::set_label(std::string_view label) {
  if (label == label_) return;  // Only this thread writes it, so reading needs no lock.
  std::lock_guard lock(mutex_);
  label_ = label;
}

std::string CallQueue::label() const {
  std::lock_guard lock(mutex_);
  return label_;
}

}  // namespace ringfold
