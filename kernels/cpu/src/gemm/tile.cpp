// Products of packed operands.
#include "gemm/tile.h"

namespace hmops {

template <class T>
void multiply(const PackedProduct& product, Rows<T> target, Prefetcher& prefetcher) {
  multiply_as<Floats>(product, target, prefetcher);
}

template void multiply(const PackedProduct&, Rows<float>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<BFloat16>, Prefetcher&);
template void multiply(const PackedProduct&, Rows<Float16>, Prefetcher&);

}  // namespace hmops
