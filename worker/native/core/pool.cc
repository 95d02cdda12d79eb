#include "core/pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <new>
#include <utility>

namespace ringfold {
namespace {

constexpr size_t kSmallestMapped = 32 << 10;  // Smaller blocks would waste much of a page.
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSlabBytes = 16 * kHugePage;

// Eight classes for each doubling, so a block is at most an eighth larger than was asked.
size_t size_class(size_t bytes) {
  size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) & -step;
}

size_t in_whole_pages(size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) & -page;
}

Span map_on_huge_pages(size_t bytes) {
  void* start =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  const size_t lead = -reinterpret_cast<uintptr_t>(start) & (kHugePage - 1);
  std::byte* memory = static_cast<std::byte*>(start) + lead;
  if (lead) munmap(start, lead);
  munmap(memory + bytes, kHugePage - lead);
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, bytes};
}

void release(std::byte* memory, size_t bytes) {
  if (bytes < kSmallestMapped) {
    ::operator delete (memory, std::align_val_t{kCacheLine});
  } else {
    munmap(memory, in_whole_pages(bytes));
  }
}

}  // namespace

void prefer_huge_pages(Span memory) {
  if (memory.size() < 2 * kHugePage) return;
  memory = memory.subspan(-reinterpret_cast<uintptr_t>(memory.data()) % kHugePage);
  madvise(memory.data(), memory.size() / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void Pool::set_limits(size_t limit, size_t limit_on_miss) {
  limit_ = limit;
  limit_on_miss_ = limit_on_miss;
  shrink(limit, Clock::now());
}

Span Pool::take(size_t bytes) {
  std::byte* memory;
  if (auto found = idle_.find(size_class(bytes)); found != idle_.end() && !found->second.empty()) {
    memory = found->second.back().memory;
    found->second.pop_back();
    idle_bytes_ -= found->first;
  } else {
    shrink(limit_on_miss_, Clock::now());
    memory = acquire(size_class(bytes));
  }
  live_bytes_ += bytes;
  return {memory, bytes};
}

std::byte* Pool::acquire(size_t bytes) {
  if (bytes < kSmallestMapped) {
    return static_cast<std::byte*>(::operator new (bytes, std::align_val_t{kCacheLine}));
  }
  bytes = in_whole_pages(bytes);
  if (bytes >= kHugePage) return map_on_huge_pages(bytes).data();
  if (slab_.size() < bytes) {
    const Span rest = std::exchange(slab_, map_on_huge_pages(kSlabBytes));
    if (!rest.empty()) munmap(rest.data(), rest.size());
  }
  return std::exchange(slab_, slab_.subspan(bytes)).data();
}

void Pool::give_back(Span memory) {
  live_bytes_ -= memory.size();
  const auto now = Clock::now();
  idle_[size_class(memory.size())].push_back({memory.data(), now});
  idle_bytes_ += size_class(memory.size());
  shrink(limit_, now);
}

// Frees the longest-idle blocks while over `limit`, sparing those that came after `idle_since`.
void Pool::shrink(size_t limit, Clock::time_point idle_since) {
  while (idle_bytes_ > limit) {
    std::erase_if(idle_, [](const auto& entry) { return entry.second.empty(); });
    auto oldest = std::min_element(idle_.begin(), idle_.end(), [](const auto& a, const auto& b) {
      return a.second.front().since < b.second.front().since;
    });
    auto& [bytes, blocks] = *oldest;
    if (blocks.front().since > idle_since) return;
    release(blocks.front().memory, bytes);
    blocks.pop_front();
    idle_bytes_ -= bytes;
  }
}

}  // namespace ringfold
