// The families of kernels. Each has a file here, whose one public function calls `check` for each of its kernels.
#pragma once
#include "qkernels/runtime.h"

void check_layout(const qk_backend *backend);
void check_reduce(const qk_backend *backend);
void check_qmul(const qk_backend *backend);
void check_lookup(const qk_backend *backend);
void check_groups(const qk_backend *backend);
void check_fused(const qk_backend *backend);

static const struct {
  const char *name;
  void (*check)(const qk_backend *backend);
} FAMILIES[] = {
    {.name = "layout", .check = check_layout}, {.name = "reduce", .check = check_reduce},
    {.name = "qmul", .check = check_qmul},     {.name = "lookup", .check = check_lookup},
    {.name = "groups", .check = check_groups}, {.name = "fused", .check = check_fused},
};
