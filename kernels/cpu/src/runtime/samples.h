// Under vmap, a kernel's tensors may all have one more leading axis, of samples.
#pragma once

#include <type_traits>

#include "runtime/parallel.h"

namespace hmops {

// One sample of a tensor. Any other argument is the same for all.
template <class T>
T sample_of(const T& batch, [[maybe_unused]] Index index) {
  T one = batch;
  if constexpr (std::is_base_of_v<Tensor, T>) {
    if (!batch) return one;
    one.data = static_cast<char*>(batch.data) + batch.offset(index) * item_size(batch.dtype);
    --one.ndim;
    *std::copy_n(batch.size + 1, Tensor::kMaxDims - 1, one.size) = 1;
    *std::copy_n(batch.stride + 1, Tensor::kMaxDims - 1, one.stride) = 0;
  }
  return one;
}

// Calls kernel(arguments), or once for each sample if the first tensor that is not None has more than `rank` axes.
template <class Kernel, class... Arguments>
void call_on_samples(Kernel kernel, int rank, const Arguments&... arguments) {
  const Tensor* first = nullptr;
  const auto note = [&](const auto& argument) {
    if constexpr (std::is_base_of_v<Tensor, std::decay_t<decltype(argument)>>) {
      if (!first && argument) first = &argument;
    }
  };
  (note(arguments), ...);
  if (!first || first->ndim <= rank) return kernel(arguments...);

  // Whole samples keep the threads busy if there are plenty, however small they are.
  const Index samples = first->size[0];
  const int workers = samples >= 4 * max_workers ? max_workers : 1;
  parallel(workers, [&](int worker) {
    const WorkerLimit limit(workers > 1 ? 1 : max_workers);
    const Range own = share(samples, worker, workers);
    for (Index index = own.begin; index < own.end; ++index) kernel(sample_of(arguments, index)...);
  });
}

}  // namespace hmops
