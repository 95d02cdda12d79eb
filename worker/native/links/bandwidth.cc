#include "links/bandwidth.h"

#include <sys/socket.h>

#include <algorithm>
#include <random>
#include <vector>

namespace ringfold {
namespace {

constexpr size_t kBufferBytes = 256 << 10;
constexpr int kPollMilliseconds = 5;

double per_second(uint64_t bytes, Clock::duration time) {
  return time.count() > 0 ? bytes / std::chrono::duration<double>(time).count() : 0;
}

}  // namespace

double measure_incoming_rate(std::span<const int> sockets, Clock::duration duration) {
  // Random bytes, since a tunnel may compress.
  std::vector<uint64_t> filler(kBufferBytes / sizeof(uint64_t)), sink(filler.size());
  std::ranges::generate(filler, std::mt19937_64());
  std::vector<pollfd> watched;
  for (int socket : sockets) watched.push_back({socket, POLLIN | POLLOUT, 0});

  const Clock::time_point start = Clock::now();
  Clock::time_point now = start, halfway = start;
  uint64_t received = 0, received_by_halfway = 0;
  for (bool has_ended = false; !has_ended && now - start < duration;) {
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
    now = Clock::now();
    if (now - start <= duration / 2) halfway = now, received_by_halfway = received;
  }
  // A lost packet can hold up the second half, and a peer that began earlier can end before it.
  const bool has_second_half = now - halfway >= duration / 4;
  return std::max(per_second(received, now - start),
                  has_second_half ? per_second(received - received_by_halfway, now - halfway) : 0);
}

}  // namespace ringfold
