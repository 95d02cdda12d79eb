// send and recv.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "core/messenger.h"
#include "python/bindings.h"

namespace ringfold {
namespace {

nb::bytes summary_of(const Envelope& envelope) {
  return nb::bytes(envelope.summary.data(),
                   strnlen(envelope.summary.data(), envelope.summary.size()));
}

}  // namespace

TransferPtr make_transfer(uint64_t peer, bool sends, bool is_awaited, int64_t tag,
                          const Signature& signature, std::string_view summary, SpanList data) {
  auto transfer = std::make_shared<Transfer>();
  transfer->peer.store(peer, std::memory_order_relaxed);
  transfer->sends = sends;
  transfer->is_awaited = is_awaited;
  transfer->data.assign(data.begin(), data.end());
  Envelope& envelope = transfer->envelope;
  envelope.tag = tag;
  envelope.signature = signature;
  for (Span span : data) envelope.bytes += span.size();
  summary.copy(envelope.summary.data(), envelope.summary.size());
  return transfer;
}

void bind_messenger(nb::module_& m) {
  using State = Transfer::State;
  using Released = nb::call_guard<nb::gil_scoped_release>;
  m.attr("ANY_SOURCE") = Transfer::kAnySource;
  m.attr("MESSAGE_FRAME_BYTES") = Channel::kFrameBytes;
  m.attr("SHORT_MESSAGE_FRAME_BYTES") = Channel::kShortFrameBytes;

  // The messenger holds transfers by their own shared_ptr, so that its thread never needs the GIL.
  nb::class_<Transfer>(m, "Transfer")
      .def(nb::new_([](uint64_t peer, bool sends, bool is_awaited, int64_t tag,
                       const nb::bytes& signature, const nb::bytes& summary,
                       const nb::list& arrays) {
        return make_transfer(peer, sends, is_awaited, tag, signature_from(signature),
                             view_of(summary), memory_of_each(arrays));
      }))
      .def_ro("sends", &Transfer::sends)
      .def_prop_ro("tag", [](const Transfer& self) { return self.envelope.tag; })
      .def("accept_from",
           [](Transfer& self, std::vector<uint64_t> sources) {
             std::ranges::sort(sources);
             self.sources = std::move(sources);
           })
      .def_prop_ro("peer", [](const Transfer& self) { return self.peer.load(); })
      .def_prop_ro("is_pending", [](const Transfer& self) { return self.state == State::kPending; })
      .def_prop_ro("is_done", [](const Transfer& self) { return self.state == State::kDone; })
      .def_prop_ro("is_mismatch",
                   [](const Transfer& self) { return self.state == State::kMismatch; })
      .def_prop_ro("expected", [](const Transfer& self) { return summary_of(self.envelope); })
      .def_prop_ro("received",
                   [](const Transfer& self) { return summary_of(self.received.value()); });

  nb::class_<Messenger>(m, "Messenger")
      .def(nb::new_(
          [](double spin) { return make_for_this_process<Messenger>(from_seconds(spin)); }))
      .def(
          "connect",
          [](Messenger& self, uint64_t peer, bool sends, const LinkEnd& end) {
            self.connect({peer, sends}, end.make_link);
          },
          Released())
      .def(
          "post",
          [](Messenger& self, Transfer& transfer, double seconds) {
            self.post(transfer.shared_from_this());
            return transfer.is_awaited && self.wait(transfer, from_seconds(seconds));
          },
          Released())
      .def(
          "wait",
          [](Messenger& self, const Transfer& transfer, double seconds) {
            return self.wait(transfer, from_seconds(seconds));
          },
          Released())
      .def(
          "cancel",
          [](Messenger& self, Transfer& transfer, bool unless_matched) {
            self.cancel(transfer.shared_from_this(), unless_matched);
          },
          nb::arg(), nb::arg("unless_matched") = false, Released())
      .def(
          "close",
          [](Messenger& self, uint64_t peer, bool sends) {
            self.close({peer, sends});
          },
          Released())
      .def(
          "close_stream",
          [](Messenger& self, uint64_t peer, bool sends, int64_t tag, bool ends_pending) {
            self.close_stream({peer, sends}, tag, ends_pending);
          },
          Released())
      .def(
          "collect",
          [](Messenger& self, double tick_seconds) {
            Messenger::News news = self.collect(from_seconds(tick_seconds));
            return std::pair(std::move(news.finished), std::move(news.closed));
          },
          Released())
      .def_prop_ro("corrupt_frames", &Messenger::corrupt_frames)
      .def("forget", &Messenger::forget, Released())
      .def("stop", &Messenger::stop, Released());
}

}  // namespace ringfold
