// All that a kernel file needs.
#pragma once

#include "runtime/buffer.h"
#include "runtime/export.h"
#include "runtime/parallel.h"
#include "runtime/tensor.h"
#include "simd/math.h"
#include "simd/vec.h"
