#include <sys/socket.h>

#include "links/splicer.h"
#include "links/stream.h"

namespace ringfold {
namespace {

msghdr message_of(std::span<iovec> ranges) {
  msghdr message{};
  message.msg_iov = ranges.data();
  message.msg_iovlen = ranges.size();
  return message;
}

class PlainStream final : public Stream {
 public:
  using Stream::Stream;

  ssize_t read(std::span<iovec> ranges) override {
    // A waiting thread polls with one range, for which recv is the cheaper call.
    if (ranges.size() == 1) {
      return recv(socket, ranges[0].iov_base, ranges[0].iov_len, MSG_DONTWAIT);
    }
    msghdr message = message_of(ranges);
    return recvmsg(socket, &message, MSG_DONTWAIT);
  }

  ssize_t write(std::span<iovec> ranges, bool has_more) override {
    const msghdr message = message_of(ranges);
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL | (has_more ? MSG_MORE : 0));
  }

  bool can_splice() const override { return splicer_.is_usable(); }
  ssize_t splice(std::span<iovec> ranges) override { return splicer_.send(socket, ranges); }

 private:
  Splicer splicer_;
};

}  // namespace

std::shared_ptr<Stream> make_plain_stream(int socket) {
  return std::make_shared<PlainStream>(socket);
}

}  // namespace ringfold
