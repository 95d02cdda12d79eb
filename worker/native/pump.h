// The pump runs a program over links. It knows no dtype and no algorithm.
//
// One thread owns a pump at a time. Any thread may call interrupt() and wait_until_detached(),
// and read traffic().
#pragma once

#include <poll.h>

#include <chrono>
#include <unordered_map>

#include "link.h"
#include "program.h"

namespace ringfold {

enum class Status {
  kDone,
  kNeedsFold,    // Run the XLA program fold(). It drives the pump on, through next_tile().
  kNeedsLinks,   // Nothing has started, since a link of the program has not been added.
  kPaused,       // So that Python can handle signals.
  kInterrupted,  // Until clear_interrupt().
  kBroken,       // faulty_link() has failed.
  kMismatch,     // faulty_link() has brought a frame of another call.
};

// What a kernel is to work on next. Each source can be read for a whole tile.
struct Tile {
  int32_t kernel;
  std::array<const std::byte*, 2> sources;
  int64_t contributors;
};

class Pump {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Pump(std::chrono::microseconds spin);
  Pump(const Pump&) = delete;
  ~Pump();

  void add_link(uint64_t key, int socket);
  void add_shared_link(uint64_t key, int socket, int segment, SegmentShape shape, bool side);
  // Also drops the program, and with the links whatever they still had to send.
  void drop_links();

  // The program and the buffers must outlive the run: until kDone, or else until drop_links().
  Status start(const Program& program, const Spans& buffers, const Header& call, bool greets,
               bool pauses);
  Status resume();
  // Takes the last tile's result, if there was one. No tile means that status() has news.
  std::optional<Tile> next_tile(Span result);

  Status status() const { return status_; }
  // Whether it is in the closing barrier: the signature is checked and the output complete.
  bool holds() const { return holds_; }
  int32_t fold() const { return program_ && phase_ ? phase_->fold.value_or(-1) : -1; }
  uint64_t faulty_link() const { return faulty_link_; }
  const Traffic& traffic() const { return traffic_; }

  void interrupt();
  void clear_interrupt();
  bool interrupted() const { return interrupted_.load(); }
  // Waits until the pump is at work on a call from `call` on, with no further need of the GIL.
  void wait_until_detached(int64_t call, std::chrono::microseconds patience) const;

 private:
  struct Lane {
    const std::vector<Step>* steps;
    uint64_t slices;
    std::byte* scratch;
    uint64_t batch = 0;  // The first slice of the window.
    size_t step = 0;
    uint64_t slice = 0;
    std::array<std::byte*, 2> borrowed = {};
  };

  // A slice that the kernels are working through.
  struct Folding {
    Lane* lane = nullptr;
    uint64_t remaining = 0;
    std::array<Spans, 2> sources;
    std::array<SpanCursor, 2> readers;
    std::vector<Spans> targets;  // Empty for a link that will be lent another target's bytes.
    std::vector<SpanCursor> writers;
    const Spans* loan = nullptr;
  };

  Status advance();
  Status guarded_advance();
  bool work();
  void enter_phase(size_t index);
  bool finish_phase();
  void skip_to_work(Lane& lane) const;
  void step_done(Lane& lane);
  bool try_copy(Lane& lane, const Step& step);
  bool try_begin_fold(Lane& lane, const Step& step);
  Tile gather_tile();
  void scatter_tile(Span result);
  void finish_fold();
  bool sleep();

  bool check_greeting();
  bool is_greeted(uint32_t link);
  bool wait_for_frame(uint32_t link);
  bool has_room(uint32_t link);
  bool flush_all();

  uint64_t slice_elements(const Lane& lane) const;
  Header header_for(const Lane& lane, const Operand& operand) const;
  std::byte* staging(const Lane& lane, size_t source) const;
  void locate(const Lane& lane, const Operand& operand, Spans& spans) const;

  const std::chrono::microseconds spin_;
  const int wake_event_;
  std::atomic<bool> interrupted_ = false;
  std::atomic<int64_t> detached_call_ = -1;
  Traffic traffic_;
  std::unordered_map<uint64_t, std::unique_ptr<Link>> links_by_key_;

  const Program* program_ = nullptr;
  Spans buffers_;
  Header call_{};
  bool pauses_ = false;
  Clock::time_point pause_at_;
  std::vector<Link*> links_;
  std::vector<Link::Wants> wants_, slept_on_;
  std::optional<uint32_t> greeting_to_;  // The link on which the greeting has yet to be sent.
  std::optional<uint32_t> ungreeted_;    // The link on which it has yet to be checked.
  std::optional<int32_t> running_fold_;
  Status status_ = Status::kDone;
  bool holds_ = false;
  uint64_t faulty_link_ = 0;

  const Phase* phase_ = nullptr;  // Null once all have run.
  std::vector<Lane> lanes_;
  size_t next_lane_ = 0;
  Folding folding_;
  Spans data_, target_;
  std::vector<pollfd> watched_;

  struct Arena {
    std::byte* take(size_t bytes);
    std::unique_ptr<std::byte[]> memory;
    size_t capacity = 0;
  };
  Arena scratch_, tiles_;
};

}  // namespace ringfold
