// The frames of a collective. The call must end, and may succeed only on the frames that it
// expects.
#include "core/pump.h"
#include "peer.h"

using namespace ringfold;

namespace {

constexpr Format kBytes{1, 1};
constexpr int64_t kCall = 3;
constexpr uint32_t kSlice = 64;

struct Xor final : Kernel {
  Xor() : Kernel({{kBytes, kBytes}, kBytes, kSlice}, 1) {}

  void run(std::byte* target, Sources sources, uint64_t tiles, int32_t) const override {
    for (uint64_t i = 0; i < tiles * kSlice; ++i) target[i] = sources[0][i] ^ sources[1][i];
  }
};

// It sends, folds and answers, and receives. Then comes the closing barrier, or else a round like
// it and the end of a small call. With one slice of `bytes`, the phases are straight.
Program make_program(uint64_t bytes, uint64_t slice, bool implies_signature, bool keeps) {
  const Operand link{Place::kLink, 0, 0, kBytes};
  const auto memory = [](uint32_t index) { return Operand{Place::kMemory, index, 0, kBytes}; };
  const std::vector<Step> steps = {
      {bytes, nullptr, {memory(0)}, {link}},
      {bytes, std::make_shared<Xor>(), {link, memory(0)}, {memory(1), link}},
      {bytes, nullptr, {link}, {memory(2)}},
  };
  const std::vector<Step> barrier = {{1, nullptr, {memory(0)}, {link}},
                                     {1, nullptr, {link}, {memory(3)}}};
  std::vector<Space> spaces;
  for (int32_t buffer = 0; buffer < 4; ++buffer) spaces.push_back(Space({{buffer, 0, bytes}}));
  if (keeps) spaces[2] = Space({{Extent::kKept, 0, bytes}});
  const auto phase = [&](const std::vector<Step>& lane) {
    return Phase{slice, 2, 2, {lane}, Loan::kUntilFlushed, false};
  };
  return Program({0}, spaces, {phase(steps), phase(barrier)},
                 SignatureCheck{0, 0, implies_signature || keeps},
                 keeps ? Ending::kKeeps : Ending::kBarrier);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  // The longer frames exchange their buffers in shared memory.
  const auto slice = input.PickValueInArray<uint32_t>({kSlice, 32 * kSlice});
  const auto last_slice = input.PickValueInArray<uint32_t>({1, 17, slice});
  const bool is_straight = input.ConsumeBool(), implies_signature = input.ConsumeBool();
  const uint64_t length = (is_straight ? 0 : slice) + last_slice;
  const Program program = make_program(length, slice, implies_signature, input.ConsumeBool());
  Peer peer(input);
  const std::vector<uint32_t> sizes =
      is_straight ? std::vector<uint32_t>{last_slice, last_slice, 1}
                  : std::vector<uint32_t>{slice, last_slice, slice, last_slice, 1};
  for (size_t actions = 0, next = 0; actions < 16 && input.remaining_bytes(); ++actions) {
    if (input.ConsumeBool()) {
      peer.send_like({kCall, {}, sizes[next++ % sizes.size()]});
    } else {
      input.ConsumeBool() ? peer.garble() : peer.send_frame();
    }
  }
  peer.hang_up();

  std::vector arrays(4, std::vector<std::byte>(length));
  Pump pump(Clock::duration::zero());
  pump.add_link(0, peer.other_end());
  pump.begin(kCall, {}, /*pauses=*/false);
  const Status status = pump.start(program, Spans(arrays.begin(), arrays.end()));
  assert(status == Status::kDone || status == Status::kBroken || status == Status::kMismatch);

  if (status == Status::kDone && !peer.has_garbled) {
    std::erase_if(peer.sent, [](const Header& each) { return each.kind == FrameKind::kSignature; });
    size_t index = 0;
    for (uint32_t bytes : sizes) {
      assert(peer.sent.at(index++) == (Header{kCall, {}, bytes}));
    }
  }
  return 0;
}
