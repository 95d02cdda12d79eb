#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <deque>

#include "link.h"
#include "splicer.h"

namespace ringfold {
namespace {

// A read for a small frame takes whatever follows it too, which saves a system call a frame.
constexpr size_t kReadAheadBytes = 16 << 10;
constexpr size_t kSmallestSpliced = 64 << 10;

// The ranges of one system call, leaving out the bytes that earlier calls have moved.
class Ranges {
 public:
  explicit Ranges(size_t skip) : skip_(skip) {}

  void add(void* data, size_t bytes) {
    size_t skipped = std::min(skip_, bytes);
    skip_ -= skipped;
    if (skipped == bytes || count_ == ranges_.size()) return;
    ranges_[count_++] = {static_cast<std::byte*>(data) + skipped, bytes - skipped};
    total_ += bytes - skipped;
  }
  void add(Header& header, const Spans& data) {
    add(&header, sizeof header);
    for (Span span : data) add(span.data(), span.size());
  }

  std::span<iovec> all() { return {ranges_.data(), count_}; }
  size_t total() const { return total_; }
  msghdr message() {
    msghdr message{};
    message.msg_iov = ranges_.data();
    message.msg_iovlen = count_;
    return message;
  }

 private:
  std::array<iovec, 512> ranges_;
  size_t count_ = 0;
  size_t total_ = 0;
  size_t skip_;
};

class TcpLink final : public Link {
 public:
  using Link::Link;

  bool fits(uint64_t, uint32_t) const override { return true; }

  bool receive(const Header& expected, const Spans& into) override {
    const size_t frame_bytes = sizeof(Header) + expected.bytes;
    while (received_ < frame_bytes) {
      Ranges ranges(received_);
      ranges.add(header_, into);
      size_t wanted = ranges.total();
      bool was_buffered = !ahead_.empty();
      size_t got = was_buffered ? take_read_ahead(ranges) : read(ranges, frame_bytes);
      received_ += got;
      if (received_ >= sizeof(Header)) check(header_, expected);
      if (got < wanted && !was_buffered) return false;
    }
    received_ = 0;
    return true;
  }

  std::byte* borrow(const Header& expected, std::byte* staging) override {
    staging_.assign(1, Span(staging, expected.bytes));
    return receive(expected, staging_) ? staging : nullptr;
  }

  bool has_room(uint32_t window) override { return queue_.size() <= window; }

  std::byte* reserve(uint64_t bytes) override {
    if (spare_.empty()) spare_.emplace_back();
    if (spare_.back().size() < bytes) spare_.back().resize(bytes);
    return spare_.back().data();
  }

  void commit(const Header& header) override {
    queue_.push_back(
        {header, {Span(spare_.back().data(), header.bytes)}, std::move(spare_.back())});
    spare_.pop_back();
  }

  bool takes_loans() const override { return true; }
  void lend(const Header& header, const Spans& data, bool until_received) override {
    // Many short spans lie on small pages, which cost more to pin than to copy.
    const bool is_worth_it = header.bytes >= kSmallestSpliced && data.size() <= 2;
    queue_.push_back({header, data, {}, until_received && is_worth_it});
  }

  bool flush() override {
    while (!queue_.empty()) {
      const bool splices = is_spliced(queue_.front()) && sent_ >= sizeof(Header);
      const size_t wrote = checked(splices ? splice_first_frame() : send_copies());
      count(traffic_.sent, wrote);
      retire(wrote);
      if (wrote == 0 && (!splices || splicer_.is_usable())) return false;
    }
    return true;
  }

  short prepare_to_sleep(Wants wants) override {
    return (wants.frame ? POLLIN : 0) | (queue_.empty() ? 0 : POLLOUT);
  }

 private:
  struct Frame {
    Header header;
    Spans data;
    std::vector<std::byte> storage;
    bool may_splice = false;
  };

  bool is_spliced(const Frame& frame) const { return frame.may_splice && splicer_.is_usable(); }

  // All that is queued, up to the data of the first frame that is spliced.
  ssize_t send_copies() {
    Ranges ranges(sent_);
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    for (Frame& frame : queue_) {
      if (is_spliced(frame)) {
        ranges.add(&frame.header, sizeof frame.header);
        flags |= MSG_MORE;
        break;
      }
      ranges.add(frame.header, frame.data);
    }
    msghdr message = ranges.message();
    return sendmsg(socket, &message, flags);
  }

  ssize_t splice_first_frame() {
    Ranges ranges(sent_);
    ranges.add(queue_.front().header, queue_.front().data);
    return splicer_.send(socket, ranges.all());
  }

  size_t checked(ssize_t result) const {
    if (result < 0 && errno != EAGAIN && errno != EINTR) broken();
    return std::max<ssize_t>(result, 0);
  }

  size_t read(Ranges& ranges, size_t frame_bytes) {
    size_t wanted = ranges.total();
    if (frame_bytes < kReadAheadBytes) ranges.add(read_ahead_.data(), read_ahead_.size());
    msghdr message = ranges.message();
    ssize_t result = recvmsg(socket, &message, MSG_DONTWAIT);
    if (result == 0) broken();
    size_t got = checked(result);
    count(traffic_.received, got);
    if (got > wanted) ahead_ = Span(read_ahead_.data(), got - wanted);
    return std::min(got, wanted);
  }

  size_t take_read_ahead(Ranges& ranges) {
    size_t got = 0;
    for (const iovec& range : ranges.all()) {
      size_t bytes = std::min(range.iov_len, ahead_.size());
      std::memcpy(range.iov_base, ahead_.data(), bytes);
      ahead_ = ahead_.subspan(bytes);
      got += bytes;
    }
    return got;
  }

  void retire(size_t wrote) {
    sent_ += wrote;
    while (!queue_.empty() && sent_ >= sizeof(Header) + queue_.front().header.bytes) {
      Frame& frame = queue_.front();
      sent_ -= sizeof(Header) + frame.header.bytes;
      if (!frame.storage.empty()) spare_.push_back(std::move(frame.storage));
      queue_.pop_front();
    }
  }

  Header header_{};
  size_t received_ = 0;  // Of the incoming frame, with its header.
  Spans staging_;
  std::array<std::byte, kReadAheadBytes> read_ahead_;
  Span ahead_;

  std::deque<Frame> queue_;
  Splicer splicer_;
  size_t sent_ = 0;  // Of the first queued frame, with its header.
  std::vector<std::vector<std::byte>> spare_;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(uint64_t key, int socket, Traffic& traffic) {
  return std::make_unique<TcpLink>(key, socket, traffic);
}

}  // namespace ringfold
