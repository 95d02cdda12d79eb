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
// A silence of this fraction of the shortest measurement is a stall: several round trips, at least.
constexpr int kStallsInShortest = 4;

struct Progress {
  Clock::duration time{};
  uint64_t bytes = 0;
};

double rate_between(Progress from, Progress to) {
  const double seconds = std::chrono::duration<double>(to.time - from.time).count();
  return seconds > 0 ? (to.bytes - from.bytes) / seconds : 0;
}

double rate_in_second_half(const std::vector<Progress>& history, Clock::duration from) {
  const Clock::duration halfway = (from + history.back().time) / 2;
  return rate_between(*(std::ranges::upper_bound(history, halfway, {}, &Progress::time) - 1),
                      history.back());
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
  // A busy host or a lost packet stalls even the fastest link, so a stall starts the count again.
  Progress flowing_since, latest_arrival;
  bool is_enough = false;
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
    const Progress now{Clock::now() - start, received};
    history.push_back(now);
    if (now.time - latest_arrival.time > shortest / kStallsInShortest) flowing_since = now;
    if (received > latest_arrival.bytes) latest_arrival = now;
    is_enough = received - flowing_since.bytes >= kEnoughBytes;
    has_ended |= now.time >= longest || (is_enough && now.time - flowing_since.time >= shortest);
  }
  // If this end started late, its first reads found bytes that had been arriving for long, and the
  // peer may already have finished. A moment's reading says nothing of the link.
  const Progress first = history[1], end = history.back();
  if (end.time - first.time < shortest / 2) return 0;
  const bool has_flowed = is_enough && end.time - flowing_since.time >= shortest / 2;
  return std::max(rate_between(first, end),
                  rate_in_second_half(history, has_flowed ? flowing_since.time : first.time));
}

}  // namespace ringfold
