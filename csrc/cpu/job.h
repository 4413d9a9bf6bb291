// What the CPU adds to a job. Every instruction set shares this header, so it holds no code.
#pragma once

#include "../job.h"

namespace fps {

constexpr Index kTileQueries = 64;
// From this D on, a pass costs more than a trip through memory.
constexpr Index kKeepWholeDim = 256;

// The carry is the logits, [M / kTileQueries, N, kTileQueries].
struct CpuJob : Job {
  int threads;
  Index workspace_limit;         // bytes, for whatever grows with rows x columns
  int fp32_bits;                 // of precision, that fp32 operands may be rounded to
  bool has_int16, has_bfloat16;  // which of the paired formats the CPU multiplies faster than fp32
};

// The cosines of [M, D] queries with their own [M, K, D] docs or, with no docs, their unit rows.
// Given the `upstream` gradient at that result, writes the gradients instead. All are contiguous.
struct CosineJob {
  Index m, k, d;
  bool doubles;
  const void *query, *docs, *upstream;
  void *out, *d_query, *d_docs;
  double norm_eps;
  int threads;
};

// What each instruction set provides.
struct Kernels {
  // Returns the bytes of scratch memory that the job needs, and runs it unless `memory` is null.
  std::size_t (*run)(const CpuJob& job, void* memory);
  void (*cosines)(const CosineJob& job);
};

}  // namespace fps
