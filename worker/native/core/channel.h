// The messages of send and recv between two workers in one direction, with all tags on one link.
//
// A short message is sent eagerly, and the receiver keeps it until its recv is posted. Credits
// bound what it has to keep. Any other message makes a rendezvous, so it holds up no other tag:
//
//     sender                               receiver
//     kEager: envelope and first bytes ->
//       or kRepeat: first bytes
//     kData...                         ->
//                                      <-  kCredit, now and then, for what recv has taken
//     kRequest: envelope               ->
//                                      <-  kGrant at the recv, or kDecline if it wants no bytes
//     kData...                         ->
//                                      <-  kReceipt, if the bytes were sent with zero copy
//     kIntact                          ->
//
// A kRepeat has the envelope of the last kEager, so a loop's messages carry only their bytes.
//
// With zero copy, Linux reads the array only when the receiver takes the bytes. So the sender
// confirms afterwards that it had not given up, and so had not changed the array. A sender that
// does give up sends kWithdrawn in place of its next frame of that message.
//
// A frame's `call` is its message's number, or for kCredit an amount. Messenger's mutex guards
// every channel.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <unordered_set>

#include "core/link.h"

namespace ringfold {

// What the two ends of a message must agree on, and a description of it for when they do not.
struct Envelope {
  int64_t tag;
  uint64_t bytes;
  Signature signature;
  std::array<char, 224> summary;

  bool is_like(const Envelope& other) const {
    return tag == other.tag && bytes == other.bytes && signature == other.signature;
  }
};

// One send or one recv.
struct Transfer : std::enable_shared_from_this<Transfer> {
  enum class State { kPending, kDone, kMismatch, kLost, kCancelled };

  // No worker has this id, since ids have 63 bits.
  static constexpr uint64_t kAnySource = UINT64_MAX;

  std::atomic<uint64_t> peer;
  bool sends;
  bool is_awaited;  // By the thread that posted it. Otherwise Messenger::collect() returns it.
  Envelope envelope = {};
  Spans data;
  // A recv from any source has these, in order, until a message gives it its `peer`.
  std::vector<uint64_t> sources;

  std::atomic<State> state = State::kPending;
  std::optional<Envelope> received;  // After kMismatch, the envelope that came.
};

using TransferPtr = std::shared_ptr<Transfer>;

// What a worker's receiving channels share, so that a recv can take a message from any of them.
struct Inbox {
  std::list<TransferPtr> posted;  // In order, so the earliest recv that fits gets a message.
  uint64_t arrivals = 0;
};

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  static constexpr uint64_t kFrameBytes = 256 << 10;
  // For links whose frames are cheap. The receiver then starts to copy soon after the sender.
  static constexpr uint64_t kShortFrameBytes = 16 << 10;
  static constexpr uint64_t kLargestEagerBytes = 4 << 20;
  // The most that a receiver keeps of one sender's messages.
  static constexpr uint64_t kCreditBytes = 16 << 20;

  // Transfers are added to `finished` as they end.
  explicit Channel(std::vector<TransferPtr>& finished) : finished_(finished) {}
  virtual ~Channel() = default;

  // It must have no link.
  void connect(std::unique_ptr<Link> link);
  virtual void post(TransferPtr transfer) = 0;
  // Ends a pending transfer at once, after which its arrays are not touched.
  virtual void cancel(const TransferPtr& transfer) = 0;
  // Moves at most a frame each way, and returns whether it moved any.
  bool progress();
  // Pending transfers are lost. Nobody knows which messages got through, so later transfers with
  // a tag that the link has served are lost too, except for messages that have arrived. Other
  // tags wait for a new link.
  void lose_link();
  // The same for all tags, and for good.
  void close();
  // Later transfers with this tag are lost, even if their message has arrived.
  void close_stream(int64_t tag) { closed_tags_.insert(tag); }
  // Those that have not ended.
  virtual std::vector<TransferPtr> pending() const = 0;

  Link* link() const { return link_.get(); }
  bool is_closed() const { return is_closed_; }
  virtual bool has_frames_to_write() const = 0;

 protected:
  // The most that travels with the envelope. It has to be copied out on arrival.
  static constexpr uint64_t kInlineBytes = 8 << 10;

  // A channel that loses a link after serving more tags than this is closed.
  static constexpr size_t kMostRememberedTags = 1024;

  static uint64_t credit_for(const Envelope& envelope) { return sizeof envelope + envelope.bytes; }
  bool is_zero_copy(const Envelope& envelope) const {
    return envelope.bytes > kLargestEagerBytes && link_->takes(Loan::kUntilReceived);
  }
  void remember(int64_t tag);
  bool is_lost(int64_t tag) const {
    return is_closed_ || lost_tags_.contains(tag) || is_refused(tag);
  }
  bool is_refused(int64_t tag) const { return !closed_tags_.empty() && closed_tags_.contains(tag); }

  virtual bool read() = 0;
  virtual bool write() = 0;
  virtual void lose_all() = 0;
  void finish(const TransferPtr& transfer, Transfer::State state);
  // For a peer that breaks the protocol.
  void require(bool condition) const;

  std::unique_ptr<Link> link_;
  uint64_t frame_bytes_ = 0;
  std::optional<Envelope> last_eager_;  // Of this link.
  std::unordered_set<int64_t> lost_tags_;

 private:
  std::vector<TransferPtr>& finished_;
  std::unordered_set<int64_t> tags_of_link_;
  std::unordered_set<int64_t> closed_tags_;
  bool is_closed_ = false;
};

class SendChannel final : public Channel {
 public:
  using Channel::Channel;

  void post(TransferPtr transfer) override;
  void cancel(const TransferPtr& transfer) override;
  bool has_frames_to_write() const override;
  std::vector<TransferPtr> pending() const override;

 private:
  struct Stream {
    TransferPtr transfer;
    int64_t number;
    SpanCursor cursor;
    uint64_t remaining;  // Zero when only kIntact is left to send.
  };

  bool read() override;
  bool write() override;
  void lose_all() override;
  void write_envelope();
  void write_data();
  bool flush();

  std::deque<TransferPtr> unannounced_;
  std::map<int64_t, TransferPtr> awaiting_grant_;
  std::map<int64_t, TransferPtr> awaiting_receipt_;
  std::deque<Stream> streams_;
  std::deque<int64_t> withdrawn_;
  TransferPtr unflushed_;             // Its last frame is in the link.
  const Transfer* lender_ = nullptr;  // The frame in the link points into its arrays.
  int64_t next_number_ = 0;
  uint64_t credit_ = kCreditBytes;
  Spans frame_;
};

class ReceiveChannel final : public Channel {
 public:
  ReceiveChannel(std::vector<TransferPtr>& finished, Inbox& inbox, uint64_t peer)
      : Channel(finished), inbox_(inbox), peer_(peer) {}

  void post(TransferPtr transfer) override;
  void cancel(const TransferPtr& transfer) override;
  bool has_frames_to_write() const override { return !replies_.empty(); }
  std::vector<TransferPtr> pending() const override;
  // When the message came that `recv` would take if it were posted here, if there is one.
  std::optional<uint64_t> arrival_for(const Transfer& recv);

 private:
  // A message whose envelope has come.
  struct Message {
    int64_t number;
    uint64_t arrival;
    Envelope envelope;
    bool is_eager;
    uint64_t remaining;
    uint64_t credit;  // What the sender gets back for it.
    bool is_matched = false;
    bool awaits_intact = false;
    TransferPtr transfer = nullptr;               // Its recv, unless that has already ended.
    std::unique_ptr<std::byte[]> kept = nullptr;  // Its bytes, if they have no recv to go to.
    Spans kept_spans = {};
    SpanCursor cursor = {};
  };
  using Position = std::list<Message>::iterator;

  bool read() override;
  bool write() override;
  void lose_all() override;
  bool read_envelope(const Header& header);
  bool read_data(const Header& header);
  void read_last_word(const Header& header);
  Position find(int64_t number);
  Position find_unmatched(int64_t tag);
  bool serves(const Transfer& recv) const;
  void match(Message& message, TransferPtr transfer);
  void retire_if_complete(Position message);
  void retire(Position message);

  Inbox& inbox_;
  const uint64_t peer_;
  std::list<Message> messages_;  // In the order sent.
  std::deque<Header> replies_;
  uint64_t kept_credit_ = 0;  // What the sender has spent, and has not been given back.
  uint64_t owed_credit_ = 0;
  bool is_mute_ = false;
  Spans frame_;  // Where the frame that is arriving goes.
  Arena staging_;
};

}  // namespace ringfold
