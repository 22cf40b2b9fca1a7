// After a wide sum of differences has been merged: the rows that have cancelled most are taken again as written.
//
// x Σ s - Σ s y errs by a few units of its two terms, where Σ s (x - y) errs by as many of the differences. Where a row
// nearly vanishes, as a gradient does within a curve of points, that is felt. The formula as written has its largest
// error in the row that cancels most, so it is enough to take some hundreds.
#pragma once
#include "repair.cuh"

template <class C>
struct Retake {
  using Folds = typename C::Folds;
  static constexpr int THREADS = 256, ROUNDS = 4, WIDTH = C::RESULT_SIZE;
  // Each thread takes some features. If there are fewer features than threads, SHARES threads divide the columns of
  // each.
  static constexpr int SHARES = WIDTH < THREADS ? THREADS / WIDTH : 1, OWN = (WIDTH - 1) / THREADS + 1;
  const RetakeArguments& arguments;

  // A block scans every gridDim.x-th row of all the batches, and in each round retakes the one that has cancelled most.
  INLINE void run() const {
    __shared__ unsigned long long worst;
    const i64 lines = arguments.schedule.batches * arguments.schedule.rows;
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) {
      if (threadIdx.x == 0) worst = ~0ull;
      __syncthreads();
#pragma unroll 1
      for (i64 n = threadIdx.x; n * gridDim.x + blockIdx.x < lines; n += THREADS) {
        const float share = kept_share(n * gridDim.x + blockIdx.x);
        if (share < C::LEAST_KEPT) atomicMin(&worst, (unsigned long long)__float_as_uint(share) << 32 | n);
      }
      __syncthreads();
      if (worst == ~0ull) return;
      take((u32)worst * (i64)gridDim.x + blockIdx.x);
    }
  }

  // How much of a row has survived cancellation: its largest entry, over the size of its expanded terms.
  INLINE float kept_share(i64 line) const {
    const i64 lines = arguments.schedule.batches * arguments.schedule.rows;
    real size = 0, terms = 0;
#pragma unroll 4
    for (int c = 0; c < WIDTH; c++) size = op::least<-1>(size, fabs(arguments.result[line * arguments.stride + c]));
#pragma unroll 1
    for (i64 split = 0; split < arguments.splits; split++) {
      real largest = 0;
#pragma unroll 4
      for (int chunk = 0; chunk < C::CHUNKS; chunk++) largest = fmax(largest, sizes(split * lines + line)[chunk]);
      terms += largest;
    }
    return size / terms;
  }
  INLINE real* sizes(i64 line) const { return (real*)arguments.schedule.output.second + line * C::CHUNKS; }

  INLINE void take(i64 line) const {
    __shared__ double shared_totals[THREADS];
    const Schedule& schedule = arguments.schedule;
    const int batch = line / schedule.rows, row = line % schedule.rows;
    const Task* tasks = schedule.tasks + batch * schedule.batch_tasks;
    double totals[OWN] = {};
#pragma unroll 1
    for (const Task* task = tasks; task < tasks + schedule.task_count; task++) {
      if (row < task->first_row || row >= task->end_row) continue;
#pragma unroll 1
      for (const Interval* own = schedule.intervals + task->first_interval; own->first < own->end; own++)
#pragma unroll 1
        for (int first = own->first; first < own->end; first += THREADS)
          add_columns(batch, row, first, min(own->end - first, THREADS), totals);
    }
    shared_totals[threadIdx.x] = totals[0];
    __syncthreads();
    for (int share = 1; threadIdx.x < WIDTH && share < SHARES; share++)
      totals[0] += shared_totals[share * WIDTH + threadIdx.x];
    for (int c = threadIdx.x; c < WIDTH; c += THREADS)
      arguments.result[line * arguments.stride + c] = totals[c / THREADS];
    if (threadIdx.x == 0)  // no later round picks it
      for (i64 n = 0; n < arguments.splits * C::CHUNKS; n++)
        sizes(n / C::CHUNKS * schedule.batches * schedule.rows + line)[n % C::CHUNKS] = 0;
    __syncthreads();
  }

  // Each thread computes one column's folds, and then some features of the terms.
  INLINE void add_columns(int batch, int row, int first, int count, double (&totals)[OWN]) const {
    __shared__ real folds[THREADS][Folds::COUNT + 1];
    const Tables &folded = arguments.folded, &exact = arguments.exact;
    __syncthreads();
    if (threadIdx.x < count)
      Folds::in_order(line_of(folded.rows, batch, row, Folds::ROW_WIDTH),
                      line_of(folded.columns, batch, first + threadIdx.x, Folds::COLUMN_WIDTH),
                      line_of(folded.parameters, batch), folds[threadIdx.x]);
    __syncthreads();
    using Feature = typename C::Feature;
    const int share = threadIdx.x / WIDTH;
#pragma unroll 1
    for (int c = threadIdx.x % WIDTH; c < WIDTH && share < SHARES; c += THREADS) {
      double total = 0;
#pragma unroll 4
      for (int k = share; k < count; k += SHARES) {
        Terms<1, 1> terms;
        Feature::evaluate(line_of(exact.rows, batch, row, Feature::ROW_WIDTH).values,
                          line_of(exact.columns, batch, first + k, Feature::COLUMN_WIDTH).values,
                          reals_of(exact.parameters, batch), folds[k], c, terms);
        const bool is_zero = C::HAS_STRONG_ZERO && terms.has_zero(0);
        total += is_zero ? 0 : terms.value(0) * terms.weight(0);
      }
      totals[c / THREADS] += total;
    }
  }
};
