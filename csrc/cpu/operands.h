// One slot's panel of queries and tile of docs, and the three products on them.
//
// Queries are brought near unit length as they are packed, which keeps the factors in range.
#pragma once

#include "docs.h"
#include "gemm.h"

namespace fps::FPS_ISA {

template <class Format>
class Operands {
  using T = typename Format::Word;
  using V = Vec<T>;
  static constexpr int L = kLanes<T>;
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr bool kPaired = kPerWord == 2;

 public:
  Operands(const Job& job, const Plan& plan, const Docs<Format>& docs, Arena& arena)
      : job_(job), plan_(plan), all_docs_(docs), words_(ceil_div(job.d, kPerWord)) {
    const Index rows = plan.panel_rows, stride = plan.row_stride;
    spare = arena.take<T>(stride);
    block_ = arena.take<T>(max(L * stride, kPaired ? plan.tile_size : 0));
    norm_ = arena.take<Norm<T>>(rows);
    factor_ = arena.take<T>(rows);
    by_lane_ = arena.take<T>(ceil_div(rows, kTileQueries) * round_up(words_, L) * plan.stride);
    queries_ = arena.take<T>(plan.doc_side ? rows / kPerWord * stride : 0);
    doc_rows_ = arena.take<T>(docs.own_words());
    doc_pairs_ = arena.take<T>(kPaired && plan.query_side ? plan.tile_docs / 2 * stride : 0);
  }

  static T multiplier(Norm<T> norm) {
    return Format::kFixedPoint ? norm.inverse : leading_power(norm.inverse);
  }

  // These two hold for the queries of the panel last taken.
  Norm<T> query_norm(Index i) const { return norm_[i - first_]; }
  const T* query_factor(Index i) const { return factor_ + (i - first_); }

  void take_queries(Range panel) {
    if (first_ == panel.begin) return;
    first_ = panel.begin;
    for (Index i = panel.begin; i < panel.end; i += L) pack_queries(i);
  }

  void take_docs(Range docs, bool first_sweep, bool to_pull) {
    count_ = docs.size();
    docs_ = all_docs_.tile(docs, first_sweep, doc_rows_, spare);
    if (to_pull && plan_.query_side) docs_across_ = across(docs_, count_, doc_pairs_);
  }

  // tile[doc, query] = doc . query, as packed
  void dots(Range queries, T* tile) const {
    constexpr Index kDepth = 128;  // keeps the queries' part in the first cache
    for (Index k = 0; k < words_; k += kDepth)
      gemm<Format>(
          Product<T>{docs_.data + k, docs_.stride, 1, lanes(queries.begin) + k * plan_.stride,
                     plan_.stride, tile, plan_.stride, min(kDepth, words_ - k), k > 0},
          count_, round_up(queries.size(), L));
  }

  // pull[query, k] (+)= sum over docs of tile[doc, query] * doc[k]
  void pull_queries(Range queries, const T* tile, T* pull, bool accumulate) const {
    T scales[kTileQueries];
    if constexpr (kPaired) tile = pair_docs(tile, round_up(queries.size(), L), scales);
    gemm<Format>(Product<T>{tile, 1, plan_.stride, docs_across_.data, docs_across_.stride, pull,
                            plan_.row_stride, ceil_div(count_, kPerWord), accumulate, scales},
                 queries.size(), plan_.width);
  }

  // pull[doc, k] (+)= sum over queries of tile[doc, query] * query[k]
  void pull_docs(Range queries, const T* tile, T* pull, bool accumulate) const {
    T scales[kTileDocs];
    if constexpr (kPaired) tile = pair_queries(tile, round_up(queries.size(), L), scales);
    gemm<Format>(
        Product<T>{tile, plan_.stride / kPerWord, 1, query_rows(queries.begin), plan_.row_stride,
                   pull, plan_.width, ceil_div(queries.size(), kPerWord), accumulate, scales},
        count_, plan_.width);
  }

  T* spare;  // a row, which the two `take` methods overwrite

 private:
  T* lanes(Index i) const {
    return by_lane_ + (i - first_) / kTileQueries * round_up(words_, L) * plan_.stride +
           i % kTileQueries;
  }
  T* query_rows(Index i) const { return queries_ + (i - first_) / kPerWord * plan_.row_stride; }

  // The L queries from `first`; those past the last are zero.
  void pack_queries(Index first) {
    const Index stride = plan_.row_stride / kPerWord;
    T* rows = !kPaired && plan_.doc_side ? query_rows(first) : block_;
    for (Index r = 0, at = first - first_; r < L; ++r, ++at) {
      factor_[at] = 1;
      if (first + r >= job_.m) {
        fill<T>(rows + r * stride, stride, 0);
        continue;
      }
      const T* x = read_row(job_.query, first + r, job_.d, spare);
      norm_[at] = measure(job_, x);
      const T by = multiplier(norm_[at]);
      if (by > 0 || Format::kFixedPoint) factor_[at] = norm_[at].inverse / by;
      pack_row<Format>(x, job_.d, by, rows + r * stride);
    }
    if (plan_.doc_side) across({rows, stride}, L, query_rows(first));
    for (Index k = 0; k < words_; k += L)
      transpose(rows + k, stride, lanes(first) + k * plan_.stride, plan_.stride);
  }

  // The rows for a sum that runs across them. Paired, that is a copy of them in twos.
  Rows<T> across(Rows<T> rows, Index count, T* to) const {
    if constexpr (kPaired) {
      const Index width = plan_.width, stride = plan_.row_stride;
      for (Index r = 0; r < count; r += 2) {
        const T *a = rows[r], *b = rows[min(r + 1, count - 1)];  // an odd one meets a zero
        for (Index k = 0; k < width; k += L) store(to + r / 2 * stride + k, Format::zip(a, b, k));
      }
      return {to, stride};
    }
    return rows;
  }

  // The two methods below put a gradient tile into words. Fixed point first divides what one sum
  // runs over by its magnitudes' total, which goes to `scales`.

  static V to_unit(V total) { return T(1) / max(total, splat<T>(0x1p-100)); }

  const T* pair_docs(const T* tile, Index lanes, T* scales) const {
    const Index count = count_, stride = plan_.stride;
    T* to = block_;
    for (Index v = 0; v < lanes; v += L) {
      V unit = splat<T>(1), total{};
      if constexpr (Format::kFixedPoint) {
        for (Index j = 0; j < count; ++j) total += abs<T>(load(tile + j * stride + v));
        store(scales + v, total);
        unit = to_unit(total);
      }
      const auto at = [&](Index j) { return load(tile + j * stride + v) * unit; };
      for (Index j = 0; j < count; j += 2)
        store(to + j / 2 * stride + v, Format::pair(at(j), j + 1 < count ? at(j + 1) : V{}));
    }
    return to;
  }

  const T* pair_queries(const T* tile, Index lanes, T* scales) const {
    const Index count = count_, stride = plan_.stride;
    T* to = block_;
    for (Index first = 0; first < count; first += L) {
      const Index rows = min<Index>(L, count - first);
      T unit[L];
      if constexpr (Format::kFixedPoint) {
        V parts[L];
        for (Index r = 0; r < L; ++r) {
          V total{};
          for (Index v = 0; r < rows && v < lanes; v += L)
            total += abs<T>(load(tile + (first + r) * stride + v));
          parts[r] = total;
        }
        const V total = reduce_each<T>(parts, Add());
        store(scales + first, total);
        store(unit, to_unit(total));
      }
      for (Index r = 0; r < rows; ++r)
        for (Index v = 0, at = (first + r) * stride; v < lanes; v += L)
          Format::put(to, at + v, load(tile + at + v) * (Format::kFixedPoint ? unit[r] : 1));
    }
    return to;
  }

  const Job& job_;
  const Plan& plan_;
  const Docs<Format>& all_docs_;
  const Index words_;
  T* block_;  // L packed rows, or a tile in words

  Index first_ = -1;  // of the panel
  Norm<T>* norm_;
  T* factor_;
  T* by_lane_;  // [tile, word, query]
  T* queries_;  // [query / kPerWord, k]

  Index count_ = 0;           // docs in the tile
  Rows<T> docs_ = {};         // [doc, word]
  Rows<T> docs_across_ = {};  // [doc / kPerWord, k]
  T *doc_rows_, *doc_pairs_;
};

}  // namespace fps::FPS_ISA
