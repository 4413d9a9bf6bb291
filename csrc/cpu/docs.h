// The docs as the products read them: their norms, and their rows where they lie or in a copy.
//
// A packed row is x times a multiplier. What it then lacks of unit length is its factor, which
// multiplies the logits and the gradient tile. In floating point the multiplier rounds nothing, so
// bf16 rows stay exact; for docs it is 1, so that a contiguous tensor needs no copy.
#pragma once

#include "plan.h"
#include "rows.h"

namespace fps::FPS_ISA {

// Rows of words, each padded with zeros to whole vectors of numbers.
template <class T>
struct Rows {
  const T* data;
  Index stride;
  const T* operator[](Index row) const { return data + row * stride; }
};

template <class Format, class T>
FPS_INLINE void pack_row(const T* x, Index d, T multiplier, T* to) {
  Index k = 0;
  for (; k + kLanes<T> <= d; k += kLanes<T>) Format::put(to, k, load(x + k) * multiplier);
  if (k < d) Format::put(to, k, load_first(x + k, d - k) * multiplier);
}

template <class Format>
class Docs {
  using T = typename Format::Word;

 public:
  Docs(const Job& job, const Plan& plan, Arena& arena)
      : norm(arena.take<Norm<T>>(job.n)),
        factor(arena.take<T>(job.n)),
        job_(job),
        plan_(plan),
        in_place_(Format::stores(job.doc.dtype) && job.doc.col_stride == 1 && job.d == plan.width &&
                  job.doc.row_stride % Format::kPerWord == 0),
        stride_((in_place_ ? job.doc.row_stride : plan.row_stride) / Format::kPerWord),
        copy_(arena.take<T>(in_place_ || plan.streams_docs ? 0 : job.n * stride_)) {}

  static T multiplier(Norm<T> norm) { return Format::kFixedPoint ? norm.inverse : 1; }

  // Words of the `own` array that `tile` needs.
  Index own_words() const {
    return plan_.streams_docs && !in_place_ ? plan_.tile_docs * stride_ : 0;
  }

  // Every doc goes through this before the first tile.
  void prepare(Range docs, T* spare) const {
    if (!plan_.streams_docs) pack(docs, true, copy_ + docs.begin * stride_, spare);
  }

  // Streamed docs are packed only now, into `own`, and measured on the first sweep.
  Rows<T> tile(Range docs, bool first_sweep, T* own, T* spare) const {
    if (plan_.streams_docs) pack(docs, first_sweep, own, spare);
    if (in_place_) return {static_cast<const T*>(job_.doc.data) + docs.begin * stride_, stride_};
    return {plan_.streams_docs ? own : copy_ + docs.begin * stride_, stride_};
  }

  Norm<T>* const norm;
  T* const factor;

 private:
  void pack(Range docs, bool measures, T* to, T* spare) const {
    const bool reads = !in_place_ || (measures && job_.normalize);
    for (Index j = docs.begin; j < docs.end; ++j) {
      const T* x = reads ? read_row(job_.doc, j, job_.d, spare) : nullptr;
      if (measures) {
        norm[j] = measure(job_, x);
        factor[j] = norm[j].inverse / multiplier(norm[j]);  // integers hold no NaN, so this does
      }
      if (!in_place_)
        pack_row<Format>(x, job_.d, multiplier(norm[j]), to + (j - docs.begin) * stride_);
    }
  }

  const Job& job_;
  const Plan& plan_;
  const bool in_place_;
  const Index stride_;
  T* const copy_;
};

}  // namespace fps::FPS_ISA
