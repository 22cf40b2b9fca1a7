// The instruction mma.sync, in each format.
#pragma once
#include "formats.cuh"

// sums += 16 rows × 8 columns, over one step. `columns` has a word of each half.
#define REDUX_MMA(SHAPE_AND_TYPES)                                                                 \
  asm("mma.sync.aligned." SHAPE_AND_TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]))

INLINE void mma(f16, float* sums, const u32* rows, const u32* columns) {
#if __CUDA_ARCH__ >= 800
  REDUX_MMA("m16n8k16.row.col.f32.f16.f16.f32");
#else
#pragma unroll
  for (int half = 0; half < 2; half++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows[2 * half]), "r"(rows[2 * half + 1]), "r"(columns[half]));
#endif
}
INLINE void mma(bf16, float* sums, const u32* rows, const u32* columns) {
  REDUX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}
INLINE void mma(tf32, float* sums, const u32* rows, const u32* columns) {
  REDUX_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

#define REDUX_INTEGER_MMA(TYPES)                                                                                  \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPES ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                \
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]))

INLINE void mma(u8, int* sums, const u32* rows, const u32* columns) { REDUX_INTEGER_MMA("u8.u8"); }
INLINE void mma(s8, int* sums, const u32* rows, const u32* columns) { REDUX_INTEGER_MMA("s8.s8"); }

INLINE void mma(f64, double* sums, const u32* rows, const u32* columns) {
  const double a[] = {__hiloint2double(rows[2], rows[0]), __hiloint2double(rows[3], rows[1])};
  const double b = __hiloint2double(columns[1], columns[0]);
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
  for (int h = 0; h < 2; h++)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sums[2 * h]), "+d"(sums[2 * h + 1])
        : "d"(a[h]), "d"(b));
#endif
}
