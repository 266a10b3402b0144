// Decoding a block of a weight for the first cache, in the place of packing it.
#include "gemm/decoders.h"

namespace hmops {
namespace {

template <class T>
void decode_rows(const CodedMatrix& source, Rows<T> target) {
  with_decoder(source, [target, rows = source.stored_rows(), runs = source.runs()](auto decoder) {
    for (Index row = 0; row < rows; ++row, decoder.next_row()) {
      for (Index i = 0; i < runs; ++i) {
        Run run;
        decoder.decode(i, run);
        T* to = target[row] + i * kRun;
        unrolled<kRunVectors / 2>(
            [&](int v) HMOPS_INLINE_LAMBDA { store_pair(to + 2 * v * kLanes, run[2 * v], run[2 * v + 1]); });
      }
    }
  });
}

// The weight's rows become the target's columns, kLanes of them at a time.
template <class Decoder>
void decode_transposed(Decoder first, Index rows, Index columns, Rows<float> target) {
  for (Index row = 0; row < rows; row += kLanes) {
    const int count = static_cast<int>(std::min<Index>(kLanes, rows - row));
    Run runs[kLanes];
    if (count < kLanes) std::memset(runs, 0, sizeof runs);
    Decoder decoder = first;
    for (Index column = 0; column < columns; column += kRun) {
      decoder = first;
      for (int i = 0; i < count; ++i, decoder.next_row()) decoder.decode(column / kRun, runs[i]);
      float* to = target[column] + row;
      for (int v = 0; v < kRunVectors; ++v) {
        Vec square[kLanes];
        unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { square[i] = runs[i][v]; });
        transpose(square);
        unrolled<kLanes>([&](int i) HMOPS_INLINE_LAMBDA { store(to, square[i]), advance(to, target.step); });
      }
    }
    first = decoder;
  }
}

}  // namespace

void ScalarDecoder::decode(Index i, Run& run) const {
  const Matrix& codes = weight->codes;
  const uint8_t* bytes = static_cast<const uint8_t*>(codes.data) + row * codes.row_step;
  const Index first = columns.begin + i * kRun, block_row = row / weight->block_rows;
  float values[kRun] = {};
  for (Index column = first; column < std::min(first + kRun, columns.end); ++column) {
    const float code = weight->format == CodeFormat::E4M3
                           ? e4m3_value(bytes[column * codes.column_step])
                           : kE2M1[bytes[column / 2 * codes.column_step] >> 4 * (column % 2) & 15];
    values[column - first] = code * weight->scale(block_row, column / weight->block_columns);
  }
  std::memcpy(run, values, sizeof values);
}

std::vector<float> fp8_factors(const CodedMatrix& matrix) {
  const CodedWeight& weight = *matrix.weight;
  if (weight.block_columns % kRun != 0) return {};
  const Index first = matrix.rows.begin / weight.block_rows, last = (matrix.rows.end - 1) / weight.block_rows;
  const Index runs = matrix.runs();
  std::vector<float> factors((last - first + 1) * runs);
  for (Index i = 0; i < runs; ++i) {
    const Index block_column = (matrix.columns.begin + i * kRun) / weight.block_columns;
    for (Index block_row = first; block_row <= last; ++block_row) {
      const float factor = kE4M3OverFloat16 * weight.scale(block_row, block_column);
      if (std::isinf(factor)) return {};
      factors[(block_row - first) * runs + i] = factor;
    }
  }
  return factors;
}

void pack(const CodedMatrix& source, Rows<float> target, Index width) {
  const Index rows = source.stored_rows(), columns = source.stored_columns();
  if (source.is_transposed) {
    with_decoder(source, [&](auto decoder) { decode_transposed(decoder, rows, columns, target); });
    clear_columns(target, columns, rows, width);
  } else {
    decode_rows(source, target);
    clear_columns(target, rows, columns, width);
  }
}

Matrix as_bfloat16(const CodedMatrix& source, BFloat16* scratch) {
  const Index step = source.runs() * kRun;
  decode_rows<BFloat16>(source, {scratch, step});
  const Matrix stored{scratch, DType::BFloat16, source.stored_rows(), source.stored_columns(), step, 1};
  return source.is_transposed ? stored.transposed() : stored;
}

}  // namespace hmops
