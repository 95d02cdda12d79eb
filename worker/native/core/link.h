// A link carries frames between two workers, both ways and in order. None of its calls blocks,
// and one thread uses it at a time.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "core/spans.h"

namespace ringfold {

using Signature = std::array<std::byte, 16>;

enum class FrameKind : uint32_t {
  kData,
  kSignature,  // Carries no bytes. It lets a worker that waits in another call see the mismatch.
  // The rest belong to send and recv. channel.h describes them.
  kEager,
  kRequest,
  kGrant,
  kDecline,
  kWithdrawn,
  kReceipt,
  kIntact,
  kCredit,
  kRepeat,
};

// Precedes every frame.
struct Header {
  int64_t call;
  Signature signature;
  uint32_t bytes;
  FrameKind kind = FrameKind::kData;

  bool operator==(const Header&) const = default;
};

// Only the thread that uses the links writes these counters. Any thread may read them.
struct Traffic {
  std::atomic<uint64_t> sent = 0;
  std::atomic<uint64_t> received = 0;
  std::atomic<uint64_t> slept_ns = 0;
  std::atomic<uint64_t> corrupt_frames = 0;
};

inline void count(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

// For how long the bytes that a link is lent stay as they are.
enum class Loan {
  kUntilFlushed,
  // Until the peer has received them, or else until the link is destroyed. The peer of a shared
  // link can tell which, so it may read them where they lie.
  kRevocable,
  // Until the peer has received them, or else its caller finds that out in some other way. Linux
  // may then keep the pages, and never copy them on this side.
  kUntilReceived,
};

class Link;

// Thrown by a link whose peer has hung up, whose socket has failed, or that got a corrupt frame.
struct LinkBroken {
  const Link* link;
};

class Link {
 public:
  // What a thread that is about to sleep waits for on this link.
  struct Wants {
    bool frame = false;
    bool room = false;

    bool operator==(const Wants&) const = default;
  };

  // Python owns the socket, and closes it only after the link is gone.
  Link(int socket, Traffic& traffic) : socket(socket), traffic_(traffic) {}
  Link(const Link&) = delete;
  virtual ~Link() = default;

  // Whether it can hold `window + 1` frames of this size. The extra one stands for the frame that
  // a step has received but cannot yet pass on.
  virtual bool fits(uint64_t bytes, uint32_t window) const = 0;

  // The header of the next frame, or null if none has arrived. The caller must check its length
  // before it takes the frame with receive() or borrow().
  virtual const Header* peek() = 0;
  // True once the whole frame is in `into`. Until then, call it again with the same spans.
  virtual bool receive(SpanList into, bool bypasses_cache = false) = 0;
  // Like receive(), but the frame may stay in the link's own memory until release(). It returns
  // null until the frame is whole, and uses `staging` only if it has to.
  virtual std::byte* borrow(std::byte* staging) = 0;
  virtual void release() = 0;

  // Whether another frame may be queued, by a sender that keeps `window` frames in flight.
  virtual bool has_room(uint32_t window) = 0;
  // Memory for the next frame, which commit() then queues.
  virtual std::byte* reserve(uint64_t bytes) = 0;
  virtual void commit(const Header& header) = 0;
  // Like reserve(), for the answer to a borrowed frame of the same length. It may overwrite that.
  virtual std::byte* reserve_answer(uint64_t bytes) { return reserve(bytes); }
  // Whether lend() saves a copy.
  virtual bool takes(Loan /*loan*/) const { return false; }
  virtual void lend(const Header& header, SpanList data, Loan /*loan*/ = Loan::kUntilFlushed) {
    send_copy(header, data);
  }
  // Copies whatever was lent and is still queued, so that its owner may free it.
  virtual void return_loans() {}
  // Pushes queued frames towards the peer. True once none is left on this side.
  virtual bool flush() = 0;

  // For a link that carries bytes one way, where an acknowledgement has no frame to ride on and
  // would delay the reader. Linux forgets it after a pause.
  virtual void delay_acknowledgements() {}

  // Returns the poll() events on `socket` that announce what is wanted. The caller must look for
  // work once more between this and sleeping, or it could miss what happened just before.
  virtual short prepare_to_sleep(Wants wants) = 0;
  virtual void wake(short /*events*/) {}

  void send_copy(const Header& header, SpanList data) {
    SpanCursor(data).read(reserve(header.bytes), header.bytes);
    commit(header);
  }

  const int socket;

 protected:
  Traffic& traffic_;
};

}  // namespace ringfold
