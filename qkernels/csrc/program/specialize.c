// Replaces a compiled chain by a faster one with the same results, where there is one.
#include "qkernels/binary.h"

enum { MOST_NARROW_INSTRUCTIONS = 12 };

static int narrow_opcode(qk_step step, qk_type type) {
#define X(name, lane_type) \
  if (step == QK_STEP_##name && type == QK_##lane_type) return QK_OP_##name##_##lane_type;
  QK_NARROW_STEPS(X)
#undef X
  const bool bitwise = step == QK_STEP_and || step == QK_STEP_or || step == QK_STEP_xor;
  return bitwise && qk_size(type) == 1 ? narrow_opcode(step, QK_U8) : bitwise ? narrow_opcode(step, QK_U16) : -1;
}

static bool fits(const qk_chain *chain, int slot, qk_type type) {
  if (slot >= QK_TEMPORARY) return false;
  if (!qk_chain_is_constant(chain, slot)) return chain->job.operands[slot].type == type;
  return !qk_chain_is_float(chain, slot) && qk_within(chain->ranges[slot], qk_type_range(type));
}

// Keeps 8- and 16-bit values in their own lanes. That saturates earlier than the store would, which is the same
// as long as only `min` and `max` follow.
static bool narrow(qk_chain *chain) {
  qk_program *program = &chain->program;
  const qk_instruction *code = program->code, *last = code + program->length - 1;
  if (code->slot >= QK_TEMPORARY || code->to_float || program->length > MOST_NARROW_INSTRUCTIONS) return false;
  if (chain->job.count + program->length > QK_MAX_OPERANDS) return false;  // each step may need a constant
  const qk_type result = chain->job.operands[0].type;
  qk_type type = chain->job.operands[code->slot].type;
  if (qk_chain_is_constant(chain, code->slot)) type = result;
  if (qk_size(type) > 2 || qk_size(type) != qk_size(result) || type == QK_S4 || type == QK_U4) return false;
  if (!fits(chain, code->slot, type)) return false;
  if (qk_is_float(type) && qk_chain_is_constant(chain, code->slot)) return false;

  qk_instruction narrowed[MOST_NARROW_INSTRUCTIONS] = {{.opcode = QK_OP_LOAD_NARROW, .slot = code->slot}};
  int length = 1;
  bool saturated = false, compared = false;
  for (code++; code < last; code++) {
    int slot = code->slot;
    if (code->opcode >= QK_OP_FETCH && code->opcode < QK_OP_STORE) code++;
    if (code->opcode >= QK_OP_FLOAT || compared) return false;
    qk_step step = (qk_step)(code->opcode - QK_OP_INTEGER);
    if (step == QK_STEP_relu) slot = qk_chain_integer(chain, 0), step = QK_STEP_max;
    if (step == QK_STEP_add_small) step = QK_STEP_add;
    if (step == QK_STEP_sub_small) step = QK_STEP_sub;
    const bool selects = step == QK_STEP_where && qk_size(type) == 1;
    const int opcode = selects ? QK_OP_where_U8 : narrow_opcode(step, type);
    if (opcode < 0 || !fits(chain, slot, selects ? QK_BOOL : type) ||
        (saturated && step != QK_STEP_min && step != QK_STEP_max))
      return false;
    saturated |= step == QK_STEP_add || step == QK_STEP_sub;
    compared = qk_is_comparison(step);
    narrowed[length++] = (qk_instruction){.opcode = (uint8_t)opcode, .slot = (uint8_t)slot};
  }
  const bool stores_as_it_is = result == type || result == QK_BOOL;  // for bool, the chain has made it 0 or 1
  if ((!compared && !stores_as_it_is) || (type == QK_BOOL && length == 1)) return false;
  narrowed[length++] = (qk_instruction){.opcode = QK_OP_STORE + QK_S32};
  for (int i = 0; i < length; i++) program->code[i] = narrowed[i];
  program->length = length;
  program->lane_bytes = qk_size(type);
  program->streams = chain->job.count;
  return true;
}

static int without_widening(int opcode) {
#define X(name, type) \
  if (opcode == QK_OP_##name##_from_##type) return QK_OP_FLOAT + QK_STEP_##name;
  QK_WIDENING_STEPS(X)
#undef X
  return opcode;
}

static bool fuse(qk_chain *chain, const qk_backend *backend) {
  qk_fused *fused = &chain->program.fused;
  const qk_array *operands = chain->job.operands;
  const qk_instruction *code = chain->program.code, *last = code + chain->program.length - 1;
  const bool narrow = code->opcode == QK_OP_LOAD_NARROW;
  if (chain->job.count > QK_MOST_FUSED_STREAMS) return false;
  for (int slot = 1; slot < chain->job.count; slot++)
    if (qk_size(operands[slot].type) > (narrow && !qk_chain_is_constant(chain, slot) ? chain->program.lane_bytes : 4))
      return false;
  bool converts = code->to_float;
  fused->scale = QK_NO_SLOT;
  int opcodes[1 + QK_FUSED_STEPS], count = 0;
  for (; code < last; code++, count++) {
    if (count > QK_FUSED_STEPS || code->slot >= QK_TEMPORARY) return false;
    fused->slots[count] = code->slot;
    if (code->opcode >= QK_OP_FETCH && code->opcode < QK_OP_STORE) code++;
    if (code->opcode == QK_OP_QUANTIZE) {
      fused->scale = fused->slots[count];
      fused->zero_point = code->extra[0];
    }
    opcodes[count] = without_widening(code->opcode);
  }
  // Loops are listed with the float32 operand second.
  const bool commutes =
      count > 1 && (opcodes[1] == QK_OP_FLOAT + QK_STEP_add || opcodes[1] == QK_OP_FLOAT + QK_STEP_mul);
  if (commutes && operands[fused->slots[0]].type == QK_F32) {
    const uint8_t other = fused->slots[1];
    if (operands[other].type != QK_F32) fused->slots[1] = fused->slots[0], fused->slots[0] = other;
    converts = !qk_is_float(operands[other].type);
  }
  const qk_type narrow_type = chain->program.lane_bytes == 1 ? QK_U8 : QK_U16;
  const qk_type from = narrow ? narrow_type : operands[fused->slots[0]].type;
  const qk_type to = narrow ? narrow_type : (qk_type)(last->opcode - QK_OP_STORE);
  const qk_load_mode mode = narrow ? QK_LOAD_NARROW : converts ? QK_LOAD_AS_FLOAT : QK_LOAD_AS_IT_IS;
  uint64_t key = QK_LOAD_KEY(mode, from) | QK_STORE_KEY(to);
  for (int i = 1; i < count; i++) {
    const qk_type type = !fused->slots[i] ? QK_NO_TYPE : narrow ? narrow_type : operands[fused->slots[i]].type;
    key |= QK_PLACED_KEY(i - 1, QK_STEP_KEY(opcodes[i], type));
  }
  fused->load_size = (uint8_t)qk_size(from);
  fused->store_size = (uint8_t)qk_size(to);
  fused->loop = NULL;
  for (int i = 0; i < 2 && backend->loops[i] && !fused->loop; i++) fused->loop = backend->loops[i]->find(key);
  return fused->loop;
}

// In light instructions.
static int cost_of(const qk_program *program) {
  int cost = 0;
  for (int i = 0; i < program->length; i++) {
    const int step = program->code[i].opcode - QK_OP_FLOAT;
    cost += step >= 0 && step < QK_STEP_COUNT && qk_steps[step].is_heavy ? 25 : 1;
  }
  return cost;
}

static float nanoseconds_per_element(const qk_chain *chain, int cost) {
  int bytes = 0;
  for (int slot = 0; slot < chain->job.count; slot++)
    bytes += qk_chain_is_constant(chain, slot) ? 0 : qk_size(chain->job.operands[slot].type);
  return 0.004f * (float)bytes + 0.001f * (float)(cost * chain->program.lane_bytes);
}

static ptrdiff_t distinct_elements(const qk_array *array) {
  ptrdiff_t count = 1;
  for (int axis = 0; axis < array->ndim; axis++) count *= array->strides[axis] ? array->shape[axis] : 1;
  return count;
}

// Whether the chain maps one array of bytes to another, with other operands so small that tables may pay.
static bool tabulate(qk_chain *chain, const qk_backend *backend, int cost) {
  qk_job *job = &chain->job;
  const int saved = cost - backend->lookup->cost;
  if (saved < 2 || qk_size(job->operands[0].type) != 1) return false;
  qk_lookup lookup = {job->kernel, 0, 256 * cost / saved + 128};
  const ptrdiff_t most_tables = qk_job_size(job) / lookup.shortest;
  for (int slot = 1; slot < job->count; slot++) {
    if (distinct_elements(&job->operands[slot]) <= most_tables) continue;
    if (lookup.input || qk_size(job->operands[slot].type) != 1) return false;
    lookup.input = slot;
  }
  if (!lookup.input) return false;
  chain->program.lookup = lookup;
  job->kernel = backend->lookup->run;
  job->fused_lanes = 0;
  job->shortest_row = 128;  // staged parameters would rule out tables
  job->planes_input = lookup.input;
  job->nanoseconds = nanoseconds_per_element(chain, QK_MIN(cost, 2 * backend->lookup->cost));
  return true;
}

const char *qk_chain_finish(qk_chain *chain, const qk_backend *backend) {
  qk_job *job = &chain->job;
  const bool narrowed = narrow(chain), fused = fuse(chain, backend);
  job->kernel = fused ? backend->binary->fused : backend->binary->chain;
  job->fused_lanes = fused ? backend->binary->vector_bytes / chain->program.lane_bytes : 0;
  job->packs = qk_size(job->operands[0].type) < chain->program.lane_bytes;
  job->shortest_row = narrowed && backend->binary->masks_loads ? job->fused_lanes * 2 / 3 : 0;
  job->context.program = &chain->program;
  job->context_bytes = sizeof chain->program;
  job->nanoseconds = 0;
  if (qk_job_size(job) >= 1024) {
    const int cost = cost_of(&chain->program);
    job->nanoseconds = nanoseconds_per_element(chain, cost);
    if (!narrowed && tabulate(chain, backend, cost)) return "lookup";
  }
  return narrowed ? fused ? "fused_narrow" : "chain_narrow" : fused ? "fused" : "chain";
}

void qk_chain_only_converts(qk_chain *chain, const qk_backend *backend, int scale, int zero_point) {
  const qk_array *operands = chain->job.operands;
  const qk_type from = operands[1].type, to = operands[0].type, code = qk_is_float(to) ? from : to,
                real = qk_is_float(to) ? to : from;
  if (qk_size(code) != 1 || code == QK_BOOL || real > QK_BF16) return;
  if (qk_chain_is_constant(chain, scale)) return;  // the store may have turned it into its reciprocal
  chain->program.groups = (qk_groups){
      1, scale, zero_point, from, to, operands[scale].type, zero_point ? operands[zero_point].type : QK_S32};
  chain->job.groups_kernel = backend->binary->groups;
}
