// A product's b in FP8 or FP4: hmops.PackedWeight, called coded here because packing means something else.
#pragma once

#include "gemm/matrix.h"
#include "simd/codes.h"

namespace hmops {

enum class CodeFormat { E4M3, E2M1 };

// One group's weight, as it is stored. The scales are bits: UInt8 of e8m0, or Int32 of float32.
struct CodedWeight {
  CodeFormat format;
  Matrix codes, scales;
  Index block_rows, block_columns;

  Index codes_per_byte() const { return format == CodeFormat::E2M1 ? 2 : 1; }
  float scale(Index block_row, Index block_column) const {
    const Index at = block_row * scales.row_step + block_column * scales.column_step;
    return scales.dtype == DType::UInt8 ? to_float(static_cast<const E8M0*>(scales.data)[at])
                                        : static_cast<const float*>(scales.data)[at];
  }
};

// A rectangle of a weight, or the transpose of one. Without a weight it tests false.
struct CodedMatrix {
  const CodedWeight* weight = nullptr;
  bool is_transposed = false;
  Range rows = {}, columns = {};  // the weight's own. The columns begin with a run.

  explicit operator bool() const { return weight != nullptr; }
  // As Matrix::block.
  CodedMatrix block(Index row, Index column, Index height, Index width) const {
    const auto part = [](Range whole, Index first, Index count) {
      return Range{whole.begin + first, std::min(whole.begin + first + count, whole.end)};
    };
    if (is_transposed) return {weight, true, part(rows, column, width), part(columns, row, height)};
    return {weight, false, part(rows, row, height), part(columns, column, width)};
  }
  Index stored_rows() const { return rows.end - rows.begin; }
  Index stored_columns() const { return columns.end - columns.begin; }
  Index runs() const { return ceil_div(stored_columns(), kRun); }  // of one stored row
  Matrix bytes() const {
    const Index each = weight->codes_per_byte();
    return weight->codes.block(rows.begin, columns.begin / each, stored_rows(), stored_columns() / each);
  }
};

// As `pack` of a Matrix. The target has room for whole runs: down its columns if the source is transposed, else along
// its rows.
void pack(const CodedMatrix& source, Rows<float> target, Index width);

// Decodes into `scratch`, which has room for whole runs, and gives the matrix that is then there.
Matrix as_bfloat16(const CodedMatrix& source, BFloat16* scratch);

// target = start + a·b for a few packed rows of a, with each run decoded into registers.
// The rows of a, padded with zeros, and those of `start` and `target` have room for whole runs.
void multiply_thin(Index rows, Rows<float> a, const CodedMatrix& b, Rows<float> start, Rows<float> target);

}  // namespace hmops
