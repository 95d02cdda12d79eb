// A link over a stream: each frame is its header, perhaps its checksums, and then its bytes.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <cerrno>
#include <deque>
#include <utility>

#include "links/crc32c.h"
#include "links/links.h"

namespace ringfold {
namespace {

// A read for a header takes whatever follows it too, so a small frame costs one system call.
constexpr size_t kReadAheadBytes = 16 << 10;
constexpr size_t kSmallestSpliced = 64 << 10;
constexpr size_t kShortestPinned = 16 << 10;

// What precedes a frame's bytes. A link that is not checked sends only `header`.
struct Prefix {
  Header header;
  uint32_t bytes_crc;
  // Of the fields above. It is checked at once, since a wrong length would be waited for, and a
  // wrong signature would blame the caller.
  uint32_t own_crc;

  uint32_t compute_own_crc() const {
    return crc32c(std::as_bytes(std::span(this, 1)).first(offsetof(Prefix, own_crc)));
  }
};

uint32_t crc_of(SpanList spans) {
  uint32_t crc = 0;
  for (Span span : spans) crc = crc32c(span, crc);
  return crc;
}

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
  void add(SpanList data) {
    for (Span span : data) add(span.data(), span.size());
  }

  std::span<iovec> all() { return {ranges_.data(), count_}; }
  size_t total() const { return total_; }

 private:
  std::array<iovec, 512> ranges_;
  size_t count_ = 0;
  size_t total_ = 0;
  size_t skip_;
};

class TcpLink final : public Link {
 public:
  TcpLink(std::shared_ptr<Stream> stream, Traffic& traffic, bool is_checked)
      : Link(stream->socket, traffic),
        stream_(std::move(stream)),
        is_checked_(is_checked),
        prefix_bytes_(is_checked ? sizeof(Prefix) : sizeof(Header)) {}

  bool fits(uint64_t, uint32_t) const override { return true; }

  const Header* peek() override {
    if (has_header_) return &incoming_.header;
    if (ahead_.size() < prefix_bytes_) {
      const size_t kept = ahead_.size();
      std::memmove(read_ahead_.data(), ahead_.data(), kept);
      ahead_ = Span(read_ahead_.data(), kept);
      iovec room{&read_ahead_[kept], read_ahead_.size() - kept};
      ahead_ = Span(read_ahead_.data(), kept + read({&room, 1}));
      if (ahead_.size() < prefix_bytes_) return nullptr;
    }
    std::memcpy(&incoming_, ahead_.data(), prefix_bytes_);
    if (is_checked_) require_intact(incoming_.compute_own_crc() == incoming_.own_crc);
    ahead_ = ahead_.subspan(prefix_bytes_);
    has_header_ = true;
    received_ = 0;
    return &incoming_.header;
  }

  bool receive(SpanList into, bool) override {
    if (!fill(into)) return false;
    release();
    return true;
  }

  std::byte* borrow(std::byte* staging) override {
    const size_t bytes = incoming_.header.bytes;
    if (received_ == 0 && ahead_.size() >= bytes) {
      if (is_checked_) require_intact(crc32c(ahead_.first(bytes)) == incoming_.bytes_crc);
      received_ = bytes;
      return std::exchange(ahead_, ahead_.subspan(bytes)).data();
    }
    const Span whole(staging, bytes);
    return fill({&whole, 1}) ? staging : nullptr;
  }

  void release() override { has_header_ = false; }

  bool has_room(uint32_t window) override { return queue_.size() <= window; }

  std::byte* reserve(uint64_t bytes) override {
    if (spare_.empty()) spare_.emplace_back();
    if (spare_.back().size() < bytes) spare_.back().resize(bytes);
    return spare_.back().data();
  }

  void commit(const Header& header) override {
    enqueue({{header, 0, 0}, {Span(spare_.back().data(), header.bytes)}, std::move(spare_.back())});
    spare_.pop_back();
  }

  bool takes(Loan) const override { return true; }
  void lend(const Header& header, SpanList data, Loan loan) override {
    // Short spans cost more to pin than to copy.
    const bool is_worth_it =
        header.bytes >= std::max(kSmallestSpliced, data.size() * kShortestPinned);
    enqueue({{header, 0, 0},
             {data.begin(), data.end()},
             {},
             loan == Loan::kUntilReceived && is_worth_it});
  }

  void return_loans() override {
    for (Frame& frame : queue_) {
      if (!frame.storage.empty() || frame.data.empty()) continue;
      frame.storage.resize(frame.prefix.header.bytes);
      SpanCursor(frame.data).read(frame.storage.data(), frame.storage.size());
      frame.data = {frame.storage};
    }
  }

  bool flush() override {
    while (!is_flushed()) {
      const bool splices = !queue_.empty() && is_spliced(queue_.front()) && sent_ >= prefix_bytes_;
      const size_t wrote = checked(splices ? splice_first_frame() : send_copies());
      count(traffic_.sent, wrote);
      retire(wrote);
      if (wrote == 0 && (!splices || stream_->can_splice())) return is_flushed();
    }
    return true;
  }

  void delay_acknowledgements() override {
    const int is_quick = 0;
    setsockopt(socket, IPPROTO_TCP, TCP_QUICKACK, &is_quick, sizeof is_quick);
  }

  short prepare_to_sleep(Wants wants) override {
    return (wants.frame ? POLLIN : 0) | (is_flushed() ? 0 : POLLOUT);
  }

 private:
  struct Frame {
    Prefix prefix;
    Spans data;
    std::vector<std::byte> storage;
    bool may_splice = false;
  };

  bool is_flushed() const { return queue_.empty() && !stream_->has_backlog(); }
  bool is_spliced(const Frame& frame) const { return frame.may_splice && stream_->can_splice(); }

  void enqueue(Frame frame) {
    if (is_checked_) {
      frame.prefix.bytes_crc = crc_of(frame.data);
      frame.prefix.own_crc = frame.prefix.compute_own_crc();
    }
    queue_.push_back(std::move(frame));
  }

  // All that is queued, up to the data of the first frame that is spliced.
  ssize_t send_copies() {
    Ranges ranges(sent_);
    for (Frame& frame : queue_) {
      ranges.add(&frame.prefix, prefix_bytes_);
      if (is_spliced(frame)) return stream_->write(ranges.all(), /*has_more=*/true);
      ranges.add(frame.data);
    }
    return stream_->write(ranges.all(), /*has_more=*/false);
  }

  ssize_t splice_first_frame() {
    Ranges ranges(sent_ - prefix_bytes_);
    ranges.add(queue_.front().data);
    return stream_->splice(ranges.all());
  }

  size_t checked(ssize_t result) const {
    if (result < 0 && errno != EAGAIN && errno != EINTR) throw LinkBroken{this};
    return std::max<ssize_t>(result, 0);
  }

  void require_intact(bool is_intact) {
    if (is_intact) return;
    count(traffic_.corrupt_frames, 1);
    throw LinkBroken{this};
  }

  size_t read(std::span<iovec> ranges) {
    const ssize_t result = stream_->read(ranges);
    if (result == 0) throw LinkBroken{this};
    require_intact(result > 0 || errno != EBADMSG);
    const size_t got = checked(result);
    count(traffic_.received, got);
    return got;
  }

  // Takes the frame's bytes from what was read ahead, and then from the stream.
  bool fill(SpanList into) {
    const size_t bytes = incoming_.header.bytes;
    if (received_ == 0) {
      received_ = std::min(ahead_.size(), bytes);
      SpanCursor(into).write(ahead_.data(), received_);
      ahead_ = ahead_.subspan(received_);
    }
    while (received_ < bytes) {
      Ranges ranges(received_);
      ranges.add(into);
      const size_t got = read(ranges.all());
      received_ += got;
      if (got < ranges.total()) return false;
    }
    if (is_checked_) require_intact(crc_of(into) == incoming_.bytes_crc);
    return true;
  }

  void retire(size_t wrote) {
    sent_ += wrote;
    while (!queue_.empty() && sent_ >= prefix_bytes_ + queue_.front().prefix.header.bytes) {
      Frame& frame = queue_.front();
      sent_ -= prefix_bytes_ + frame.prefix.header.bytes;
      if (!frame.storage.empty()) spare_.push_back(std::move(frame.storage));
      queue_.pop_front();
    }
  }

  const std::shared_ptr<Stream> stream_;
  const bool is_checked_;
  const size_t prefix_bytes_;

  Prefix incoming_{};
  bool has_header_ = false;
  size_t received_ = 0;  // Of the bytes that follow incoming_.
  alignas(kCacheLine) std::array<std::byte, kReadAheadBytes> read_ahead_;
  Span ahead_{read_ahead_.data(), 0};  // What has been read from the stream, and not yet taken.

  std::deque<Frame> queue_;
  size_t sent_ = 0;  // Of the first queued frame, with its prefix.
  std::vector<std::vector<std::byte>> spare_;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(std::shared_ptr<Stream> stream, Traffic& traffic,
                                    bool is_checked) {
  return std::make_unique<TcpLink>(std::move(stream), traffic, is_checked);
}

}  // namespace ringfold
