// A kernel that calls the machine code of an XLA executable, with no XLA runtime in between.
//
// The executable computes one tile. XLA assumes that its buffers start on a cache line, so each
// operand is passed as the address of its line and an offset from there, and the executable
// slices the tile out itself. ringfold/fold/kernels.py builds it, and checks the result.
#pragma once

#include "core/kernel.h"
#include "xla/object_code.h"

namespace ringfold {

class DirectKernel final : public Kernel {
 public:
  // The executable's buffers. The first four are its parameters, in this order.
  enum class Buffer {
    kTarget,
    kScalars,  // Four int32: the offsets of the target and the sources in words, and contributors.
    kFirstSource,
    kSecondSource,
    kTemporaries,
    kConstants,
  };
  struct Argument {
    Buffer buffer;
    uint64_t offset;
    uint64_t bytes;
  };
  // One call of a compiled function, which XLA names a kernel thunk.
  struct Launch {
    std::string symbol;
    std::vector<Argument> arguments;
  };

  // Throws std::runtime_error if the code cannot be loaded.
  DirectKernel(Shape shape, const std::vector<std::string_view>& objects,
               const std::vector<Launch>& launches, std::string_view constants,
               uint64_t temporary_bytes);

  void run(std::byte* target, Sources sources, uint64_t tiles, int32_t contributors) const override;

 private:
  struct Frame;
  struct Function {
    void* (*code)(const Frame*);
    std::vector<Argument> arguments;
  };

  std::vector<ObjectCode> objects_;
  std::vector<Function> functions_;
  Arena constants_memory_;
  std::byte* const constants_;
  const uint64_t temporary_bytes_;
};

}  // namespace ringfold
