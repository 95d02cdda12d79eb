#include "core/folder.h"

namespace ringfold {
namespace {

// With several targets, this many tiles are folded and then copied while they are still in cache.
constexpr uint64_t kTilesPerCopy = 8;

// How many whole tiles the kernel could work on at the cursor, without a copy.
uint64_t tiles_in_place(SpanCursor& cursor, const Format& format, uint32_t tile_elements) {
  const Span span = cursor.contiguous();
  const uint64_t tile_bytes = format.bytes(tile_elements);
  if (span.size() < tile_bytes) return 0;
  const bool is_aligned = reinterpret_cast<uintptr_t>(span.data()) % format.word_bytes() == 0;
  return is_aligned ? span.size() / tile_bytes : 0;
}

}  // namespace

void Folder::fold(const Kernel& kernel, std::span<SpanCursor> sources,
                  std::span<SpanCursor> targets, uint64_t elements, int32_t contributors) {
  const Kernel::Shape& shape = kernel.shape;
  const uint32_t tile = shape.tile_elements;
  while (elements > 0) {
    std::array<uint64_t, 2> source_tiles{};
    const uint64_t target_tiles = tiles_in_place(targets[0], shape.target, tile);
    const bool is_copied = targets.size() > 1 || targets[0].bypasses_cache();
    uint64_t tiles = is_copied ? std::min(target_tiles, kTilesPerCopy) : target_tiles;
    for (size_t i = 0; i < sources.size(); ++i) {
      source_tiles[i] = tiles_in_place(sources[i], shape.sources[i], tile);
      tiles = std::min(tiles, source_tiles[i]);
    }
    tiles = std::max(tiles, kernel.least_tiles);
    if (tiles * tile > elements) tiles = elements <= tile ? 1 : (elements + tile - 1) / tile;
    const uint64_t count = std::min(elements, tiles * tile);
    const bool is_whole = count == tiles * tile;

    Kernel::Sources from{};
    std::array<Span, 2> bounced;
    for (size_t i = 0; i < sources.size(); ++i) {
      const uint64_t bytes = shape.sources[i].bytes(count);
      if (is_whole && source_tiles[i] >= tiles) {
        from[i] = sources[i].take(bytes).data();
      } else {
        bounced[i] = {source_bounces_[i].take(shape.sources[i].bytes(tiles * tile)), bytes};
        sources[i].read(bounced[i].data(), bytes);
        from[i] = bounced[i].data();
      }
    }
    const uint64_t bytes = shape.target.bytes(count);
    const bool writes_in_place = is_whole && target_tiles >= tiles && !targets[0].bypasses_cache();
    std::byte* to = writes_in_place ? targets[0].take(bytes).data()
                                    : target_bounce_.take(shape.target.bytes(tiles * tile));
    kernel.run(to, from, tiles, contributors);

    for (Span used : bounced) std::ranges::fill(used, std::byte{0});
    for (SpanCursor& target : targets.subspan(writes_in_place)) target.write(to, bytes);
    elements -= count;
  }
}

}  // namespace ringfold
