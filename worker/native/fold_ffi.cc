#include "fold_ffi.h"

#include <exception>

#include "pump.h"
#include "xla/ffi/api/ffi.h"

namespace ringfold {
namespace {

namespace ffi = xla::ffi;

// Hands over a kernel's result, and answers (kernel, source, source, contributors). The sources
// are addresses. A kernel of -1 ends the loop.
ffi::Error next_tile(ffi::AnyBuffer pump_address, ffi::AnyBuffer result,
                     ffi::ResultBufferR1<ffi::S64> next) {
  if (pump_address.size_bytes() != sizeof(Pump*) || next->element_count() != 4) {
    return ffi::Error::InvalidArgument("ringfold_next_tile was given the wrong operands");
  }
  Pump* pump = *static_cast<Pump**>(pump_address.untyped_data());
  try {
    Span bytes(static_cast<std::byte*>(result.untyped_data()), result.size_bytes());
    Tile tile = pump->next_tile(bytes).value_or(Tile{-1, {}, 0});
    int64_t* answer = next->typed_data();
    answer[0] = tile.kernel;
    answer[1] = reinterpret_cast<intptr_t>(tile.sources[0]);
    answer[2] = reinterpret_cast<intptr_t>(tile.sources[1]);
    answer[3] = tile.contributors;
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

}  // namespace
}  // namespace ringfold

XLA_FFI_DEFINE_HANDLER_SYMBOL(RingfoldNextTile, ringfold::next_tile,
                              xla::ffi::Ffi::Bind()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::BufferR1<xla::ffi::S64>>());
