#include "core/channel.h"

#include <stdexcept>
#include <utility>

namespace ringfold {
namespace {

using State = Transfer::State;

constexpr int64_t kMessagesPerReminder = 16;

void take_spans(SpanCursor& cursor, uint64_t bytes, Spans& spans) {
  spans.clear();
  for (; bytes > 0; bytes -= spans.back().size()) spans.push_back(cursor.take(bytes));
}

Header header_of(FrameKind kind, int64_t number, uint64_t bytes = 0) {
  return {number, {}, static_cast<uint32_t>(bytes), kind};
}

}  // namespace

void Channel::connect(std::unique_ptr<Link> link) {
  frame_bytes_ = link->fits(kFrameBytes, 1) ? kFrameBytes : kShortFrameBytes;
  if (!link->fits(frame_bytes_, 1))
    throw std::invalid_argument("the link is too small for messages");
  if (!is_closed_) link_ = std::move(link);
}

bool Channel::progress() {
  if (!link_) return false;
  try {
    const bool has_read = read();
    return write() || has_read;
  } catch (const LinkBroken&) {
    lose_link();
  } catch (const std::bad_alloc&) {
    lose_link();
  }
  return true;
}

void Channel::lose_link() {
  link_.reset();
  last_eager_.reset();
  lost_tags_.merge(tags_of_link_);
  is_closed_ |= lost_tags_.size() > kMostRememberedTags;
  lose_all();
}

void Channel::close() {
  is_closed_ = true;
  lose_link();
}

void Channel::remember(int64_t tag) {
  if (tags_of_link_.size() <= kMostRememberedTags) tags_of_link_.insert(tag);
}

void Channel::finish(const TransferPtr& transfer, State state) {
  transfer->state.store(state, std::memory_order_release);
  finished_.push_back(transfer);
}

void Channel::require(bool condition) const {
  if (!condition) throw LinkBroken{link_.get()};
}

// The sender.

void SendChannel::post(TransferPtr transfer) {
  if (is_lost(transfer->envelope.tag)) return finish(transfer, State::kLost);
  remember(transfer->envelope.tag);
  unannounced_.push_back(std::move(transfer));
}

void SendChannel::cancel(const TransferPtr& transfer) {
  if (link_ && lender_ == transfer.get()) link_->return_loans();
  std::erase(unannounced_, transfer);
  for (auto* awaiting : {&awaiting_grant_, &awaiting_receipt_}) {
    std::erase_if(*awaiting, [&](const auto& entry) { return entry.second == transfer; });
  }
  const auto stream = std::ranges::find(streams_, transfer, &Stream::transfer);
  if (stream != streams_.end()) {
    withdrawn_.push_back(stream->number);
    streams_.erase(stream);
  }
  if (unflushed_ == transfer) unflushed_ = nullptr;
  finish(transfer, State::kCancelled);
}

bool SendChannel::has_frames_to_write() const {
  return !unannounced_.empty() || !streams_.empty() || !withdrawn_.empty();
}

std::vector<TransferPtr> SendChannel::pending() const {
  std::vector<TransferPtr> found(unannounced_.begin(), unannounced_.end());
  for (auto* awaiting : {&awaiting_grant_, &awaiting_receipt_}) {
    for (const auto& [_, transfer] : *awaiting) found.push_back(transfer);
  }
  for (const Stream& stream : streams_) found.push_back(stream.transfer);
  if (unflushed_) found.push_back(unflushed_);
  return found;
}

bool SendChannel::read() {
  const Header* next = link_->peek();
  if (!next) return false;
  const Header header = *next;
  require(header.bytes == 0);
  link_->receive({});
  if (header.kind == FrameKind::kCredit) {
    require(static_cast<uint64_t>(header.call) <= kCreditBytes - credit_);
    credit_ += header.call;
    return true;
  }
  require(header.kind == FrameKind::kGrant || header.kind == FrameKind::kDecline ||
          header.kind == FrameKind::kReceipt);
  auto& awaiting = header.kind == FrameKind::kReceipt ? awaiting_receipt_ : awaiting_grant_;
  auto answered = awaiting.extract(header.call);
  if (header.kind == FrameKind::kDecline) {
    if (answered) finish(answered.mapped(), State::kDone);  // Any error is the receiver's.
  } else if (answered) {
    const TransferPtr& transfer = answered.mapped();
    const uint64_t bytes = header.kind == FrameKind::kGrant ? transfer->envelope.bytes : 0;
    streams_.push_back({transfer, header.call, SpanCursor(transfer->data), bytes});
  } else {
    withdrawn_.push_back(header.call);
  }
  return true;
}

// The link holds one frame at a time, so a send is done as soon as its last frame is flushed.
bool SendChannel::write() {
  const bool was_unflushed = unflushed_ != nullptr;
  if (!flush()) return false;
  if (!has_frames_to_write() || !link_->has_room(0)) return was_unflushed;
  if (!withdrawn_.empty()) {
    link_->lend(header_of(FrameKind::kWithdrawn, withdrawn_.front()), {});
    withdrawn_.pop_front();
  } else if (!unannounced_.empty()) {
    const bool is_alone = streams_.empty();
    write_envelope();
    // The first bytes then leave in the same system call.
    if (is_alone && !streams_.empty() && link_->has_room(1)) write_data();
  } else {
    write_data();
  }
  flush();
  return true;
}

void SendChannel::write_envelope() {
  const TransferPtr transfer = std::move(unannounced_.front());
  unannounced_.pop_front();
  const Envelope& envelope = transfer->envelope;
  const bool is_eager = envelope.bytes <= kLargestEagerBytes && credit_for(envelope) <= credit_;
  const uint64_t inlined = is_eager && envelope.bytes <= kInlineBytes ? envelope.bytes : 0;
  Stream stream{transfer, next_number_++, SpanCursor(transfer->data), envelope.bytes - inlined};
  if (!is_eager) {
    awaiting_grant_[stream.number] = transfer;
  } else if (stream.remaining) {
    streams_.push_back(stream);
  } else {
    unflushed_ = transfer;
  }
  credit_ -= is_eager ? credit_for(envelope) : 0;

  const bool repeats = is_eager && last_eager_ && last_eager_->is_like(envelope);
  const size_t lead = repeats ? 0 : sizeof envelope;
  if (is_eager && !repeats) last_eager_ = envelope;
  std::byte* frame = link_->reserve(lead + inlined);
  if (!repeats) std::memcpy(frame, &envelope, sizeof envelope);
  stream.cursor.read(frame + lead, inlined);
  const FrameKind kind = repeats    ? FrameKind::kRepeat
                         : is_eager ? FrameKind::kEager
                                    : FrameKind::kRequest;
  link_->commit(header_of(kind, stream.number, lead + inlined));
}

void SendChannel::write_data() {
  Stream& stream = streams_.front();
  const uint64_t bytes = std::min(stream.remaining, frame_bytes_);
  const bool zero_copy = bytes > 0 && is_zero_copy(stream.transfer->envelope);
  const FrameKind kind = bytes > 0 ? FrameKind::kData : FrameKind::kIntact;
  take_spans(stream.cursor, bytes, frame_);
  link_->lend(header_of(kind, stream.number, bytes), frame_,
              zero_copy ? Loan::kUntilReceived : Loan::kUntilFlushed);
  lender_ = stream.transfer.get();
  stream.remaining -= bytes;
  if (stream.remaining > 0) return;
  (zero_copy ? awaiting_receipt_[stream.number] : unflushed_) = std::move(stream.transfer);
  streams_.pop_front();
}

bool SendChannel::flush() {
  if (!link_->flush()) return false;
  lender_ = nullptr;
  if (unflushed_) finish(std::exchange(unflushed_, nullptr), State::kDone);
  return true;
}

void SendChannel::lose_all() {
  if (unflushed_) finish(std::exchange(unflushed_, nullptr), State::kLost);
  for (const Stream& stream : std::exchange(streams_, {})) finish(stream.transfer, State::kLost);
  for (auto* awaiting : {&awaiting_grant_, &awaiting_receipt_}) {
    for (const auto& [_, transfer] : std::exchange(*awaiting, {})) finish(transfer, State::kLost);
  }
  for (const TransferPtr& transfer : std::exchange(unannounced_, {}))
    finish(transfer, State::kLost);
  withdrawn_.clear();
  credit_ = kCreditBytes;
}

// The receiver.

void ReceiveChannel::post(TransferPtr transfer) {
  const Position message = find_unmatched(transfer->envelope.tag);
  if (message != messages_.end() && !is_refused(transfer->envelope.tag)) {
    match(*message, std::move(transfer));
    retire_if_complete(message);
  } else if (is_lost(transfer->envelope.tag)) {
    finish(transfer, State::kLost);
  } else {
    remember(transfer->envelope.tag);
    inbox_.posted.push_back(std::move(transfer));
  }
}

void ReceiveChannel::cancel(const TransferPtr& transfer) {
  if (!std::erase(inbox_.posted, transfer)) {
    std::ranges::find(messages_, transfer, &Message::transfer)->transfer = nullptr;
  }
  finish(transfer, State::kCancelled);
}

std::vector<TransferPtr> ReceiveChannel::pending() const {
  std::vector<TransferPtr> found;
  for (const TransferPtr& recv : inbox_.posted) {
    if (recv->peer == peer_) found.push_back(recv);
  }
  for (const Message& message : messages_) {
    if (message.transfer) found.push_back(message.transfer);
  }
  return found;
}

std::optional<uint64_t> ReceiveChannel::arrival_for(const Transfer& recv) {
  const Position message = serves(recv) ? find_unmatched(recv.envelope.tag) : messages_.end();
  return message == messages_.end() ? std::nullopt : std::optional(message->arrival);
}

bool ReceiveChannel::read() {
  const Header* next = link_->peek();
  if (!next) return false;
  const Header header = *next;
  if (header.kind == FrameKind::kData) return read_data(header);
  if (header.kind != FrameKind::kIntact && header.kind != FrameKind::kWithdrawn) {
    return read_envelope(header);
  }
  read_last_word(header);
  return true;
}

void ReceiveChannel::read_last_word(const Header& header) {
  const Position message = find(header.call);
  require(header.bytes == 0 && (message->is_eager || message->is_matched));
  link_->receive({});
  if (header.kind == FrameKind::kIntact) {
    require(std::exchange(message->awaits_intact, false) && message->remaining == 0);
    retire_if_complete(message);
    return;
  }
  lost_tags_.insert(message->envelope.tag);
  if (message->transfer) finish(message->transfer, State::kLost);
  retire(message);
}

bool ReceiveChannel::read_envelope(const Header& header) {
  const bool repeats = header.kind == FrameKind::kRepeat && last_eager_;
  const bool is_eager = repeats || header.kind == FrameKind::kEager;
  const size_t lead = repeats ? 0 : sizeof(Envelope);
  require((is_eager || header.kind == FrameKind::kRequest) && header.bytes >= lead &&
          header.bytes <= lead + (is_eager ? kInlineBytes : 0));
  const std::byte* frame = link_->borrow(staging_.take(sizeof(Envelope) + kInlineBytes));
  if (!frame) return false;
  Envelope envelope;
  std::memcpy(&envelope, repeats ? static_cast<const void*>(&*last_eager_) : frame,
              sizeof envelope);
  if (is_eager && !repeats) last_eager_ = envelope;
  if (header.call % kMessagesPerReminder == 0) link_->delay_acknowledgements();
  const uint64_t inlined = header.bytes - lead;
  const uint64_t credit = is_eager ? credit_for(envelope) : 0;
  kept_credit_ += credit;
  require(!is_eager || (inlined <= envelope.bytes && envelope.bytes <= kLargestEagerBytes &&
                        kept_credit_ <= kCreditBytes));

  remember(envelope.tag);
  messages_.push_back({header.call, inbox_.arrivals++, envelope, is_eager, envelope.bytes, credit});
  Message& message = messages_.back();
  const auto recv = std::ranges::find_if(inbox_.posted, [&](const TransferPtr& each) {
    return each->envelope.tag == envelope.tag && serves(*each);
  });
  if (recv != inbox_.posted.end()) {
    match(message, std::move(*recv));
    inbox_.posted.erase(recv);
  }
  if (is_eager && !message.transfer) {
    message.kept = std::make_unique_for_overwrite<std::byte[]>(envelope.bytes);
    message.kept_spans = {Span(message.kept.get(), envelope.bytes)};
    message.cursor = SpanCursor(message.kept_spans);
  }
  message.cursor.write(frame + lead, inlined);
  message.remaining -= inlined;
  link_->release();
  retire_if_complete(std::prev(messages_.end()));
  return true;
}

bool ReceiveChannel::read_data(const Header& header) {
  const Position message = find(header.call);
  require(header.bytes > 0 && header.bytes <= std::min(message->remaining, kFrameBytes) &&
          (message->kept || message->is_matched));
  if (!message->kept && !message->transfer) {  // Its recv has been cancelled.
    frame_.assign(1, Span(staging_.take(kFrameBytes), header.bytes));
  } else if (frame_.empty()) {
    take_spans(message->cursor, header.bytes, frame_);
  }
  if (!link_->receive(frame_)) return false;
  frame_.clear();
  message->remaining -= header.bytes;
  if (message->remaining == 0 && message->awaits_intact) {
    replies_.push_back(header_of(FrameKind::kReceipt, message->number));
  }
  retire_if_complete(message);
  return true;
}

ReceiveChannel::Position ReceiveChannel::find(int64_t number) {
  // Bytes mostly belong to a recent message, however many older ones are kept.
  const auto found = std::find_if(messages_.rbegin(), messages_.rend(),
                                  [&](const Message& each) { return each.number == number; });
  require(found != messages_.rend());
  return std::prev(found.base());
}

ReceiveChannel::Position ReceiveChannel::find_unmatched(int64_t tag) {
  return std::ranges::find_if(
      messages_, [&](const Message& each) { return !each.is_matched && each.envelope.tag == tag; });
}

bool ReceiveChannel::serves(const Transfer& recv) const {
  if (is_refused(recv.envelope.tag)) return false;
  return recv.sources.empty() ? recv.peer == peer_
                              : std::ranges::binary_search(recv.sources, peer_);
}

void ReceiveChannel::match(Message& message, TransferPtr transfer) {
  transfer->peer = peer_;
  transfer->sources.clear();
  const Envelope& expected = transfer->envelope;
  const bool agrees =
      message.envelope.signature == expected.signature && message.envelope.bytes == expected.bytes;
  message.is_matched = true;
  if (!message.is_eager) {
    if (!agrees) message.remaining = 0;
    const FrameKind reply = message.remaining ? FrameKind::kGrant : FrameKind::kDecline;
    replies_.push_back(header_of(reply, message.number));
    message.awaits_intact = agrees && is_zero_copy(message.envelope);
  }
  if (!agrees) {
    transfer->received = message.envelope;
    finish(transfer, State::kMismatch);
    return;
  }
  if (!message.kept) message.cursor = SpanCursor(transfer->data);
  message.transfer = std::move(transfer);
}

void ReceiveChannel::retire_if_complete(Position message) {
  if (message->remaining || !message->is_matched || message->awaits_intact) return;
  if (const TransferPtr& recv = message->transfer) {
    if (message->kept) SpanCursor(recv->data).write(message->kept.get(), message->envelope.bytes);
    finish(recv, State::kDone);
  }
  retire(message);
}

void ReceiveChannel::retire(Position message) {
  owed_credit_ += message->credit;
  if (owed_credit_ >= kCreditBytes / 4) {
    kept_credit_ -= owed_credit_;
    replies_.push_back(header_of(FrameKind::kCredit, std::exchange(owed_credit_, 0)));
  }
  messages_.erase(message);
}

bool ReceiveChannel::write() {
  if (is_mute_) replies_.clear();
  try {
    if (is_mute_ || !link_->flush() || replies_.empty() || !link_->has_room(0)) return false;
    link_->lend(replies_.front(), {});
    replies_.pop_front();
    link_->flush();
  } catch (const LinkBroken&) {
    is_mute_ = true;  // The sender has gone, but what it sent can still be read.
  }
  return true;
}

void ReceiveChannel::lose_all() {
  for (const Message& message : messages_) {
    if (message.transfer) finish(message.transfer, State::kLost);
  }
  // A message that came after a lost one with its tag would take that one's place, so it goes too.
  std::vector<int64_t> broken_tags;
  std::erase_if(messages_, [&](const Message& message) {
    if (message.remaining || !message.is_eager) broken_tags.push_back(message.envelope.tag);
    return std::ranges::count(broken_tags, message.envelope.tag) > 0;
  });
  std::erase_if(inbox_.posted, [&](const TransferPtr& recv) {
    const bool is_lost = recv->peer == peer_;  // One from any source can still hear from others.
    if (is_lost) finish(recv, State::kLost);
    return is_lost;
  });
  // A new link starts with full credit.
  for (Message& message : messages_) message.credit = 0;
  kept_credit_ = owed_credit_ = 0;
  replies_.clear();
  frame_.clear();
  is_mute_ = false;
}

}  // namespace ringfold
