#pragma once

// Says that the next loop's iterations are independent. Otherwise a compiler falls back on scalar
// code if a target is also a source. Clang ignores GCC's pragma.
#ifdef __clang__
#define SHOAL_VECTORIZE _Pragma("clang loop vectorize(assume_safety)")
#else
#define SHOAL_VECTORIZE _Pragma("GCC ivdep")
#endif
