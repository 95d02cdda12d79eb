// The native half of ringfold.member.dispatcher.Dispatcher, which says what the fields mean.
//
// The commonest blocking calls, those on one plain NumPy array, are looked up and run right here.
// Whatever else a call needs is left to the Python half.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/messenger.h"
#include "python/bindings.h"
#include "python/call_cache.h"

namespace ringfold {
namespace {

// After this long, Python watches a message, and handles signals.
constexpr auto kMessageTick = std::chrono::milliseconds(100);

// Where messages go. They hold while the plan is the last that a caller has seen.
struct Routes {
  nb::object plan;
  uint32_t epoch = 0;
  std::vector<uint64_t> peers;  // By rank.
  std::weak_ptr<Messenger> messenger;
};

struct Dispatcher {
  CallQueue& queue;
  nb::object cache;
  nb::object no_value;
  nb::tuple send_fields, recv_fields;
  nb::dict deferred_sends;  // A message may have to wait behind any that are in here.
  nb::object fence = nb::none();
  uint32_t seen_epoch = 0;
  Routes routes = {};
};

// A prepared call, with all that this use of it needs. `found` is None if Python must make it.
struct Use {
  nb::object found = nb::none();
  const PreparedCall* prepared = nullptr;
  nb::object result = nb::none();
  Call call = {};
  nb::object label = {};  // It holds the text of a named call's.
};

bool overlap(Span a, Span b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

// The prepared call remembers the last name, since a loop mostly repeats its own.
void apply_name(Use& use, nb::handle name) {
  PreparedCall& prepared = *nb::inst_ptr<PreparedCall>(use.found);
  if (!prepared.last_name.is(name)) {
    const nb::object named = use.found.attr("named")(name);
    prepared.last_named = nb::cast<std::pair<nb::bytes, nb::object>>(named);
    prepared.last_name = nb::borrow(name);
  }
  use.call.signature = signature_from(prepared.last_named.first);
  use.label = prepared.last_named.second;
  use.call.label = nb::cast<std::string_view>(use.label);
}

Use find_use(Dispatcher& own, const nb::tuple& fields, nb::handle x, nb::handle out,
             nb::handle name) try {
  Use use;
  const nb::object cache = own.cache;
  use.found = nb::inst_ptr<CallCache>(cache)->find(fields, x);
  if (use.found.is_none()) return {};
  const PreparedCall& prepared = *(use.prepared = nb::inst_ptr<PreparedCall>(use.found));
  if (!prepared.is_native) return {};
  use.call = {&prepared.bound, prepared.signature, prepared.label, {}};
  if (!name.is_none()) apply_name(use, name);
  if (out.is_none()) {
    if (prepared.result_dtype) use.result = allocate(prepared.result_shape, prepared.result_dtype);
    return use;
  }
  const bool fits = prepared.result_dtype && is_plain_and_contiguous(out) && is_writable(out) &&
                    describe(out).object.is(prepared.result_dtype) &&
                    std::ranges::equal(describe(out).shape, prepared.result_shape);
  // A call may have to run again from its input.
  const bool needs_input = prepared.reads_input && !(prepared.returns_input && out.is(x));
  if (!fits || (needs_input && overlap(memory_of(x), memory_of(out)))) return {};
  use.result = nb::borrow(out);
  return use;
} catch (const std::bad_alloc&) {
  return {};  // Python meets the same error, and tells the other workers.
} catch (nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return {};
}

nb::object run(nb::pointer_and_handle<Dispatcher> self, const nb::tuple& fields, nb::handle x,
               nb::handle out, nb::handle name) {
  Dispatcher& own = *self.p;
  const bool has_value = !x.is(own.no_value);
  if (has_value && !is_plain_and_contiguous(x)) {
    return self.h.attr("_convert_and_run")(fields, x, out, name);
  }
  if (!own.fence.is_none()) own.fence();
  Use use = find_use(own, fields, x, out, name);
  if (use.found.is_none()) return self.h.attr("_prepare_and_run")(fields, x, out, name);

  const std::array buffers{has_value ? memory_of(x) : Span(), memory_of(use.result)};
  use.call.buffers = buffers;
  const Status status = run_on_this_thread(own.queue, use.call);
  if (status == Status::kDone && use.prepared->bound.epoch == own.seen_epoch) return use.result;
  try {
    return self.h.attr("_take_over")(use.found, static_cast<int>(status), x, use.result, name);
  } catch (nb::python_error& error) {
    // A signal's handler may have raised before Python could see to the turn.
    if (status != Status::kQueued) {
      self.h.attr("queue").attr("abandon")(error.value(), use.call.label);
    }
    throw;
  }
}

// Negative unless it is a plain int that is not negative itself.
int64_t natural(nb::handle number) {
  int overflow;
  return PyLong_CheckExact(number.ptr()) ? PyLong_AsLongLongAndOverflow(number.ptr(), &overflow)
                                         : -1;
}

nb::object run_message(nb::pointer_and_handle<Dispatcher> self, bool sends, nb::handle x,
                       nb::handle rank, nb::handle tag, nb::handle out, nb::handle name) {
  Dispatcher& own = *self.p;
  Use use;
  if (is_plain_and_contiguous(x) && name.is_none()) {
    use = find_use(own, sends ? own.send_fields : own.recv_fields, x, out, name);
  }
  const int64_t place = natural(rank);
  const nb::object plan = own.routes.plan;
  const std::shared_ptr<Messenger> messenger = own.routes.messenger.lock();
  const bool is_routed = messenger && own.routes.epoch == own.seen_epoch && place >= 0 &&
                         place < std::ssize(own.routes.peers) && own.deferred_sends.size() == 0 &&
                         !own.queue.refuses_callers();
  TransferPtr transfer;
  if (!use.found.is_none() && is_routed && natural(tag) >= 0) {
    const Span memory = memory_of(sends ? x : use.result);
    transfer = make_transfer(own.routes.peers[place], sends, /*is_awaited=*/true, natural(tag),
                             use.prepared->signature, use.prepared->summary, {&memory, 1});
  }
  const int64_t start_ns = own.queue.trace ? Trace::now_ns() : 0;
  bool is_posted = false;
  if (transfer) {
    std::optional<nb::gil_scoped_release> released;
    is_posted = messenger->run_if_linked(transfer, kMessageTick, [&] {
      if (!released) released.emplace();
    });
  }
  if (!is_posted) return self.h.attr("_prepare_and_run_message")(sends, x, rank, tag, out, name);
  if (transfer->state == Transfer::State::kDone && !start_ns) return use.result;
  const int64_t end_ns = transfer->state == Transfer::State::kPending ? 0 : Trace::now_ns();
  try {
    return self.h.attr("_take_over_message")(use.found, plan, transfer, x, use.result, start_ns,
                                             end_ns);
  } catch (const nb::python_error&) {
    // A signal's handler may have raised at once, and the arrays are about to be freed.
    nb::gil_scoped_release released;
    if (transfer->state != Transfer::State::kMismatch) {
      messenger->close_stream({transfer->peer, sends}, transfer->envelope.tag,
                              /*ends_pending=*/true);
    }
    throw;
  }
}

}  // namespace

void bind_dispatcher(nb::module_& m) {
  const auto any = nb::arg().none();
  nb::class_<Dispatcher>(m, "Dispatcher")
      .def(
          "__init__",
          [](Dispatcher* self, CallQueue& queue, nb::handle_t<CallCache> cache, nb::object no_value,
             nb::tuple send_fields, nb::tuple recv_fields, nb::dict deferred_sends) {
            new (self) Dispatcher{queue,       nb::borrow(cache), no_value,
                                  send_fields, recv_fields,       deferred_sends};
          })
      .def("run", &run, nb::arg(), any, any, any)
      .def("run_message", &run_message, nb::arg(), any, any, any, any, any)
      .def("_route_messages",
           [](Dispatcher& self, nb::object plan, uint32_t epoch, std::vector<uint64_t> peers,
              Messenger& messenger) {
             self.routes = {std::move(plan), epoch, std::move(peers), messenger.weak_from_this()};
           })
      .def_prop_rw(
          "_cache", [](const Dispatcher& self) { return self.cache; },
          [](Dispatcher& self, nb::handle_t<CallCache> cache) { self.cache = nb::borrow(cache); })
      .def_rw("fence", &Dispatcher::fence, any)
      .def_rw("_seen_epoch", &Dispatcher::seen_epoch);
}

}  // namespace ringfold
