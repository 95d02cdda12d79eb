#include "links/bandwidth.h"

#include <sys/socket.h>

#include <algorithm>
#include <random>
#include <vector>

namespace ringfold {
namespace {

constexpr size_t kBufferBytes = 256 << 10;
// Fewer come in too few packets to give a rate.
constexpr uint64_t kEnoughBytes = 1 << 20;
constexpr int kPollMilliseconds = 5;

struct Progress {
  Clock::duration time{};
  uint64_t bytes = 0;
};

double rate_between(Progress from, Progress to) {
  const double seconds = std::chrono::duration<double>(to.time - from.time).count();
  return seconds > 0 ? (to.bytes - from.bytes) / seconds : 0;
}

}  // namespace

double measure_incoming_rate(std::span<const int> sockets, Clock::duration shortest,
                             Clock::duration longest) {
  // Random bytes, since a tunnel may compress.
  std::vector<uint64_t> filler(kBufferBytes / sizeof(uint64_t)), sink(filler.size());
  std::ranges::generate(filler, std::mt19937_64());
  std::vector<pollfd> watched;
  for (int socket : sockets) watched.push_back({socket, POLLIN | POLLOUT, 0});

  const Clock::time_point start = Clock::now();
  std::vector<Progress> history(1);
  uint64_t received = 0;
  for (bool has_ended = false; !has_ended;) {
    poll(watched.data(), watched.size(), kPollMilliseconds);
    for (const pollfd& each : watched) {
      if (each.revents & POLLOUT) {
        send(each.fd, filler.data(), kBufferBytes, MSG_DONTWAIT | MSG_NOSIGNAL);
      }
      if (each.revents & POLLIN) {
        const ssize_t got = recv(each.fd, sink.data(), kBufferBytes, MSG_DONTWAIT);
        received += std::max<ssize_t>(got, 0);
        has_ended |= got == 0;
      }
      has_ended |= each.revents & (POLLERR | POLLHUP);
    }
    history.push_back({Clock::now() - start, received});
    has_ended |= history.back().time >= (received < kEnoughBytes ? longest : shortest);
  }
  const Progress end = history.back();
  const Progress halfway =
      *(std::ranges::upper_bound(history, end.time / 2, {}, &Progress::time) - 1);
  // A lost packet can hold up the second half.
  return std::max(rate_between({}, end), rate_between(halfway, end));
}

}  // namespace ringfold
