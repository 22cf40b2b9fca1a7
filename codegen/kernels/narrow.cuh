// From a tile's products to the rows' states, a pair at a time. The four lanes of a quad share their rows.
//
//   take     deals with the pairs whose estimates suffice, and sets a bit of open[r] for each other column of row r.
//   repair   takes a list of those.
//   settle   is called before the states settle.
#pragma once
#include "repair.cuh"

// One predicated instruction, where the compiler would select and add.
INLINE void set_unless(bool condition, u32& mask, u32 bit) {
  asm("{.reg .pred p; setp.eq.u32 p, %1, 0; @p or.b32 %0, %0, %2;}" : "+r"(mask) : "r"((u32)condition), "r"(bit));
}

template <class C>
struct Estimates {
  using Estimate = typename C::Estimate;
  using Dots = typename Products<C>::Dots;
  using Column = Tiled<Estimate::COLUMN_WIDTH>;
  Share<C, Estimate>& share;

  // From the dot products of packed points to what the estimates take, for this thread's row r and column k.
  INLINE void unpack(Dots& dots, const Column& column, int r, int k, real* values) const {
    real dot[C::PRODUCTS];
#pragma unroll
    for (int p = 0; p < C::PRODUCTS; p++) dot[p] = dots.at(p, r, k);
    Estimate::unpack(share.rows[r], column, share.parameters, dot, values);
  }

  // That pair's terms, and whether they are trusted. `table` has the tile's columns.
  template <class Terms>
  INLINE bool estimate(Dots& dots, const real* table, int r, int k, Terms& terms) const {
    const Column column(table, lane_number() % 4, k);
    real values[C::PRODUCTS];
#pragma unroll
    for (int p = 0; p < C::PRODUCTS; p++) values[p] = dots.at(p, r, k);
    if constexpr (!C::SCREENS) unpack(dots, column, r, k, values);
    return Estimate::evaluate(share.rows[r], column, share.parameters, values, share.first_feature(), terms);
  }

  // Calls take(Number<true>{}) if the warp trusts every pair, which spares a short formula its masks, and else
  // take(Number<false>{}). To find out, it unpacks the products in place.
  template <class Take>
  INLINE void screen(Dots& dots, const real* table, Take take) const {
    if constexpr (C::SCREENS) {
      bool trusts_all = true;
#pragma unroll
      for (int n = 0; n < Dots::COLUMNS * C::ROWS; n++) {
        const int k = n / C::ROWS, r = n % C::ROWS;
        real values[C::PRODUCTS];
        unpack(dots, Column(table, lane_number() % 4, k), r, k, values);
#pragma unroll
        for (int p = 0; p < C::PRODUCTS; p++) dots.at(p, r, k) = values[p];
        Terms<C::CHUNK, C::CHUNK> unused;
        trusts_all &= estimate(dots, table, r, k, unused);
      }
      if (__all_sync(~0u, trusts_all)) return take(Number<true>{});
      // Or the compiler would keep each test's outcome in a register.
#pragma unroll
      for (int n = 0; n < C::PRODUCTS * C::ROWS * Dots::COLUMNS; n++)
        asm volatile(""
                     : "+f"(dots.at(n % C::PRODUCTS, n / C::PRODUCTS % C::ROWS, n / C::PRODUCTS / C::ROWS))::"memory");
    }
    take(Number<false>{});
  }
};

template <class C>
struct NarrowSums : Estimates<C> {
  using Dots = typename Products<C>::Dots;
  using Estimates<C>::share;

  INLINE void take(Dots& dots, const real* table, u32, u32 (&open)[C::ROWS]) {
    this->screen(dots, table, [&](auto trusts_all) {
#pragma unroll
      for (int first = 0; first < Dots::COLUMNS; first += C::BATCH) {
        typename C::Terms terms[C::ROWS][C::BATCH];
        bool is_trusted[C::ROWS][C::BATCH];
#pragma unroll
        for (int b = 0; b < C::BATCH; b++)
#pragma unroll
          for (int r = 0; r < C::ROWS; r++)
            is_trusted[r][b] = this->estimate(dots, table, r, first + b, terms[r][b]) || trusts_all.value;
#pragma unroll
        for (int r = 0; r < C::ROWS; r++) {
          share.states[r].expect(terms[r], is_trusted[r]);
#pragma unroll
          for (int b = 0; b < C::BATCH; b++) {
            const bool is_dealt_with = share.states[r].offer(terms[r][b], is_trusted[r][b]);
            if (!trusts_all.value) set_unless(is_dealt_with, open[r], 1u << (first + b));
          }
        }
      }
    });
  }

  INLINE void repair(Repair<C>& list) {
#pragma unroll 1
    for (int n = list.quad_first + lane_number() % 4; n < list.quad_end; n += 4) {
      typename C::Terms terms[1];
      list.evaluate(n, share.first_feature(), terms[0]);
#pragma unroll
      for (int r = 0; r < C::ROWS; r++) {
        const bool is_in_row[] = {list.is_in_row(n, r)};
        share.states[r].expect(terms, is_in_row);
        share.states[r].offer(terms[0], is_in_row[0]);
      }
    }
  }

  INLINE void settle(const Tables&) {}
};

// Lane r of a quad keeps the heap of its row r, and tells the others its bound.
template <class C>
struct Neighbours : NarrowSums<C> {
  using Estimates<C>::share;

  INLINE void repair(Repair<C>& list) {
    const int own = lane_number() % 4;
    auto state = share.states[0];
#pragma unroll
    for (int r = 1; r < C::ROWS; r++) state = r == own ? share.states[r] : state;
#pragma unroll 1
    for (int n = list.first(own); n < list.end(own); n++) {
      typename C::Terms terms;
      list.evaluate(n, share.first_feature(), terms);
      state.template admit<false>(terms, list.column_number(n), share.slot(own));
    }
#pragma unroll
    for (int k = 0; k < C::ROWS * C::CHUNK; k++)
      share.states[k / C::CHUNK].bound[k % C::CHUNK] = __shfl_sync(~0u, state.bound[k % C::CHUNK], k / C::CHUNK, 4);
  }

  // Until the first repair, the lanes that do not write a row rule nothing out either.
  INLINE Neighbours(Share<C, typename C::Estimate>& share) : NarrowSums<C>{{share}} {
#pragma unroll
    for (int k = 0; k < C::ROWS * C::CHUNK; k++) share.states[k / C::CHUNK].bound[k % C::CHUNK] = not_a_number();
  }
};
