// How a job is cut up, and where its scratch memory lies.
//
// A tile is up to kTileDocs x kTileQueries logits, stored doc by doc: queries are the vector lanes,
// so a row's maximum and sum need no shuffles. A panel is some queries against all docs. Slots (one
// a thread) form a grid: each owns a range of docs, and only when docs are too few to share do
// groups of slots take different panels, each group with its own copy of the doc gradient.
#pragma once

#include "simd.h"

namespace fps::FPS_ISA {

constexpr Index kTileDocs = 96;
constexpr Index kDocAlign = 16;  // a slot's docs start on a vector of any width

struct Range {
  Index begin, end;
  Index size() const { return max<Index>(end - begin, 0); }
};

// Part `index` of `parts` nearly equal ones, cut at multiples of `align`.
inline Range share(Range whole, Index index, Index parts, Index align = 1) {
  const Index units = ceil_div(whole.size(), align);
  return {whole.begin + units * index / parts * align,
          min(whole.end, whole.begin + units * (index + 1) / parts * align)};
}

enum class FormatName { kFloat64, kFloat32, kInt16, kBFloat16 };

// The fastest format that is as precise as the inputs, or as they may be rounded to.
inline FormatName choose_format(const CpuJob& job) {
  const DType query = job.query.dtype, doc = job.doc.dtype;
  if (query == DType::kFloat64 || doc == DType::kFloat64) return FormatName::kFloat64;
  // Smaller problems have little product to speed up.
  if (job.d < 32 || job.m * job.n < 32 * 32) return FormatName::kFloat32;
  if (job.has_bfloat16 && query == DType::kBFloat16 && doc == query) return FormatName::kBFloat16;
  // A count and a ceiling compare similarities, so they take the rows as they are.
  if (job.mode == Mode::kCount || job.ceiling) return FormatName::kFloat32;

  const auto bits_of = [&](DType dtype) {
    return dtype == DType::kBFloat16 ? 8 : dtype == DType::kFloat16 ? 11 : job.fp32_bits;
  };
  const int bits = max(bits_of(query), bits_of(doc));
  // A unit row's entries are about 1 / sqrt(D), which leaves them 16 - log2(D) / 2 bits.
  if (job.has_int16 && job.normalize && bits < 16 && job.d <= Index(1) << 2 * (16 - bits))
    return FormatName::kInt16;
  return job.has_bfloat16 && bits <= 8 ? FormatName::kBFloat16 : FormatName::kFloat32;
}

struct Plan {
  bool query_side, doc_side;    // which of the two gradient products run
  bool backward;                // whether gradient tiles are needed at all
  bool one_round;               // each panel is scanned and differentiated before the next
  bool keep;                    // the scan's tiles are kept for that, which saves a pass
  bool carries;                 // or else all logits are, from the first round to the second
  bool fused;                   // no scan: a sigmoid tile gives its sums and its gradient at once
  bool one_panel;               // it holds every query, so a tile's docs are done once it is
  bool streams_docs;            // so they are packed a tile at a time, too
  int groups, splits;           // the grid: groups of queries x splits of docs
  Index panel;                  // queries
  Index panel_rows, tile_docs;  // the most that a panel and a tile hold, in whole vectors
  Index width;                  // D in whole vectors
  Index row_stride;             // of our own rows of that many numbers
  Index slot_tiles;             // tiles along the docs of one slot, at most
  Index stride;                 // of a tile's rows
  Index tile_size;              // one more row holds the tile's shifts

  int slots() const { return groups * splits; }
};

template <class T>
Plan make_plan(const CpuJob& job) {
  // Multiply-adds below which threads cost more than they save.
  constexpr Index kSerialWork = 1 << 18;
  // Fewer docs do not pay for packing a slot's queries and merging their gradient.
  constexpr Index kMinSlotDocs = 256;
  // What a slot holds of a panel, where few docs allow a tall one.
  constexpr Index kCachedBytes = 256 << 10;
  // Docs past this come from memory, so panels grow taller.
  constexpr Index kStreamedBytes = 4 << 20;
  constexpr Index kBytes = sizeof(T);

  Plan plan{};
  plan.doc_side = job.d_doc;
  plan.query_side = job.d_query || (job.d_scale && !job.d_doc);
  plan.backward = plan.query_side || plan.doc_side || job.d_bias;
  plan.fused = job.mode == Mode::kSigmoid && job.entry == Entry::kReduced && plan.backward;

  const Index threads = double(job.m) * job.n * (job.d + 16) < kSerialWork ? 1 : job.threads;
  const Index wanted_splits = min(max<Index>(job.n / kMinSlotDocs, 1), threads);
  plan.groups = min(threads / wanted_splits, ceil_div(job.m, kTileQueries));
  plan.splits = min(threads / plan.groups, ceil_div(job.n, kDocAlign));
  plan.slot_tiles = ceil_div(round_up(ceil_div(job.n, plan.splits), kDocAlign), kTileDocs);
  plan.stride = min(kTileQueries, round_up(job.m, kLanes<T>));
  plan.tile_size = (kTileDocs + 1) * plan.stride;
  plan.tile_docs = min(kTileDocs, round_up(job.n, kDocAlign));
  plan.width = round_up(job.d, kLanes<T>);
  // Rows a page apart would share cache sets.
  plan.row_stride = plan.width % 256 ? plan.width : plan.width + kLanes<T>;

  // Heights are in tiles. What one tile of height costs a slot: kept logits, the queries in two
  // layouts, and their gradient.
  const Index kept_bytes = plan.fused ? 0 : plan.slot_tiles * plan.tile_size * kBytes;
  const Index bytes = kept_bytes + 3 * plan.row_stride * plan.stride * kBytes;
  const Index fits = job.workspace_limit / (bytes * plan.slots());
  const Index whole = ceil_div(job.m, kTileQueries * plan.groups);
  Index height = max<Index>(kCachedBytes / bytes, job.n * job.d * kBytes > kStreamedBytes ? 4 : 1);
  height = max<Index>(min(min(height, whole), fits), 1);
  plan.panel = height * kTileQueries;
  plan.groups = min<Index>(plan.groups, ceil_div(job.m, plan.panel));
  plan.panel_rows = min(plan.panel, round_up(job.m, kLanes<T>));

  plan.one_panel = plan.panel >= job.m;
  plan.streams_docs = plan.one_panel && job.mode != Mode::kCount;

  // A column's sum is only known once every query has been scanned.
  const bool scans_to_pull = job.entry == Entry::kReduced && plan.backward && !plan.fused;
  plan.one_round = scans_to_pull && (!job.columns || height == whole);
  plan.keep = plan.one_round && height <= fits;
  const Index logits = round_up(job.m, kTileQueries) * job.n * kBytes;
  plan.carries = scans_to_pull && !plan.one_round && job.d >= kKeepWholeDim &&
                 logits + height * (bytes - kept_bytes) * plan.slots() <= job.workspace_limit;
  return plan;
}

}  // namespace fps::FPS_ISA
