#include "links/splicer.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <cerrno>

namespace ringfold {
namespace {

constexpr int kPipeBytes = 1 << 20;

// splice has no MSG_NOSIGNAL, and a program may have asked to die of SIGPIPE.
ssize_t splice_quietly(int pipe, int socket, size_t bytes) {
  sigset_t broken_pipe, before;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
  const ssize_t sent = splice(pipe, nullptr, socket, nullptr, bytes, SPLICE_F_NONBLOCK);
  const int error = errno;
  const timespec at_once{};
  if (sent != static_cast<ssize_t>(bytes)) sigtimedwait(&broken_pipe, nullptr, &at_once);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = error;
  return sent;
}

}  // namespace

Splicer::~Splicer() {
  for (int end : pipe_) {
    if (end >= 0) close(end);
  }
}

ssize_t Splicer::send(int socket, std::span<const iovec> ranges) {
  if (piped_ == 0) {
    ssize_t taken = -1;
    if (pipe_[0] >= 0 || open_pipe()) {
      taken = vmsplice(pipe_[1], ranges.data(), ranges.size(), SPLICE_F_NONBLOCK);
    }
    is_usable_ = taken > 0;
    if (!is_usable_) return 0;
    piped_ = taken;
  }
  const ssize_t sent = splice_quietly(pipe_[0], socket, piped_);
  if (sent > 0) piped_ -= sent;
  if (sent < 0 && (errno == EINVAL || errno == ENOSYS || errno == EPERM)) {
    is_usable_ = false;
    return 0;
  }
  return sent;
}

bool Splicer::open_pipe() {
  return pipe2(pipe_, O_CLOEXEC | O_NONBLOCK) == 0 && fcntl(pipe_[1], F_SETPIPE_SZ, kPipeBytes) > 0;
}

}  // namespace ringfold
