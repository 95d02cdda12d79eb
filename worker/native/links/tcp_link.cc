// A link over a TCP socket: each frame is its header, and then its bytes.
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <deque>
#include <utility>

#include "links/links.h"
#include "links/splicer.h"

namespace ringfold {
namespace {

// A read for a header takes whatever follows it too, so a small frame costs one system call.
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

  const Header* peek() override {
    if (has_header_) return &header_;
    if (ahead_.size() < sizeof header_) {
      const size_t kept = ahead_.size();
      std::memmove(read_ahead_.data(), ahead_.data(), kept);
      ahead_ = Span(read_ahead_.data(), kept);
      const size_t got =
          checked_read(recv(socket, &read_ahead_[kept], read_ahead_.size() - kept, MSG_DONTWAIT));
      ahead_ = Span(read_ahead_.data(), kept + got);
      if (ahead_.size() < sizeof header_) return nullptr;
    }
    std::memcpy(&header_, ahead_.data(), sizeof header_);
    ahead_ = ahead_.subspan(sizeof header_);
    has_header_ = true;
    received_ = 0;
    return &header_;
  }

  bool receive(const Spans& into) override {
    if (!fill(into)) return false;
    release();
    return true;
  }

  std::byte* borrow(std::byte* staging) override {
    if (received_ == 0 && ahead_.size() >= header_.bytes) {
      received_ = header_.bytes;
      return std::exchange(ahead_, ahead_.subspan(header_.bytes)).data();
    }
    staging_.assign(1, Span(staging, header_.bytes));
    return fill(staging_) ? staging : nullptr;
  }

  void release() override { has_header_ = false; }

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
  void lend(const Header& header, const Spans& data, bool zero_copy) override {
    // Many short spans lie on small pages, which cost more to pin than to copy.
    const bool is_worth_it = header.bytes >= kSmallestSpliced && data.size() <= 2;
    queue_.push_back({header, data, {}, zero_copy && is_worth_it});
  }

  void return_loans() override {
    for (Frame& frame : queue_) {
      if (!frame.storage.empty() || frame.data.empty()) continue;
      frame.storage.resize(frame.header.bytes);
      SpanCursor(frame.data).read(frame.storage.data(), frame.storage.size());
      frame.data = {frame.storage};
    }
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
    if (result < 0 && errno != EAGAIN && errno != EINTR) throw LinkBroken{this};
    return std::max<ssize_t>(result, 0);
  }

  size_t checked_read(ssize_t result) {
    if (result == 0) throw LinkBroken{this};
    const size_t got = checked(result);
    count(traffic_.received, got);
    return got;
  }

  // Takes the frame's bytes from what was read ahead, and then from the socket.
  bool fill(const Spans& into) {
    if (received_ == 0) {
      received_ = std::min<size_t>(ahead_.size(), header_.bytes);
      SpanCursor(into).write(ahead_.data(), received_);
      ahead_ = ahead_.subspan(received_);
    }
    while (received_ < header_.bytes) {
      Ranges ranges(received_);
      for (Span span : into) ranges.add(span.data(), span.size());
      msghdr message = ranges.message();
      const size_t got = checked_read(recvmsg(socket, &message, MSG_DONTWAIT));
      received_ += got;
      if (got < ranges.total()) return false;
    }
    return true;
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
  bool has_header_ = false;
  size_t received_ = 0;  // Of the bytes that follow header_.
  Spans staging_;
  alignas(kCacheLine) std::array<std::byte, kReadAheadBytes> read_ahead_;
  Span ahead_{read_ahead_.data(), 0};  // What has been read from the socket, and not yet taken.

  std::deque<Frame> queue_;
  Splicer splicer_;
  size_t sent_ = 0;  // Of the first queued frame, with its header.
  std::vector<std::vector<std::byte>> spare_;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(int socket, Traffic& traffic) {
  return std::make_unique<TcpLink>(socket, traffic);
}

}  // namespace ringfold
