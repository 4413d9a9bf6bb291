// The embeddings in the layouts that the three products read, and those products on one tile.
//
// Rows are not normalized here. Their inverse norms multiply the logits and the gradient tile
// instead, so bf16 rows stay exact and a contiguous doc tensor is read where it lies. Queries are
// copied anyway, and brought near unit length by a power of two, which keeps those factors in
// range.
#pragma once

#include "plan.h"
#include "rows.h"

namespace fps::FPS_ISA {

template <class Format>
class Operands {
  using T = typename Format::Word;
  static constexpr int L = kLanes<T>;
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr bool kPaired = kPerWord == 2;

 public:
  Operands(const Job& job, const Plan& plan, Arena& arena)
      : width(round_up(job.d, L)),
        stride(width % 256 ? width : width + L),  // rows a page apart would share cache sets
        job_(job),
        plan_(plan),
        words_(ceil_div(job.d, kPerWord)),
        packed_words_(round_up(words_, L)),
        copy_docs_(job.doc.dtype != Format::kDType || job.doc.col_stride != 1 ||
                   (job.d | job.doc.row_stride) % kPerWord) {
    const Index m = round_up(job.m, L);
    query_norm = arena.take<Norm<T>>(m);
    query_factor = arena.take<T>(m);
    doc_norm = arena.take<Norm<T>>(job.n);
    queries_by_lane_ = arena.take<T>(ceil_div(job.m, kTileQueries) * packed_words_ * plan.stride);
    queries_ = arena.take<T>(plan.doc_side ? m / kPerWord * stride : 0);
    doc_copy_ = arena.take<T>(copy_docs_ ? job.n * stride / kPerWord : 0);
    docs_ = copy_docs_ ? doc_copy_ : static_cast<const T*>(job.doc.data);
    doc_stride_ = (copy_docs_ ? stride : job.doc.row_stride) / kPerWord;
    doc_pairs_ = arena.take<T>(kPaired && plan.query_side ? ceil_div(job.n, 2) * stride : 0);
  }

  // Elements of the `spare` array that each method below may overwrite.
  Index spare_size() const { return max(2 * L * stride, kPaired ? kTileDocs * kTileQueries : 0); }

  // Packs the L queries from `first`; those past the last are zero.
  void pack_queries(Index first, T* spare) {
    T* rows = !kPaired && plan_.doc_side ? queries_ + first * stride : spare;
    for (Index r = 0; r < L; ++r) {
      const Index i = first + r, d = i < job_.m ? job_.d : 0;
      T* row = rows + r * stride;
      query_factor[i] = 1;
      if (d) {
        const T* x = read_row(job_.query, i, d, row);
        query_norm[i] = measure(job_, x);
        const T power = leading_power(query_norm[i].inverse);
        if (power > 0) query_factor[i] = query_norm[i].inverse / power;
        for (Index k = 0; k < d; ++k) row[k] = x[k] * power;
      }
      fill<T>(row + d, width - d, 0);
    }
    if constexpr (kPaired) {
      T* words = spare + L * stride;
      for (Index r = 0; r < L; ++r)
        Format::pair_along(rows + r * stride, width, words + r * stride);
      for (Index r = 0; plan_.doc_side && r < L; r += 2)
        Format::pair_across(rows + r * stride, rows + (r + 1) * stride, width,
                            queries_ + (first + r) / 2 * stride);
      rows = words;
    }
    for (Index k = 0; k < words_; k += L)
      transpose(rows + k, stride, lanes(first) + k * plan_.stride, plan_.stride);
  }

  // `docs` starts at an even doc.
  void pack_docs(Range docs, T* spare) {
    if (kPaired) fill<T>(spare, 2 * stride, 0);
    for (Index j = docs.begin; j < docs.end; ++j) {
      T* row = !kPaired && copy_docs_ ? doc_copy_ + j * stride : spare + j % 2 * stride;
      doc_norm[j] = measure(job_, read_row(job_.doc, j, job_.d, row));
      if constexpr (kPaired) {
        if (copy_docs_) Format::pair_along(row, width, doc_copy_ + j * doc_stride_);
        if (plan_.query_side && (j % 2 || j + 1 == docs.end)) {
          if (j % 2 == 0) fill<T>(spare + stride, width, 0);
          Format::pair_across(spare, spare + stride, width, doc_pairs_ + j / 2 * stride);
        }
      }
    }
  }

  // tile[doc, query] = doc . query, as packed
  void dots(Range queries, Range docs, T* tile) const {
    constexpr Index kDepth = 128;  // keeps the queries' part in the first cache
    for (Index k = 0; k < words_; k += kDepth)
      gemm<Format>(Product<T>{docs_ + docs.begin * doc_stride_ + k, doc_stride_, 1,
                              lanes(queries.begin) + k * plan_.stride, plan_.stride, tile,
                              plan_.stride, min(kDepth, words_ - k), k > 0},
                   docs.size(), round_up(queries.size(), L));
  }

  // pull[k, query] (+)= sum over docs of doc[k] * tile[doc, query]. May zero the tile's next row.
  void pull_queries(Range queries, Range docs, T* tile, T* pull, bool accumulate, T* spare) const {
    const Index count = round_up(queries.size(), L), step = plan_.stride;
    Product<T> p{docs_ + docs.begin * doc_stride_, 1,         doc_stride_, tile, step, pull, step,
                 ceil_div(docs.size(), kPerWord),  accumulate};
    if constexpr (kPaired) {
      if (docs.size() % 2) fill<T>(tile + docs.size() * step, count, 0);
      for (Index j = 0; j < docs.size(); j += 2)
        Format::pair_across(tile + j * step, tile + (j + 1) * step, count, spare + j / 2 * step);
      p.a = doc_pairs_ + docs.begin / 2 * stride, p.a_step = stride, p.b = spare;
    }
    gemm<Format>(p, job_.d, count);
  }

  // pull[doc, k] (+)= sum over queries of tile[doc, query] * query[k]
  void pull_docs(Range queries, Range docs, const T* tile, T* pull, bool accumulate,
                 T* spare) const {
    const Index step = plan_.stride / kPerWord;
    if constexpr (kPaired) {
      Format::pair_along(tile, docs.size() * plan_.stride, spare);
      tile = spare;
    }
    gemm<Format>(Product<T>{tile, step, 1, queries_ + queries.begin / kPerWord * stride, stride,
                            pull, width, ceil_div(queries.size(), kPerWord), accumulate},
                 docs.size(), width);
  }

  const Index width;   // D in whole vectors
  const Index stride;  // of our own copies of rows
  Norm<T>*query_norm, *doc_norm;
  T* query_factor;  // what a packed query still lacks of unit length, in [1, 2)

 private:
  T* lanes(Index query) const {
    return queries_by_lane_ + query / kTileQueries * packed_words_ * plan_.stride +
           query % kTileQueries;
  }

  const Job& job_;
  const Plan& plan_;
  const Index words_, packed_words_;
  const bool copy_docs_;
  T* queries_by_lane_;  // [tile, word, query]
  T* queries_;          // [query / kPerWord, k]
  const T* docs_;       // [doc, word]
  Index doc_stride_;
  T* doc_copy_;
  T* doc_pairs_;  // [doc / 2, k]
};

}  // namespace fps::FPS_ISA
