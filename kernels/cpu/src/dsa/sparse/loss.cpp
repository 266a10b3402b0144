// The KL divergence from the attention to the indexer over each query's slots and, in the same pass, its gradients.
#include "dsa/sparse/walk.h"

namespace hmops::dsa::sparse {
namespace {

HMOPS_INLINE Vec relu(Vec x) { return max(Vec{}, x); }  // in this order it keeps a NaN

// One thread's.
class Divergence {
 public:
  Divergence(const Bank& bank, Index heads, const Bank& index_bank, Index index_heads, Index slots)
      : teacher(bank, heads, 1),
        student(index_bank, index_heads, 1),
        heads_(heads),
        index_heads_(index_heads),
        step_(round_up(heads, kLanes)),
        logs_((slots + kSpareRows) * step_),
        maxima_(Buffer<float>::zeros(step_)),
        sums_(Buffer<float>::zeros(step_)),
        weights_(Buffer<float>::zeros(index_heads + kLanes)),
        masses_(slots),
        scores_(slots) {}

  // About its size.
  static Index floats(const Bank& bank, Index heads, const Bank& index_bank, Index index_heads, Index slots) {
    return Query::floats(bank, heads, 1) + Query::floats(index_bank, index_heads, 1) +
           slots * (round_up(heads, kLanes) + 2);
  }

  // The attention's mass on each slot. All are shifted by the largest term, so that their sum cannot underflow.
  void weigh_slots(const Visit& visit, const Tensor& softmax_max, const Tensor& softmax_sum, float scale) {
    const Rows<float> logs{logs_, step_};
    teacher.dots(visit.keys, logs);
    read(softmax_max, visit, maxima_), read(softmax_sum, visit, sums_);
    Vec peaks = splat(-kInfinity);
    for_vectors(heads_, [&](Index head, auto lanes) {
      const Vec maximum = load(maxima_ + head), log_sum = log(load(sums_ + head));
      for (Index slot = 0; slot < visit.keys.count; ++slot) {
        const Vec value = padded(scale * load(logs[slot] + head) - maximum - log_sum, lanes, -kInfinity);
        store(logs[slot] + head, value);
        peaks = max(value, peaks);
      }
    });
    const float peak = max_lanes(peaks);
    for (Index slot = 0; slot < visit.keys.count; ++slot) {
      Vec mass = {};
      for (Index head = 0; head < heads_; head += kLanes) mass += exp_of_negative(load(logs[slot] + head) - peak);
      masses_[slot] = sum_lanes(mass);
    }
  }

  // It leaves the indexer's dots in the visit's weights.
  void score_slots(const Visit& visit, const Tensor& merge_weight) {
    student.dots(visit.keys, visit.weights);
    read(merge_weight, visit, weights_);
    for (Index slot = 0; slot < visit.keys.count; ++slot) {
      Vec score = {};
      for_vectors(index_heads_, [&](Index head, auto lanes) {
        score = fma(load(weights_ + head), padded(relu(load(visit.weights[slot] + head)), lanes, 0), score);
      });
      scores_[slot] = sum_lanes(score);
    }
  }

  // Σ p·(log p − log y). It replaces the scores by their gradient y − p. Both are times the token's weight.
  float compare(Index count, float token_weight) {
    Vec peaks = splat(-kInfinity), masses = {}, weights = {}, terms = {};
    for_vectors(count, [&](Index slot, auto lanes) {
      peaks = max(padded(load(scores_ + slot, lanes), lanes, -kInfinity), peaks);
      masses += load(masses_ + slot, lanes);
    });
    const float peak = max_lanes(peaks), mass = sum_lanes(masses);
    for_vectors(count, [&](Index slot, auto lanes) {
      weights += padded(exp_of_negative(load(scores_ + slot, lanes) - peak), lanes, 0);
    });
    const Vec total = splat(sum_lanes(weights)), log_total = log(total);
    for_vectors(count, [&](Index slot, auto lanes) {
      const Vec p = load(masses_ + slot, lanes) / mass, shifted = load(scores_ + slot, lanes) - peak;
      terms += padded(p * ((p == 0 ? Vec{} : log(p)) - (shifted - log_total)), lanes, 0);
      store(scores_ + slot, token_weight * (exp_of_negative(shifted) / total - p), lanes);
    });
    return count > 0 ? token_weight * sum_lanes(terms) : 0;  // padding's weight may be NaN
  }

  // Replaces the dots by their gradient.
  void through_relu(const Visit& visit, float* d_weights) const {
    for_vectors(index_heads_, [&](Index head, auto lanes) {
      const Vec weight = load(weights_ + head);
      Vec sum = {};
      for (Index slot = 0; slot < visit.keys.count; ++slot) {
        const Vec dot = load(visit.weights[slot] + head), d_score = splat(scores_[slot]);
        sum = fma(relu(dot), d_score, sum);
        store(visit.weights[slot] + head, dot <= 0 ? Vec{} : weight * d_score);
      }
      store(d_weights + head, sum, lanes);
    });
  }

  Query teacher, student;

 private:
  static void read(const Tensor& per_head, const Visit& visit, float* target) {
    widen(per_head, per_head.offset(visit.batch, visit.token), per_head.stride[2], per_head.size[2], target);
  }

  Index heads_, index_heads_, step_;
  Buffer<float> logs_, maxima_, sums_, weights_, masses_, scores_;
};

void dsa_kl_loss(const Tensor& index_query, const Tensor& index_key, const Tensor& merge_weight, const Tensor& query,
                 const Tensor& key, const Tensor& query_rope, const Tensor& key_rope, const Tensor& indices,
                 const Tensor& softmax_max, const Tensor& softmax_sum, const Tensor& query_ends, const Tensor& key_ends,
                 const Tensor& token_weights, float scale, Index ratio, const Output& kl, const Output& d_query,
                 const Output& d_key, const Output& d_weights) {
  const Index heads = query.size[2], index_heads = index_query.size[2], width = index_query.size[3];
  const Slots slots(query, key, {}, indices, query_ends, key_ends, ratio, 0);
  const Bank bank(key, key_rope, {}, {&query, &key, &query_rope, &key_rope}, false);
  const Bank index_bank(index_key, {}, {}, {&index_query, &index_key}, bool(d_query));
  const Cost cost{heads * bank.width + 3.0 * index_heads * width,
                  Divergence::floats(bank, heads, index_bank, index_heads, slots.most()),
                  query.numel() + index_query.numel()};
  Walk walk(slots, index_bank, index_heads, 1, bool(d_key), cost);
  std::vector<Divergence> divergences;
  for (int worker = 0; worker < walk.workers(); ++worker) {
    divergences.emplace_back(bank, heads, index_bank, index_heads, slots.most());
  }
  const Index step = packed_step(width), result_size = (index_heads + kSpareRows) * step;
  const Buffer<float> terms(slots.queries()), results(walk.workers() * result_size);

  walk.run([&](int worker, Visit& visit) {
    Divergence& divergence = divergences[worker];
    const Index batch = visit.batch, token = visit.token;
    divergence.teacher.take(0, heads_of(query, batch, token), heads_of(query_rope, batch, token));
    divergence.weigh_slots(visit, softmax_max, softmax_sum, scale);
    divergence.student.take(0, heads_of(index_query, batch, token), {});
    divergence.score_slots(visit, merge_weight);
    float token_weight = 1;
    if (token_weights) widen(token_weights, token_weights.offset(batch, token), 1, 1, &token_weight);
    terms[visit.query] = divergence.compare(visit.keys.count, token_weight);
    if (!d_query) return;
    divergence.through_relu(visit, d_weights.at<float>(batch, token));
    visit.factors[0] = {heads_of(index_query, batch, token), {}};
    const Rows<float> result{results + worker * result_size, step};
    index_bank.weigh(visit.keys, visit.weights, index_heads, width, result);
    for (Index head = 0; head < index_heads; ++head)
      std::copy_n(result[head], width, d_query.at<float>(batch, token, head));
  });
  walk.write(d_key, 0, 0);
  std::vector<double> sums(kl.size[0]);
  for (Index i = 0; i < slots.queries(); ++i) sums[slots.batch_of(i)] += terms[i];
  std::copy(sums.begin(), sums.end(), kl.at<float>());
}
HMOPS_EXPORT(dsa_kl_loss);

}  // namespace
}  // namespace hmops::dsa::sparse
