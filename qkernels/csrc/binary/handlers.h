// What each instruction does to a block. Within a handler, `value` is the block's `vectors` registers, `op` is the
// instruction, and `at` is its operand.

// Every handler: H(opcode, variant, name, what it does). The variants of an opcode are chosen once per call.
enum { PLAIN, SPLAT, CONVERTING, CONVERTING_SPLAT, VARIANTS, STREAMING = SPLAT, NOT_LAST = CONVERTING };

#define LOADS(opcode, name, type, to) \
  H(opcode, PLAIN, name, EACH(i) to[i] = LANES_AT(i, type)) \
  H(opcode, SPLAT, name, const vi32 splat = splat_lanes(at, type); EACH(i) to[i] = splat) \
  H(opcode, CONVERTING, name, EACH(i) to[i] = (vi32)lanes_as_float(LANES_AT(i, type), type)) \
  H(opcode, CONVERTING_SPLAT, name, const vi32 splat = (vi32)lanes_as_float(splat_lanes(at, type), type); \
    EACH(i) to[i] = splat)
#define TYPE_HANDLERS(type, ...) \
  LOADS(QK_OP_LOAD + QK_##type, load_##type, QK_##type, value) \
  LOADS(QK_OP_FETCH + QK_##type, fetch_##type, QK_##type, ((vi32 *)op->extra))

#define WITH_0(opcode, name, type, size) H(opcode, PLAIN, name, EACH(i) value[i] = (vi32)name((type)value[i]))
#define WITH_1(opcode, name, type, size) \
  H(opcode, PLAIN, name, EACH(i) value[i] = (vi32)name((type)value[i], (type)v_load(at + i * VBYTES))) \
  H(opcode, SPLAT, name, const type splat = (type)v_splat(at, size); \
    EACH(i) value[i] = (vi32)name((type)value[i], splat))
#define IF_LIGHT(opcode, name, operands, type) WITH_##operands(opcode, name, type, 4)
#define IF_HEAVY(...)
#define IF_PARTS(...)
#define IF_NONE(...)
#define STEP_HANDLERS(name, operands, integers, floats) \
  IF_##integers(QK_OP_INTEGER + QK_STEP_##name, name##_i, operands, vi32) \
  IF_##floats(QK_OP_FLOAT + QK_STEP_##name, name##_f, operands, vf32)
#define NARROW_HANDLERS(name, type) WITH_1(QK_OP_##name##_##type, v_##name##_##type, vi32, qk_size(QK_##type))

#define WIDENING(name, type, operand) \
  EACH(i) value[i] = (vi32)name##_f((vf32)value[i], lanes_as_float(operand, QK_##type))
#define WIDENING_HANDLERS(name, type) \
  H(QK_OP_##name##_from_##type, PLAIN, name##_from_##type, WIDENING(name, type, LANES_AT(i, QK_##type))) \
  H(QK_OP_##name##_from_##type, SPLAT, name##_from_##type, const vi32 splat = splat_lanes(at, QK_##type); \
    WIDENING(name, type, splat))

#define CHOOSE(test, operand) EACH(i) value[i] = v_select(((const vi32 *)op->extra)[i] test 0, value[i], operand)
#define CHOOSE_HANDLERS(opcode, name, test) \
  H(opcode, PLAIN, name, CHOOSE(test, v_load(at + i * VBYTES))) \
  H(opcode, SPLAT, name, const vi32 splat = v_splat(at, 4); CHOOSE(test, splat))

// The last store ends the block, and so starts the next, if there is one.
#define STORE(type, past_cache) \
  store_block(at, value, vectors, QK_##type, past_cache, false); \
  if ((col += block) <= last_col) op = first - 1
#define STORE_HANDLERS(type) \
  H(QK_OP_STORE + QK_##type, PLAIN, store_##type, STORE(type, false)) \
  H(QK_OP_STORE + QK_##type, NOT_LAST, store_##type, store_block(at, value, vectors, QK_##type, false, false)) \
  H(QK_OP_STORE + QK_##type, STREAMING, store_##type, STORE(type, true))

#define ON_DOUBLES(opcode, variant, name, step) \
  H(opcode, variant, name, \
    EACH(i) spilled[i] = value[i]; \
    run_on_doubles(opcode, at, step, spilled, vectors); \
    EACH(i) value[i] = spilled[i])
#define DOUBLES_HANDLERS(opcode, name) ON_DOUBLES(opcode, PLAIN, name, 8) ON_DOUBLES(opcode, SPLAT, name, 0)

enum { OP_HEAVY = QK_OP_COUNT, OP_LOAD_RARE, OP_FETCH_RARE, OP_PAD, OP_UNPAD, OP_PREFETCH, OP_LEAVE, OPCODES };

#define HANDLERS \
  QK_COMMON_TYPES(TYPE_HANDLERS) \
  QK_STEPS(STEP_HANDLERS) \
  QK_NARROW_STEPS(NARROW_HANDLERS) \
  QK_WIDENING_STEPS(WIDENING_HANDLERS) \
  STORE_HANDLERS(F16) STORE_HANDLERS(BF16) STORE_HANDLERS(S8) STORE_HANDLERS(U8) \
  STORE_HANDLERS(S16) STORE_HANDLERS(U16) STORE_HANDLERS(S32) \
  DOUBLES_HANDLERS(QK_OP_LOAD_TO_ODD, load_to_odd) \
  DOUBLES_HANDLERS(QK_OP_LOAD_ROUNDED, load_rounded) \
  DOUBLES_HANDLERS(QK_OP_COMPARE_F64, compare_f64) \
  H(QK_OP_LOAD_NARROW, PLAIN, narrow, EACH(i) value[i] = v_load(at + i * VBYTES)) \
  H(QK_OP_LOAD_NARROW, SPLAT, narrow, const vi32 splat = v_splat(at, program->lane_bytes); EACH(i) value[i] = splat) \
  CHOOSE_HANDLERS(QK_OP_CHOOSE, choose, !=) \
  CHOOSE_HANDLERS(QK_OP_CHOOSE_OTHER, choose_other, ==) \
  H(QK_OP_KEEP, PLAIN, keep, EACH(i) v_store(at + i * VBYTES, value[i])) \
  H(QK_OP_QUANTIZE, SPLAT, quantize, \
    const quantizer q = prepare_quantizer((vf32)v_splat(at, 4), v_splat(op->extra, 4)); \
    EACH(i) if (i % 4 == 0) quantize_four(value + i, &q); \
    EACH(i) value[i] >>= 16) \
  H(QK_OP_QUANTIZE, PLAIN, quantize, \
    const quantizer q = prepare_quantizer(v_float(1), v_splat(op->extra, 4)); \
    EACH(i) if (i % 4 == 0) quantize_four_by_element(value + i, at + i * VBYTES, NULL, LANES, &q); \
    EACH(i) value[i] >>= 16) \
  H(OP_HEAVY, PLAIN, heavy, \
    EACH(i) spilled[i] = value[i]; \
    run_heavy(op->extra, &slots, at, spilled, vectors); \
    EACH(i) value[i] = spilled[i]) \
  H(OP_LOAD_RARE, PLAIN, load_rare, \
    read_rare(op->extra, &slots, at, spilled, vectors); \
    EACH(i) value[i] = spilled[i]) \
  H(OP_FETCH_RARE, PLAIN, fetch_rare, \
    EACH(i) spilled[i] = value[i]; \
    read_rare(op->extra, &slots, at, NULL, vectors); \
    EACH(i) value[i] = spilled[i]) \
  H(OP_PAD, PLAIN, pad, v_pad(padded, op->step == 8 ? 2 * SHORT_BLOCK : SHORT_BLOCK, at, (cols - col) * op->step)) \
  H(OP_UNPAD, PLAIN, unpad, v_copy(at, (char *)padded, (ptrdiff_t)op->extra)) \
  H(OP_PREFETCH, PLAIN, prefetch, qk_prefetch_stream(at, block * op->step, ((const qk_stream *)op->extra)->relay)) \
  H(OP_LEAVE, PLAIN, leave, goto left)
