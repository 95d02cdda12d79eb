#include "xla/direct_kernel.h"

#include <bit>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ringfold {
namespace {

constexpr size_t kMostArguments = 32;

// Rounds to nearest and keeps subnormals while it lives. XLA's threads flush subnormals to zero,
// any library may have changed the mode, and every worker must get the same bits.
class IeeeFloats {
#ifdef __x86_64__
 public:
  IeeeFloats() {
    if (differs()) _mm_setcsr(kDefaultMode);
  }
  ~IeeeFloats() {
    if (differs()) _mm_setcsr(before_);
  }

 private:
  static constexpr uint32_t kDefaultMode = 0x1f80;
  static constexpr uint32_t kExceptionFlags = 0x3f;

  bool differs() const { return (before_ & ~kExceptionFlags) != kDefaultMode; }

  const uint32_t before_ = _mm_getcsr();
#endif
};

}  // namespace

// XLA's calling convention, which its kernel_c_api.h defines.
struct DirectKernel::Frame {
  struct Grid {
    uint64_t x, y, z;
  };
  struct Buffer {
    std::byte* data;
    size_t bytes;
  };

  const Grid* workgroups;
  const Grid* workgroup;
  size_t buffer_count;
  const Buffer* buffers;
};

DirectKernel::DirectKernel(Shape shape, const std::vector<std::string_view>& objects,
                           const std::vector<Launch>& launches, std::string_view constants,
                           uint64_t temporary_bytes)
    : Kernel(std::move(shape), /*least_tiles=*/1),
      objects_(objects.begin(), objects.end()),
      constants_(constants_memory_.take(constants.size())),
      temporary_bytes_(temporary_bytes) {
  std::ranges::copy(std::as_bytes(std::span(constants)), constants_);
  for (const Launch& launch : launches) {
    void* code = nullptr;
    for (const ObjectCode& object : objects_) code = code ? code : object.find(launch.symbol);
    if (!code) throw std::runtime_error("XLA's object code lacks " + launch.symbol);
    if (launch.arguments.size() > kMostArguments) {
      throw std::runtime_error(launch.symbol + " takes too many arguments");
    }
    functions_.push_back({reinterpret_cast<void* (*)(const Frame*)>(code), launch.arguments});
  }
}

void DirectKernel::run(std::byte* target, Sources sources, uint64_t tiles,
                       int32_t contributors) const {
  [[maybe_unused]] const IeeeFloats floats;
  alignas(kCacheLine) std::array<int32_t, 4> scalars{0, 0, 0, contributors};
  std::array<std::byte*, 6> bases{};
  auto base = [&](Buffer buffer) -> std::byte*& { return bases[static_cast<size_t>(buffer)]; };
  base(Buffer::kScalars) = reinterpret_cast<std::byte*>(scalars.data());
  base(Buffer::kConstants) = constants_;
  if (temporary_bytes_) {
    thread_local Arena temporaries;
    base(Buffer::kTemporaries) = temporaries.take(temporary_bytes_);
  }

  struct Cursor {
    Buffer buffer;
    uintptr_t address;
    uint64_t tile_bytes;
    int word_bits;  // The logarithm of a word's bytes.
  };
  auto cursor = [&](Buffer buffer, const std::byte* address, const Format& format) {
    return Cursor{buffer, reinterpret_cast<uintptr_t>(address), format.bytes(shape.tile_elements),
                  std::countr_zero(format.word_bytes())};
  };
  std::array<Cursor, 3> cursors{cursor(Buffer::kTarget, target, shape.target),
                                cursor(Buffer::kFirstSource, sources[0], shape.sources.front()),
                                cursor(Buffer::kSecondSource, sources[1], shape.sources.back())};

  static constexpr Frame::Grid kOneWorkgroup{1, 1, 1}, kFirstWorkgroup{0, 0, 0};
  std::array<Frame::Buffer, kMostArguments> buffers;
  for (uint64_t tile = 0; tile < tiles; ++tile) {
    for (size_t i = 0; i < cursors.size(); ++i) {
      Cursor& operand = cursors[i];
      const uintptr_t lead = operand.address % kCacheLine;
      base(operand.buffer) = reinterpret_cast<std::byte*>(operand.address - lead);
      scalars[i] = lead >> operand.word_bits;
      operand.address += operand.tile_bytes;
    }
    for (const Function& function : functions_) {
      size_t count = 0;
      for (const Argument& argument : function.arguments) {
        buffers[count++] = {base(argument.buffer) + argument.offset, argument.bytes};
      }
      const Frame frame{&kOneWorkgroup, &kFirstWorkgroup, count, buffers.data()};
      if (function.code(&frame)) throw std::runtime_error("one of XLA's kernels has failed");
    }
  }
}

}  // namespace ringfold
