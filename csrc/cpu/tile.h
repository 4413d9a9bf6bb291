// The elementwise work on one tile: logits and masks, sums of exponentials, the gradient.
#pragma once

#include "rows.h"
#include "softmax.h"

namespace fps::FPS_ISA {

FPS_INLINE Index target(const Job& job, Index i) { return job.targets ? job.targets[i] : i; }
FPS_INLINE bool has_positive(const Job& job, Index i) {
  return target(job, i) >= 0 && target(job, i) < job.n;
}

template <class T>
class Tile {
  static constexpr int L = kLanes<T>;
  using V = Vec<T>;

 public:
  Tile(const Job& job, Range queries, Range docs, T* values, Index stride, const T* query_factor,
       const T* doc_factor)
      : queries(queries),
        docs(docs),
        values(values),
        job_(job),
        stride_(stride),
        count_(docs.size()),
        lanes_(round_up(queries.size(), L)),
        columns_(Range{docs.begin, min(docs.end, job.columns)}.size()),
        query_factor_(query_factor),
        doc_factor_(doc_factor) {}

  // Dot products become logits, -inf wherever there is no negative. Positives go to `pos`, if
  // given.
  void make_logits(T* pos) const {
    if (job_.ceiling)
      job_.bias ? scale<true, true>() : scale<false, true>();
    else
      job_.bias ? scale<true, false>() : scale<false, false>();
    for_positives([&](Index i, Index, T& logit) {
      if (pos) pos[i] = logit;
      logit = -kInf<T>;
    });
    for (const Ids& ids : job_.ids)
      if (ids.rows) mask_equal(ids);
    if (queries.size() < lanes_)
      for (Index j = 0; j < count_; ++j)
        fill(row(j) + queries.size(), lanes_ - queries.size(), -kInf<T>);
  }

  // Adds the logits to their rows' running sums. With kKeepExp they become e^(logit - shift), and
  // the shifts go to the tile's extra row.
  template <bool kKeepExp>
  void sum_rows(T* shifts, T* totals) const {
    const Index count = count_, stride = stride_;
    for (Index v = 0; v < lanes_; v += L) {
      T* z = values + v;
      const Index i = queries.begin + v;
      const V old_shift = load(shifts + i);
      V even = old_shift, odd = max(old_shift, load(z + (count - 1) * stride));
      for (Index j = 0; j + 1 < count; j += 2) {
        even = max(even, load(z + j * stride));
        odd = max(odd, load(z + (j + 1) * stride));
      }
      const V shift = max(even, odd);
      V total{};
#pragma GCC unroll 2
      for (Index j = 0; j < count; ++j) {
        const V e = exp<T>(load(z + j * stride) - shift);
        if (kKeepExp) store(z + j * stride, e);
        total += e;
      }
      if (kKeepExp) store(row(kTileDocs) + v, shift);
      store(shifts + i, shift);
      store(totals + i, load(totals + i) * exp<T>(old_shift - shift) + total);
    }
  }

  // Adds the logits to their columns' running sums. These take their own exponentials: at scale 100
  // a column can lie too far below every row's maximum to share them.
  void sum_columns(T* shifts, T* totals) const {
    for (Index first = 0; first < columns_; first += L) {
      T *shift = shifts + docs.begin + first, *total = totals + docs.begin + first;
      const V old_shift = load(shift);
      const V new_shift = max(old_shift, per_column(first, columns_, kLowest<T>, Max(),
                                                    [](V z, Index, Index) { return z; }));
      store(shift, new_shift);
      const V added = per_column(first, columns_, 0, Add(),
                                 [&](V z, Index r, Index) { return exp<T>(z - shift[r]); });
      store(total, load(total) * exp<T>(old_shift - new_shift) + added);
    }
  }

  // Adds to `totals` how many of each row's negatives are not below its positive.
  void count_rows(const T* pos, T* totals) const {
    for (Index v = 0; v < lanes_; v += L) {
      const Index i = queries.begin + v;
      const V least = max(splat(kLowest<T>), load(pos + i));  // -inf is below it, even for a NaN
      V total = load(totals + i);
      for (Index j = 0; j < count_; ++j) total = load(row(j) + v) < least ? total : total + T(1);
      store(totals + i, total);
    }
  }

  // The four methods below leave the gradient at the logits, times both rows' factors.

  // With kSum, adds each row's softplus of the logits to `totals`. Only kGradient writes the tile.
  template <bool kSum, bool kGradient>
  void sigmoid(const T* logits, const Direction<T>& rows, T* totals) const {
    static_assert(kTileDocs < 127, "a tile's product of factors up to 2 must fit a float");
    const Index count = count_, stride = stride_;
    const T* of_doc = doc_factor_;
    for (Index v = 0; v < lanes_; v += L) {
      const Index i = queries.begin + v;
      const V factor = load(rows.coefficient + i) * load(query_factor_ + v);
      T* to = values + v;
      // softplus(z) = max(z, 0) + log(1 + e). One logarithm serves a row: of the product of its
      // 1 + e, which is held less 1 so that tiny terms keep their digits.
      V linear{}, excess{};
#pragma GCC unroll 2
      for (Index j = 0; j < count; ++j) {
        const V z = load(logits + j * stride + v), e = exp<T>(min(z, -z)), whole = e + T(1);
        if (kSum) linear += max(z, V{}), excess = excess * whole + e;
        if (kGradient)
          store(to + j * stride, (z > 0 ? splat<T>(1) : e) / whole * (factor * of_doc[j]));
      }
      if (kSum) store(totals + i, load(totals + i) + (linear + log1p<T>(excess)));
    }
  }

  void gradient_from_exp(const T* kept, const Direction<T>& rows) const {
    V factor[kTileQueries / L];
    for (Index v = 0; v < lanes_; v += L) {
      const Index i = queries.begin + v;
      factor[v / L] = load(rows.coefficient + i) * load(query_factor_ + v) *
                      exp<T>(min(load(kept + kTileDocs * stride_ + v) - load(rows.shift + i), V{}));
    }
    const Index lanes = lanes_, stride = stride_;
    T* to = values;
    for (Index j = 0, count = count_; j < count; ++j, kept += stride, to += stride) {
      const T of_doc = doc_factor_[j];
      for (Index v = 0; v < lanes; v += L) store(to + v, load(kept + v) * (factor[v / L] * of_doc));
    }
  }

  void gradient_from_logits(const T* logits, const Direction<T>& rows,
                            const Direction<T>& cols) const {
    const Index count = count_, columns = columns_, stride = stride_;
    const T* of_doc = doc_factor_;
    const T *col_shift = cols.shift + docs.begin, *col_coefficient = cols.coefficient + docs.begin;
    for (Index v = 0; v < lanes_; v += L) {
      const V shift = load(rows.shift + queries.begin + v), factor = load(query_factor_ + v);
      const V coefficient = load(rows.coefficient + queries.begin + v);
      T* to = values + v;
      for (Index j = 0; j < count; ++j) {
        const V z = load(logits + j * stride + v);
        V g = exp<T>(z - shift) * coefficient;
        if (j < columns) g += exp<T>(z - col_shift[j]) * col_coefficient[j];
        store(to + j * stride, g * (factor * of_doc[j]));
      }
    }
  }

  // With the positives in the tile, the products also sum over repeated targets, in a fixed order.
  void place_positives(const T* g_pos) const {
    for_positives([&](Index i, Index j, T& g) {
      g = g_pos[i] * query_factor_[i - queries.begin] * doc_factor_[j];
    });
  }

  // Adds each column of the gradient to `sums`, still times the doc's factor.
  void sum_gradient(T* sums) const {
    V undo[kTileQueries / L];
    for (Index v = 0; v < lanes_; v += L) undo[v / L] = T(1) / load(query_factor_ + v);
    for (Index first = 0; first < count_; first += L) {
      T* sum = sums + docs.begin + first;
      store(sum, load(sum) + per_column(first, count_, 0, Add(),
                                        [&](V g, Index, Index v) { return g * undo[v / L]; }));
    }
  }

  // visit(query, doc within the tile, value)
  template <class Visit>
  FPS_INLINE void for_positives(Visit visit) const {
    const Range candidates =
        job_.targets ? queries : Range{max(queries.begin, docs.begin), min(queries.end, docs.end)};
    for (Index i = candidates.begin; i < candidates.end; ++i) {
      const Index j = target(job_, i) - docs.begin;
      if (j >= 0 && j < count_) visit(i, j, row(j)[i - queries.begin]);
    }
  }

  const Range queries, docs;
  T* const values;  // [doc, query]

 private:
  T* row(Index j) const { return values + j * stride_; }

  template <bool kBias, bool kCeiling>
  void scale() const {
    const T scale = *static_cast<const T*>(job_.scale);
    const T* bias = kBias ? static_cast<const T*>(job_.bias) + docs.begin : nullptr;
    const Index count = count_, stride = stride_;
    const T* of_doc = doc_factor_;
    T ceiling[kTileQueries] = {};
    Int<T> positive[kTileQueries] = {};  // 1 + its doc: a positive is exempt from the ceiling
    if (kCeiling) {
      for (Index i = 0; i < queries.size(); ++i)
        ceiling[i] = static_cast<const T*>(job_.ceiling)[queries.begin + i];
      for_positives([&](Index i, Index j, T&) { positive[i - queries.begin] = j + 1; });
    }
    for (Index v = 0; v < lanes_; v += L) {
      const V unit = load(query_factor_ + v), factor = unit * scale;
      T* z = values + v;
#pragma GCC unroll 4
      for (Index j = 0; j < count; ++j) {
        const V dots = load(z + j * stride) * of_doc[j];
        V logit = kBias ? dots * factor + bias[j] : dots * factor;
        if (kCeiling) {
          const V masked = load(positive + v) == Int<T>(j + 1) ? logit : splat(-kInf<T>);
          logit = dots * unit > load(ceiling + v) ? masked : logit;
        }
        store(z + j * stride, logit);
      }
    }
  }

  // Ids are compared in halves, so that a lane is as wide as a float.
  void mask_equal(const Ids& ids) const {
    const Index count = Range{docs.begin, min(docs.end, ids.count)}.size(), stride = stride_;
    const std::int64_t* cols = ids.cols + docs.begin;
    Int<T> low[kTileQueries] = {}, high[kTileQueries] = {};
    for (Index i = 0; i < queries.size(); ++i) {
      low[i] = std::int32_t(ids.rows[queries.begin + i]);
      high[i] = std::int32_t(ids.rows[queries.begin + i] >> 32);
    }
    for (Index v = 0; v < lanes_; v += L) {
      const IntVec<T> row_low = load(low + v), row_high = load(high + v);
      T* z = values + v;
#pragma GCC unroll 2
      for (Index j = 0; j < count; ++j) {
        const IntVec<T> differ =
            (row_low ^ std::int32_t(cols[j])) | (row_high ^ std::int32_t(cols[j] >> 32));
        store(z + j * stride, differ == 0 ? splat(-kInf<T>) : load(z + j * stride));
      }
    }
  }

  // Lane r is `op` over map(values, r, lane offset) of doc first + r, or `unit` from doc `end` on.
  template <class Op, class Map>
  FPS_INLINE V per_column(Index first, Index end, T unit, Op op, Map map) const {
    V partial[L];
    for (Index r = 0; r < L; ++r) {
      V result = splat(unit);
      if (first + r < end)
        for (Index v = 0; v < lanes_; v += L)
          result = op(result, map(load(row(first + r) + v), r, v));
      partial[r] = result;
    }
    return reduce_each<T>(partial, op);
  }

  const Job& job_;
  const Index stride_, count_, lanes_;
  const Index columns_;  // of the tile's docs, those that have a softmax of their own
  const T *query_factor_, *doc_factor_;
};

}  // namespace fps::FPS_ISA
