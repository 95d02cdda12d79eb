#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "link.h"

namespace ringfold {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kControlBytes = 4096;

// What one end publishes. Each field has its own cache line, since each has its own readers.
struct End {
  alignas(kCacheLine) std::atomic<uint64_t> written;
  alignas(kCacheLine) std::atomic<uint64_t> consumed;
  alignas(kCacheLine) std::atomic<uint32_t> asleep;
};

struct Control {
  std::byte token[kCacheLine];  // Python's proof that both ends have the same segment.
  End ends[2];
};

static_assert(sizeof(Control) <= kControlBytes && sizeof(Header) <= kCacheLine);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

class SharedLink final : public Link {
 public:
  SharedLink(uint64_t key, int socket, Traffic& traffic, std::byte* memory, SegmentShape shape,
             bool side)
      : Link(key, socket, traffic),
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

  bool receive(const Header& expected, const Spans& into) override {
    std::byte* data = borrow(expected, nullptr);
    if (!data) return false;
    SpanCursor(into).write(data, expected.bytes);
    release();
    return true;
  }

  std::byte* borrow(const Header& expected, std::byte*) override {
    if (theirs_.written.load() == consumed_) {
      if (hung_up_) broken();
      return nullptr;
    }
    std::byte* frame = slot(!side_, consumed_);
    Header header;
    std::memcpy(&header, frame, sizeof header);
    check(header, expected);
    count(traffic_.received, sizeof header + header.bytes);
    return frame + kCacheLine;
  }

  void release() override { publish(mine_.consumed, ++consumed_); }

  bool has_room(uint32_t) override {
    if (written_ - known_consumed_ >= shape_.slots) known_consumed_ = theirs_.consumed.load();
    if (written_ - known_consumed_ < shape_.slots) return true;
    if (hung_up_) broken();
    return false;
  }

  std::byte* reserve(uint64_t) override { return slot(side_, written_) + kCacheLine; }

  SlotWriter* writer(bool from_cache) override {
    writers_[from_cache].begin_frame();
    return &writers_[from_cache];
  }

  void commit(const Header& header) override {
    std::memcpy(slot(side_, written_), &header, sizeof header);
    count(traffic_.sent, sizeof header + header.bytes);
    publish(mine_.written, ++written_);
  }

  short prepare_to_sleep(Wants wants) override {
    if (!wants.frame && !wants.room) return 0;
    mine_.asleep.store(1);
    return POLLIN;
  }

  void wake(short events) override {
    mine_.asleep.store(0, std::memory_order_relaxed);
    if (!events) return;
    char bells[256];
    ssize_t got = recv(socket, bells, sizeof bells, MSG_DONTWAIT);
    hung_up_ |= got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
  }

 private:
  std::byte* slot(bool writer, uint64_t frame) const {
    uint64_t index = writer * shape_.slots + frame % shape_.slots;
    return memory_ + kControlBytes + index * (kCacheLine + shape_.slot_bytes);
  }

  // Sequentially consistent, so either the sleeper sees the value or this end sees the sleeper.
  void publish(std::atomic<uint64_t>& counter, uint64_t value) {
    counter.store(value);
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
  SlotWriter writers_[2];  // Where a copy comes from changes its speed too.
  uint64_t written_ = 0;
  uint64_t consumed_ = 0;
  uint64_t known_consumed_ = 0;
  bool hung_up_ = false;
};

}  // namespace

uint64_t SegmentShape::bytes() const {
  return kControlBytes + 2 * slots * (kCacheLine + slot_bytes);
}

std::unique_ptr<Link> make_shared_link(uint64_t key, int socket, Traffic& traffic, int segment,
                                       SegmentShape shape, bool side) {
  void* memory = mmap(nullptr, shape.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, segment, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  madvise(memory, shape.bytes(), MADV_DONTFORK);
  return std::make_unique<SharedLink>(key, socket, traffic, static_cast<std::byte*>(memory), shape,
                                      side);
}

}  // namespace ringfold
