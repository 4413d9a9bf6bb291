// fpsloss._cpu: runs a Job on one instruction set.
#include <string>
#include <vector>

#include "../arguments.h"
#include "job.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fps {

// One namespace for each row of INSTRUCTION_SETS in setup.py.
namespace baseline { extern const Kernels kKernels; }
namespace wide { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }

namespace {

struct InstructionSet {
  std::string name;
  Kernels kernels;
  bool has_int16 = false, has_bfloat16 = false;
};

// What this CPU can run, fastest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  // The bf16 dot product has only been measured to beat fp32 on AMD cores.
  if (has_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
    sets.push_back({"avx512_bf16", avx512::kKernels, true, true});
  if (has_vnni) sets.push_back({"avx512_vnni", avx512::kKernels, true});
  if (has_avx512) sets.push_back({"avx512", avx512::kKernels});
  if (has_avx2) sets.push_back({"avx2", avx2::kKernels, true});
#endif
  sets.push_back({"baseline", baseline::kKernels});
  sets.push_back({"wide", wide::kKernels});
  return sets;
}

const std::vector<InstructionSet> kSets = detect();

// A large allocation is fresh memory on every call, and when rows are few or long, faulting it in
// 4 KiB at a time takes as long as the products. This is only advice, and may be ignored.
void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Address kHuge = 2 << 20;
  if (!memory || bytes < 2 * kHuge) return;
  const Address begin = (Address(memory) + kHuge - 1) / kHuge * kHuge;
  madvise(at(begin), (Address(memory) + bytes - begin) / kHuge * kHuge, MADV_HUGEPAGE);
#endif
}

void run(const JobArgs& args, std::size_t instruction_set, int threads, Index workspace_limit,
         int fp32_bits, const py::function& allocate) {
  if (threads < 1) throw py::value_error("threads must be at least 1");
  const InstructionSet& set = kSets.at(instruction_set);
  const CpuJob job{to_job(args), threads,       workspace_limit,
                   fp32_bits,    set.has_int16, set.has_bfloat16};
  std::size_t bytes = 0;
  with_scratch(allocate, [&](void* memory) {
    if (!memory) return bytes = set.kernels.run(job, nullptr);
    prefer_huge_pages(memory, bytes);
    prefer_huge_pages(job.carry, job.m * job.n * sizeof(float));
    prefer_huge_pages(job.d_query, job.m * job.d * (job.narrow_query ? 2 : 4));
    prefer_huge_pages(job.d_doc, job.n * job.d * (job.narrow_doc ? 2 : 4));
    return set.kernels.run(job, memory);
  });
}

void cosines(Index m, Index k, Index d, bool doubles, const Addresses<6>& arrays, double norm_eps,
             std::size_t instruction_set, int threads) {
  const auto [query, docs, upstream, out, d_query, d_docs] = arrays;
  const CosineJob job{m,       k,           d,          doubles,  at(query), at(docs), at(upstream),
                      at(out), at(d_query), at(d_docs), norm_eps, threads};
  const InstructionSet& set = kSets.at(instruction_set);
  const py::gil_scoped_release release;
  prefer_huge_pages(job.d_docs, m * k * d * sizeof(float));
  set.kernels.cosines(job);
}

}  // namespace
}  // namespace fps

PYBIND11_MODULE(_cpu, module) {
  pybind11::list names;
  for (const auto& set : fps::kSets) names.append(set.name);
  module.attr("INSTRUCTION_SETS") = pybind11::tuple(names);
  module.attr("TILE_QUERIES") = fps::kTileQueries;
  module.attr("KEEP_WHOLE_DIM") = fps::kKeepWholeDim;
  module.def("run", &fps::run);
  module.def("cosines", &fps::cosines);
}
