// The steps of up to one operand, by opcode, with one signature. Indexing this by a constant costs nothing.

typedef vi32 step_function(vi32 value, vi32 operand);

#define WRAP_0(name, type) QK_INLINE vi32 name##_step(vi32 value, vi32 operand) { return (vi32)name((type)value); }
#define WRAP_1(name, type) \
  QK_INLINE vi32 name##_step(vi32 value, vi32 operand) { return (vi32)name((type)value, (type)operand); }
#define WRAP_3(name, type)
#define ROW_0(opcode, name) [opcode] = name##_step,
#define ROW_1(opcode, name) [opcode] = name##_step,
#define ROW_3(opcode, name)

#define WHERE_LIGHT(...) __VA_ARGS__
#define WHERE_HEAVY(...) __VA_ARGS__
#define WHERE_PARTS(...)
#define WHERE_NONE(...)

#define X(name, operands, integers, floats) \
  WHERE_##integers(WRAP_##operands(name##_i, vi32)) WHERE_##floats(WRAP_##operands(name##_f, vf32))
QK_STEPS(X)
#undef X

#define STEP_ROWS(name, operands, integers, floats) \
  WHERE_##integers(ROW_##operands(QK_OP_INTEGER + QK_STEP_##name, name##_i)) \
  WHERE_##floats(ROW_##operands(QK_OP_FLOAT + QK_STEP_##name, name##_f))
#define NARROW_ROW(name, type) [QK_OP_##name##_##type] = v_##name##_##type,
static step_function *const STEP_FUNCTIONS[QK_OP_LOAD] = {QK_STEPS(STEP_ROWS) QK_NARROW_STEPS(NARROW_ROW)};
