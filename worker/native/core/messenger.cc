#include "core/messenger.h"

#include <utility>

#include "core/threads.h"

namespace ringfold {
namespace {

// While callers drive their own transfers, the progress thread only looks in this often. If it
// slept on the links, every message would pay for waking it.
constexpr int kNapMilliseconds = 1;
// With no more than these, a message takes only microseconds.
constexpr uint32_t kBriefMoves = 4;

bool is_pending(const Transfer& transfer) { return transfer.state == Transfer::State::kPending; }

}  // namespace

Messenger::Messenger(Clock::duration spin) : spin_(spin) {
  thread_ = start_thread("ringfold-p2p", [this] { serve(); });
}

// Callers.

void Messenger::connect(ChannelKey key, const LinkMaker& make_link) {
  const Lock held = lock();
  Channel& target = channel(key);
  if (target.link()) update(key, target, [&] { target.lose_link(); });
  target.connect(make_link(traffic_));
  if (target.is_closed()) news_.closed.push_back(key);
  has_news_.notify_all();
  wakeup_.signal();
}

void Messenger::post(const TransferPtr& transfer) {
  const Lock held = lock();
  const ChannelKey key = key_for(*transfer);
  Channel& target = channel(key);
  const bool is_first_unawaited = !transfer->is_awaited && unawaited_++ == 0;
  update(key, target, [&] { target.post(transfer); });
  progress(key, target);
  if (is_first_unawaited) has_news_.notify_all();
  hand_back(target);
}

bool Messenger::wait(const Transfer& transfer, Clock::duration timeout) {
  if (!is_pending(transfer)) return true;
  Lock held = lock();
  const ChannelKey key{transfer.peer, transfer.sends};
  return drive(held, key, channel(key), transfer, timeout, [] {});
}

bool Messenger::run_if_linked(const TransferPtr& transfer, Clock::duration timeout,
                              const BeforeWaiting& before_waiting) {
  if (transfer->envelope.bytes > kBriefBytes) before_waiting();
  Lock held(mutex_, std::try_to_lock);
  if (!held) {
    before_waiting();
    held = lock();
  }
  const auto found = channels_.find({transfer->peer, transfer->sends});
  if (found == channels_.end() || !found->second->link()) return false;
  Channel& own = *found->second;
  update(found->first, own, [&] { own.post(transfer); });
  drive(held, found->first, own, *transfer, timeout, before_waiting);
  return true;
}

bool Messenger::drive(Lock& held, ChannelKey key, Channel& own, const Transfer& transfer,
                      Clock::duration timeout, const BeforeWaiting& before_waiting) {
  const auto keep_alive = own.shared_from_this();  // forget() may run while the lock is free.
  // A short message is done before anyone needs the clock.
  std::optional<Clock::time_point> deadline;
  const auto start_waiting = [&] {
    if (deadline) return;
    before_waiting();
    deadline = Clock::now() + timeout;
  };
  Spinner spinner(spin_);
  for (uint32_t moves = 0;;) {
    ++waits_;
    const bool has_moved = progress(key, own);
    if (!is_pending(transfer) || (has_moved && deadline && Clock::now() >= *deadline)) {
      hand_back(own);
      return !is_pending(transfer);
    }
    if ((moves += has_moved) > kBriefMoves || !spinner.is_busy() || contenders_ > 0)
      start_waiting();
    if (has_moved) spinner.restart();
    // The mutex is worth letting go of only if somebody wants it, or before a system call.
    if (contenders_ == 0 && (has_moved || (spinner.is_busy() && spinner.spin()))) continue;
    if (!spin(held, spinner, has_moved)) break;
  }
  start_waiting();
  ++sleepers_;
  wakeup_.signal();
  transfer_ended_.wait_until(held, *deadline, [&] { return !is_pending(transfer); });
  --sleepers_;
  return !is_pending(transfer);
}

void Messenger::cancel(const TransferPtr& transfer, bool unless_matched) {
  const Lock held = lock();
  if (!is_pending(*transfer) || (unless_matched && transfer->peer != Transfer::kAnySource)) return;
  const ChannelKey key{transfer->peer, transfer->sends};
  Channel& target = channel(key);
  update(key, target, [&] { target.cancel(transfer); });
  wakeup_.signal();
}

void Messenger::close(ChannelKey key) {
  const Lock held = lock();
  Channel& target = channel(key);
  update(key, target, [&] { target.close(); });
  wakeup_.signal();
}

void Messenger::close_stream(ChannelKey key, int64_t tag, bool ends_pending) {
  const Lock held = lock();
  Channel& target = channel(key);
  target.close_stream(tag);
  update(key, target, [&] {
    for (const TransferPtr& transfer : target.pending()) {
      if (ends_pending && transfer->envelope.tag == tag) target.cancel(transfer);
    }
  });
  wakeup_.signal();
}

void Messenger::forget(uint64_t peer) {
  const Lock held = lock();
  for (const bool sends : {false, true}) {
    const auto found = channels_.find({peer, sends});
    if (found == channels_.end()) continue;
    update(found->first, *found->second, [&] { found->second->close(); });
    channels_.erase(found);
  }
  wakeup_.signal();
}

Messenger::News Messenger::collect(Clock::duration tick) {
  Lock held = lock();
  auto has_news = [&] { return is_stopped_ || !news_.finished.empty() || !news_.closed.empty(); };
  has_news_.wait(held, [&] { return has_news() || unawaited_ > 0; });
  has_news_.wait_for(held, tick, has_news);
  return std::exchange(news_, {});
}

void Messenger::stop() {
  {
    const Lock held = lock();
    if (std::exchange(is_stopped_, true)) return;
    for (auto& each : channels_) update(each.first, *each.second, [&] { each.second->close(); });
    has_news_.notify_all();
    wakeup_.signal();
  }
  thread_.join();
}

// Channels.

// A recv from any source goes to the channel that has kept a message for it longest. With none, it
// goes to the channel of kAnySource, which never has a link, and so waits in the inbox.
Messenger::ChannelKey Messenger::key_for(const Transfer& transfer) {
  ChannelKey best{transfer.peer, transfer.sends};
  if (transfer.sources.empty()) return best;
  uint64_t earliest = UINT64_MAX;
  for (auto& [key, each] : channels_) {
    if (key.second) continue;
    const auto arrival = static_cast<ReceiveChannel&>(*each).arrival_for(transfer);
    if (arrival && *arrival < earliest) std::tie(best, earliest) = std::pair(key, *arrival);
  }
  return best;
}

Channel& Messenger::channel(ChannelKey key) {
  std::shared_ptr<Channel>& found = channels_[key];
  if (!found && key.second) found = std::make_shared<SendChannel>(just_finished_);
  if (!found) found = std::make_shared<ReceiveChannel>(just_finished_, inbox_, key.first);
  if (is_stopped_) found->close();
  return *found;
}

// Does something to a channel, and tells whoever waits for what that has ended.
template <typename Action>
void Messenger::update(ChannelKey key, Channel& channel, Action action) {
  const bool had_link = channel.link();
  action();
  if (had_link && !channel.link()) {
    news_.closed.push_back(key);
    has_news_.notify_all();
  }
  for (TransferPtr& transfer : just_finished_) {
    if (transfer->is_awaited) {
      if (sleepers_ > 0) transfer_ended_.notify_all();
    } else {
      --unawaited_;
      news_.finished.push_back(std::move(transfer));
      has_news_.notify_all();
    }
  }
  just_finished_.clear();
}

bool Messenger::progress(ChannelKey key, Channel& channel) {
  bool has_moved = false;
  update(key, channel, [&] { has_moved = channel.progress(); });
  return has_moved;
}

bool Messenger::progress_all() {
  bool has_moved = false;
  for (auto& [key, each] : channels_) has_moved |= progress(key, *each);
  return has_moved;
}

// Waiting.

// For a caller that stops driving a channel. It may have taken others' frames out of the socket
// along with its own, and poll() would never announce those to the progress thread.
void Messenger::hand_back(const Channel& channel) {
  if (unawaited_ > 0 || sleepers_ > 0 || channel.has_frames_to_write()) wakeup_.signal();
}

Messenger::Lock Messenger::lock() {
  ++contenders_;
  Lock held(mutex_);
  --contenders_;
  return held;
}

// Lets go of the mutex for a moment. False means that it is time to sleep.
bool Messenger::spin(Lock& held, Spinner& spinner, bool has_moved) {
  held.unlock();
  if (has_moved) spinner.restart();
  const bool goes_on = has_moved || spinner.spin();
  while (contenders_ > 0) sched_yield();
  held.lock();
  return goes_on;
}

void Messenger::serve() {
  Lock held = lock();
  Spinner spinner(spin_);
  uint64_t waits_seen = 0;
  while (!is_stopped_) {
    const bool has_moved = progress_all();
    const bool is_needed = unawaited_ > 0 || sleepers_ > 0;
    const bool naps = std::exchange(waits_seen, waits_) != waits_ && !is_needed;
    if (!naps && (has_moved || unawaited_ > 0) && spin(held, spinner, has_moved)) continue;
    if (!is_stopped_) sleep(held, naps);
  }
}

void Messenger::sleep(Lock& held, bool naps) {
  std::vector<pollfd> watched{wakeup_.watch()};
  std::vector<std::shared_ptr<Channel>> armed;
  for (auto& [key, each] : channels_) {
    if (naps || !each->link()) continue;
    const short events = each->link()->prepare_to_sleep({true, each->has_frames_to_write()});
    watched.push_back({each->link()->socket, events, 0});
    armed.push_back(each);
  }
  if (naps || !progress_all()) {
    held.unlock();
    poll(watched.data(), watched.size(), naps ? kNapMilliseconds : -1);
    held = lock();
  }
  wakeup_.clear(watched.front());
  for (size_t i = 0; i < armed.size(); ++i) {
    if (Link* link = armed[i]->link()) link->wake(watched[i + 1].revents);
  }
}

}  // namespace ringfold
