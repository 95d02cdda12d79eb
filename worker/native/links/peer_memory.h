// Reads another worker's memory on this host, which saves one of the two copies through a slot.
//
// A lender that gives up on a call may change its array before the peer has read it, and a dead
// one's process id may be reused. So each read also fetches the lender's token, after the data.
// The bytes count only if the token was still there.
#pragma once

#include <sys/types.h>

#include <atomic>

#include "core/spans.h"

namespace ringfold {

// All that a reader needs to know of a lender.
struct Lender {
  pid_t process;
  uint64_t token_address;
  uint64_t token;
};

// Its destruction revokes every loan that was made under it.
class LoanToken {
 public:
  LoanToken();
  ~LoanToken() { value_ = 0; }

  Lender lender() const;

 private:
  std::atomic<uint64_t> value_;
};

// The most spans that one loan may be read into.
constexpr size_t kMostBorrowingSpans = 1023;

// False if the loan is revoked, or if the system forbids such reads, as Yama and seccomp can.
bool read_loan(const Lender& lender, uint64_t address, SpanList into);

}  // namespace ringfold
