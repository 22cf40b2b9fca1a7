// What nearest.cuh leaves for confirm.cuh: of each lane's columns, the one with the least lower bound.
#pragma once
#include "operations.cuh"

constexpr float LARGEST_FLOAT = 3.4028234663852886e38f;

struct Candidate {
  float low, others;  // its bound, and the least of the others'
  int permuted;       // -1 if there is none
};
