// A decoder walks down the stored rows of a CodedMatrix. decode(i, run) gives run i of the row that it is at.
#pragma once

#include <cmath>

#include "gemm/coded.h"

namespace hmops {

// Asks for the codes that lie some rows further down. They may be past the weight's end, which does no harm.
HMOPS_INLINE void prefetch_below(const uint8_t* codes, Index row_step) {
  constexpr Index kRowsAhead = 16;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(codes) + kRowsAhead * row_step));
}

struct Fp8Decoder {
  Rows<const uint8_t> codes;
  Rows<const float> factors;  // for each row of blocks, one for each run
  Index block_rows, rows_left_in_block;

  HMOPS_INLINE void decode(Index i, Run& run) const { decode_e4m3(codes.data + i * kRun, factors.data[i], run); }
  HMOPS_INLINE void prefetch(Index i) const { prefetch_below(codes.data + i * kRun, codes.step); }
  HMOPS_INLINE void next_row() {
    codes.data += codes.step;
    if (--rows_left_in_block == 0) factors.data += factors.step, rows_left_in_block = block_rows;
  }
};

template <class Scale>
struct Fp4Decoder {
  Rows<const uint8_t> codes;
  Rows<const Scale> scales;

  HMOPS_INLINE void decode(Index i, Run& run) const { decode_e2m1(codes.data + i * (kRun / 2), scales.data[i], run); }
  HMOPS_INLINE void prefetch(Index i) const { prefetch_below(codes.data + i * (kRun / 2), codes.step); }
  HMOPS_INLINE void next_row() { codes.data += codes.step, scales.data += scales.step; }
};

// One number at a time, for what no checkpoint has: any strides, block or scale, and a short last run.
struct ScalarDecoder {
  const CodedWeight* weight;
  Index row;
  Range columns;

  void decode(Index i, Run& run) const;
  void prefetch(Index) const {}
  void next_row() { ++row; }
};

// What Fp8Decoder multiplies by. Empty if a run has two scales, or a scale is too large to be made a factor.
std::vector<float> fp8_factors(const CodedMatrix& matrix);

// Calls body with the fastest decoder that serves a matrix, which is not empty, at its first row.
template <class Body>
void with_decoder(const CodedMatrix& matrix, const Body& body) {
  const CodedWeight& weight = *matrix.weight;
  const Matrix bytes = matrix.bytes();
  const Rows<const uint8_t> codes{static_cast<const uint8_t*>(bytes.data), bytes.row_step};
  const bool has_whole_runs = bytes.column_step == 1 && matrix.stored_columns() % kRun == 0;
  if (has_whole_runs && weight.format == CodeFormat::E4M3) {
    if (const std::vector<float> factors = fp8_factors(matrix); !factors.empty()) {
      const Index rows_left = weight.block_rows - matrix.rows.begin % weight.block_rows;
      return body(Fp8Decoder{codes, {factors.data(), matrix.runs()}, weight.block_rows, rows_left});
    }
  } else if (has_whole_runs && (weight.scales.column_step == 1 || matrix.runs() == 1)) {
    const Matrix scales =
        weight.scales.block(matrix.rows.begin, matrix.columns.begin / kRun, bytes.rows, matrix.runs());
    if (scales.dtype == DType::UInt8) {
      return body(Fp4Decoder<E8M0>{codes, {static_cast<const E8M0*>(scales.data), scales.row_step}});
    }
    return body(Fp4Decoder<float>{codes, {static_cast<const float*>(scales.data), scales.row_step}});
  }
  body(ScalarDecoder{&weight, matrix.rows.begin, matrix.columns});
}

}  // namespace hmops
