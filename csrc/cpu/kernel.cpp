// The order of the work, for all three entries. Compiled once per instruction set.
//
// For each panel: scan its tiles, settle its rows, then turn each tile into its gradient and pull
// both towers' gradients from it. A sigmoid's gradient needs no sums, so its reduced entry has no
// scan. Every sum has a fixed order for a given number of threads.
#include <new>

#include "cosines.h"
#include "operands.h"
#include "tile.h"

namespace fps::FPS_ISA {

template <class Format>
class Run {
  using T = typename Format::Word;
  static constexpr int L = kLanes<T>;
  // A core prefetches past the end of its arrays, and would keep taking its neighbour's lines.
  static constexpr Index kSlotGap = 32 << 10;
  // Where the gradient tile is rounded, the positives stay out of it: theirs is the one large entry
  // of a row, so its rounding would not average out.
  static constexpr bool kPositivesApart = Format::kPerWord > 1;

 public:
  Run(const CpuJob& job, Arena& arena)
      : job_(job),
        plan_(make_plan<T>(job)),
        docs_(job, plan_, arena),
        rows_(job.m, plan_.splits, arena),
        cols_(job.columns, plan_.groups, arena),
        scale_(*static_cast<const T*>(job.scale)) {
    const Index height = plan_.panel / kTileQueries, docs = round_up(job.n, kDocAlign);
    pos_ = arena.take<T>(round_up(job.m, L));
    g_pos_ = arena.take<T>(job.m);
    carry_ = plan_.carries ? arena.take<T>(round_up(job.m, kTileQueries) * job.n)
                           : static_cast<T*>(job.carry);
    slots_ = arena.take<Slot>(plan_.slots());
    for (int index = 0; index < plan_.slots(); ++index) {
      arena.take<char>(plan_.slots() > 1 ? kSlotGap : 0);
      Slot slot{index, index / plan_.splits, index % plan_.splits, {job, plan_, docs_, arena}};
      slot.docs = share({0, job.n}, slot.split, plan_.splits, kDocAlign);
      slot.tile = arena.take<T>(plan_.tile_size);
      slot.kept = arena.take<T>(plan_.keep ? height * plan_.slot_tiles * plan_.tile_size : 0);
      slot.query_pull = arena.take<T>(plan_.query_side ? plan_.panel_rows * plan_.row_stride : 0);
      if (plan_.doc_side && plan_.one_panel) {
        slot.doc_pull = arena.take<T>(plan_.tile_docs * plan_.width);
      } else if (plan_.doc_side && slot.split == 0) {
        const bool in_place = slot.group == 0 && plan_.width == job.d && !job.narrow_doc;
        slot.doc_pull = in_place ? static_cast<T*>(job.d_doc) : arena.take<T>(job.n * plan_.width);
      }
      slot.bias_pull = arena.take<T>(job.d_bias && slot.split == 0 ? docs : 0);
      if (arena.is_real()) new (slots_ + index) Slot(slot);
    }
  }

  void run() {
    // Asking OpenMP for fewer threads than torch does would make it stop and restart the others.
#pragma omp parallel num_threads(job_.threads) if (plan_.slots() > 1)
    {
      const FlushDenormals flush;
      each_slot([&](Slot& slot) { prepare(slot); });
      if (job_.entry == Entry::kGradients)
        each_slot([&](Slot& slot) { take_upstream(slot); });
      else if (plan_.fused)
        each_slot([&](Slot& slot) { take_weights(slot); });
      else
        round(true, plan_.one_round);
      if (plan_.backward && !plan_.one_round) round(false, true);
      each_slot([&](Slot& slot) { finish(slot); }, false);
    }
    double loss = 0, d_scale = 0;
    for (int index = 0; index < plan_.slots(); ++index)
      loss += slots_[index].loss, d_scale += slots_[index].d_scale;
    if (job_.loss) *static_cast<T*>(job_.loss) = loss;
    if (job_.d_scale) *static_cast<T*>(job_.d_scale) = d_scale;
  }

 private:
  struct alignas(64) Slot {
    int index, group, split;
    Operands<Format> operands;
    Range docs = {};
    bool swept = false;
    T *tile = nullptr, *kept = nullptr;
    T* query_pull = nullptr;  // [query of the panel, k]
    T* doc_pull = nullptr;    // [doc, k]: a leader's, or with one panel each slot's for one tile
    T* bias_pull = nullptr;   // [doc], a leader's
    double loss = 0, d_scale = 0;
  };

  // Results do not depend on how many threads OpenMP really gave. A slot always gets the same
  // thread, so its own steps are in order with no barrier.
  template <class Work>
  void each_slot(Work work, bool then_wait = true) {
#pragma omp for schedule(static, 1) nowait
    for (int index = 0; index < plan_.slots(); ++index) work(slots_[index]);
    if (then_wait) {
#pragma omp barrier
    }
  }

  // A group's first slot, which holds the arrays that its slots share.
  const Slot& leader(int group) const { return slots_[group * plan_.splits]; }
  Range part(const Slot& slot, Index count, Index align = 1) const {
    return share({0, count}, slot.index, plan_.slots(), align);
  }
  bool keeps_exp() const { return plan_.keep && !job_.columns; }

  void round(bool scan, bool backward) {
    // Slots that share neither a row nor a column's sum need not wait for each other.
    const bool shared = plan_.splits > 1 || job_.columns;
    const Index step = plan_.panel * plan_.groups;
    for (Index first = 0; first < job_.m; first += step) {
      const auto panel = [&](const Slot& slot) {
        const Index begin = first + slot.group * plan_.panel;
        return Range{begin, min(begin + plan_.panel, job_.m)};
      };
      const auto own = [&](const Slot& slot, Index align = 1) {
        return share(panel(slot), slot.split, plan_.splits, align);
      };
      if (job_.mode == Mode::kCount)
        each_slot([&](Slot& slot) { find_positives(slot, panel(slot), own(slot, L)); }, shared);
      if (scan) {
        each_slot([&](Slot& slot) { scan_panel(slot, panel(slot)); }, shared);
        each_slot([&](Slot& slot) { settle_rows(slot, own(slot)); }, shared);
        if (job_.columns && first + step >= job_.m)
          each_slot([&](Slot& slot) { settle_columns(slot); });
      }
      if (backward) {
        each_slot([&](Slot& slot) { pull_panel(slot, panel(slot), first > 0); }, shared);
        if (plan_.query_side)  // the next scan leaves the pulls alone
          each_slot([&](Slot& slot) { finish_queries(slot, panel(slot), own(slot)); },
                    shared && !scan);
      }
    }
#pragma omp barrier
  }

  void finish(Slot& slot) {
    if (plan_.fused) settle_rows(slot, part(slot, job_.m));
    if (plan_.groups > 1) finish_docs(slot, part(slot, job_.n, kDocAlign));
  }

  void prepare(Slot& slot) {
    const Range queries = part(slot, job_.m, L);
    docs_.prepare(part(slot, job_.n, kDocAlign), slot.operands.spare);
    fill<T>(pos_ + queries.begin, round_up(queries.size(), L), 0);
    fill<T>(g_pos_ + queries.begin, queries.size(), 0);
    rows_.reset(slot.index, plan_.slots());
    cols_.reset(slot.index, plan_.slots());
    if (job_.d_bias)
      fill<T>(leader(slot.group).bias_pull + slot.docs.begin, round_up(slot.docs.size(), L), 0);
  }

  // visit(queries, docs, where that tile is kept or null). Docs are outermost: they are the larger
  // stream.
  template <class Visit>
  void each_tile(Slot& slot, Range panel, bool to_pull, Visit visit) const {
    if (!panel.size()) return;
    slot.operands.take_queries(panel);
    T* kept = plan_.keep ? slot.kept : nullptr;
    for (Index j = slot.docs.begin; j < slot.docs.end; j += kTileDocs) {
      const Range docs{j, min(j + kTileDocs, slot.docs.end)};
      slot.operands.take_docs(docs, !slot.swept, to_pull);
      for (Index i = panel.begin; i < panel.end; i += kTileQueries) {
        if (carry_) kept = carry_ + (i / kTileQueries * job_.n + j) * plan_.stride;
        visit(Range{i, min(i + kTileQueries, panel.end)}, docs, kept);
        if (plan_.keep) kept += plan_.tile_size;
      }
    }
    slot.swept = true;
  }

  Tile<T> tile_at(const Slot& slot, Range queries, Range docs, T* values) const {
    const T* of_queries = slot.operands.query_factor(queries.begin);
    return {job_, queries, docs, values, plan_.stride, of_queries, docs_.factor + docs.begin};
  }

  // A count needs each positive before the scan. It comes from a tile of one doc, so by the same
  // arithmetic as every negative, and equal docs tie exactly.
  void find_positives(Slot& slot, Range panel, Range own) {
    slot.operands.take_queries(panel);
    for (Index i = own.begin; i < own.end; ++i) {
      if (!has_positive(job_, i)) continue;
      const Index first = i / L * L, j = target(job_, i);
      const Tile<T> tile = tile_at(slot, {first, min(first + L, own.end)}, {j, j + 1}, slot.tile);
      slot.operands.take_docs(tile.docs, false, false);
      slot.operands.dots(tile.queries, tile.values);
      tile.make_logits(pos_);
    }
  }

  void scan_panel(Slot& slot, Range panel) {
    each_tile(slot, panel, false, [&](Range queries, Range docs, T* kept) {
      const Tile<T> tile = tile_at(slot, queries, docs, kept ? kept : slot.tile);
      slot.operands.dots(queries, tile.values);
      tile.make_logits(job_.mode == Mode::kCount ? nullptr : pos_);
      tile.sum_columns(cols_.part_shift(slot.group), cols_.part_total(slot.group));
      T *shifts = rows_.part_shift(slot.split), *totals = rows_.part_total(slot.split);
      if (job_.mode == Mode::kCount)
        tile.count_rows(pos_, totals);
      else if (job_.mode == Mode::kSigmoid)
        tile.template sigmoid<true, false>(tile.values, rows_, totals);
      else if (keeps_exp())
        tile.template sum_rows<true>(shifts, totals);
      else
        tile.template sum_rows<false>(shifts, totals);
    });
  }

  double weight(Index i) const {
    return job_.factor * (job_.weights ? static_cast<const T*>(job_.weights)[i] : 1);
  }

  void settle_rows(Slot& slot, Range queries) {
    const T* outside = static_cast<const T*>(job_.outside);
    for (Index i = queries.begin; i < queries.end; ++i) {
      ExpSum sum = rows_.merged(i);
      if (job_.entry == Entry::kScores) {
        static_cast<T*>(job_.pos)[i] = pos_[i];
        static_cast<T*>(job_.neg)[i] = job_.mode == Mode::kSoftmax ? sum.log_minus(0) : sum.total;
        continue;
      }
      if (job_.mode == Mode::kSigmoid) {
        const double own = has_positive(job_, i) ? Softplus(-pos_[i]).value : 0;
        if (weight(i) != 0) slot.loss += weight(i) * (own + sum.total);
        continue;
      }
      if (outside) sum.add(outside[i], 1);
      slot.loss += rows_.set_loss(i, sum, pos_[i], weight(i), g_pos_[i]);
      if (job_.d_outside)
        static_cast<T*>(job_.d_outside)[i] =
            weight(i) == 0 ? 0 : rows_.coefficient[i] * __builtin_exp(outside[i] - sum.shift);
    }
  }

  void settle_columns(Slot& slot) {
    const Range docs = part(slot, job_.columns);
    for (Index j = docs.begin; j < docs.end; ++j) {
      if (job_.entry == Entry::kScores)
        static_cast<T*>(job_.col_neg)[j] = cols_.merged(j).log_minus(0);
      else
        slot.loss += cols_.set_loss(j, cols_.merged(j), pos_[j], weight(j), g_pos_[j]);
    }
  }

  void take_upstream(Slot& slot) {
    const auto at = [](const void* vector, Index i) { return static_cast<const T*>(vector)[i]; };
    const Range queries = part(slot, job_.m), docs = part(slot, job_.columns);
    for (Index i = queries.begin; i < queries.end; ++i) {
      rows_.set_upstream(i, at(job_.neg, i), at(job_.g_neg, i));
      g_pos_[i] = at(job_.g_pos, i);
    }
    for (Index j = docs.begin; j < docs.end; ++j)
      cols_.set_upstream(j, at(job_.col_neg, j), at(job_.g_col, j));
  }

  void take_weights(Slot& slot) {
    const Range queries = part(slot, job_.m);
    for (Index i = queries.begin; i < queries.end; ++i) rows_.coefficient[i] = weight(i);
  }

  T* query_pull(const Slot& slot, Index offset) const {
    return slot.query_pull + offset * plan_.row_stride;
  }

  T* doc_pull(const Slot& slot, int group, Index j) const {
    if (plan_.one_panel) return slot.doc_pull + (j - slot.docs.begin) % kTileDocs * plan_.width;
    return leader(group).doc_pull + j * plan_.width;
  }

  void pull_panel(Slot& slot, Range panel, bool docs_started) {
    const Operands<Format>& operands = slot.operands;
    each_tile(slot, panel, true, [&](Range queries, Range docs, const T* kept) {
      const Tile<T> tile = tile_at(slot, queries, docs, slot.tile);
      if (!kept) {
        operands.dots(queries, tile.values);
        tile.make_logits(plan_.fused ? pos_ : nullptr);
      }
      const T* logits = kept ? kept : tile.values;
      if (plan_.fused) {
        tile.template sigmoid<true, true>(logits, rows_, rows_.part_total(slot.split));
        tile.for_positives([&](Index i, Index, T&) {
          if (weight(i) != 0) g_pos_[i] = -weight(i) * Softplus(-pos_[i]).slope;
        });
      } else if (job_.mode == Mode::kSigmoid) {
        tile.template sigmoid<false, true>(logits, rows_, nullptr);
      } else if (keeps_exp()) {
        tile.gradient_from_exp(kept, rows_);
      } else {
        tile.gradient_from_logits(logits, rows_, cols_);
      }
      tile.place_positives(g_pos_);
      if (job_.d_bias) tile.sum_gradient(leader(slot.group).bias_pull);
      if (kPositivesApart) tile.for_positives([](Index, Index, T& g) { g = 0; });
      if (plan_.query_side)
        operands.pull_queries(queries, tile.values, query_pull(slot, queries.begin - panel.begin),
                              docs.begin > slot.docs.begin);
      if (plan_.doc_side)
        operands.pull_docs(queries, tile.values, doc_pull(slot, slot.group, docs.begin),
                           docs_started || queries.begin > panel.begin);
      if (kPositivesApart && plan_.doc_side)
        tile.for_positives([&](Index i, Index within, T&) {
          const Index j = docs.begin + within;
          add_unit_row(doc_pull(slot, slot.group, j), g_pos_[i] * docs_.factor[j],
                       read_row(job_.query, i, job_.d, operands.spare), operands.query_norm(i),
                       job_.d);
        });
      if (plan_.groups == 1 && queries.end == job_.m) finish_docs(slot, docs);  // while in cache
    });
  }

  const T* row_to_finish(const Matrix& x, Index row, T* spare) const {
    return job_.normalize || job_.d_scale ? read_row(x, row, job_.d, spare) : nullptr;
  }

  void add_row(T* to, const T* other) const {
    for (Index k = 0, width = plan_.width; k < width; k += L)
      store(to + k, load(to + k) + load(other + k));
  }

  void finish_queries(Slot& slot, Range panel, Range own) {
    const Slot* group = &leader(slot.group);
    const Operands<Format>& operands = slot.operands;
    for (Index i = own.begin; i < own.end; ++i) {
      T* pull = query_pull(slot, i - panel.begin);
      for (int split = 0; split < plan_.splits; ++split)
        if (split != slot.split) add_row(pull, query_pull(group[split], i - panel.begin));
      const Index j = target(job_, i);
      if (kPositivesApart && has_positive(job_, i))
        add_unit_row(pull, g_pos_[i] * *operands.query_factor(i),
                     read_row(job_.doc, j, job_.d, operands.spare), docs_.norm[j], job_.d);
      const Norm<T> norm = operands.query_norm(i);
      slot.d_scale +=
          finish_row(row_to_finish(job_.query, i, operands.spare), pull, operands.multiplier(norm),
                     norm.radial, scale_, job_.d, {job_.d_query, job_.narrow_query, i});
    }
  }

  void finish_docs(Slot& slot, Range docs) {
    for (Index j = docs.begin; j < docs.end; ++j) {
      if (job_.d_bias) {
        T sum = 0;
        for (int group = 0; group < plan_.groups; ++group) sum += leader(group).bias_pull[j];
        static_cast<T*>(job_.d_bias)[j] = sum / docs_.factor[j];
      }
      if (!plan_.doc_side) continue;
      T* pull = doc_pull(slot, 0, j);
      for (int group = 1; group < plan_.groups; ++group) add_row(pull, doc_pull(slot, group, j));
      const Norm<T> norm = docs_.norm[j];
      const T along =
          finish_row(row_to_finish(job_.doc, j, slot.operands.spare), pull, docs_.multiplier(norm),
                     norm.radial, scale_, job_.d, {job_.d_doc, job_.narrow_doc, j});
      if (!plan_.query_side) slot.d_scale += along;
    }
  }

  const CpuJob& job_;
  const Plan plan_;
  const Docs<Format> docs_;
  Direction<T> rows_, cols_;
  const T scale_;
  T *pos_, *g_pos_, *carry_;
  Slot* slots_;
};

template <class Format>
std::size_t run_in(const CpuJob& job, void* memory) {
  Arena arena(memory, 64);
  Run<Format> run(job, arena);
  if (arena.is_real()) run.run();
  return arena.bytes();
}

std::size_t run_job(const CpuJob& job, void* memory) {
  switch (choose_format(job)) {
    case FormatName::kFloat64:
      return run_in<Plain<double>>(job, memory);
#if defined(FPS_PAIRS)
    case FormatName::kInt16:
      return run_in<Int16Pairs>(job, memory);
#endif
#if defined(FPS_BFLOAT16_PAIRS)
    case FormatName::kBFloat16:
      return run_in<BFloat16Pairs>(job, memory);
#endif
    default:
      return run_in<Plain<float>>(job, memory);
  }
}

// Constant, so loading the module runs no code of an instruction set that the CPU may lack.
extern constexpr Kernels kKernels{run_job, run_cosines};

}  // namespace fps::FPS_ISA
