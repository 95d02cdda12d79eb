#include "pump.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace ringfold {
namespace {

constexpr auto kPauseInterval = std::chrono::milliseconds(100);

}  // namespace

Pump::Pump(std::chrono::microseconds spin)
    : spin_(spin), wake_event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (wake_event_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Pump::~Pump() { close(wake_event_); }

void Pump::add_link(uint64_t key, int socket) {
  links_by_key_.emplace(key, make_tcp_link(key, socket, traffic_));
}

void Pump::add_shared_link(uint64_t key, int socket, int segment, SegmentShape shape, bool side) {
  links_by_key_.emplace(key, make_shared_link(key, socket, traffic_, segment, shape, side));
}

void Pump::drop_links() {
  program_ = nullptr;
  holds_ = false;
  links_.clear();
  links_by_key_.clear();
  scratch_ = {};
}

void Pump::interrupt() {
  interrupted_ = true;
  eventfd_write(wake_event_, 1);
}

void Pump::clear_interrupt() { interrupted_ = false; }

void Pump::wait_until_detached(int64_t call, std::chrono::microseconds patience) const {
  const auto deadline = Clock::now() + patience;
  while (detached_call_ < call && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(10));
  }
}

// Running a program.

Status Pump::start(const Program& program, const Spans& buffers, const Header& call, bool greets,
                   bool pauses) {
  program_ = nullptr;
  holds_ = false;
  links_.clear();
  for (uint64_t key : program.links) {
    auto found = links_by_key_.find(key);
    if (found == links_by_key_.end()) return status_ = Status::kNeedsLinks;
    links_.push_back(found->second.get());
    for (const Phase& phase : program.phases) {
      if (!links_.back()->fits(phase.slice_bytes, phase.window)) {
        throw std::invalid_argument("the program's slices do not fit a link");
      }
    }
  }
  program_ = &program;
  buffers_ = buffers;
  call_ = call;
  pauses_ = pauses;
  wants_.resize(links_.size());
  folding_.lane = nullptr;
  ungreeted_.reset();
  greeting_to_.reset();
  if (greets && program.greeting) std::tie(greeting_to_, ungreeted_) = *program.greeting;
  enter_phase(0);
  return resume();
}

Status Pump::resume() {
  if (!program_) throw std::logic_error("the pump has no program");
  running_fold_.reset();
  pause_at_ = Clock::now() + kPauseInterval;
  return status_ = guarded_advance();
}

std::optional<Tile> Pump::next_tile(Span result) {
  if (!program_ || status_ != Status::kNeedsFold) throw std::logic_error("no fold was asked for");
  if (folding_.lane) {
    scatter_tile(result);
    if (folding_.remaining) return gather_tile();
  } else {
    running_fold_ = phase_->fold;
    detached_call_ = call_.call;
  }
  status_ = guarded_advance();
  return folding_.lane ? std::optional(gather_tile()) : std::nullopt;
}

Status Pump::guarded_advance() {
  try {
    if (folding_.lane) finish_fold();
    return advance();
  } catch (const LinkFault& fault) {
    program_ = nullptr;
    faulty_link_ = fault.key;
    return fault.is_mismatch ? Status::kMismatch : Status::kBroken;
  }
}

Status Pump::advance() {
  constexpr auto kBusy = Clock::time_point::max();
  auto idle_since = kBusy;
  while (!interrupted_.load(std::memory_order_relaxed)) {
    bool worked = work();
    if (folding_.lane) return Status::kNeedsFold;
    if (finish_phase()) continue;
    if (!worked) {
      bool greeted = check_greeting();
      if (flush_all() && greeted && !phase_) {
        program_ = nullptr;
        holds_ = false;
        detached_call_ = call_.call;
        return Status::kDone;
      }
      // Asked for only now, so that XLA starts up while the first frames are on their way.
      if (phase_ && phase_->fold && phase_->fold != running_fold_) return Status::kNeedsFold;
    }

    const auto now = Clock::now();
    if (pauses_ && now >= pause_at_) return Status::kPaused;
    if (!phase_ || !phase_->fold) detached_call_.store(call_.call, std::memory_order_relaxed);
    if (worked) {
      idle_since = kBusy;
    } else if (idle_since == kBusy) {
      idle_since = now;
    } else if (now - idle_since < spin_) {
      sched_yield();
    } else if (sleep()) {
      if (folding_.lane) return Status::kNeedsFold;
      idle_since = kBusy;
    }
  }
  return Status::kInterrupted;
}

// Does one slice of one step, if any can be done. Otherwise wants_ says what they all wait for.
bool Pump::work() {
  std::fill(wants_.begin(), wants_.end(), Link::Wants{});
  if (greeting_to_) {
    // It is left unflushed, to share a packet with the first frame.
    if (!has_room(*greeting_to_)) return false;
    links_[*greeting_to_]->lend(call_, {}, false);
    greeting_to_.reset();
  }
  for (size_t tried = 0; tried < lanes_.size(); ++tried) {
    Lane& lane = lanes_[next_lane_++ % lanes_.size()];
    if (lane.batch >= lane.slices) continue;
    const Step& step = (*lane.steps)[lane.step];
    if (step.kernel && phase_->fold != running_fold_) continue;
    auto is_full = [&](const Operand& target) {
      return is_link(target) && !has_room(target.index);
    };
    if (std::any_of(step.targets.begin(), step.targets.end(), is_full)) continue;
    if (step.kernel ? try_begin_fold(lane, step) : try_copy(lane, step)) return true;
  }
  return false;
}

// Returns whether its last look before sleeping found work.
bool Pump::sleep() {
  watched_.clear();
  for (size_t index = 0; index < links_.size(); ++index) {
    short events = links_[index]->prepare_to_sleep(wants_[index]);
    watched_.push_back({events ? links_[index]->socket : -1, events, 0});
  }
  watched_.push_back({wake_event_, POLLIN, 0});

  slept_on_ = wants_;
  bool was_greeted = !ungreeted_;
  bool worked = work() || check_greeting() != was_greeted || finish_phase() || wants_ != slept_on_;
  if (!worked && !interrupted_) {
    const auto start = Clock::now();
    int timeout_ms = pauses_ ? kPauseInterval.count() : -1;
    if (poll(watched_.data(), watched_.size(), timeout_ms) < 0) pause_at_ = start;
    count(traffic_.slept_ns, std::chrono::nanoseconds(Clock::now() - start).count());
  }
  eventfd_t wakes;
  if (watched_.back().revents) eventfd_read(wake_event_, &wakes);
  for (size_t index = 0; index < links_.size(); ++index) {
    if (watched_[index].events) links_[index]->wake(watched_[index].revents);
  }
  return worked;
}

// Phases and lanes.

void Pump::enter_phase(size_t index) {
  lanes_.clear();
  phase_ = index < program_->phases.size() ? &program_->phases[index] : nullptr;
  if (!phase_) return;
  holds_ = program_->closes && index + 1 == program_->phases.size();
  size_t lane_bytes = (2 + size_t{phase_->registers} * phase_->window) * phase_->slice_bytes;
  std::byte* scratch = scratch_.take(lane_bytes * phase_->lanes.size());
  for (size_t i = 0; i < phase_->lanes.size(); ++i) {
    lanes_.push_back({&phase_->lanes[i], phase_->slices_of_lane[i], scratch + i * lane_bytes});
    skip_to_work(lanes_.back());
  }
}

bool Pump::finish_phase() {
  auto is_busy = [](const Lane& lane) { return lane.batch < lane.slices; };
  if (!phase_ || std::any_of(lanes_.begin(), lanes_.end(), is_busy)) return false;
  if (greeting_to_ || !check_greeting()) return false;
  enter_phase(phase_ - program_->phases.data() + 1);
  return true;
}

// Chunks differ in length, so a step may have nothing in a slice. Both ends of a link skip it.
void Pump::skip_to_work(Lane& lane) const {
  while (lane.batch < lane.slices) {
    if (lane.slice < lane.batch + phase_->window && slice_elements(lane) > 0) return;
    if (++lane.step == lane.steps->size()) {
      lane.step = 0;
      lane.batch += phase_->window;
    }
    lane.slice = lane.batch;
  }
}

void Pump::step_done(Lane& lane) {
  const Step& step = (*lane.steps)[lane.step];
  ++lane.slice;
  skip_to_work(lane);
  for (const Operand& target : step.targets) {
    if (is_link(target)) links_[target.index]->flush();
  }
}

// Links.

bool Pump::check_greeting() {
  if (!ungreeted_) return true;
  if (!links_[*ungreeted_]->receive(call_, {})) return wait_for_frame(*ungreeted_);
  ungreeted_.reset();
  return true;
}

bool Pump::is_greeted(uint32_t link) { return ungreeted_ != link || check_greeting(); }

bool Pump::wait_for_frame(uint32_t link) {
  wants_[link].frame = true;
  return false;
}

bool Pump::has_room(uint32_t link) {
  bool room = links_[link]->has_room(phase_ ? phase_->window : 1);
  wants_[link].room |= !room;
  return room;
}

bool Pump::flush_all() {
  bool flushed = !greeting_to_;
  for (Link* link : links_) flushed &= link->flush();
  return flushed;
}

std::byte* Pump::Arena::take(size_t bytes) {
  constexpr size_t kAlignment = 64;
  if (!memory || capacity < bytes) {
    memory = std::make_unique_for_overwrite<std::byte[]>(bytes + kAlignment);
    capacity = bytes;
  }
  return memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) & (kAlignment - 1));
}

}  // namespace ringfold
