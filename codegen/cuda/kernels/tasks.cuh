// Which pairs a block reduces. Its rows and its intervals of columns are data: from redux/runtime/cuda/schedule.py,
// or over cells from itinerary.cuh.
#pragma once
#include "memory.cuh"
#include "reductions.cuh"

// A block's task. The grid's x axis runs over tasks and batches, and its y axis over chunks of the result's features.
struct Assignment : Task {
  const Schedule& schedule;
  int batch;
  // A visit (visits.cuh) has only its first interval, and its rows' tables are in scratch memory from `first_line` on.
  bool is_visit = false;
  const Visits* visits = nullptr;
  const int* first_line = nullptr;

  INLINE Assignment(const Schedule& schedule)
      : Task(schedule.tasks[blockIdx.x % (u32)schedule.task_count +
                            blockIdx.x / (u32)schedule.task_count * (u32)schedule.batch_tasks]),
        schedule(schedule),
        batch(blockIdx.x / (u32)schedule.task_count) {}

  // A row's line in the tables that depend on the centre.
  INLINE int line(int row) const { return is_visit ? *first_line + row - first_row : min(row, end_row - 1); }
  INLINE int cell() const { return visits->cells[first_interval]; }
};

// The columns of one interval that lie between two multiples of WIDTH. The tile after a task's last is empty.
template <int WIDTH>
struct Tile {
  int interval, first, interval_end;
  u32 number;  // of the task's tiles that come before this one

  static INLINE Tile of_interval(const Assignment& task, int interval, u32 number) {
    const Interval columns = task.schedule.intervals[interval];
    return {interval, columns.first, columns.end, number};
  }
  static INLINE Tile first_of(const Assignment& task) { return of_interval(task, task.first_interval, 0); }

  INLINE bool exists() const { return first < interval_end; }
  INLINE int corner() const { return first & -WIDTH; }
  INLINE int end() const { return min(corner() + WIDTH, interval_end); }
  INLINE int count() const { return end() - first; }
  INLINE Tile next(const Assignment& task) const {
    return task.is_visit || corner() + WIDTH < interval_end ? Tile{interval, corner() + WIDTH, interval_end, number + 1}
                                                            : of_interval(task, interval + 1, number + 1);
  }
  // Whether the states must be flushed before this tile. They are after each run of TILES tiles, so that the error of a
  // sum does not grow with its length.
  template <u32 TILES>
  INLINE bool starts_run() const {
    return !exists() || number % TILES == 0;
  }
};

// Hides a value from the optimiser. On a rare path, that keeps the addresses derived from it from being hoisted out of
// the mainloop, where they would occupy registers.
INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A thread's share of a task: C::ROWS rows, each with the state of one chunk of its reduction.
template <class C, class Formula>
struct ThreadState {
  using State = typename C::template State<C>;
  const Assignment& task;
  int first_row, chunk;
  typename Formula::Row rows[C::ROWS];
  typename Formula::Parameters parameters;
  State states[C::ROWS];
  real floors[C::ROWS] = {};  // in a visit (formulas/accuracy/floors.py)
  u32 idle_rows = 0;          // a bit for each row that needs nothing of a visit's cell, or lies past the task's

  INLINE ThreadState(const Assignment& task, const Tables& tables, int first_row, int chunk)
      : task(task), first_row(first_row), chunk(C::CHUNKS == 1 ? 0 : chunk) {
    parameters.open(reals_of(tables.parameters, task.batch), 0);
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) {
      rows[r].open(reals_of(tables.rows, task.batch), task.line(row(r)));
      if constexpr (C::BY_CELLS) {
        const i64 line = task.batch * task.schedule.rows + min(row(r), task.end_row - 1);
        const bool needs_cell = task.visits->needs[2 * line + task.cell() % 2] >> task.cell() / 2 & 1;
        idle_rows |= !(needs_cell && row(r) < task.end_row) << r;
        floors[r] = task.visits->floors[2 * line];
        states[r].resume(slot(r), task.visits->floors[2 * line + 1]);
      } else {
        states[r].open(slot(r));
      }
    }
  }

  INLINE int first_feature() const { return C::CHUNKS == 1 ? 0 : chunk * C::CHUNK; }
  INLINE int row(int r) const { return first_row + C::row_offset(r); }
  INLINE bool is_idle(int r) const { return idle_rows >> r & 1; }
  INLINE bool is_live(int r) const { return is_live(r, row(r)); }
  INLINE bool is_live(int r, int number) const {
    return task.is_visit ? !is_idle(r) : number >= task.first_row && number < task.end_row;
  }
  // Where row r's state lies in the output. The lanes that share rows divide the writing of them.
  INLINE Slot slot(int r) const {
    const int number = opaque(row(r));
    const i64 line = (task.split * task.schedule.batches + task.batch) * task.schedule.rows + number;
    const bool is_own = is_live(r, number) && lane_number() % C::LANES == r % C::LANES;
    return {task.schedule.output, line * C::CHUNKS + chunk, is_own};
  }

  INLINE void flush() {
    // The assembler sees through `opaque`, but not through a shuffle from the same lane.
    first_row = __shfl_sync(~0u, first_row, lane_number());
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) states[r].flush(slot(r));
  }
  INLINE void finish() {
#pragma unroll
    for (int r = 0; r < C::ROWS; r++) states[r].finish(slot(r));
  }
};
