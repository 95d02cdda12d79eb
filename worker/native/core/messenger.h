// send and recv for one worker: a channel for each peer and direction, and one progress thread.
//
// Any thread may call any method, and a mutex guards the channels. A thread that waits for its own
// transfer drives that channel itself for a while, since a hand-over would take longer than a
// small message does. Only the progress thread ever sleeps on the links. It needs no GIL.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "core/channel.h"
#include "core/waiting.h"

namespace ringfold {

class Messenger : public std::enable_shared_from_this<Messenger> {
 public:
  using ChannelKey = std::pair<uint64_t, bool>;  // The peer's id, and whether this end sends.
  using LinkMaker = std::function<std::unique_ptr<Link>(Traffic&)>;

  struct News {
    std::vector<TransferPtr> finished;  // Of those that no thread awaits.
    std::vector<ChannelKey> closed;     // Each one's oldest socket is no longer in use.
  };

  explicit Messenger(Clock::duration spin);
  ~Messenger() { stop(); }

  // Transfers may be posted before their channel has its link. An earlier link counts as lost.
  void connect(ChannelKey key, const LinkMaker& make_link);
  void post(const TransferPtr& transfer);
  // Returns whether the transfer has ended. It is not for a recv from any source.
  bool wait(const Transfer& transfer, Clock::duration timeout);
  // post() and wait() in one. It returns false, having done nothing, if the channel has no link.
  // `before_waiting` may be called more than once.
  bool run_if_linked(const TransferPtr& transfer, Clock::duration timeout,
                     const BeforeWaiting& before_waiting);
  // With `unless_matched`, a recv from any source goes on if a message has begun to arrive.
  void cancel(const TransferPtr& transfer, bool unless_matched);
  void close(ChannelKey key);
  // Later transfers with this tag are lost, since they would be paired with the wrong call.
  void close_stream(ChannelKey key, int64_t tag, bool ends_pending);
  // Closes both channels of a peer, and frees them with whatever messages they have kept.
  void forget(uint64_t peer);

  // Waits for news, or for stop(). While a transfer is pending that no thread awaits, it waits for
  // at most `tick`, so that Python can watch that transfer's deadline.
  News collect(Clock::duration tick);
  // Closes every channel and ends the thread.
  void stop();
  uint64_t corrupt_frames() const { return traffic_.corrupt_frames; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock lock();
  bool drive(Lock& lock, ChannelKey key, Channel& own, const Transfer& transfer,
             Clock::duration timeout, const BeforeWaiting& before_waiting);
  void hand_back(const Channel& channel);
  bool spin(Lock& lock, Spinner& spinner, bool has_moved);
  ChannelKey key_for(const Transfer& transfer);
  Channel& channel(ChannelKey key);
  template <typename Action>
  void update(ChannelKey key, Channel& channel, Action action);
  bool progress(ChannelKey key, Channel& channel);
  bool progress_all();
  void serve();
  void sleep(Lock& lock, bool naps);

  const Clock::duration spin_;
  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;  // The mutex is unfair, so a spinning thread steps aside.
  std::condition_variable transfer_ended_, has_news_;
  Wakeup wakeup_;
  Traffic traffic_;

  Inbox inbox_;
  std::map<ChannelKey, std::shared_ptr<Channel>> channels_;
  std::vector<TransferPtr> just_finished_;
  News news_;
  size_t unawaited_ = 0;  // Pending transfers that are the progress thread's to drive.
  size_t sleepers_ = 0;   // Threads that have handed theirs to it.
  uint64_t waits_ = 0;    // Grows while callers drive their own transfers.
  bool is_stopped_ = false;
  std::thread thread_;
};

}  // namespace ringfold
