// Pooling groups of tokens into entries. Under overlap, a member is the first half of a token of the group before, or
// the second half of one of its own; so each half belongs to at most one entry.
#include "dsa/documents.h"

namespace hmops::dsa {
namespace {

constexpr Index kRun = 64;  // entries whose terms of the bias's gradient are summed in float32

struct Group {
  Index first_token, position;
};

// The whole groups of each batch row, as far as there is room.
std::vector<std::vector<Group>> groups_of(const Tensor& kv, const Tensor& ends, Index ratio, size_t room) {
  std::vector<std::vector<Group>> groups(kv.size[0]);
  for (Index batch = 0; batch < kv.size[0]; ++batch) {
    const Ends tokens{ends, kv.size[1]};
    for_documents(batch, tokens, tokens, [&](const Document& document) {
      const auto [begin, end] = document.keys;
      for (Index first = begin; first + ratio <= end && groups[batch].size() < room; first += ratio) {
        groups[batch].push_back({first, first - begin});
      }
    });
  }
  return groups;
}

// One thread's entry.
class Pool {
 public:
  Pool(const Tensor& kv, const Tensor& gate, const Tensor& bias, Index width)
      : kv_(kv),
        gate_(gate),
        bias_(bias),
        ratio_(bias.size[1]),
        halves_(kv.size[2] / width),
        width_(width),
        step_(round_up(width, kLanes)),
        rows_(Buffer<float>::zeros((2 * halves_ * ratio_ + 2) * step_)) {}

  float* values(Index member) const { return rows_ + 2 * member * step_; }
  float* shares(Index member) const { return values(member) + step_; }
  float* pooled() const { return values(halves_ * ratio_); }
  float* spare() const { return pooled() + step_; }

  // Calls body(member, its token, its first channel, its row of the bias).
  template <class Body>
  void for_members(Group group, const Body& body) const {
    for (Index member = first_member(group); member < halves_ * ratio_; ++member) {
      body(member, group.first_token + member - (halves_ - 1) * ratio_, member / ratio_ * width_, member % ratio_);
    }
  }

  void compute(Index batch, Group group) const {
    for_members(group, [&](Index member, Index token, Index channel, Index row) {
      widen(kv_, kv_.offset(batch, token, channel), kv_.stride[2], width_, values(member));
      widen(gate_, gate_.offset(batch, token, channel), gate_.stride[2], width_, shares(member));
      const float* bias = widened(bias_, bias_.offset(batch, row, channel), bias_.stride[2], width_, spare());
      store_each(shares(member), width_,
                 [&](Index i, auto lanes) { return load(shares(member) + i) + load(bias + i, lanes); });
    });
    const Index first = first_member(group), end = halves_ * ratio_;
    for (Index i = 0; i < width_; i += kLanes) {
      Vec peak = splat(-kInfinity), total = {}, sum = {};
      for (Index member = first; member < end; ++member) peak = max(load(shares(member) + i), peak);
      for (Index member = first; member < end; ++member) {
        const Vec weight = exp_of_negative(load(shares(member) + i) - peak);
        store(shares(member) + i, weight);
        total += weight;
      }
      for (Index member = first; member < end; ++member) {
        const Vec share = load(shares(member) + i) / total;
        store(shares(member) + i, share);
        sum = fma(share, load(values(member) + i), sum);
      }
      store(pooled() + i, sum);
    }
  }

 private:
  Index first_member(Group group) const { return group.position == 0 ? (halves_ - 1) * ratio_ : 0; }

  const Tensor &kv_, &gate_, &bias_;
  Index ratio_, halves_, width_, step_;
  Buffer<float> rows_;
};

void clear(const Output& output) {
  if (output) std::memset(output.data, 0, output.numel() * item_size(output.dtype));
}

// Calls body(pool, run, batch row, entry, its group) once the entry is computed. A run's entries go to one thread.
template <class Body>
void for_entries(const Tensor& kv, const Tensor& gate, const Tensor& bias, const Tensor& ends, const Tensor& pooled,
                 const Body& body) {
  const auto groups = groups_of(kv, ends, bias.size[1], pooled.size[1]);
  const Index runs = ceil_div(pooled.size[1], kRun);
  parallel_for(kv.size[0] * runs, std::min(kRun, pooled.size[1]) * bias.size[1] * kv.size[2] * 4,
               [&](Index begin, Index end) {
                 const Pool pool(kv, gate, bias, pooled.size[2]);
                 for (Index run = begin; run < end; ++run) {
                   const Index batch = run / runs, first = run % runs * kRun;
                   for (Index entry = first; entry < std::min<Index>(first + kRun, groups[batch].size()); ++entry) {
                     pool.compute(batch, groups[batch][entry]);
                     body(pool, run, batch, entry, groups[batch][entry]);
                   }
                 }
               });
}

void dsa_compress(const Tensor& kv, const Tensor& gate, const Tensor& bias, const Tensor& ends, const Output& pooled,
                  const Output& positions) {
  clear(pooled), clear(positions);
  for_entries(kv, gate, bias, ends, pooled, [&](const Pool& pool, Index, Index batch, Index entry, Group group) {
    narrow(pool.pooled(), pooled.size[2], pooled, pooled.offset(batch, entry));
    *positions.at<int64_t>(batch, entry) = group.position;
  });
}
HMOPS_EXPORT(dsa_compress);

void dsa_compress_backward(const Tensor& d_pooled, const Tensor& kv, const Tensor& gate, const Tensor& bias,
                           const Tensor& ends, const Output& d_kv, const Output& d_gate, const Output& d_bias) {
  const Index width = d_pooled.size[2], size = bias.size[1] * bias.size[2], runs = ceil_div(d_pooled.size[1], kRun);
  const auto run_sums = Buffer<float>::zeros(kv.size[0] * runs * size);
  clear(d_kv), clear(d_gate);
  for_entries(kv, gate, bias, ends, d_pooled, [&](const Pool& pool, Index run, Index batch, Index entry, Group group) {
    widen(d_pooled, d_pooled.offset(batch, entry), d_pooled.stride[2], width, pool.spare());
    pool.for_members(group, [&](Index member, Index token, Index channel, Index row) {
      float *values = pool.values(member), *shares = pool.shares(member);
      float* sums = run_sums + run * size + row * bias.size[2] + channel;
      for_vectors(width, [&](Index i, auto lanes) {
        const Vec d_value = load(shares + i) * load(pool.spare() + i);
        const Vec d_logit = d_value * (load(values + i) - load(pool.pooled() + i));
        store(values + i, d_value), store(shares + i, d_logit);
        store(sums + i, load(sums + i, lanes) + d_logit, lanes);
      });
      if (d_kv) narrow(values, width, d_kv, d_kv.offset(batch, token, channel));
      if (d_gate) narrow(shares, width, d_gate, d_gate.offset(batch, token, channel));
    });
  });
  for (Index batch = 0; d_bias && batch < kv.size[0]; ++batch) {
    std::vector<double> sums(size);
    for (Index run = batch * runs; run < (batch + 1) * runs; ++run) {
      for (Index i = 0; i < size; ++i) sums[i] += run_sums[run * size + i];
    }
    narrow(std::vector<float>(sums.begin(), sums.end()).data(), size, d_bias, batch * size);
  }
}
HMOPS_EXPORT(dsa_compress_backward);

}  // namespace
}  // namespace hmops::dsa
