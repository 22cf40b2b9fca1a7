// Which pairs a block reduces. Its rows and its intervals of columns are data, from redux/runtime/schedule.py.
#pragma once
#include "memory.cuh"
#include "reductions.cuh"

struct Interval {
  int first, end;
};

// Some rows, against intervals that ascend and are not empty. Tasks that share rows write to different parts.
struct Task {
  int first_row, end_row, first_interval, end_interval, part;
};

struct Job {
  const Task* tasks;
  const Interval* intervals;
  i64 task_count, batches, rows;
  Output output;
};

// Up to WIDTH columns of one interval. Past the last interval, count is 0.
template <int WIDTH>
struct Tile {
  int interval, first, count, left;  // `left` counts from `first` to the interval's end

  static INLINE Tile of_interval(const Job& job, const Task& task, int interval) {
    if (interval == task.end_interval) return {interval, 0, 0, 0};
    const Interval columns = job.intervals[interval];
    return {interval, columns.first, min(columns.end - columns.first, WIDTH), columns.end - columns.first};
  }
  INLINE Tile next(const Job& job, const Task& task) const {
    if (left <= WIDTH) return of_interval(job, task, interval + 1);
    return {interval, first + WIDTH, min(left - WIDTH, WIDTH), left - WIDTH};
  }
};

// A thread's share of a task: C::ROWS rows, 32 apart, each with the state of its reduction.
// The grid's x axis runs over tasks and batches, and its y axis over chunks of the result's features.
template <class C, class Formula>
struct Share {
  static constexpr int SETTLE_TILES = SETTLE_COLUMNS / C::COLUMNS;
  static_assert(SETTLE_TILES > 0, "a tile's terms are summed without settling");

  Task task;
  int batch, first_feature, warp_row, unsettled = 0;
  typename Formula::Row rows[C::ROWS];
  typename Formula::Parameters parameters;
  typename C::template State<C> states[C::ROWS];

  INLINE Share(const Job& job, const Tables& tables) {
    task = job.tasks[blockIdx.x % (u32)job.task_count];
    batch = blockIdx.x / (u32)job.task_count;
    first_feature = C::CHUNKS == 1 ? 0 : blockIdx.y * C::CHUNK;
    warp_row = task.first_row + warp_number() * 32 * C::ROWS;
    parameters.open(tables.parameters.reals(batch), 0, 1);
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      rows[r].open(tables.rows.reals(batch), min(row(r), task.end_row - 1), job.rows);
      const i64 line = (task.part * job.batches + batch) * job.rows + row(r);
      states[r].open(job.output, line * C::CHUNKS + blockIdx.y, is_live(r));
    }
  }

  INLINE int row(int r) const { return warp_row + r * 32 + threadIdx.x % 32; }
  INLINE bool is_live(int r) const { return row(r) < task.end_row; }
  INLINE bool warp_is_live() const { return warp_row < task.end_row; }
  INLINE Tile<C::COLUMNS> first_tile(const Job& job) const {
    return Tile<C::COLUMNS>::of_interval(job, task, task.first_interval);
  }

  INLINE void end_tile(const Tile<C::COLUMNS>& tile) {
    const bool is_last = tile.left == tile.count && tile.interval + 1 == task.end_interval;
    if (++unsettled < SETTLE_TILES && !is_last) return;
    unsettled = 0;
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) states[r].settle();
  }
  INLINE void finish() {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) states[r].finish();
  }
};
