// A link carries frames both ways, in order. None of its calls blocks.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "spans.h"

namespace ringfold {

// Precedes every frame. The receiver knows what it must be, and uses nothing that differs.
struct Header {
  int64_t call;
  std::array<std::byte, 16> signature;
  uint64_t bytes;

  bool operator==(const Header&) const = default;
};

// Only the pump's owner writes these, and anyone may read them.
struct Traffic {
  std::atomic<uint64_t> sent = 0;
  std::atomic<uint64_t> received = 0;
  std::atomic<uint64_t> slept_ns = 0;
};

inline void count(std::atomic<uint64_t>& counter, uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

// Thrown by a link, and caught by the pump.
struct LinkFault {
  uint64_t key;
  bool is_mismatch;
};

class Link {
 public:
  struct Wants {
    bool frame = false;
    bool room = false;

    bool operator==(const Wants&) const = default;
  };

  // Python owns the socket, and closes it only after the link is gone.
  Link(uint64_t key, int socket, Traffic& traffic) : socket(socket), key_(key), traffic_(traffic) {}
  Link(const Link&) = delete;
  virtual ~Link() = default;

  // Whether it can carry frames of this size, `window` of them and one more at a time. The one
  // more stands for the frame that a step has received but cannot yet pass on.
  virtual bool fits(uint64_t bytes, uint32_t window) const = 0;

  // True once the whole frame is in `into`. Until then, call it again with the same arguments.
  virtual bool receive(const Header& expected, const Spans& into) = 0;
  // Like receive, but the frame may stay where it is until release(). Null until it is whole.
  virtual std::byte* borrow(const Header& expected, std::byte* staging) = 0;
  virtual void release() {}

  virtual bool has_room(uint32_t window) = 0;
  // Memory for the next frame, which commit() then queues.
  virtual std::byte* reserve(uint64_t bytes) = 0;
  virtual void commit(const Header& header) = 0;
  // What to fill that memory through, if not memcpy.
  virtual SlotWriter* writer(bool /*from_cache*/) { return nullptr; }
  // Whether lend() saves a copy.
  virtual bool takes_loans() const { return false; }
  // Queues bytes that stay as they are until the link is flushed, or even until they are received.
  virtual void lend(const Header& header, const Spans& data, bool /*until_received*/) {
    send_copy(header, data);
  }
  // True once nothing is queued on this side.
  virtual bool flush() { return true; }

  // The poll() events on `socket` that announce what is wanted. The pump looks once more between
  // this and sleeping, so nothing that happened before it can be missed.
  virtual short prepare_to_sleep(Wants wants) = 0;
  virtual void wake(short /*events*/) {}

  void send_copy(const Header& header, const Spans& data) {
    std::byte* to = reserve(header.bytes);
    SlotWriter* through = writer(false);
    for (Span span : data) {
      if (through) {
        through->copy(to, span.data(), span.size());
      } else {
        std::ranges::copy(span, to);
      }
      to += span.size();
    }
    commit(header);
  }

  const int socket;

 protected:
  [[noreturn]] void broken() const { throw LinkFault{key_, false}; }
  void check(const Header& received, const Header& expected) const {
    if (received != expected) throw LinkFault{key_, true};
  }

  const uint64_t key_;
  Traffic& traffic_;
};

std::unique_ptr<Link> make_tcp_link(uint64_t key, int socket, Traffic& traffic);

// The shape of a segment of shared memory: a queue of slots for each direction.
struct SegmentShape {
  uint32_t slots;
  uint64_t slot_bytes;

  uint64_t bytes() const;
};

// The two ends take opposite sides. The socket only wakes a sleeper, and shows a peer's death.
std::unique_ptr<Link> make_shared_link(uint64_t key, int socket, Traffic& traffic, int segment,
                                       SegmentShape shape, bool side);

}  // namespace ringfold
