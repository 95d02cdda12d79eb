#include "links/acceptor.h"

#include <sys/socket.h>

#include <cstring>

#include "core/threads.h"

namespace ringfold {
namespace {

// A port stays readable while no descriptor is free, so it is then only tried this often.
constexpr int kStarvedPauseMs = 50;
constexpr int kDeadlineCheckMs = 500;

}  // namespace

Acceptor::Acceptor(int port, Clock::duration timeout) : port_(port), timeout_(timeout) {
  thread_ = start_thread("ringfold-accept", [this] { serve(); });
}

void Acceptor::add_member(uint64_t id) {
  std::lock_guard lock(mutex_);
  members_.insert(id);
}

void Acceptor::remove_member(uint64_t id) {
  std::lock_guard lock(mutex_);
  members_.erase(id);
}

std::vector<int> Acceptor::take() {
  std::lock_guard lock(mutex_);
  ready_.clear();
  std::vector<int> sockets;
  for (Connection& each : connections_) {
    if (each.socket >= 0 && each.is_ready) sockets.push_back(each.socket.exchange(-1));
  }
  return sockets;
}

Clock::duration Acceptor::starved_for() const {
  std::lock_guard lock(mutex_);
  return starved_since_ ? Clock::now() - *starved_since_ : Clock::duration::zero();
}

void Acceptor::stop() {
  if (!thread_.joinable()) return;
  stop_.signal();
  thread_.join();
  disown();
}

void Acceptor::disown() {
  for (Connection& each : connections_) drop(each);
}

void Acceptor::serve() {
  std::vector<pollfd> watched;
  std::vector<Connection*> unread;
  std::unique_lock lock(mutex_);
  while (true) {
    watched = {stop_.watch(), {starved_since_ ? -1 : port_, POLLIN, 0}};
    unread.clear();
    for (Connection& each : connections_) {
      if (each.socket < 0 || each.is_ready) continue;
      watched.push_back({each.socket, POLLIN, 0});
      unread.push_back(&each);
    }
    const int timeout_ms = starved_since_   ? kStarvedPauseMs
                           : unread.empty() ? -1
                                            : kDeadlineCheckMs;
    lock.unlock();
    poll(watched.data(), watched.size(), timeout_ms);
    lock.lock();
    if (watched[0].revents) return;
    for (size_t i = 0; i < unread.size(); ++i) {
      if (watched[i + 2].revents) {
        read(*unread[i]);
      } else if (Clock::now() - unread[i]->since >= timeout_) {
        drop(*unread[i]);
      }
    }
    if (watched[1].revents || starved_since_) accept_one();
  }
}

void Acceptor::accept_one() {
  const int socket = accept4(port_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (socket < 0 && (errno == EMFILE || errno == ENFILE)) {
    if (!starved_since_) starved_since_ = Clock::now();
    return;
  }
  starved_since_.reset();
  if (socket < 0) return;
  Connection& connection = make_room();
  connection.is_ready = false;
  connection.since = Clock::now();
  connection.received = 0;
  connection.socket = socket;
  read(connection);
}

void Acceptor::read(Connection& connection) {
  auto& probe = connection.probe;
  const auto receive = [&](size_t bytes, int flags) {
    const ssize_t count = recv(connection.socket, probe.data() + connection.received, bytes, flags);
    if (count == 0 || (count < 0 && errno != EAGAIN)) drop(connection);
    return count > 0 ? static_cast<size_t>(count) : 0;
  };
  // The first byte tells a probe from a link, whose bytes must all be left for the handshake.
  if (connection.received == 0) {
    if (!receive(1, MSG_PEEK)) return;
    connection.is_ready = probe[0] != kProbeMagic[0];
    if (connection.is_ready) return ready_.signal();
  }
  connection.received += receive(probe.size() - connection.received, 0);
  if (connection.received < probe.size()) return;

  if (std::string_view(probe.data(), kProbeMagic.size()) == kProbeMagic) {
    uint64_t id;
    std::memcpy(&id, probe.data() + kProbeMagic.size(), sizeof id);
    // A process that has taken over a dead member's port must not answer in its place.
    Answer answer = Clock::now() < running_until_.load() ? kRunning : kBusy;
    if (!members_.contains(id)) answer = kRefused;
    send(connection.socket, &answer, sizeof answer, MSG_NOSIGNAL);
  }
  drop(connection);
}

// At either limit the oldest connection goes, so strays can keep out no new link.
Acceptor::Connection& Acceptor::make_room() {
  Connection *unused = nullptr, *oldest = nullptr, *oldest_unread = nullptr;
  size_t unread = 0;
  for (Connection& each : connections_) {
    if (each.socket < 0) {
      unused = &each;
      continue;
    }
    if (!oldest || each.since < oldest->since) oldest = &each;
    if (each.is_ready) continue;
    ++unread;
    if (!oldest_unread || each.since < oldest_unread->since) oldest_unread = &each;
  }
  Connection& room = *(unread >= kMostUnread ? oldest_unread : unused ? unused : oldest);
  drop(room);
  return room;
}

void Acceptor::drop(Connection& connection) {
  if (const int socket = connection.socket.exchange(-1); socket >= 0) close(socket);
}

}  // namespace ringfold
