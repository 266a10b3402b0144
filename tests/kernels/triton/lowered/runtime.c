// What MLIR's output calls. It never frees a buffer, so `release` frees them all after each program.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static void *newest;  // each buffer begins with the address of the one before

// Fresh memory holds NaN, or -1 as an integer, so that a read of what nothing wrote shows.
void *_mlir_memref_to_llvm_alloc(size_t size) {
  void **block = malloc(size + 16);
  *block = newest;
  newest = block;
  return memset((char *)block + 16, 0xFF, size);
}

void release(void) {
  while (newest) {
    void *before = *(void **)newest;
    free(newest);
    newest = before;
  }
}

typedef struct {
  char *allocated, *data;
  int64_t offset, sizes_then_strides[];
} View;

typedef struct {
  int64_t rank;
  View *view;
} Memref;

static void copy(int64_t bytes, int64_t axes, const int64_t *sizes, const char *from, const int64_t *from_strides,
                 char *to, const int64_t *to_strides) {
  if (axes == 0) {
    memcpy(to, from, bytes);
    return;
  }
  for (int64_t i = 0; i < *sizes; ++i)
    copy(bytes, axes - 1, sizes + 1, from + i * *from_strides * bytes, from_strides + 1, to + i * *to_strides * bytes,
         to_strides + 1);
}

void memrefCopy(int64_t bytes, const Memref *source, const Memref *target) {
  const View *from = source->view, *to = target->view;
  const int64_t rank = source->rank;
  copy(bytes, rank, from->sizes_then_strides, from->data + from->offset * bytes, from->sizes_then_strides + rank,
       to->data + to->offset * bytes, to->sizes_then_strides + rank);
}

// LLVM holds a lone bfloat16 as a float, and narrows it with this. Both travel in floating-point registers.
float __truncsfbf2(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  memcpy(&value, &bits, sizeof bits);
  return value;
}
