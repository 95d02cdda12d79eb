// A stream carries bytes over a TCP socket, in the clear or under TLS. It knows nothing of frames.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <memory>
#include <span>

namespace ringfold {

// No call blocks. Each reports as readv and writev do on a non-blocking socket.
class Stream {
 public:
  // Python owns the socket.
  explicit Stream(int socket) : socket(socket) {}
  Stream(const Stream&) = delete;
  virtual ~Stream() = default;

  // If it fills less than the ranges, poll() announces whatever comes next. It fails with EBADMSG
  // for bytes that were changed on their way.
  virtual ssize_t read(std::span<iovec> ranges) = 0;
  // With `has_more`, the caller is about to write again.
  virtual ssize_t write(std::span<iovec> ranges, bool has_more) = 0;

  // Whether it has taken bytes that the socket has yet to take. Writing no ranges pushes them on.
  virtual bool has_backlog() const { return false; }

  // Whether splice() works. It may turn false after a splice() that took nothing.
  virtual bool can_splice() const { return false; }
  // Like write(), but the bytes must stay as they are until the peer has received them.
  virtual ssize_t splice(std::span<iovec> ranges) { return write(ranges, false); }

  const int socket;
};

std::shared_ptr<Stream> make_plain_stream(int socket);

}  // namespace ringfold
