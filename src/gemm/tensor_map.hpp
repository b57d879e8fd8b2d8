// The descriptors that TMA reads.
#pragma once

#include <cuda.h>

#include "epifuse/view.hpp"

namespace epifuse::gemm {

// For boxes of a 16-bit matrix, swizzled over the box's whole row, which is 32, 64 or 128 bytes.
// Loads past the edge give zeros, and stores there are dropped.
CUtensorMap tensor_map(const View& matrix, int box_rows, int box_columns);

}  // namespace epifuse::gemm
