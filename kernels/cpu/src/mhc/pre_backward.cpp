// The backward of mhc_pre and mhc_head, a block of tokens at a time. A first pass over x gives d_mix. A second, from
// the last cache, gives
//
//     d_x = d_mix·phi − through_rms·x·inv_rms + pre·d_y + d_residual        d_phi += d_mixᵀ·x
#include "gemm/gemm.h"
#include "gemm/long_sums.h"
#include "mhc/mhc.h"

namespace hmops {
namespace {

constexpr Index kBlock = 8 * kTileRows;     // tokens that share one pass over phi and d_phi
constexpr Index kGroup = 4 * kTileRows;     // tokens whose operands are prefetched together
constexpr Index kFloatsOfChunk = 12 << 10;  // the second cache holds one of phi, one of d_phi and a block of x

struct Operands {
  const DenseRows &d_y, &d_residual, &x;
  const Tensor &d_h_post, &d_res_logits, &mix, &inv_rms;
  const Branches& branches;
  const Chunked* phi;  // null if d_x is not wanted
  float hc_eps;
  const Output& d_x;
};

// The sums over some of the tokens. Those of d_phi are before the product with gamma.
struct Sums {
  std::optional<Chunked> d_phi;
  std::vector<double> d_alpha, d_beta;  // one for each row
};

class Block {
 public:
  Block(const Operands& operands, const Chunked* layout)
      : in_(operands),
        n_(in_.branches.n),
        rows_(in_.branches.rows),
        depth_(in_.x.size[1] / n_),
        mix_(kBlock * rows_),
        logits_(kBlock * rows_),
        gates_(kBlock * rows_),
        slopes_(kBlock * rows_),
        d_mix_(kBlock * rows_),
        d_mix_transposed_(kBlock * rows_),
        step_(layout ? layout->step : 0),
        wide_x_(std::min(kBlock, in_.x.size[0]) * step_),
        projected_(std::min(kGroup, in_.x.size[0]) * step_) {}

  // The first pass. It adds to d_alpha and d_beta, unless they are null.
  void begin(Index first, Index tokens, double* d_alpha, double* d_beta) {
    first_ = first, tokens_ = tokens;
    widen_rows(in_.mix, first, first + tokens, mix_);
    widen_rows(in_.inv_rms, first, first + tokens, inv_rms_);
    in_.branches.compute_logits(mix_, inv_rms_, tokens, logits_);
    for_vectors(tokens * rows_, [&](Index i, auto lanes) {
      const auto [rising, falling] = sigmoids(load(logits_ + i, lanes));
      store(gates_ + i, rising + in_.hc_eps, lanes);
      store(slopes_ + i, rising * falling, lanes);
    });
    for (Index t = 0; t < tokens; ++t) {
      float* const d = d_mix_ + t * rows_;
      compute_d_logits(t, d);
      double through_rms = 0;
      for (Index row = 0; row < rows_; ++row) {
        const float v = mix_[t * rows_ + row] * inv_rms_[t];
        if (d_alpha) d_alpha[row] += double(d[row]) * v, d_beta[row] += d[row];
        d_mix_transposed_[row * kBlock + t] = d[row] = d[row] * in_.branches.alpha[row] * inv_rms_[t];
        through_rms += double(d[row]) * v;
      }
      through_rms_[t] = static_cast<float>(through_rms / in_.x.size[1]);
    }
  }

  // The second pass, over one chunk of the columns. `d_phi` may be null.
  void finish(const Chunked& layout, Index chunk, const Chunked* d_phi, bool is_first_block) {
    const Index column = chunk * layout.columns, columns = layout.columns_in(chunk), padded = round_up(columns, kPanel);
    const Rows<float> wide_x{wide_x_, step_};
    const auto part_of = [&](const Tensor& tensor, Index t, Index count) {
      return tensor ? matrix_of(tensor, 0, 1).block(first_ + t, column, count, columns) : Matrix{};
    };
    for_pieces(0, tokens_, kGroup, [&](Index t, Index count) {
      if (!in_.phi) return pack(part_of(in_.x, t, count), wide_x.from(t, 0), padded);
      const PackedProduct product{count, rows_, padded, {d_mix_ + t * rows_, rows_}, (*in_.phi)[chunk]};
      const Rows<float> projected{projected_, step_};
      Prefetcher prefetcher(part_of(in_.d_residual, t, count), part_of(in_.x, t, count), product.steps());
      multiply_by_panels(product, projected, prefetcher);
      for (Index i = 0; i < count; ++i) {
        dispatch(in_.x.dtype,
                 [&](auto type) { write_d_x<decltype(type)>(t + i, column, columns, projected[i], wide_x[t + i]); });
        std::fill(wide_x[t + i] + columns, wide_x[t + i] + padded, 0.0f);
      }
    });
    if (!d_phi) return;
    const Rows<float> sums = (*d_phi)[chunk], start = is_first_block ? Rows<float>{} : sums;
    Prefetcher none;
    multiply_by_panels({rows_, tokens_, padded, {d_mix_transposed_, kBlock}, wide_x, start}, sums, none);
  }

 private:
  void compute_d_logits(Index t, float* d) const {
    const Index token = first_ + t;
    const float* slopes = slopes_ + t * rows_;
    std::fill_n(d, n_, 0.0f);
    add_dots(Streams(in_.d_y, token, 1), Streams(in_.x, token, n_), depth_, d);
    for (Index i = 0; i < n_; ++i) d[i] *= slopes[i];
    if (rows_ == n_) return;
    widen_rows(in_.d_h_post, token, token + 1, d + n_);
    for (Index i = n_; i < 2 * n_; ++i) d[i] *= 2 * slopes[i];
    widen_rows(in_.d_res_logits, token, token + 1, d + 2 * n_);
  }

  // It also leaves x in `wide_x`.
  template <class T>
  __attribute__((noinline)) void write_d_x(Index t, Index first_column, Index columns, const float* projected,
                                           float* wide_x) const {
    const Index token = first_ + t, end = first_column + columns;
    const float inv_rms = inv_rms_[t], through_rms = -through_rms_[t];
    for (Index column = first_column, count; column < end; column += count, projected += count, wide_x += count) {
      const Index stream = column / depth_, within = column % depth_;
      count = std::min(end - column, depth_ - within);
      const float pre = gates_[t * rows_ + stream];
      const T *x = in_.x.at<T>(token, column), *d_y = in_.d_y.at<T>(token, within);
      const T* d_residual = in_.d_residual ? in_.d_residual.at<T>(token, column) : nullptr;
      // These runs are too short for the hardware prefetcher, so ask for the next token's.
      const Index next = std::min(token + 1, first_ + tokens_ - 1);
      const T *next_d_x = in_.d_x.at<T>(next, column), *next_d_y = in_.d_y.at<T>(next, within);
      store_each(in_.d_x.at<T>(token, column), count, [=](Index i, auto lanes) HMOPS_INLINE_LAMBDA {
        __builtin_prefetch(next_d_x + i, 1);
        __builtin_prefetch(next_d_y + i);
        const Vec value = load(x + i, lanes);
        store(wide_x + i, value, lanes);
        const Vec sum = fma(pre, load(d_y + i, lanes), fma(through_rms, value * inv_rms, load(projected + i, lanes)));
        return d_residual ? sum + load(d_residual + i, lanes) : sum;
      });
    }
  }

  const Operands& in_;
  const Index n_, rows_, depth_;
  const Buffer<float> mix_, logits_, gates_, slopes_, d_mix_, d_mix_transposed_;
  const Index step_;
  const Buffer<float> wide_x_, projected_;
  float inv_rms_[kBlock], through_rms_[kBlock];
  Index first_ = 0, tokens_ = 0;
};

void write_d_phi(const std::vector<Sums>& parts, const Tensor& phi, const Tensor& gamma, const Output& d_phi,
                 const Output& d_gamma) {
  const Chunked& total = *parts[0].d_phi;
  parallel_for(total.chunks(), double(parts.size()) * total.rows * total.columns, [&](Index begin, Index end) {
    alignas(64) float spare_gamma[Chunked::kMostColumns], spare_phi[Chunked::kMostColumns],
        d_scales[Chunked::kMostColumns];
    for (Index chunk = begin; chunk < end; ++chunk) {
      const Index column = chunk * total.columns, count = total.columns_in(chunk);
      const float* scales = gamma ? widened(gamma, gamma.offset(column), gamma.stride[0], count, spare_gamma) : nullptr;
      std::fill_n(d_scales, count, 0.0f);
      for (Index row = 0; row < total.rows; ++row) {
        float* const sums = total[chunk][row];
        for (size_t part = 1; part < parts.size(); ++part) {
          const float* other = (*parts[part].d_phi)[chunk][row];
          for (Index i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) + load(other + i));
        }
        if (d_gamma) {
          const float* values = widened(phi, phi.offset(row, column), phi.stride[1], count, spare_phi);
          for (Index i = 0; i < count; ++i) d_scales[i] += sums[i] * values[i];
        }
        if (!d_phi) continue;
        for (Index i = 0; scales && i < count; ++i) sums[i] *= scales[i];
        narrow(sums, count, d_phi, d_phi.offset(row, column));
      }
      if (d_gamma) narrow(d_scales, count, d_gamma, column);
    }
  });
}

void write_d_branches(const std::vector<Sums>& parts, const Branches& branches, const Output& d_alpha,
                      const Output& d_beta) {
  double alphas[3] = {};
  std::vector<float> results(branches.rows);
  for (Index row = 0; row < branches.rows; ++row) {
    double beta = 0;
    for (const Sums& part : parts) alphas[branches.branch_of(row)] += part.d_alpha[row], beta += part.d_beta[row];
    results[row] = static_cast<float>(beta);
  }
  if (d_beta) narrow(results.data(), branches.rows, d_beta, 0);
  const float rounded[3] = {float(alphas[0]), float(alphas[1]), float(alphas[2])};
  if (d_alpha) narrow(rounded, d_alpha.size[0], d_alpha, 0);
}

// The head has no d_h_post, d_res_logits or d_residual.
void mhc_pre_backward(const DenseRows& d_y, const Tensor& d_h_post, const Tensor& d_res_logits,
                      const DenseRows& d_residual, const Tensor& mix, const Tensor& inv_rms, const DenseRows& x,
                      const Tensor& phi, const Tensor& branch_alpha, const Tensor& branch_beta, const Tensor& gamma,
                      Index n, float hc_eps, const Output& d_x, const Output& d_phi, const Output& d_alpha,
                      const Output& d_beta, const Output& d_gamma) {
  const Branches branches(branch_alpha, branch_beta, n);
  const Index tokens = x.size[0], width = x.size[1], rows = branches.rows;
  const std::optional<Chunked> weights = d_x ? std::optional(folded(phi, gamma, kFloatsOfChunk)) : std::nullopt;
  const Operands operands{
      d_y, d_residual, x, d_h_post, d_res_logits, mix, inv_rms, branches, weights ? &*weights : nullptr, hc_eps, d_x};

  // Each part of the tokens has its own d_phi, which should not outweigh them. Workers left over split the columns.
  const int workers = workers_for(max_workers, 2.0 * (rows + 4) * tokens * width);
  const int token_parts = static_cast<int>(std::clamp<Index>(tokens / std::max<Index>(rows, 16), 1, workers));
  std::vector<Sums> parts(token_parts);
  for (Sums& part : parts) {
    if (d_phi || d_gamma) part.d_phi.emplace(rows, width, kFloatsOfChunk);
    part.d_alpha = part.d_beta = std::vector<double>(rows);
  }
  const Chunked* layout = weights ? &*weights : parts[0].d_phi ? &*parts[0].d_phi : nullptr;
  const Index chunks = layout ? layout->chunks() : 0;
  const int column_parts = static_cast<int>(std::clamp<Index>(chunks, 1, workers / token_parts));

  parallel(token_parts * column_parts, [&](int worker) {
    Sums& sums = parts[worker / column_parts];
    const Range own_tokens = share(tokens, worker / column_parts, token_parts);
    const Range own_chunks = share(chunks, worker % column_parts, column_parts);
    const bool sums_branches = worker % column_parts == 0;
    Block block(operands, layout);
    const Chunked* partial = sums.d_phi ? &*sums.d_phi : nullptr;
    std::vector<LongSums> long_sums(partial ? chunks : 0);
    for_pieces(own_tokens.begin, own_tokens.end, kBlock, [&](Index first, Index count) {
      block.begin(first, count, sums_branches ? sums.d_alpha.data() : nullptr, sums.d_beta.data());
      for (Index chunk = own_chunks.begin; chunk < own_chunks.end; ++chunk) {
        if (partial) long_sums[chunk].before_term((*partial)[chunk].data, rows * partial->step);
        block.finish(*layout, chunk, partial, first == own_tokens.begin);
        if (partial && first + count == own_tokens.end) long_sums[chunk].finish((*partial)[chunk].data);
      }
    });
  });
  if (d_phi || d_gamma) write_d_phi(parts, phi, gamma, d_phi, d_gamma);
  write_d_branches(parts, branches, d_alpha, d_beta);
}
HMOPS_EXPORT_SAMPLED(mhc_pre_backward, 2);

}  // namespace
}  // namespace hmops
