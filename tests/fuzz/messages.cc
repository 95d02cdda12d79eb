// The frames of send and recv. Every transfer must end exactly once, and its array is freed at that
// moment, so that the sanitizer sees any later use.
#include <functional>
#include <utility>

#include "peer.h"

using namespace ringfold;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  std::map<TransferPtr, std::unique_ptr<std::byte[]>> arrays;
  std::vector<TransferPtr> posted, finished;
  Inbox inbox;
  std::unique_ptr<Peer> peer;
  std::unique_ptr<Channel> channel;
  if (input.ConsumeBool()) {
    channel = std::make_unique<SendChannel>(finished);
  } else {
    channel = std::make_unique<ReceiveChannel>(finished, inbox, 0);
  }

  const auto free_finished = [&] {
    for (const TransferPtr& transfer : std::exchange(finished, {})) {
      assert(transfer->state != Transfer::State::kPending && arrays.erase(transfer) == 1);
    }
  };
  const auto progress = [&] {
    channel->progress();
    free_finished();
  };
  const auto connect = [&] {
    if (channel->link()) channel->lose_link();
    peer = std::make_unique<Peer>(input);
    channel->connect(peer->other_end());
  };
  const auto post = [&] {
    const auto transfer = posted.emplace_back(std::make_shared<Transfer>());
    const uint64_t bytes = pick_size(input);
    transfer->envelope = {input.ConsumeBool(), bytes, pick_signature(input), {}};
    const Span array((arrays[transfer] = std::make_unique_for_overwrite<std::byte[]>(bytes)).get(),
                     bytes);
    transfer->data = {array.first(bytes / 3), array.subspan(bytes / 3)};
    channel->post(transfer);
  };
  const auto cancel = [&] {
    const size_t index = input.ConsumeIntegral<uint8_t>();
    if (index < posted.size() && arrays.contains(posted[index])) channel->cancel(posted[index]);
  };
  // Several frames at once, since a long message has too many for the fuzzer to ask for singly.
  const auto stream = [&] {
    for (int turns = input.ConsumeIntegralInRange(1, 40); turns > 0; --turns) {
      peer->progress();
      progress();
    }
  };

  connect();
  for (int actions = 0; actions < 64 && input.remaining_bytes(); ++actions) {
    input.PickValueInArray<std::function<void()>>({
        progress,
        post,
        cancel,
        stream,
        [&] { channel->close_stream(input.ConsumeBool()); },
        connect,
        [&] { peer->send_frame(); },
        [&] { peer->send_envelope(); },
        [&] { peer->send_repeat(); },
        [&] { peer->garble(); },
        [&] { peer->hang_up(); },
    })();
    free_finished();
  }
  channel->close();
  free_finished();
  assert(arrays.empty());
  return 0;
}
