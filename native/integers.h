// Any 32-bit integers through the rANS coder: what a table cannot hold goes into a stream of plain bits.
#pragma once

#include "rans.h"

namespace kvc {

Bytes encode_integers(const int32_t* values, Runs runs, const Kernel& kernel);
void decode_integers(ByteView stream, Runs runs, const Kernel& kernel, int32_t* values);

}  // namespace kvc
