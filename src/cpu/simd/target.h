// Compiles a stretch of a source file for an instruction set.
//
// Such a file includes every header that other files share, then its instruction set's header,
// which begins the stretch, and then its kernels' header, which QMILL_END_TARGET follows. Compiler
// flags would also reach shared inline functions, whose copy for that set the linker might keep.
#pragma once

#define QMILL_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define QMILL_BEGIN_TARGET(features) \
  QMILL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define QMILL_END_TARGET QMILL_PRAGMA(clang attribute pop)
#else
#define QMILL_BEGIN_TARGET(features) \
  QMILL_PRAGMA(GCC push_options) QMILL_PRAGMA(GCC target(features))
#define QMILL_END_TARGET QMILL_PRAGMA(GCC pop_options)
#endif
