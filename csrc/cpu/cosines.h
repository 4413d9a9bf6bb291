// Unit rows, and the cosines of each query with its own docs: one trip through memory each way.
#pragma once

#include "rows.h"

namespace fps::FPS_ISA {

template <class T>
class Cosines {
 public:
  explicit Cosines(const CosineJob& job) : job_(job), d_(job.d) {}

  void run() const {
    constexpr Index kSerialEntries = 1 << 16;
    const bool large = job_.m * max<Index>(job_.k, 1) * d_ > kSerialEntries;
#pragma omp parallel for schedule(static) num_threads(job_.threads) if (large)
    for (Index i = 0; i < job_.m; ++i) {
      const T* query = row(job_.query, i);
      const Norm<T> norm = norm_of(query);
      if (!job_.docs)
        unit(i, query, norm);
      else if (job_.upstream)
        gradients(i, query, norm);
      else
        cosines(i, query, norm);
    }
  }

 private:
  const T* row(const void* x, Index i) const { return static_cast<const T*>(x) + i * d_; }
  T* row(void* x, Index i) const { return static_cast<T*>(x) + i * d_; }
  Norm<T> norm_of(const T* x) const { return measure(x, d_, job_.norm_eps); }

  // From the gradient at a unit row to that at x, in row i of `out`.
  void finish(const T* x, Norm<T> norm, const T* pull, void* out, Index i) const {
    finish_row(x, pull, norm.inverse, norm.radial, T(1), d_, {out, false, i});
  }

  void unit(Index i, const T* x, Norm<T> norm) const {
    if (job_.upstream) return finish(x, norm, row(job_.upstream, i), job_.d_query, i);
    T* to = row(job_.out, i);
    for (Index k = 0; k < d_; ++k) to[k] = x[k] * norm.inverse;
  }

  void cosines(Index i, const T* query, Norm<T> norm) const {
    for (Index j = i * job_.k; j < (i + 1) * job_.k; ++j) {
      const T* doc = row(job_.docs, j);
      double product = dot(query, doc, d_);
      if (!__builtin_isfinite(product)) product = wide_dot(query, doc, d_);
      static_cast<T*>(job_.out)[j] = product * norm.inverse * norm_of(doc).inverse;
    }
  }

  void gradients(Index i, const T* query, Norm<T> norm) const {
    T* query_pull = job_.d_query ? row(job_.d_query, i) : nullptr;
    if (query_pull) fill<T>(query_pull, d_, 0);
    for (Index j = i * job_.k; j < (i + 1) * job_.k; ++j) {
      const T *doc = row(job_.docs, j), g = static_cast<const T*>(job_.upstream)[j];
      const Norm<T> of_doc = norm_of(doc);
      if (query_pull) add_unit_row(query_pull, g, doc, of_doc, d_);
      if (!job_.d_docs) continue;
      T* pull = row(job_.d_docs, j);
      for (Index k = 0; k < d_; ++k) pull[k] = g * (query[k] * norm.inverse);
      finish(doc, of_doc, pull, job_.d_docs, j);
    }
    if (query_pull) finish(query, norm, query_pull, job_.d_query, i);
  }

  const CosineJob& job_;
  const Index d_;
};

inline void run_cosines(const CosineJob& job) {
  job.doubles ? Cosines<double>(job).run() : Cosines<float>(job).run();
}

}  // namespace fps::FPS_ISA
