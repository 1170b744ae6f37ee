// No public call can fill a chain's tables, so this does: the chain must say so, and write nothing past them.
#include <assert.h>
#include <stdio.h>

#include "qkernels/program.h"

static void fill_slots(qk_chain *chain) {
  qk_chain_init(chain);
  for (int slot = 1; slot < QK_MAX_OPERANDS; slot++) assert(qk_chain_integer(chain, slot) == slot);
  assert(!chain->is_full);
  assert(qk_chain_real(chain, 1) < QK_MAX_OPERANDS);
  assert(chain->is_full && chain->job.count == QK_MAX_OPERANDS);
}

static void fill_instructions(qk_chain *chain) {
  qk_chain_init(chain);
  qk_chain_load(chain, qk_chain_integer(chain, 1), QK_NO_SLOT, QK_NO_SLOT);
  for (int length = 1; length < QK_MAX_INSTRUCTIONS; length++) qk_chain_apply(chain, QK_STEP_abs, QK_NO_SLOT);
  assert(!chain->is_full);
  qk_chain_apply(chain, QK_STEP_abs, QK_NO_SLOT);
  assert(chain->is_full && chain->program.length == QK_MAX_INSTRUCTIONS);
}

int main(void) {
  qk_chain chain;
  fill_slots(&chain);
  fill_instructions(&chain);
  puts("a full chain says so");
}
