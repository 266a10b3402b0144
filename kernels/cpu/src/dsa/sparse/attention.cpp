// Sparse attention, a query at a time. All of its logits are in the cache together, so backward needs nothing saved.
#include "dsa/sparse/walk.h"

namespace hmops::dsa::sparse {
namespace {

// Of one vector of heads.
struct Softmax {
  Vec maximum, total, share, sunk;  // share is 1 / total, or 0; sunk is the sink's probability

  // Replaces the dots by exp(logit − maximum).
  Softmax(Rows<float> dots, Index count, float scale, Vec sink) : maximum(sink) {
    for (Index slot = 0; slot < count; ++slot) {
      const Vec logit = scale * load(dots[slot]);
      maximum = (logit > maximum) | (logit != logit) ? logit : maximum;
    }
    const Vec shift = maximum == -kInfinity ? Vec{} : maximum, sink_weight = exp_of_negative(sink - shift);
    Vec sum = {};
    for (Index slot = 0; slot < count; ++slot) {
      const Vec weight = exp_of_negative(scale * load(dots[slot]) - shift);
      store(dots[slot], weight);
      sum += weight;
    }
    total = sum + sink_weight;
    share = total == 0 ? Vec{} : 1 / total;
    sunk = sink_weight * share;
  }
};

// One thread's.
struct Scratch {
  Query query;
  Buffer<float> buffer;
  Rows<float> result;  // [heads, width]

  static std::vector<Scratch> for_each_worker(const Walk& walk, const Bank& bank, Index heads, int sides) {
    std::vector<Scratch> all;
    const Index step = packed_step(bank.width);
    for (int worker = 0; worker < walk.workers(); ++worker) {
      all.push_back({Query(bank, heads, sides), Buffer<float>((heads + kSpareRows) * step), {}});
      all.back().result = {all.back().buffer, step};
    }
    return all;
  }

  void write(const Output& output, const Visit& visit, Index column) const {
    for (Index head = 0; output && head < output.size[2]; ++head) {
      narrow(result[head] + column, output.size[3], output, output.offset(visit.batch, visit.token, head));
    }
  }
};

// [batch, heads], and a spare vector.
std::vector<float> sinks_of(const Tensor& sinks, const Tensor& query) {
  std::vector<float> values(query.size[0] * query.size[2] + kLanes, -kInfinity);
  if (sinks) widen_rows(sinks, 0, query.size[0], values.data());
  return values;
}

void dsa_sparse_attention(const Tensor& query, const Tensor& entries, const Tensor& query_rope, const Tensor& key_rope,
                          const Tensor& window, const Tensor& sinks, const Tensor& indices, const Tensor& query_ends,
                          const Tensor& key_ends, float scale, Index ratio, Index window_size, const Output& output,
                          const Output& maximum, const Output& total) {
  const Index heads = query.size[2];
  const Slots slots(query, entries, window, indices, query_ends, key_ends, ratio, window_size);
  const Bank bank(entries, key_rope, window, {&query, &entries, &query_rope, &key_rope, &window}, true);
  const std::vector<float> sink = sinks_of(sinks, query);
  Walk walk(slots, bank, heads, 1, false, {2.0 * heads * bank.width, Query::floats(bank, heads, 1), query.numel()});
  std::vector<Scratch> scratches = Scratch::for_each_worker(walk, bank, heads, 1);
  walk.run([&](int worker, const Visit& visit) {
    Scratch& scratch = scratches[worker];
    scratch.query.take(0, heads_of(query, visit.batch, visit.token), heads_of(query_rope, visit.batch, visit.token));
    scratch.query.dots(visit.keys, visit.weights);
    for_vectors(heads, [&](Index head, auto lanes) {
      const Rows<float> weights = visit.weights.from(0, head);
      const Softmax softmax(weights, visit.keys.count, scale, load(&sink[visit.batch * heads + head]));
      for (Index slot = 0; slot < visit.keys.count; ++slot) store(weights[slot], load(weights[slot]) * softmax.share);
      store(maximum.at<float>(visit.batch, visit.token, head), softmax.maximum, lanes);
      store(total.at<float>(visit.batch, visit.token, head), softmax.total, lanes);
    });
    bank.weigh(visit.keys, visit.weights, heads, bank.main_width, scratch.result);
    for (Index head = 0; head < heads; ++head) {
      std::fill(scratch.result[head] + bank.main_width, scratch.result[head] + bank.width, 0.0f);
    }
    scratch.write(output, visit, 0);
  });
}
HMOPS_EXPORT(dsa_sparse_attention);

// Turns q·k and do·k into the gradient of q·k and the probabilities, and gives the sink's gradient.
Vec through_softmax(Rows<float> dots, Rows<float> d_probabilities, Index count, float scale, Vec sink) {
  const Softmax softmax(dots, count, scale, sink);
  Vec mean = {};
  for (Index slot = 0; slot < count; ++slot)
    mean = fma(load(dots[slot]) * softmax.share, load(d_probabilities[slot]), mean);
  for (Index slot = 0; slot < count; ++slot) {
    const Vec probability = load(dots[slot]) * softmax.share;
    store(dots[slot], scale * probability * (load(d_probabilities[slot]) - mean));
    store(d_probabilities[slot], probability);
  }
  return -mean * softmax.sunk;
}

void dsa_sparse_attention_backward(const Tensor& d_output, const Tensor& query, const Tensor& entries,
                                   const Tensor& query_rope, const Tensor& key_rope, const Tensor& window,
                                   const Tensor& sinks, const Tensor& indices, const Tensor& query_ends,
                                   const Tensor& key_ends, float scale, Index ratio, Index window_size,
                                   const Output& d_query, const Output& d_entries, const Output& d_query_rope,
                                   const Output& d_key_rope, const Output& d_window, const Output& d_sinks) {
  const Index heads = query.size[2], side = round_up(heads, kLanes);
  const bool wants_queries = d_query || d_query_rope, wants_keys = d_entries || d_key_rope || d_window;
  const Slots slots(query, entries, window, indices, query_ends, key_ends, ratio, window_size);
  const Bank bank(entries, key_rope, window, {&d_output, &query, &entries, &query_rope, &key_rope, &window},
                  wants_queries);
  const std::vector<float> sink = sinks_of(sinks, query);
  const Buffer<float> sink_terms(slots.queries() * heads);
  Walk walk(slots, bank, heads, 2, wants_keys,
            {5.0 * heads * bank.width, Query::floats(bank, heads, 2), query.numel() + d_output.numel()});
  std::vector<Scratch> scratches = Scratch::for_each_worker(walk, bank, heads, 2);
  walk.run([&](int worker, Visit& visit) {
    Scratch& scratch = scratches[worker];
    const Matrix main = heads_of(query, visit.batch, visit.token),
                 rope = heads_of(query_rope, visit.batch, visit.token);
    const Matrix cotangent = heads_of(d_output, visit.batch, visit.token).column_range(0, bank.main_width);
    scratch.query.take(0, main, rope), visit.factors[0] = {main, rope};
    scratch.query.take(1, cotangent, {}), visit.factors[1] = {cotangent, {}};
    scratch.query.dots(visit.keys, visit.weights);
    for_vectors(heads, [&](Index head, auto lanes) {
      const Vec d_sink = through_softmax(visit.weights.from(0, head), visit.weights.from(0, side + head),
                                         visit.keys.count, scale, load(&sink[visit.batch * heads + head]));
      store(sink_terms + visit.query * heads + head, d_sink, lanes);
    });
    if (wants_queries) bank.weigh(visit.keys, visit.weights, heads, bank.width, scratch.result);
    scratch.write(d_query, visit, 0);
    scratch.write(d_query_rope, visit, bank.main_width);
  });
  walk.write(d_entries, 0, 0);
  walk.write(d_key_rope, 0, bank.main_width);
  walk.write(d_window, entries ? entries.size[1] : 0, 0);
  if (!d_sinks) return;
  std::vector<double> sums(d_sinks.numel());
  for (Index i = 0; i < slots.queries(); ++i) {
    double* row = &sums[slots.batch_of(i) * heads];
    for (Index head = 0; head < heads; ++head) row[head] += sink_terms[i * heads + head];
  }
  narrow(std::vector<float>(sums.begin(), sums.end()).data(), sums.size(), d_sinks, 0);
}
HMOPS_EXPORT(dsa_sparse_attention_backward);

}  // namespace
}  // namespace hmops::dsa::sparse
