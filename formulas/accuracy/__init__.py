"""The tests, themselves formulas, that decide where a matrix product's estimate may stand for a pair's exact term."""
