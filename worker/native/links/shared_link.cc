// A link through shared memory. The first cache line of a slot holds all that a small frame needs,
// so that it reaches the other core in one transfer.
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "links/links.h"

namespace ringfold {
namespace {

constexpr size_t kControlBytes = 4096;

// Frames are counted modulo 2^32, and only the differences between counts matter.
using Count = uint32_t;

// Heads lie two lines apart, since processors fetch lines in pairs.
struct alignas(2 * kCacheLine) SlotHead {
  std::atomic<Count> written;  // The count of frames up to this one. It is stored last.
  Count consumed;              // The writer's own, which spares the reader a look at End.
  Header header;
  // Slots trade their buffers in reserve_answer(). Zero is a slot's own, as it is at first.
  uint32_t buffer_plus_one;
  alignas(16) std::byte small_frame[16];
};

// What one end publishes. Each field has its own cache line, since each is read at other times.
struct End {
  alignas(kCacheLine) std::atomic<Count> consumed;
  alignas(kCacheLine) std::atomic<uint32_t> asleep;
};

struct Control {
  std::byte token[kCacheLine];  // Python's proof that both ends have the same segment.
  End ends[2];
};

static_assert(sizeof(Control) <= kControlBytes &&
              offsetof(SlotHead, small_frame) + sizeof SlotHead::small_frame == kCacheLine);
static_assert(std::atomic<Count>::is_always_lock_free);

class SharedLink final : public Link {
 public:
  SharedLink(int socket, Traffic& traffic, std::byte* memory, SegmentShape shape, bool side)
      : Link(socket, traffic),
        memory_(memory),
        shape_(shape),
        side_(side),
        mine_(reinterpret_cast<Control*>(memory)->ends[side]),
        theirs_(reinterpret_cast<Control*>(memory)->ends[!side]) {}

  ~SharedLink() override {
    // A forked child never had the mapping, and may have something else at its address.
    if (getpid() == mapped_by_) munmap(memory_, shape_.bytes());
  }

  bool fits(uint64_t bytes, uint32_t window) const override {
    return bytes <= shape_.slot_bytes && window < shape_.slots;
  }

  const Header* peek() override {
    if (has_header_) return &header_;
    const SlotHead& head = slot(!side_, read_slot_);
    if (head.written.load() != consumed_ + 1) {
      if (has_hung_up_) throw LinkBroken{this};
      return nullptr;
    }
    header_ = head.header;  // A copy, which the peer cannot change after it has been checked.
    if (header_.bytes > shape_.slot_bytes) throw LinkBroken{this};
    if (written_ - head.consumed < written_ - known_consumed_) known_consumed_ = head.consumed;
    has_header_ = true;
    return &header_;
  }

  bool receive(const Spans& into) override {
    SpanCursor(into).write(borrow(nullptr), header_.bytes);
    release();
    return true;
  }

  std::byte* borrow(std::byte*) override {
    return payload(slot(!side_, read_slot_), header_.bytes);
  }

  void release() override {
    count(traffic_.received, sizeof header_ + header_.bytes);
    has_header_ = false;
    if (++read_slot_ == shape_.slots) read_slot_ = 0;
    mine_.consumed.store(++consumed_);
    wake_peer();
  }

  bool has_room(uint32_t) override {
    if (written_ - known_consumed_ >= shape_.slots) known_consumed_ = theirs_.consumed.load();
    if (written_ - known_consumed_ < shape_.slots) return true;
    if (has_hung_up_) throw LinkBroken{this};
    return false;
  }

  std::byte* reserve(uint64_t bytes) override {
    // The peer polls the slot's first line, so that line is written in one go, by commit().
    return bytes <= sizeof small_frame_ ? small_frame_ : payload(slot(side_, write_slot_), bytes);
  }

  // The slots of the two frames trade buffers, so neither ring loses or gains one. This core has
  // just read the buffer's lines, and writing those is quicker than taking others from the peer.
  std::byte* reserve_answer(uint64_t bytes) override {
    if (bytes <= sizeof small_frame_) return small_frame_;
    SlotHead &incoming = slot(!side_, read_slot_), &outgoing = slot(side_, write_slot_);
    const uint32_t borrowed = buffer_of(incoming);
    incoming.buffer_plus_one = buffer_of(outgoing) + 1;
    outgoing.buffer_plus_one = borrowed + 1;
    return payload(outgoing, bytes);
  }

  void commit(const Header& header) override {
    SlotHead& head = slot(side_, write_slot_);
    head.consumed = consumed_;
    head.header = header;
    std::memcpy(head.small_frame, small_frame_, sizeof small_frame_);
    head.written.store(++written_, std::memory_order_release);
    if (++write_slot_ == shape_.slots) write_slot_ = 0;
    count(traffic_.sent, sizeof header + header.bytes);
    is_flushed_ = false;
  }

  bool flush() override {
    if (!is_flushed_) {
      std::atomic_thread_fence(std::memory_order_seq_cst);
      wake_peer();
    }
    return is_flushed_ = true;
  }

  short prepare_to_sleep(Wants wants) override {
    if (!wants.frame && !wants.room) return 0;
    mine_.asleep.store(1);
    return POLLIN;
  }

  void wake(short events) override {
    mine_.asleep.store(0, std::memory_order_relaxed);
    if (!events) return;
    char wakeups[256];
    const ssize_t got = recv(socket, wakeups, sizeof wakeups, MSG_DONTWAIT);
    has_hung_up_ |= got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
  }

 private:
  // After the control page come the heads of all slots, and then their buffers.
  SlotHead* heads() const { return reinterpret_cast<SlotHead*>(memory_ + kControlBytes); }
  SlotHead& slot(bool writer, uint32_t index) const {
    return heads()[writer * shape_.slots + index];
  }

  uint32_t buffer_of(const SlotHead& head) const {
    const uint32_t named = head.buffer_plus_one;
    if (named > 2 * shape_.slots) throw LinkBroken{this};
    return named ? named - 1 : &head - heads();
  }

  std::byte* payload(SlotHead& head, uint64_t bytes) const {
    if (bytes <= sizeof head.small_frame) return head.small_frame;
    return reinterpret_cast<std::byte*>(heads() + 2 * shape_.slots) +
           buffer_of(head) * shape_.slot_bytes;
  }

  // It follows a sequentially consistent store or fence. So either the peer sees what was stored
  // on its last look before sleeping, or this end sees that it sleeps.
  void wake_peer() {
    if (theirs_.asleep.load() && theirs_.asleep.exchange(0)) {
      send(socket, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }

  std::byte* const memory_;
  const SegmentShape shape_;
  const bool side_;
  const pid_t mapped_by_ = getpid();
  End& mine_;
  End& theirs_;

  Count written_ = 0;
  Count known_consumed_ = 0;  // By the peer, as far as this end has heard.
  uint32_t write_slot_ = 0;
  alignas(16) std::byte small_frame_[sizeof SlotHead::small_frame] = {};
  bool is_flushed_ = true;

  Count consumed_ = 0;
  uint32_t read_slot_ = 0;
  Header header_{};
  bool has_header_ = false;
  bool has_hung_up_ = false;
};

}  // namespace

uint64_t SegmentShape::bytes() const {
  return kControlBytes + 2 * slots * (sizeof(SlotHead) + slot_bytes);
}

std::unique_ptr<Link> make_shared_link(int socket, Traffic& traffic, int segment,
                                       SegmentShape shape, bool side) {
  if (lseek(segment, 0, SEEK_END) != static_cast<off_t>(shape.bytes())) {
    throw std::invalid_argument("the segment of shared memory has another size than its shape");
  }
  void* memory = mmap(nullptr, shape.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, segment, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  madvise(memory, shape.bytes(), MADV_DONTFORK);
  return std::make_unique<SharedLink>(socket, traffic, static_cast<std::byte*>(memory), shape,
                                      side);
}

}  // namespace ringfold
