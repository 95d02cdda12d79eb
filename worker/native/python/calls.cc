// The ways into the call queue for eager calls, blocking and asynchronous.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"
#include "python/call_cache.h"

namespace ringfold {
namespace {

// How long a submission waits for a progress thread that is still running Python.
constexpr auto kHandoverTime = std::chrono::milliseconds(20);

std::atomic<unsigned long> main_thread;

// A call in the queue, with all that it must keep alive.
struct QueuedCall : Call {
  nb::object task;
  std::string own_label;
  Spans own_buffers;
};

// Returns kQueued, having done nothing, if it cannot take the turn.
Status run_on_this_thread(CallQueue& queue, const Call& call) {
  if (!queue.try_take_turn()) return Status::kQueued;
  const bool pauses = is_main_thread();
  nb::gil_scoped_release released;
  const Status status = queue.attempt(call, pauses);
  if (status == Status::kDone) queue.release_turn();
  return status;
}

int run(CallQueue& queue, const PreparedCall& prepared, const nb::bytes& signature,
        std::string_view label, const nb::list& arrays) {
  const Spans buffers = memory_of_each(arrays);
  const Call call{&prepared.bound, signature_from(signature), label, buffers};
  return static_cast<int>(run_on_this_thread(queue, call));
}

// The native half of ringfold.member.dispatcher.Dispatcher, which says what the fields mean.
struct Dispatcher {
  CallQueue& queue;
  nb::object cache;
  nb::object fence = nb::none();
  uint32_t seen_epoch = 0;
};

// A blocking call. The commonest kind, with one NumPy array and no name, is looked up and run right
// here. Whatever else a call needs is left to the Python half.
nb::object dispatch(nb::pointer_and_handle<Dispatcher> self, const nb::tuple& fields, nb::handle x,
                    nb::handle out, nb::handle name) {
  Dispatcher& own = *self.p;
  nb::object found = nb::none(), result;
  if (out.is_none() && name.is_none() && is_plain_and_contiguous(x)) {
    if (!own.fence.is_none()) own.fence();
    const nb::object cache = own.cache;
    found = nb::inst_ptr<CallCache>(cache)->find(fields, x);
  }
  const PreparedCall* prepared = found.is_none() ? nullptr : nb::inst_ptr<PreparedCall>(found);
  try {
    if (prepared && prepared->result_dtype) {
      result = allocate(prepared->result_shape, prepared->result_dtype);
    }
  } catch (const std::exception&) {
    // Python meets the same error, and tells the other workers.
  }
  if (!result) return self.h.attr("_prepare_and_run")(fields, x, out, name);

  const std::array buffers{memory_of(x), memory_of(result)};
  const Call call{&prepared->bound, prepared->signature, prepared->label, buffers};
  const Status status = run_on_this_thread(own.queue, call);
  if (status == Status::kDone && prepared->bound.epoch == own.seen_epoch) return result;
  try {
    return self.h.attr("_take_over")(found, static_cast<int>(status), x, result);
  } catch (nb::python_error& error) {
    // A signal's handler may have raised before Python could see to the turn.
    if (status != Status::kQueued)
      self.h.attr("queue").attr("abandon")(error.value(), prepared->label);
    throw;
  }
}

// `task` must keep the prepared call and the arrays alive.
void submit(CallQueue& queue, nb::object task, const PreparedCall& prepared,
            const nb::bytes& signature, std::string label, const nb::list& arrays) {
  auto call = std::make_unique<QueuedCall>();
  call->task = std::move(task);
  call->bound = &prepared.bound;
  call->signature = signature_from(signature);
  call->label = call->own_label = std::move(label);
  call->buffers = call->own_buffers = memory_of_each(arrays);
  const bool needs_gil = !queue.is_awaiting_turn();
  if (!queue.enqueue(call.release()) || !needs_gil) return;
  // Once the progress thread has the call, it needs no GIL, whatever the caller does next.
  nb::gil_scoped_release released;
  const auto deadline = Clock::now() + kHandoverTime;
  while (queue.has_queued_calls() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(10));
  }
}

// Returns the next task and the status of its attempt. The thread then has the turn.
nb::tuple serve(CallQueue& queue) {
  std::unique_ptr<QueuedCall> call;
  Status status = Status::kNotStarted;
  {
    nb::gil_scoped_release released;
    call.reset(static_cast<QueuedCall*>(queue.await_turn()));
    if (call) status = queue.attempt(*call, /*pauses=*/false);
  }
  return nb::make_tuple(call ? call->task : nb::none(), static_cast<int>(status));
}

}  // namespace

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread; }

void bind_calls(nb::module_& m) {
  nb::class_<PreparedCall>(m, "PreparedCall")
      .def("__init__",
           [](PreparedCall* self, const nb::bytes& signature, std::string label) {
             new (self) PreparedCall{signature_from(signature), std::move(label)};
           })
      .def("set_result",
           [](PreparedCall& self, std::vector<intptr_t> shape, nb::object dtype) {
             self.result_shape = std::move(shape);
             self.result_dtype = std::move(dtype);
           })
      .def("bind",
           [](PreparedCall& self, std::shared_ptr<const Program> program, uint32_t epoch,
              uint64_t reduced_bytes) { self.bound = {std::move(program), epoch, reduced_bytes}; });

  nb::class_<CallCache>(m, "CallCache")
      .def(nb::init<size_t>())
      .def("find", &CallCache::find)
      .def("add",
           [](CallCache& self, const nb::tuple& fields, nb::handle value,
              nb::handle_t<PreparedCall> prepared) {
             self.add(fields, value, nb::borrow(prepared));
           })
      .def("__len__", &CallCache::size);

  nb::class_<Dispatcher>(m, "Dispatcher")
      .def("__init__",
           [](Dispatcher* self, CallQueue& queue, nb::handle_t<CallCache> cache) {
             new (self) Dispatcher{queue, nb::borrow(cache)};
           })
      .def("run", &dispatch, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def_prop_rw(
          "_cache", [](const Dispatcher& self) { return self.cache; },
          [](Dispatcher& self, nb::handle_t<CallCache> cache) { self.cache = nb::borrow(cache); })
      .def_rw("fence", &Dispatcher::fence, nb::arg().none())
      .def_rw("_seen_epoch", &Dispatcher::seen_epoch);

  nb::class_<CallQueue>(m, "CallQueue")
      .def("__init__",
           [](CallQueue* self, double spin_seconds, unsigned long main_thread_id) {
             main_thread = main_thread_id;
             new (self) CallQueue(from_seconds(spin_seconds));
           })
      .def("run", &run)
      .def("submit", &submit)
      .def("wake", [](CallQueue& queue) { queue.enqueue(nullptr); })
      .def("serve", &serve)
      .def("try_take_turn", &CallQueue::try_take_turn)
      .def("release_turn",
           [](CallQueue& queue) {
             // An exception from a signal handler can leave Python unsure whether it still has it.
             if (queue.has_turn()) queue.release_turn();
           })
      .def("refuse_callers", &CallQueue::refuse_callers)
      .def("set_gate", &CallQueue::set_gate)
      .def("set_counters", &CallQueue::set_counters)
      .def("set_label", &CallQueue::set_label)
      .def("take_largest_reduction", &CallQueue::take_largest_reduction)
      .def_prop_ro("has_turn", &CallQueue::has_turn)
      .def_prop_ro("entered", &CallQueue::entered)
      .def_prop_ro("finished", &CallQueue::finished)
      .def_prop_ro("label", &CallQueue::label)
      .def_prop_ro("pump", [](CallQueue& queue) -> Pump& { return queue.pump; });
}

}  // namespace ringfold
