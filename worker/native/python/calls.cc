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

int run(CallQueue& queue, const PreparedCall& prepared, const nb::bytes& signature,
        std::string_view label, const nb::list& arrays) {
  const Spans buffers = memory_of_each(arrays);
  const Call call{&prepared.bound, signature_from(signature), label, buffers};
  return static_cast<int>(run_on_this_thread(queue, call));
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

Status run_on_this_thread(CallQueue& queue, const Call& call) {
  if (!queue.try_take_turn()) return Status::kQueued;
  // Letting go of the GIL and taking it again would be a tenth of a small call.
  std::optional<nb::gil_scoped_release> released;
  const Status status = queue.attempt(call, is_main_thread(), [&] { released.emplace(); });
  if (status == Status::kDone) queue.release_turn();
  return status;
}

void bind_calls(nb::module_& m) {
  nb::class_<PreparedCall>(m, "PreparedCall")
      .def("__init__",
           [](PreparedCall* self, const nb::bytes& signature, std::string label) {
             new (self) PreparedCall{signature_from(signature), std::move(label)};
           })
      .def(
          "allow_native_use",
          [](PreparedCall& self, bool reads_input, bool returns_input, const nb::bytes& summary,
             std::vector<intptr_t> shape, nb::object dtype) {
            self.is_native = true;
            self.reads_input = reads_input;
            self.returns_input = returns_input;
            self.summary = view_of(summary);
            self.result_shape = std::move(shape);
            self.result_dtype = dtype.is_none() ? nb::object() : std::move(dtype);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("bind", [](PreparedCall& self, std::shared_ptr<const Program> program, uint32_t epoch,
                      uint64_t input_bytes, uint64_t reduced_bytes) {
        self.bound = {std::move(program), epoch, input_bytes, reduced_bytes};
      });

  nb::class_<CallCache>(m, "CallCache")
      .def(nb::init<size_t>())
      .def("find", &CallCache::find)
      .def("add",
           [](CallCache& self, const nb::tuple& fields, nb::handle value,
              nb::handle_t<PreparedCall> prepared) {
             self.add(fields, value, nb::borrow(prepared));
           })
      .def("__len__", &CallCache::size);

  m.attr("COLLECTIVES_TRACK") = Trace::kCollectivesTrack;
  nb::class_<Trace>(m, "Trace")
      .def(nb::new_(
          [](int file, int32_t process) { return std::make_shared<Trace>(file, process); }))
      .def("name_process", &Trace::name_process)
      .def("name_track", &Trace::name_track)
      .def("record",
           [](Trace& self, int track, std::string_view label, int64_t start_ns, int64_t end_ns,
              int64_t call, uint32_t epoch, uint64_t bytes, std::string_view error) {
             self.record({track, label, start_ns, end_ns, call, epoch, bytes, error});
           })
      .def("close", &Trace::close);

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
      .def_rw("trace", &CallQueue::trace)
      .def_prop_ro("started_ns", &CallQueue::started_ns)
      .def_prop_ro("has_turn", &CallQueue::has_turn)
      .def_prop_ro("entered", &CallQueue::entered)
      .def_prop_ro("finished", &CallQueue::finished)
      .def_prop_ro("label", &CallQueue::label)
      .def_prop_ro("pump", [](CallQueue& queue) -> Pump& { return queue.pump; });
}

}  // namespace ringfold
