// Memory that shows when a kernel leaves it. All of it lasts until the end of the trial.
#pragma once
#include "qkernels/array.h"

// A buffer that starts or ends at a page that may not be touched, or lies a few bytes from it, and has canaries on its
// open sides. Its address is a multiple of `alignment`, and otherwise any. It is filled with canaries too.
void *guarded(ptrdiff_t bytes, int alignment);

// A copy for the reference to read, whatever the kernel does to the original.
void *copy_of(const void *original, ptrdiff_t bytes);

// Fails the trial if a canary has changed.
void release_buffers(void);
