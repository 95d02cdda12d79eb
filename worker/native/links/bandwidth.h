// Measures a path between two hosts by filling it.
#pragma once

#include <span>

#include "core/waiting.h"

namespace ringfold {

// Sends on all the sockets while the peer does the same. It takes `shortest`, or up to `longest`
// on a path that is slow or stalls. Returns the bytes a second that came in, leaving out the first
// half of the time, in which TCP is still gaining speed. Returns 0 if the peer stopped too soon to
// tell.
double measure_incoming_rate(std::span<const int> sockets, Clock::duration shortest,
                             Clock::duration longest);

}  // namespace ringfold
