#include "cpu/kernels/instruction_sets.hpp"

#if defined(LH_AVX2) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(LH_AVX2)
#include <cpuid.h>
#elif defined(LH_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lh {

RowKernel avx2_kernel(ggml_type), avx_vnni_kernel(ggml_type), avx512_kernel(ggml_type), neon_kernel(ggml_type);
const FloatKernels * avx2_floats(), * avx_vnni_floats(), * avx512_floats(), * neon_floats();

#ifdef LH_AVX2

namespace {

enum Register { EAX, EBX, ECX, EDX };

bool has(int leaf, int subleaf, Register in, uint32_t bits) {
    int values[4];
#ifdef _MSC_VER
    __cpuidex(values, leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, values[EAX], values[EBX], values[ECX], values[EDX]);
#endif
    return (uint32_t(values[in]) & bits) == bits;
}

bool system_saves(uint32_t registers) {
#ifdef _MSC_VER
    return (_xgetbv(0) & registers) == registers;
#else
    uint32_t low, high;
    asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & registers) == registers;
#endif
}

} // namespace

// ggml reports only the features of the backend that it has chosen, and no backend of ours has AVX-VNNI.
std::vector<InstructionSet> instruction_sets() {
    constexpr uint32_t FMA_OSXSAVE_AVX_F16C = 1u << 12 | 7u << 27, AVX2 = 1u << 5, YMM = 0x06;
    constexpr uint32_t AVX512_F_DQ_BW_VL = 3u << 16 | 3u << 30, AVX512_VNNI = 1u << 11, ZMM = 0xe6;
    std::vector<InstructionSet> sets;
    if (!has(1, 0, ECX, FMA_OSXSAVE_AVX_F16C) || !system_saves(YMM) || !has(7, 0, EBX, AVX2)) {
        return sets;
    }
    if (has(7, 0, EBX, AVX512_F_DQ_BW_VL) && has(7, 0, ECX, AVX512_VNNI) && system_saves(ZMM)) {
        sets.push_back({ "avx512", avx512_kernel, avx512_floats() });
    }
#ifdef LH_AVX_VNNI
    if (constexpr uint32_t AVX_VNNI = 1u << 4; has(7, 1, EAX, AVX_VNNI)) {
        sets.push_back({ "avx-vnni", avx_vnni_kernel, avx_vnni_floats() });
    }
#endif
    sets.push_back({ "avx2", avx2_kernel, avx2_floats() });
    return sets;
}

#else

std::vector<InstructionSet> instruction_sets() {
#if defined(LH_NEON) && defined(__APPLE__)
    return { { "neon", neon_kernel, neon_floats() } };
#elif defined(LH_NEON) && defined(__linux__)
    return std::vector<InstructionSet>(getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 1 : 0, { "neon", neon_kernel, neon_floats() });
#else
    return {};
#endif
}

#endif

} // namespace lh
