// Steps too long to repeat for every register of a block loop over a copy of it in memory.

// A heavy step's operand: vectors `stride` bytes apart.
typedef struct {
  const char *data;
  ptrdiff_t stride;
} argument;

#define ARGUMENTS_0(type, get)
#define ARGUMENTS_1(type, get) , (type)get(0)
#define ARGUMENTS_2(type, get) ARGUMENTS_1(type, get), (type)get(1)
#define ARGUMENTS_3(type, get) ARGUMENTS_2(type, get), (type)get(2)
#define FROM_MEMORY(k) v_load(arguments[k].data + i * arguments[k].stride)
#define FROM_SPLAT(k) splats[k]

// With only splats for operands, the compiler lifts the work on them out of the loop.
#define DEFINE_HEAVY(name, operands, type) \
  static void name##_block(vi32 *restrict value, int vectors, const argument *restrict arguments) { \
    __attribute__((unused)) vi32 splats[3]; \
    bool only_splats = true; \
    for (int k = 0; k < operands; k++) { \
      splats[k] = v_load(arguments[k].data); \
      only_splats &= !arguments[k].stride; \
    } \
    if (only_splats) { \
      for (int i = 0; i < vectors; i++) value[i] = (vi32)name((type)value[i] ARGUMENTS_##operands(type, FROM_SPLAT)); \
    } else { \
      for (int i = 0; i < vectors; i++) value[i] = (vi32)name((type)value[i] ARGUMENTS_##operands(type, FROM_MEMORY)); \
    } \
  }
#define DEFINE_LIGHT(name, operands, type)
#define DEFINE_PARTS(name, operands, type)
#define DEFINE_NONE(name, operands, type)
#define X(name, operands, integers, floats) \
  DEFINE_##integers(name##_i, operands, vi32) DEFINE_##floats(name##_f, operands, vf32)
QK_STEPS(X)
#undef X

#define ROW_HEAVY(opcode, name) [opcode] = name##_block,
#define ROW_LIGHT(opcode, name)
#define ROW_PARTS(opcode, name)
#define ROW_NONE(opcode, name)
#define X(name, operands, integers, floats) \
  ROW_##integers(QK_OP_INTEGER + QK_STEP_##name, name##_i) ROW_##floats(QK_OP_FLOAT + QK_STEP_##name, name##_f)
static void (*const heavy_steps[QK_OP_QUANTIZE])(vi32 *, int, const argument *) = {QK_STEPS(X)};
#undef X

// The first operand is at `first`; the others are constants or temporaries.
__attribute__((noinline)) static void run_heavy(const qk_instruction *instruction, const slot_table *table,
                                                const char *first, vi32 *value, int vectors) {
  const int slots[3] = {instruction->slot, instruction->extra[0], instruction->extra[1]};
  vi32 splats[3];
  argument arguments[3];
  for (int k = 0; k < 3 && slots[k] != QK_NO_SLOT; k++) {
    const qk_stream stream = stream_of(table, slots[k]);
    arguments[k] = (argument){k ? stream.data : first, VBYTES};
    if (!stream.splat) continue;
    splats[k] = v_splat(arguments[k].data, 4);
    arguments[k] = (argument){(const char *)&splats[k], 0};
  }
  heavy_steps[instruction->opcode](value, vectors, arguments);
}

// Loads an operand of a rare type into `value`, or fetches it into its temporary.
__attribute__((noinline)) static void read_rare(const qk_instruction *instruction, const slot_table *table,
                                                const char *from, vi32 *value, int vectors) {
  const qk_type type = qk_known_rare(qk_type_read_by(instruction->opcode));
  const bool is_splat = stream_of(table, instruction->slot).splat;
  const bool converts = instruction->to_float && !qk_is_float(type);
  const vi32 repeated = v_splat(from, 1);
  const char *bytes = is_splat ? (const char *)&repeated : from;
  const int step = is_splat ? 0 : LANES;
  vi32 *to = value ? value : (vi32 *)stream_of(table, instruction->extra[0]).data;
  for (int i = 0; i < vectors; i++) {
    const vi32 lanes = load_lanes(bytes + i * step, type);
    to[i] = converts ? (vi32)v_to_float(lanes) : lanes;
  }
}
