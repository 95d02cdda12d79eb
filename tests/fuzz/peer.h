// The other end of a real link. It sends whatever the fuzzer asks for, valid or not.
#pragma once

#include <fcntl.h>
#include <fuzzer/FuzzedDataProvider.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cassert>

#include "core/channel.h"
#include "links/links.h"

// The sanitizer checks the memory that sendmsg reads, but does not know vmsplice.
extern "C" ssize_t vmsplice(int pipe, const iovec* ranges, size_t count, unsigned flags) {
  for (const iovec& range : std::span(ranges, count)) {
    assert(!__asan_region_is_poisoned(range.iov_base, range.iov_len));
  }
  return syscall(SYS_vmsplice, pipe, ranges, count, flags);
}

// A garbled segment can name any process, and only this one may be read.
extern "C" ssize_t process_vm_readv(pid_t process, const iovec* local, size_t local_count,
                                    const iovec* remote, size_t remote_count, size_t flags) {
  if (process != getpid()) return -1;
  for (const iovec& range : std::span(local, local_count)) {
    assert(!__asan_region_is_poisoned(range.iov_base, range.iov_len));
  }
  return syscall(SYS_process_vm_readv, process, local, local_count, remote, remote_count, flags);
}

namespace ringfold {

// Mostly a value at one of the code's limits, since random ones are nearly all refused at once.
inline uint64_t pick_size(FuzzedDataProvider& input) {
  const uint64_t limit = input.PickValueInArray<uint64_t>(
      {0, 16, 64, 8 << 10, 16 << 10, Channel::kFrameBytes, Channel::kLargestEagerBytes,
       Channel::kLargestEagerBytes + Channel::kFrameBytes});
  return limit + input.ConsumeIntegralInRange<uint64_t>(0, 2);
}

inline int64_t pick_number(FuzzedDataProvider& input) {
  const auto small = input.ConsumeIntegralInRange<int64_t>(0, 7);
  return small < 7 ? small : input.ConsumeIntegral<int64_t>();
}

inline Signature pick_signature(FuzzedDataProvider& input) {
  return {std::byte{input.ConsumeBool()}};
}

inline FrameKind pick_kind(FuzzedDataProvider& input) {
  return static_cast<FrameKind>(input.ConsumeIntegralInRange(0, 11));
}

class Peer {
 public:
  explicit Peer(FuzzedDataProvider& input) : input_(input), is_checked_(input.ConsumeBool()) {
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets_);
    if (input.ConsumeBool()) {
      segment_ = memfd_create("fuzz", 0);
      assert(ftruncate(segment_, kShape.bytes()) == 0);
    }
    link_ = make_link(1);
  }
  ~Peer() {
    for (int each : {sockets_[0], sockets_[1], segment_}) close(each);
  }

  // For the code under test.
  std::unique_ptr<Link> other_end() { return make_link(0); }

  void send_frame() {
    const Header header{pick_number(input_), pick_signature(input_),
                        static_cast<uint32_t>(std::min(pick_size(input_), Channel::kFrameBytes)),
                        pick_kind(input_)};
    send(header, {});
  }

  // Right but for what the fuzzer chooses to change. Random frames would never finish a call.
  void send_like(Header header) {
    if (input_.ConsumeIntegralInRange(0, 7) == 7) header.call = pick_number(input_);
    if (input_.ConsumeIntegralInRange(0, 7) == 7) header.signature = pick_signature(input_);
    if (input_.ConsumeIntegralInRange(0, 7) == 7) header.kind = pick_kind(input_);
    send(header, {});
  }

  void send_envelope() {
    const Envelope envelope{input_.ConsumeBool(),
                            input_.ConsumeBool() ? pick_size(input_) : pick_number(input_),
                            pick_signature(input_),
                            {}};
    const uint64_t inlined = std::min<uint64_t>(pick_size(input_), 16 << 10);
    send({pick_number(input_),
          {},
          static_cast<uint32_t>(sizeof envelope + inlined),
          input_.ConsumeBool() ? FrameKind::kEager : FrameKind::kRequest},
         std::as_bytes(std::span(&envelope, 1)));
  }

  void send_repeat() {
    const auto inlined = static_cast<uint32_t>(std::min<uint64_t>(pick_size(input_), 16 << 10));
    send({pick_number(input_), {}, inlined, FrameKind::kRepeat}, {});
  }

  // Writes past its own link: into the stream, or over the counters and heads of the slots.
  void garble() {
    has_garbled = true;
    const auto bytes = input_.ConsumeBytes<char>(input_.ConsumeIntegralInRange(1, 64));
    if (segment_ < 0) {
      ::send(sockets_[1], bytes.data(), bytes.size(), MSG_NOSIGNAL);
      return;
    }
    const int start = input_.ConsumeBool() ? 0 : 4096;
    const int at = start + input_.ConsumeIntegralInRange<int>(0, 2 * kShape.slots * 128);
    assert(pwrite(segment_, bytes.data(), bytes.size(), at) >= 0);
  }

  // Flushes, and throws away a frame if one has come.
  void progress() try {
    static std::byte staging[Channel::kFrameBytes];
    link_->flush();
    if (link_->peek() && link_->borrow(staging)) link_->release();
  } catch (const LinkBroken&) {
  }

  void hang_up() { shutdown(sockets_[1], SHUT_WR); }

  std::vector<Header> sent;
  bool has_garbled = false;

 private:
  static constexpr SegmentShape kShape{8, Channel::kFrameBytes};

  std::unique_ptr<Link> make_link(int side) {
    if (segment_ < 0)
      return make_tcp_link(make_plain_stream(sockets_[side]), traffic_, is_checked_);
    return make_shared_link(sockets_[side], traffic_, segment_, kShape, side);
  }

  void send(const Header& header, std::span<const std::byte> first_bytes) try {
    if (!link_->has_room(kShape.slots)) return;
    std::ranges::copy(first_bytes, link_->reserve(header.bytes));
    link_->commit(header);
    sent.push_back(header);
    link_->flush();
  } catch (const LinkBroken&) {
  }

  FuzzedDataProvider& input_;
  const bool is_checked_;
  int sockets_[2];
  int segment_ = -1;
  Traffic traffic_;
  std::unique_ptr<Link> link_;
};

}  // namespace ringfold
