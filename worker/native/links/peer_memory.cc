#include "links/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <random>

namespace ringfold {

LoanToken::LoanToken() {
  std::random_device device;
  value_ = std::uniform_int_distribution<uint64_t>(1)(device);
}

Lender LoanToken::lender() const { return {getpid(), reinterpret_cast<uint64_t>(&value_), value_}; }

bool read_loan(const Lender& lender, uint64_t address, SpanList into) {
  std::array<iovec, kMostBorrowingSpans + 1> local;
  size_t bytes = 0, count = 0;
  for (Span span : into) {
    local[count++] = {span.data(), span.size()};
    bytes += span.size();
  }
  uint64_t token = 0;
  local[count++] = {&token, sizeof token};
  const std::array<iovec, 2> remote{
      {{reinterpret_cast<void*>(address), bytes},
       {reinterpret_cast<void*>(lender.token_address), sizeof token}}};
  const ssize_t got =
      process_vm_readv(lender.process, local.data(), count, remote.data(), remote.size(), 0);
  return got == static_cast<ssize_t>(bytes + sizeof token) && token == lender.token;
}

}  // namespace ringfold
