#include "simd/codes.h"

namespace hmops {

#if defined(HMOPS_AVX2) || defined(HMOPS_NEON)
const std::array<E2M1Bytes, 256> kE2M1BytesByScale = [] {
  std::array<E2M1Bytes, 256> tables;
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) {
      const uint32_t bits = bit_cast<uint32_t>(kE2M1[code] * kE8M0[scale]);
      tables[scale].low[code] = uint8_t(bits >> 16), tables[scale].high[code] = uint8_t(bits >> 24);
    }
  }
  return tables;
}();
#endif

}  // namespace hmops
