// A link through shared memory. The first cache line of a slot holds all that a small frame needs,
// so that it reaches the other core in one transfer.
//
// A longer frame lies in a buffer, which its slot names. Writing lines that this core has just read
// is far quicker than taking others from the peer's cache. So a reader that also sends keeps the
// buffer for its own next frame, and gives the writer an idle one in exchange.
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <system_error>
#include <utility>

#include "links/links.h"
#include "links/peer_memory.h"

namespace ringfold {
namespace {

constexpr size_t kControlBytes = 4096;
// For a shorter frame, fetching the number of the exchanged buffer would cost more than it saves.
constexpr size_t kSmallestExchanged = 1 << 10;
// The last frame of a lent piece may be shorter, and a system call then costs more than a copy.
constexpr size_t kSmallestLent = 16 << 10;

// Frames are counted modulo 2^32, and only the differences between counts matter.
using Count = uint32_t;

// Heads lie two lines apart, since processors fetch lines in pairs.
struct alignas(2 * kCacheLine) SlotHead {
  static constexpr uint32_t kInHead = UINT32_MAX, kLent = UINT32_MAX - 1;

  std::atomic<Count> written;  // The count of frames up to this one. It is stored last.
  Count consumed;              // The writer's own, which spares the reader a look at End.
  Header header;
  // Where the bytes are. The reader may replace a buffer with the one that it gives in exchange.
  std::atomic<uint32_t> buffer;
  alignas(16) std::array<std::byte, 16> small_frame;  // For a loan, it holds the address.
};

// What one end publishes. Each field has its own cache line, since each is read at other times.
struct End {
  alignas(kCacheLine) std::atomic<Count> consumed;
  alignas(kCacheLine) std::atomic<uint32_t> asleep;
  std::atomic<uint32_t> has_closed;  // A writer looks at these two together.
  alignas(kCacheLine) Lender lender;
  std::atomic<uint32_t> borrows;  // Whether it has been able to read the other end's memory.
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
  SharedLink(int socket, Traffic& traffic, std::byte* memory, SegmentShape shape, bool side,
             bool may_borrow)
      : Link(socket, traffic),
        memory_(memory),
        shape_(shape),
        side_(side),
        mine_(reinterpret_cast<Control*>(memory)->ends[side]),
        theirs_(reinterpret_cast<Control*>(memory)->ends[!side]),
        is_yet_to_try_borrowing_(may_borrow) {
    mine_.lender = token_.lender();
    for (uint32_t i = 0; i < shape.slots; ++i) idle_.push_back(side * shape.slots + i);
  }

  ~SharedLink() override {
    // A forked child never had the mapping, and may have something else at its address.
    if (getpid() != mapped_by_) return;
    mine_.has_closed = 1;
    munmap(memory_, shape_.bytes());
  }

  bool fits(uint64_t bytes, uint32_t window) const override {
    return bytes <= shape_.slot_bytes && window < shape_.slots;
  }

  const Header* peek() override {
    if (incoming_) return &header_;
    SlotHead& head = slot(!side_, read_slot_);
    if (head.written.load() != consumed_ + 1) {
      if (has_hung_up_) throw LinkBroken{this};
      return nullptr;
    }
    // These are copies, which the peer cannot change after they have been checked.
    header_ = head.header;
    borrowed_ = head.buffer.load(std::memory_order_relaxed);
    const bool is_in_head = borrowed_ == SlotHead::kInHead;
    require(header_.bytes <= (is_in_head ? head.small_frame.size() : shape_.slot_bytes));
    require(is_in_head || is_buffer(borrowed_) || (borrowed_ == SlotHead::kLent && lender_));
    if (written_ - head.consumed < written_ - known_consumed_) known_consumed_ = head.consumed;
    if (std::exchange(is_yet_to_try_borrowing_, false)) try_borrowing();
    incoming_ = &head;
    return &header_;
  }

  bool receive(SpanList into, bool bypasses_cache) override {
    if (borrowed_ == SlotHead::kLent && into.size() <= kMostBorrowingSpans) {
      read_lent(into);
    } else {
      std::byte* spare = borrowed_ == SlotHead::kLent ? staging_.take(header_.bytes) : nullptr;
      SpanCursor(into, bypasses_cache).write(borrow(spare), header_.bytes);
    }
    release();
    return true;
  }

  std::byte* borrow(std::byte* staging) override {
    if (borrowed_ == SlotHead::kInHead) return incoming_->small_frame.data();
    if (borrowed_ != SlotHead::kLent) return buffer(borrowed_);
    const Span whole(staging, header_.bytes);
    read_lent({&whole, 1});
    return staging;
  }

  void release() override {
    count(traffic_.received, sizeof header_ + header_.bytes);
    if (cold_ > 0) exchange_borrowed();
    incoming_ = nullptr;
    if (++read_slot_ == shape_.slots) read_slot_ = 0;
    mine_.consumed.store(++consumed_);
    wake_peer();
  }

  bool has_room(uint32_t) override {
    // An evicted worker must not finish a small call from frames that the others left behind.
    require(!theirs_.has_closed.load(std::memory_order_relaxed));
    if (written_ - known_consumed_ >= shape_.slots) known_consumed_ = theirs_.consumed.load();
    if (written_ - known_consumed_ < shape_.slots) return true;
    if (has_hung_up_) throw LinkBroken{this};
    return false;
  }

  std::byte* reserve(uint64_t bytes) override {
    // The peer polls the slot's first line, so that line is written in one go, by commit().
    reserved_ = SlotHead::kInHead;
    if (bytes <= small_frame_.size()) return small_frame_.data();
    if (idle_.empty()) take_back_buffers();
    require(!idle_.empty());
    reserved_ = idle_.back();
    idle_.pop_back();
    cold_ = std::min(cold_ + 1, shape_.slots);
    return buffer(reserved_);
  }

  std::byte* reserve_answer(uint64_t bytes) override {
    exchange_borrowed();
    return reserve(bytes);
  }

  void commit(const Header& header) override {
    if (written_ - taken_back_ == shape_.slots) take_back_buffers();
    SlotHead& head = slot(side_, write_slot_);
    head.consumed = consumed_;
    head.header = header;
    head.buffer.store(reserved_, std::memory_order_relaxed);
    head.small_frame = small_frame_;
    head.written.store(++written_, std::memory_order_release);
    sent_[write_slot_] = {reserved_, header.bytes};
    if (++write_slot_ == shape_.slots) write_slot_ = 0;
    count(traffic_.sent, sizeof header + header.bytes);
    is_flushed_ = false;
  }

  bool takes(Loan loan) const override {
    return loan == Loan::kRevocable && theirs_.borrows.load(std::memory_order_relaxed);
  }

  void lend(const Header& header, SpanList data, Loan loan) override {
    if (header.bytes < kSmallestLent || data.size() > 1 || !takes(loan)) {
      return send_copy(header, data);
    }
    const auto address = reinterpret_cast<uint64_t>(data.front().data());
    std::memcpy(small_frame_.data(), &address, sizeof address);
    reserved_ = SlotHead::kLent;
    commit(header);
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
  struct Sent {
    uint32_t buffer;
    uint32_t bytes;
  };

  // After the control page come the heads of all slots, and then their buffers.
  SlotHead* heads() const { return reinterpret_cast<SlotHead*>(memory_ + kControlBytes); }
  SlotHead& slot(bool writer, uint32_t index) const {
    return heads()[writer * shape_.slots + index];
  }
  bool is_buffer(uint32_t number) const { return number < 2 * shape_.slots; }
  std::byte* buffer(uint32_t number) const {
    return reinterpret_cast<std::byte*>(heads() + 2 * shape_.slots) + number * shape_.slot_bytes;
  }

  // For a peer that breaks the protocol.
  void require(bool condition) const {
    if (!condition) throw LinkBroken{this};
  }

  // Makes the frame's buffer this end's next, so neither end loses or gains one.
  void exchange_borrowed() {
    if (!is_buffer(borrowed_) || header_.bytes < kSmallestExchanged) return;
    if (idle_.empty()) take_back_buffers();
    if (idle_.empty()) return;
    incoming_->buffer.store(idle_.front(), std::memory_order_relaxed);
    idle_.erase(idle_.begin());
    idle_.push_back(std::exchange(borrowed_, SlotHead::kInHead));
    cold_ -= cold_ > 0;
  }

  // Those of the frames that the peer is known to have consumed.
  void take_back_buffers() {
    for (; written_ - taken_back_ > written_ - known_consumed_; ++taken_back_) {
      auto [number, bytes] = sent_[take_back_slot_];
      if (is_buffer(number) && bytes >= kSmallestExchanged) {
        number = slot(side_, take_back_slot_).buffer.load(std::memory_order_relaxed);
        require(is_buffer(number));
      }
      if (is_buffer(number)) idle_.insert(idle_.begin(), number);
      if (++take_back_slot_ == shape_.slots) take_back_slot_ = 0;
    }
  }

  // The peer has written a frame, so it has said who it is.
  void try_borrowing() {
    const Lender lender = theirs_.lender;
    if (!read_loan(lender, 0, {})) return;
    lender_ = lender;
    mine_.borrows = 1;
  }

  void read_lent(SpanList into) {
    uint64_t address;
    std::memcpy(&address, incoming_->small_frame.data(), sizeof address);
    require(read_loan(*lender_, address, into));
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
  Count taken_back_ = 0;
  uint32_t write_slot_ = 0;
  uint32_t take_back_slot_ = 0;
  std::vector<Sent> sent_ = std::vector<Sent>(shape_.slots);
  std::vector<uint32_t> idle_;  // This end's buffers. The last is likeliest to be in its cache.
  uint32_t cold_ = 0;           // How many it has sent since it last exchanged as many.
  uint32_t reserved_ = SlotHead::kInHead;
  alignas(16) decltype(SlotHead::small_frame) small_frame_ = {};
  bool is_flushed_ = true;
  LoanToken token_;

  Count consumed_ = 0;
  uint32_t read_slot_ = 0;
  SlotHead* incoming_ = nullptr;  // From peek() to release().
  Header header_{};
  uint32_t borrowed_ = SlotHead::kInHead;
  bool has_hung_up_ = false;
  bool is_yet_to_try_borrowing_;
  std::optional<Lender> lender_;
  Arena staging_;
};

}  // namespace

uint64_t SegmentShape::bytes() const {
  return kControlBytes + 2 * slots * (sizeof(SlotHead) + slot_bytes);
}

std::unique_ptr<Link> make_shared_link(int socket, Traffic& traffic, int segment,
                                       SegmentShape shape, bool side) {
  struct stat file;
  if (fstat(segment, &file) != 0 || file.st_size != static_cast<off_t>(shape.bytes())) {
    throw std::invalid_argument("the segment of shared memory has another size than its shape");
  }
  void* memory = mmap(nullptr, shape.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, segment, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  madvise(memory, shape.bytes(), MADV_DONTFORK);
  // Another user's worker must not get this one to read a process that it cannot read itself.
  const bool may_borrow = file.st_uid == geteuid();
  return std::make_unique<SharedLink>(socket, traffic, static_cast<std::byte*>(memory), shape, side,
                                      may_borrow);
}

}  // namespace ringfold
