// The thread behind a worker's data port. It answers probes, and passes every other connection on.
//
// It needs no GIL. That lets peers tell a worker whose Python threads cannot run from one that is
// frozen or cut off. A probe is kProbeMagic and a member's id, and its answer is one byte.
// Any thread may call any method.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <string_view>
#include <thread>
#include <unordered_set>
#include <vector>

#include "core/waiting.h"

namespace ringfold {

class Acceptor {
 public:
  static constexpr std::string_view kProbeMagic = "?ringfld";
  // These are the values of Answer in session.proto.
  enum Answer : char { kRefused = 1, kBusy = 2, kRunning = 3 };

  // The caller keeps the non-blocking `port` open until stop(). A connection that says too little
  // within `timeout` is dropped.
  Acceptor(int port, Clock::duration timeout);
  ~Acceptor() { stop(); }

  void add_member(uint64_t id);
  void remove_member(uint64_t id);
  // Probes are told that Python is running, for this long.
  void vouch_for_python(Clock::duration time) { running_until_ = Clock::now() + time; }

  // It is readable while there are connections to take(). The taker owns them.
  int ready_descriptor() const { return ready_.watch().fd; }
  std::vector<int> take();
  // For how long a connection has waited because the process has no descriptor for it.
  Clock::duration starved_for() const;

  void stop();
  // For a forked child, which must not hold its parent's connections. It takes no lock.
  void disown();

 private:
  static constexpr size_t kMostUnread = 256;
  static constexpr size_t kMostConnections = 1024;

  struct Connection {
    std::atomic<int> socket = -1;
    bool is_ready = false;  // It is no probe, and waits for take().
    Clock::time_point since;
    size_t received = 0;
    std::array<char, kProbeMagic.size() + sizeof(uint64_t)> probe;
  };

  void serve();
  void accept_one();
  void read(Connection& connection);
  Connection& make_room();
  static void drop(Connection& connection);

  const int port_;
  const Clock::duration timeout_;
  Wakeup stop_, ready_;
  std::atomic<Clock::time_point> running_until_{};

  mutable std::mutex mutex_;
  std::unordered_set<uint64_t> members_;
  std::array<Connection, kMostConnections> connections_;
  std::optional<Clock::time_point> starved_since_;
  std::thread thread_;
};

}  // namespace ringfold
