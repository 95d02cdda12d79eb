// Sends pages by reference, which saves the sender's copy. The kernel reads them at some later
// time, so they must stay as they are until the peer has received them.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstddef>
#include <span>

namespace ringfold {

class Splicer {
 public:
  Splicer() = default;
  Splicer(const Splicer&) = delete;
  ~Splicer();

  // False once the system has refused, as some sandboxes do. Nothing is then left half sent.
  bool is_usable() const { return is_usable_; }
  // Like writev on a non-blocking socket. The next call must go on where this one stopped.
  ssize_t send(int socket, std::span<const iovec> ranges);

 private:
  bool open_pipe();

  int pipe_[2] = {-1, -1};
  size_t piped_ = 0;
  bool is_usable_ = true;
};

}  // namespace ringfold
