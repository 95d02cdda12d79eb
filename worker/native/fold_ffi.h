// The call through which a fold's XLA loop drives the pump.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* RingfoldNextTile(XLA_FFI_CallFrame* frame);
