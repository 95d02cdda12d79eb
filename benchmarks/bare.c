// The floor under Ringfold's all-reduce: its schedules, copies and system calls in plain C, with no
// Python, no headers on the frames, no checks, and results that are already allocated.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
  kMostWorkers = 8,
  kLongestSlice = 512 << 10,
  kSlotBytes = 128 << 10,
  kCachedBytes = 16 << 10
};

// What Ringfold chooses for a call. benchmarks/bare.py fills it in.
struct Method {
  enum { kExchange, kStar, kShuffle } schedule;
  bool has_barrier, splices, bypasses_cache;
};

struct Shared {
  struct {
    _Alignas(128) atomic_long count;
  } progress[kMostWorkers];
  _Alignas(4096) char slots[2][kMostWorkers][kMostWorkers][kSlotBytes];
};
const size_t shared_bytes = sizeof(struct Shared);

static int rank, size, sockets[kMostWorkers], pipes[kMostWorkers][2];
static bool yields;
static struct Shared* shared;  // Null over TCP.
static long progress, generation;
static _Alignas(64) char staging[kMostWorkers][kLongestSlice];

#define FOR_PEERS(peer) for (int peer = (rank + 1) % size; peer != rank; peer = (peer + 1) % size)

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void add(char* to, const char* a, const char* b, size_t bytes) {
#pragma GCC ivdep
  for (size_t i = 0; i < bytes / sizeof(float); ++i) {
    ((float*)to)[i] = ((const float*)a)[i] + ((const float*)b)[i];
  }
}

// The start of a worker's chunk, on a cache line.
static size_t chunk_start(size_t bytes, int owner) {
  return owner == size ? bytes : bytes / size / 64 * 64 * owner;
}

// How much of a worker's chunk lies in the slice that starts at `at`.
static size_t slice_of(size_t bytes, int owner, size_t at, size_t longest) {
  const size_t chunk = chunk_start(bytes, owner + 1) - chunk_start(bytes, owner);
  return at < chunk ? least(chunk - at, longest) : 0;
}

// Shared memory.

static void meet(void) {
  atomic_store(&shared->progress[rank].count, ++progress);
  FOR_PEERS(peer) {
    while (atomic_load(&shared->progress[peer].count) < progress) {
      if (yields) sched_yield();
    }
  }
}

static void store(char* to, const char* from, size_t bytes, bool bypasses_cache) {
  size_t at = 0;
#ifdef __SSE2__
  for (; bypasses_cache && at + 16 <= bytes; at += 16) {
    _mm_stream_si128((__m128i*)(to + at), _mm_load_si128((const __m128i*)(from + at)));
  }
#endif
  memcpy(to + at, from + at, bytes - at);
}

static void exchange_in_memory(const char* in, char* out, size_t bytes) {
  // A worker writes the slot that it has read in the call before last.
  const long turn = ++generation;
  memcpy(shared->slots[turn % 2][(rank + turn / 2) % size][0], in, bytes);
  meet();
  FOR_PEERS(peer) {
    add(out, in, shared->slots[turn % 2][(peer + turn / 2) % size][0], bytes);
    in = out;
  }
}

static void shuffle_in_memory(const char* in, char* out, size_t bytes, bool bypasses_cache) {
  char(*slots)[kMostWorkers][kSlotBytes] = shared->slots[0];
  for (size_t at = 0; slice_of(bytes, size - 1, at, kSlotBytes); at += kSlotBytes) {
    FOR_PEERS(peer) {
      memcpy(slots[rank][peer], in + chunk_start(bytes, peer) + at,
             slice_of(bytes, peer, at, kSlotBytes));
    }
    meet();
    const size_t own = chunk_start(bytes, rank) + at,
                 length = slice_of(bytes, rank, at, kSlotBytes);
    for (size_t done = 0; done < length; done += kCachedBytes) {
      const size_t part = least(length - done, kCachedBytes);
      char* total = slots[(rank + 1) % size][rank] + done;
      FOR_PEERS(peer) {
        const char* term = slots[peer][rank] + done;
        add(total, total, term == total ? in + own + done : term, part);
      }
      FOR_PEERS(peer) {
        if (slots[peer][rank] + done != total) memcpy(slots[peer][rank] + done, total, part);
      }
      store(out + own + done, total, part, bypasses_cache);
    }
    meet();
    FOR_PEERS(peer) {
      store(out + chunk_start(bytes, peer) + at, slots[rank][peer],
            slice_of(bytes, peer, at, kSlotBytes), bypasses_cache);
    }
  }
}

// TCP.

static void advance(struct iovec* range, ssize_t moved) {
  if (moved == 0 || (moved < 0 && errno != EAGAIN)) abort();
  if (moved > 0) *range = (struct iovec){(char*)range->iov_base + moved, range->iov_len - moved};
}

// Sends one range to each peer, and receives one from each.
static void swap(struct iovec* sent, struct iovec* received, bool splices) {
  size_t piped[kMostWorkers] = {0};
  for (bool is_done = false; !is_done;) {
    is_done = true;
    FOR_PEERS(peer) {
      struct iovec* range = &sent[peer];
      if (range->iov_len && splices) {
        if (!piped[peer]) piped[peer] = vmsplice(pipes[peer][1], range, 1, 0);
        const size_t before = range->iov_len;
        advance(range, splice(pipes[peer][0], 0, sockets[peer], 0, piped[peer], SPLICE_F_NONBLOCK));
        piped[peer] -= before - range->iov_len;
      } else if (range->iov_len) {
        advance(range, send(sockets[peer], range->iov_base, range->iov_len, 0));
      }
    }
    FOR_PEERS(peer) {
      struct iovec* range = &received[peer];
      if (range->iov_len) advance(range, recv(sockets[peer], range->iov_base, range->iov_len, 0));
      is_done &= !range->iov_len && !sent[peer].iov_len;
    }
    if (!is_done && yields) sched_yield();
  }
}

static void exchange_or_star(const char* in, char* out, size_t bytes, bool is_star) {
  struct iovec sent[kMostWorkers] = {0}, received[kMostWorkers] = {0};
  if (is_star && rank > 0) {
    sent[0] = (struct iovec){(char*)in, bytes};
    received[0] = (struct iovec){out, bytes};
    swap(sent, received, false);
    return;
  }
  FOR_PEERS(peer) {
    sent[peer] = (struct iovec){(char*)in, is_star ? 0 : bytes};
    received[peer] = (struct iovec){staging[peer], bytes};
  }
  swap(sent, received, false);
  FOR_PEERS(peer) {
    add(out, in, staging[peer], bytes);
    in = out;
    sent[peer] = (struct iovec){out, is_star ? bytes : 0};
  }
  swap(sent, received, false);
}

static void shuffle_over_tcp(const char* in, char* out, size_t bytes, bool splices) {
  struct iovec sent[kMostWorkers], received[kMostWorkers];
  for (size_t at = 0; slice_of(bytes, size - 1, at, kLongestSlice); at += kLongestSlice) {
    const size_t own = chunk_start(bytes, rank) + at,
                 length = slice_of(bytes, rank, at, kLongestSlice);
    FOR_PEERS(peer) {
      sent[peer] = (struct iovec){(char*)in + chunk_start(bytes, peer) + at,
                                  slice_of(bytes, peer, at, kLongestSlice)};
      received[peer] = (struct iovec){staging[peer], length};
    }
    swap(sent, received, splices);
    const char* total = in + own;
    FOR_PEERS(peer) {
      add(out + own, total, staging[peer], length);
      total = out + own;
      sent[peer] = (struct iovec){out + own, length};
      received[peer] = (struct iovec){out + chunk_start(bytes, peer) + at,
                                      slice_of(bytes, peer, at, kLongestSlice)};
    }
    swap(sent, received, splices);
  }
}

// For Python.

void attach(int own_rank, int workers, bool shares_cores, const int* by_rank, void* memory) {
  rank = own_rank, size = workers, yields = shares_cores, shared = memory;
  FOR_PEERS(peer) {
    sockets[peer] = by_rank[peer];
    if (pipe(pipes[peer]) || fcntl(pipes[peer][1], F_SETPIPE_SZ, 1 << 20) < 0) abort();
  }
}

void barrier(void) {
  float in = 0, out;
  shared ? meet() : exchange_or_star((char*)&in, (char*)&out, sizeof in, size > 2);
}

void all_reduce_each(char** inputs, char** outputs, int calls, size_t bytes,
                     const struct Method* method) {
  for (int call = 0; call < calls; ++call) {
    if (method->schedule != kShuffle && shared) {
      exchange_in_memory(inputs[call], outputs[call], bytes);
    } else if (method->schedule != kShuffle) {
      exchange_or_star(inputs[call], outputs[call], bytes, method->schedule == kStar);
    } else if (shared) {
      shuffle_in_memory(inputs[call], outputs[call], bytes, method->bypasses_cache);
    } else {
      shuffle_over_tcp(inputs[call], outputs[call], bytes, method->splices);
    }
    for (int rounds = method->has_barrier + 2 * method->splices; rounds > 0; --rounds) barrier();
  }
}
